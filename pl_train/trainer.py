"""Builds the Trainer from the config's arguments, for ranks that are already running."""

import shlex
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.plugins.environments import ClusterEnvironment, LightningEnvironment
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, Strategy, StrategyRegistry
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from pl_train.compat.strategies import without_launcher
from pl_train.compat.trainer import Trainer
from pl_train.errors import ConfigError, suggest
from pl_train.feature import Context
from pl_train.runtime.checkpoint_io import SafeCheckpointIO
from pl_train.runtime.layout import Layout, find_layout
from pl_train.runtime.yaml_files import as_list

# The arguments of a Trainer that only loads the model.
CPU_ONLY = dict.fromkeys(("callbacks", "plugins", "precision"))
CPU_ONLY |= {"strategy": "auto", "accelerator": "cpu", "logger": False, "sync_batchnorm": False}


class _Environment(LightningEnvironment):
    """Reads the variables that `RankGroup.set_environment` has set."""

    def teardown(self) -> None:
        """Keep WORLD_SIZE, which the user's last hooks may read."""


def check_layout(context: Context, arguments: dict[str, Any]) -> None:
    """Refuse other devices than the config's, which the project's code has put in after the ranks were started."""
    values, layout = context.config.values["trainer"], context.ranks.layout
    names = [name for name in ("accelerator", "devices", "num_nodes") if arguments[name] != values[name]]
    if not names:
        return
    wanted = find_layout(arguments, sees_launcher=layout.launcher is not None)
    if (wanted.per_node, wanted.nodes, wanted.is_cpu) != (layout.per_node, layout.nodes, layout.is_cpu):
        flags = " ".join(f"--trainer.{name} {shlex.quote(str(arguments[name]))}" for name in names)
        raise ConfigError(
            f"cli: {context.config.settings.cli} changes the Trainer's {' and '.join(names)} in code, after pl-train "
            f"has started its ranks. Put the same in the config, or add `{flags}`."
        )
    context.ranks.layout = replace(layout, devices=wanted.devices)


def make_trainer(context: Context, arguments: dict[str, Any], construct: Callable[..., Trainer]) -> Trainer:
    config, layout = context.config, context.ranks.layout

    def has_callback(kind: type) -> bool:
        return any(isinstance(each, kind) for each in arguments["callbacks"])

    plugins = [each for each in as_list(arguments["plugins"]) if not isinstance(each, ClusterEnvironment)]
    # Lightning's default ModelCheckpoint is added only for a project, which may count on its files.
    saves = arguments["enable_checkpointing"] if has_callback(Checkpoint) or config.settings.cli else False
    ours = {
        "strategy": _strategy(arguments["strategy"], layout),
        "plugins": [*plugins, _Environment()],
        "devices": layout.devices,
        "num_nodes": layout.nodes,
        "enable_checkpointing": saves,
        "enable_progress_bar": has_callback(ProgressBar),
        "enable_model_summary": bool(arguments["enable_model_summary"]),
        "enable_autolog_hparams": False,
    }
    try:
        trainer = construct(**arguments | ours)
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
