"""`run`: The run's directory and name; debug and quiet modes."""

import json
import re
import warnings
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from pl_train.compat.loaders import without_workers
from pl_train.compat.strategies import saves_folders
from pl_train.errors import ConfigError
from pl_train.feature import STAGES, Config, Feature, Section, Start
from pl_train.hooks import SafePoint
from pl_train.runtime import checkpoint_io, inputs
from pl_train.runtime.attempts import attempts_of
from pl_train.runtime.isolation import FEW_WORKERS
from pl_train.runtime.remote.places import fetch_for, locate_run
from pl_train.runtime.remote.urls import relocated

DEBUG_BATCHES = 3


@dataclass
class Settings(Section):
    """The run and its directory.

    Args:
        dir: The run directory, or its URL. With it, the same command starts, resumes or says that the run is finished.
        name: Without `dir`, the run goes in runs/<name>/<timestamp>. By default, the config file's name.
        tags: Labels for the run, also passed to wandb.
        debug: Run a few batches of each stage, with no workers and no wandb. Never touches a real run.
        quiet: Write to train.log only, not to the terminal.
        accept_changes: Resume although the config has changed in a way that alters training.
        save_source: Keep a copy of your imported source files, and the packages' versions, under source/.
        use_saved_source: Run that copy in place of your files. Only a flag can set this.
    """

    dir: str | None = None
    name: str | None = None
    tags: list[str] = field(default_factory=list)
    debug: bool = False
    quiet: bool = False
    accept_changes: bool = False
    save_source: bool = True
    use_saved_source: bool = False

    free_on_resume, one_time, paths = ("*",), ("accept_changes", "use_saved_source"), ("dir",)
    in_dry_run = {"dir": None, "debug": False, "quiet": True, "save_source": False}

    def check_start(self, config: Config, command: str, start: Start) -> None:
        """Name the files that have changed since the checkpoint was trained."""
        run_dir = start.checkpoints_run
        if command == "fit" and run_dir and start.is_named and run_dir.path.resolve() != start.run_dir.path.resolve():
            texts = json.dumps([config.values.get(key) for key in ("model", "data", "trainer", *config.project_keys)])
            if shared := re.findall(rf'"({re.escape(run_dir.name)}/[^"]*)"', texts):
                start.messages.append(f"The config has {shared[0]}, so what is written there goes into the parent.")
        if run_dir and start.ckpt_path and not (start.is_finished or start.is_replayed):
            saved = checkpoint_io.entries(checkpoint_io.peek(start.ckpt_path, config.settings.trusted))
            number = saved.get("attempt") if saved.get("run_id") == run_dir.read_summary().get("id") else None
            for attempt in (each for each in attempts_of(run_dir) if each["number"] == number):
                start.messages += inputs.describe_changes(run_dir, attempt)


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
        warnings.filterwarnings("ignore", FEW_WORKERS)
        self.lines["debug"] = f"{DEBUG_BATCHES} batches of each stage, no workers, no wandb"

    def choose_loader(self, loader: Any) -> Any:
        return without_workers(loader)


class ObjectStorage(Feature):
    """Stops training when another process has taken the run, and gives the other nodes its last files."""

    def is_enabled(self) -> bool:
        return bool(self.context.start.run_dir.url)

    def describe(self) -> dict[str, str]:
        return {"local copy": str(self.context.start.run_dir.path)}

    def on_checkpoint_read(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        if "callbacks" in checkpoint:  # a ModelCheckpoint forgets its ranking if its folder has another path
            checkpoint["callbacks"] = _relocated(checkpoint["callbacks"])

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if saves_folders(trainer.strategy):
            raise ConfigError("run.dir is a URL, which takes whole checkpoints, but trainer.strategy saves shards.")

    def on_safe_point(self, trainer: Trainer, point: SafePoint) -> None:
        if uploader := self.context.start.uploader:
            uploader.check()

    def on_training_ending(self, trainer: Trainer) -> None:
        if self.ranks.layout.nodes > 1:  # whose hooks may go on to load the best checkpoint
            if uploader := self.context.start.uploader:
                uploader.flush()
            self.ranks.barrier()
            fetch_for("fit", locate_run(self.context.start.run_dir.name, "run.dir"))

    on_training_ended = on_training_ending  # for final.ckpt


def _relocated(value: Any) -> Any:
    if type(value) is dict:
        return {_relocated(key): _relocated(each) for key, each in value.items()}
    return relocated(value) if type(value) is str else value
