"""`run`: The run's directory and name; debug and quiet modes."""

from dataclasses import dataclass, field
from typing import Any

from pl_train.compat.loaders import without_workers
from pl_train.feature import STAGES, Feature, Section

DEBUG_BATCHES = 3


@dataclass
class Settings(Section):
    """The run and its directory.

    Args:
        dir: The run directory. With it, the same command starts, resumes or says that the run is finished.
        name: Without `dir`, the run goes in runs/<name>/<timestamp>. By default, the config file's name.
        tags: Labels for the run, also passed to wandb.
        debug: Run a few batches of each stage, with no workers and no wandb. Never touches a real run.
        quiet: Write to train.log only, not to the terminal.
        accept_changes: Resume although the config has changed in a way that alters training.
    """

    dir: str | None = None
    name: str | None = None
    tags: list[str] = field(default_factory=list)
    debug: bool = False
    quiet: bool = False
    accept_changes: bool = False

    free_on_resume, one_time, paths = ("*",), ("accept_changes",), ("dir",)
    in_dry_run = {"dir": None, "debug": False, "quiet": True}


def debug_limits(arguments: dict[str, Any]) -> dict[str, Any]:
    """The Trainer's arguments for one epoch of a few batches. A stage that is off stays off."""
    limits = [f"limit_{stage}_batches" for stage in ("train", "val", "test", "predict")]
    changed: dict[str, Any] = {name: DEBUG_BATCHES for name in limits if arguments[name] != 0}
    changed |= {"max_epochs": 1, "max_steps": -1, "min_epochs": None, "min_steps": None, "max_time": None}
    changed |= {"val_check_interval": 1.0, "check_val_every_n_epoch": 1, "num_sanity_val_steps": 0}
    return changed | {"log_every_n_steps": 1, "overfit_batches": 0.0}


class Debug(Feature):
    """Shortens the run, and loads data in the main process, where a debugger can follow."""

    commands = STAGES

    def is_enabled(self) -> bool:
        return self.settings.debug

    def before_trainer(self, arguments: dict[str, Any]) -> None:
        arguments |= debug_limits(arguments)
        self.lines["debug"] = f"{DEBUG_BATCHES} batches of each stage, no workers, no wandb"

    def choose_loader(self, loader: Any) -> Any:
        return without_workers(loader)
