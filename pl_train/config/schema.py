"""The keys that a config may hold: LightningCLI's, and each feature's settings."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

from jsonargparse import ArgumentParser, Namespace
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from pl_train.checkpoint.keeper import CheckpointSettings
from pl_train.checkpoint.weights import WeightsSettings
from pl_train.distributed.evaluation import EvaluationSettings
from pl_train.distributed.ranks import DistributedSettings
from pl_train.distributed.shares import PredictionSettings
from pl_train.distributed.zero import ZeroSettings
from pl_train.optim.eightbit import EightBitSettings
from pl_train.optim.ema import EmaSettings
from pl_train.optim.groups import ParamsSettings
from pl_train.optim.guard import GuardSettings
from pl_train.rundir import RunSettings
from pl_train.speed.features import SpeedSettings
from pl_train.tracking.wandb_logger import WandbSettings

LIGHTNING_KEYS = ("seed_everything", "model", "data", "trainer", "optimizer", "lr_scheduler")


@dataclass
class Settings:
    """The keys beside LightningCLI's own.

    Args:
        weights: Start from these weights, with a new optimizer.
        bitsandbytes: 8-bit Adam and swapped embeddings.
        wandb: Log to Weights & Biases.
        zero: Shard the optimizer, gradients and parameters with DeepSpeed.
        ema: Keep a moving average of the weights, and validate and export with it.
        speed: Compile the model and fuse the optimizer.
        activation_checkpointing: Names of module classes whose activations are recomputed instead of kept.
        ckpt_path: A checkpoint to evaluate or to go on from, or `best` or `last`.
        weights_only: False trusts the checkpoint or weights file to run code when it is loaded.
        verbose: Whether `validate` and `test` print their metrics.
        return_predictions: Whether `Run.predict` also returns the predictions, which holds them all in memory.
    """

    run: RunSettings = field(default_factory=RunSettings)
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    params: ParamsSettings = field(default_factory=ParamsSettings)
    guard: GuardSettings = field(default_factory=GuardSettings)
    distributed: DistributedSettings = field(default_factory=DistributedSettings)
    evaluation: EvaluationSettings = field(default_factory=EvaluationSettings)
    prediction: PredictionSettings = field(default_factory=PredictionSettings)
    weights: WeightsSettings | None = None
    bitsandbytes: EightBitSettings | None = None
    wandb: WandbSettings | None = None
    zero: ZeroSettings | None = None
    ema: EmaSettings | None = None
    speed: SpeedSettings | None = None
    activation_checkpointing: list[str] = field(default_factory=list)
    ckpt_path: str | None = None
    weights_only: bool | None = None
    verbose: bool = True
    return_predictions: bool | None = None

    @property
    def trusted(self) -> bool:
        return self.weights_only is False


@cache
def settings_parser() -> ArgumentParser:
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(Settings, as_group=False)
    return parser


class Components(LightningCLI):
    """LightningCLI's parser and instantiation, as two separate steps, and with no trainer or command of its own."""

    def __init__(self, values: dict[str, Any] | None) -> None:
        super().__init__(args=values, run=False, save_config_callback=None, parser_kwargs={"exit_on_error": False})

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(Trainer, "trainer")
        # Not required here, because a notebook may hand over an object instead.
        parser.add_lightning_class_args(LightningModule, "model", subclass_mode=True, required=False)
        parser.add_lightning_class_args(LightningDataModule, "data", subclass_mode=True, required=False)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_object(args or {})
        # Seeding waits until the run is known, as a resume takes the seed that it started with.
        self.seed, self.config.seed_everything = self.config.seed_everything, False

    def instantiate_classes(self) -> None:
        """Nothing is built until `build`."""

    def build(self) -> Namespace:
        try:
            return self.parser.instantiate_classes(self.config)
        except ValueError as error:
            raised: BaseException = error
        # The parser wraps what a constructor raises, wherever the key may also be null.
        while str(raised).startswith("Does not validate against any of the Union") and raised.__cause__:
            raised = raised.__cause__
        raise raised
