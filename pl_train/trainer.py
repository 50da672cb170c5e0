"""Builds the Trainer from the config's arguments, for ranks that are already running."""

from typing import Any

from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.plugins.environments import ClusterEnvironment, LightningEnvironment
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, Strategy, StrategyRegistry
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from pl_train.compat.trainer import Trainer, without_launcher
from pl_train.errors import ConfigError, suggest
from pl_train.feature import Context
from pl_train.runtime.checkpoint_io import SafeCheckpointIO
from pl_train.runtime.layout import Layout
from pl_train.runtime.yaml_files import as_list

# The arguments of a Trainer that only loads the model.
CPU_ONLY = dict.fromkeys(("callbacks", "plugins", "precision"))
CPU_ONLY |= {"strategy": "auto", "accelerator": "cpu", "logger": False, "sync_batchnorm": False}


class _Environment(LightningEnvironment):
    """Reads the variables that `RankGroup.set_environment` has set."""

    def teardown(self) -> None:
        """Keep WORLD_SIZE, which the user's last hooks may read."""


def make_trainer(context: Context, arguments: dict[str, Any]) -> Trainer:
    config, command, layout = context.config, context.command, context.ranks.layout

    def has_callback(kind: type) -> bool:
        return any(isinstance(each, kind) for each in arguments["callbacks"])

    plugins = [each for each in as_list(arguments["plugins"]) if not isinstance(each, ClusterEnvironment)]
    ours = {
        "strategy": _strategy(arguments["strategy"], layout),
        "plugins": [*plugins, _Environment()],
        "devices": layout.devices,
        "num_nodes": layout.nodes,
        "enable_checkpointing": arguments["enable_checkpointing"] if command == "fit" else has_callback(Checkpoint),
        "enable_progress_bar": has_callback(ProgressBar),
        "enable_model_summary": bool(arguments["enable_model_summary"]),
        "enable_autolog_hparams": False,
    }
    try:
        trainer = Trainer(**arguments | ours)
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise ConfigError(f"trainer: {error}") from None
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = SafeCheckpointIO(config.secrets, config.settings.trusted)
    elif "Async" in type(trainer.strategy.checkpoint_io).__name__:
        raise ConfigError("trainer.plugins: AsyncCheckpointIO is unsafe here: it returns before the file is written.")
    return trainer


def _strategy(choice: Any, layout: Layout) -> Any:
    if choice == "auto":
        return without_launcher(DDPStrategy()) if layout.size > 1 else choice
    if not isinstance(choice, Strategy):
        if choice not in StrategyRegistry:
            raise ConfigError(f"trainer.strategy: unknown '{choice}'.{suggest(choice, StrategyRegistry)}")
        if choice.startswith("deepspeed"):
            raise ConfigError(f"trainer.strategy: in place of {choice}, set `zero: {{stage: 2}}`.")
        choice = StrategyRegistry.get(choice)
    return without_launcher(choice)
