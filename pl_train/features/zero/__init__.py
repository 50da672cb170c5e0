"""`zero`: Shard the training state with ZeRO, stage 1, 2 or 3."""

from dataclasses import dataclass
from typing import Any, Literal

from pl_train.errors import ConfigError, require_extra
from pl_train.feature import STAGES, Config, Feature, Section
from pl_train.features.zero.config import derive_config
from pl_train.features.zero.strategy import ZeroStrategy


@dataclass
class Settings(Section):
    """Shard the training state across the ranks with DeepSpeed's ZeRO.

    Args:
        stage: What is sharded: 1 the optimizer's state, 2 also the gradients, 3 also the parameters.
        offload_optimizer: Keep the optimizer's state in main memory and update it on the CPU.
        offload_params: Keep the parameters in main memory until a layer needs them. Needs stage 3.
        config: More DeepSpeed settings, as a mapping or the path of a JSON file. "auto" values are filled in.
    """

    stage: Literal[1, 2, 3] = 2
    offload_optimizer: bool = False
    offload_params: bool = False
    config: str | dict[str, Any] | None = None

    is_optional = True

    def unusable_on_mps(self, command: str) -> list[str]:
        return ["zero"] if command == "fit" else []

    def validate(self, config: Config, command: str, ranks: int) -> None:
        if not _applies(command, ranks):
            return
        trainer = config.values["trainer"]
        if self.offload_params and self.stage != 3:
            raise ConfigError(f"zero.offload_params needs zero.stage: 3, but the stage is {self.stage}.")
        if (strategy := trainer["strategy"] or "auto") not in ("auto", "ddp"):
            raise ConfigError(f"zero is a strategy of its own, but trainer.strategy is {strategy}. Remove one of them.")
        if (accelerator := trainer["accelerator"] or "auto") not in ("auto", "cpu", "gpu", "cuda"):
            raise ConfigError(f"zero runs on cuda and on cpu, but trainer.accelerator is {accelerator}.")
        derive_config(self, trainer)
        require_extra("deepspeed", "zero", "zero")


def _applies(command: str, ranks: int) -> bool:
    """One process evaluates a ZeRO run without the strategy, since its checkpoints are ordinary ones."""
    return command == "fit" or ranks > 1


class Zero(Feature):
    """Gives the Trainer the ZeRO strategy."""

    commands = STAGES

    def is_enabled(self) -> bool:
        return bool(self.settings) and _applies(self.context.command, self.ranks.size)

    def before_trainer(self, arguments: dict[str, Any]) -> None:
        config = derive_config(self.settings, arguments)
        arguments["strategy"] = ZeroStrategy(config, self.context.folder / "deepspeed.json", self.ranks)
        self.lines["zero"] = f"stage {self.settings.stage}"
