"""The Trainer's arguments: the config's own, with our launcher, loggers and display in the place of the defaults."""

from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, ParallelStrategy, Strategy, StrategyRegistry
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from pl_train.checkpoint.storage import SafeCheckpointIO
from pl_train.config.checked import Config
from pl_train.distributed.ranks import Layout, Running
from pl_train.distributed.team import Team
from pl_train.distributed.zero import zero_strategy
from pl_train.errors import ConfigError, suggest
from pl_train.internals.hooks import Hooks
from pl_train.internals.reentry import without_workers
from pl_train.internals.trainer import Trainer, backend_of, own_timeout, without_launcher

DEBUG_BATCHES = 3


def as_list(value: Any) -> list[Any]:
    return (
        [] if value is None or isinstance(value, bool) else list(value) if isinstance(value, list | tuple) else [value]
    )


def has_own_bar(arguments: dict[str, Any]) -> bool:
    return any(isinstance(each, ProgressBar) for each in as_list(arguments["callbacks"]))


def has_own_checkpoints(arguments: dict[str, Any]) -> bool:
    return any(isinstance(each, Checkpoint) for each in as_list(arguments["callbacks"]))


def users_loggers(
    arguments: dict[str, Any], folder: Path, is_fit: bool, allows_wandb: bool, has_wandb: bool
) -> list[Logger]:
    choice = arguments["logger"]
    if choice in (None, True) and not has_wandb and (find_spec("tensorboard") or find_spec("tensorboardX")):
        return [TensorBoardLogger(folder, version=0)]  # Lightning's default, whose writer a module may use
    # A CSVLogger that starts deletes the file that training has written.
    unwanted = (*(() if allows_wandb else [WandbLogger]), *(() if is_fit else [CSVLogger]))
    return [each for each in as_list(choice) if not isinstance(each, unwanted)]


def debug_limits(arguments: dict[str, Any]) -> dict[str, Any]:
    limits = {f"limit_{stage}_batches": DEBUG_BATCHES for stage in ("train", "val", "test", "predict")}
    limits = {name: count for name, count in limits.items() if arguments[name] != 0}
    length = {"max_epochs": 1, "max_steps": -1, "min_epochs": None, "min_steps": None, "max_time": None}
    checks = {
        "val_check_interval": 1.0,
        "check_val_every_n_epoch": 1,
        "num_sanity_val_steps": 0,
        "log_every_n_steps": 1,
    }
    return limits | length | checks | {"overfit_batches": 0.0}


class NoWorkers(Hooks):
    """Loads in the main process, where a debugger can follow."""

    def choose_loader(self, loader: Any) -> Any:
        return without_workers(loader)


def choose_strategy(config: Config, choice: Any, layout: Layout, with_zero: bool, save_zero_to: Path | None) -> Any:
    timeout = timedelta(minutes=config.settings.distributed.timeout_minutes)
    if config.settings.zero and with_zero:
        return without_launcher(zero_strategy(config.settings.zero, config.values["trainer"], save_zero_to, timeout))
    if choice == "auto":
        return without_launcher(DDPStrategy()) if layout.size > 1 else choice
    if not isinstance(choice, Strategy):
        if choice not in StrategyRegistry:
            raise ConfigError(f"trainer.strategy: unknown '{choice}'.{suggest(choice, StrategyRegistry)}")
        if choice.startswith("deepspeed"):
            raise ConfigError(f"trainer.strategy: in place of {choice}, set `zero: {{stage: 2}}`.")
        choice = StrategyRegistry.get(choice)
    return without_launcher(choice)


def make_trainer(config: Config, arguments: dict[str, Any], layout: Layout, callbacks: list[Callback]) -> Trainer:
    plugins = [each for each in as_list(arguments["plugins"]) if not isinstance(each, ClusterEnvironment)]
    ours = {
        "callbacks": [*as_list(arguments["callbacks"]), *callbacks],
        "plugins": [*plugins, Running(layout)],
        "devices": layout.devices,
        "num_nodes": layout.nodes,
        "enable_progress_bar": has_own_bar(arguments),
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
        raise ConfigError(
            "trainer.plugins: AsyncCheckpointIO returns before the file is written, which is not safe here."
        )
    return trainer


def process_group(trainer: Trainer, team: Team) -> AbstractContextManager[None]:
    strategy = trainer.strategy
    if not isinstance(strategy, ParallelStrategy):
        return nullcontext()
    team.timeout = own_timeout(strategy) or team.timeout
    return team.process_group(backend_of(strategy), strategy.root_device)
