"""Decides when to save and when to stop, and keeps the last, the previous and the best checkpoints."""

import math
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from torch.nn.parameter import is_lazy

from pl_train.checkpoint import storage
from pl_train.checkpoint.resume import Resume
from pl_train.checkpoint.signals import StopRequest
from pl_train.distributed.team import Team
from pl_train.errors import ConfigError, Stopped, TrainingError, suggest
from pl_train.internals.hooks import Hooks, Position, Rest, users_hook
from pl_train.internals.results import logs_training_epochs
from pl_train.rundir import RunDir

LONG_VALIDATION_SECONDS = 5.0
FIRST_LOADER = "/dataloader_idx_0"  # what Lightning adds to a name when there are several


@dataclass
class CheckpointSettings:
    """What is saved, and when. A run also saves after each validation, on a signal and at its end.

    Args:
        every_steps: Save after this many optimizer steps.
        every_minutes: Save when this long has passed since the last save.
        monitor: The logged metric that picks best.ckpt. By default val_loss, if it is logged.
        mode: Whether the lowest or the highest value of `monitor` is best.
        keep_best: How many of the best checkpoints to keep.
        trainable_only: Leave frozen weights out of checkpoints.
        replay: False resumes an iterable data set at once, without loading its consumed batches again. Not exact.
    """

    every_steps: int | None = None
    every_minutes: float | None = 10.0
    monitor: str | None = None
    mode: Literal["min", "max"] = "min"
    keep_best: int = 1
    trainable_only: bool = False
    replay: bool = True

    def __post_init__(self) -> None:
        for name in ("every_steps", "every_minutes"):
            if (value := getattr(self, name)) is not None and value <= 0:
                raise ConfigError(f"checkpoint.{name} must be above 0, or null for never.")
        if self.keep_best < 0:
            raise ConfigError("checkpoint.keep_best cannot be negative.")


class Keeper(Hooks, Checkpoint):
    def __init__(
        self, settings: CheckpointSettings, run_dir: RunDir, resume: Resume, team: Team, stop: StopRequest
    ) -> None:
        self.settings, self.run_dir, self.resume, self.team, self.stop = settings, run_dir, resume, team, stop
        self.monitor = settings.monitor or "val_loss"
        self.kept: list[dict[str, Any]] = []  # the value and step of each of the best, best first
        self.saved_step: int | None = None
        self._saved_at = time.monotonic()
        self._counted_from = 0
        self._validation_seconds = math.inf
        self._is_validated = self._is_due = self._is_saved = self._has_validated = False
        self._saving_at: Position | None = None
        self._was_finite = False

    # What Lightning and users' code read from `trainer.checkpoint_callback`.

    @property
    def best_model_path(self) -> str:
        return str(self.run_dir.trained_weights() or "")

    @property
    def best_model_score(self) -> torch.Tensor | None:
        return torch.tensor(self.kept[0]["value"]) if self.kept else None

    @property
    def last_model_path(self) -> str:
        return str(self.run_dir.last)

    @property
    def dirpath(self) -> str:
        return str(self.run_dir.checkpoints)

    @property
    def best(self) -> dict[str, Any] | None:
        return {"metric": self.monitor, "mode": self.settings.mode, **self.kept[0]} if self.kept else None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for other in trainer.checkpoint_callbacks:
            folder = other is not self and getattr(other, "dirpath", None)
            takes_our_names = getattr(other, "save_last", None) or getattr(other, "filename", None) in ("last", "best")
            if folder and takes_our_names and Path(folder).resolve() == self.run_dir.checkpoints.resolve():
                raise ConfigError(
                    f"Your {type(other).__name__} would overwrite the run's own last.ckpt or best.ckpt in {folder}. "
                    "Give it another dirpath."
                )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        saved = self.resume.own.get("keeper")
        if saved and saved["monitor"] == self.monitor + FIRST_LOADER:
            self.monitor += FIRST_LOADER
        if saved and (saved["monitor"], saved["mode"]) == (self.monitor, self.settings.mode):
            self.kept = [each for each in saved["kept"] if self._file(each).exists()][: self.settings.keep_best]
        elif saved and saved["kept"]:
            print(f"The best checkpoint is chosen anew, by the {self.settings.mode} of {self.monitor}.")
        if saved:
            self.saved_step = trainer.global_step
            self._has_validated = saved["has_validated"]
            self._is_saved = True
        if self.kept and trainer.is_global_zero:
            storage.link(self._file(self.kept[0]), self.run_dir.best)
        self._saved_at, self._counted_from = time.monotonic(), trainer.global_step
        self._was_finite = _is_finite(pl_module)
        self.stop.defers = not self.resume.saved

    def on_reentry(self, trainer: Trainer) -> None:
        self.stop.defers = True  # not before, as a replay can be long and has nothing to save

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validation_began = time.monotonic()

    def on_validation_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        # With the step already saved, a long validation need not be waited for.
        can_leave = self._is_saved and self.saved_step == trainer.global_step and trainer.state.fn == "fit"
        if can_leave and (self.team.size == 1 or self.team.in_step):
            self._stop_if_asked(self.team.largest(self.stop.number)[0])

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._is_validated = self._has_validated = True
            self._validation_seconds = time.monotonic() - self._validation_began

    def on_rest(self, trainer: Trainer, rest: Rest) -> None:
        self._is_saved = False
        is_judged = self._is_validated or (rest.ends_epoch and not trainer.enable_validation)
        if rest.position is None and not is_judged and not rest.ends_epoch:
            return
        self._is_due |= self._is_validated or rest.ends_run
        self._is_validated = False
        has_new_best = is_judged and self._judge(trainer, rest)
        is_unmonitored = (is_judged or rest.ends_run) and self._lacks_monitor(trainer, rest)
        if rest.position is not None:
            wants_save = self._is_due or has_new_best or is_unmonitored or self._is_time(trainer, rest)
            number, wants = self.team.largest(self.stop.number, wants_save)
            if wants or number:
                self._save_last(trainer, rest.position)
            self._stop_if_asked(0 if rest.ends_run else number)
        elif rest.ends_epoch and has_new_best and trainer.is_global_zero:
            self._publish()
        if is_unmonitored:
            logged = list(trainer.callback_metrics)
            raise ConfigError(
                f"checkpoint.monitor: '{self.monitor}' is never logged.{suggest(self.monitor, logged)}\n"
                f"Logged so far: {', '.join(logged) or 'nothing'}."
            )

    def _stop_if_asked(self, number: int) -> None:
        if number:
            raise Stopped(number)

    def _is_time(self, trainer: Trainer, rest: Rest) -> bool:
        steps, minutes = self.settings.every_steps, self.settings.every_minutes
        if rest.position == "validation":
            return self._validation_seconds > LONG_VALIDATION_SECONDS
        if steps and trainer.global_step // steps > self._counted_from // steps:
            return True
        return minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes

    def _lacks_monitor(self, trainer: Trainer, rest: Rest) -> bool:
        if self.settings.monitor is None or self.team.largest(self.monitor in trainer.callback_metrics)[0]:
            return False
        if not rest.ends_epoch:
            may_come = logs_training_epochs(trainer) or users_hook(trainer, "on_train_epoch_end")
            return self._has_validated and not may_come
        return self._has_validated or not trainer.enable_validation

    def _judge(self, trainer: Trainer, rest: Rest) -> bool:
        """Save the present weights among the best, if they belong there."""
        if self.monitor not in trainer.callback_metrics and self.monitor + FIRST_LOADER in trainer.callback_metrics:
            self.monitor += FIRST_LOADER
            print(f"The best checkpoint is chosen on the first of the validation loaders, by {self.monitor}.")
        logged = trainer.callback_metrics.get(self.monitor)
        value = self.team.all_gather(math.nan if logged is None else float(logged))[0]
        candidate = {"value": value, "step": trainer.global_step}
        sign = 1 if self.settings.mode == "min" else -1
        rivals = [each for each in self.kept if each["step"] != trainer.global_step]
        ranked = sorted([*rivals, candidate], key=lambda each: sign * each["value"])[: self.settings.keep_best]
        if not math.isfinite(value) or candidate not in ranked:
            return False
        self.kept = ranked
        self._save(trainer, self._file(candidate), rest.position)
        return True

    def _save_last(self, trainer: Trainer, position: Position) -> None:
        if self._was_finite and self.team.largest(not _is_finite(trainer.lightning_module))[0]:
            raise TrainingError(
                f"The weights are no longer finite at step {trainer.global_step}, so they were not saved. "
                "The last good checkpoint is intact. Try a lower learning rate."
            )
        fresh = self.run_dir.checkpoints / "next.ckpt"
        self._save(trainer, fresh, position)
        if trainer.is_global_zero:
            try:
                if self.run_dir.last.exists():
                    storage.link(self.run_dir.last, self.run_dir.previous)
                storage.rename(fresh, self.run_dir.last)
                self._publish()
            except OSError as error:
                raise storage.cannot_write(self.run_dir.last, error) from None
        self.team.largest(0)  # no rank leaves before the files have their names
        self._saved_at, self._is_due, self._is_saved = time.monotonic(), False, True
        self.saved_step = self._counted_from = trainer.global_step

    def _save(self, trainer: Trainer, path: Path, position: Position | None) -> None:
        if trainer.is_global_zero and path.is_dir():
            storage.remove(path)
        self._saving_at = position
        try:
            trainer.save_checkpoint(path, weights_only=False)
        finally:
            self._saving_at = None

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        keeper = {"monitor": self.monitor, "mode": self.settings.mode, "kept": self.kept}
        checkpoint.setdefault(storage.KEY, {}).update(
            self.resume.state(trainer, self._saving_at), keeper=keeper | {"has_validated": self._has_validated}
        )

    def _file(self, entry: dict[str, Any]) -> Path:
        return self.run_dir.checkpoints / f"step-{entry['step']}.ckpt"

    def _publish(self) -> None:
        """Only now that last.ckpt lists the new best may the old one go."""
        if not self.kept:
            return
        storage.link(self._file(self.kept[0]), self.run_dir.best)
        wanted = {self._file(each) for each in self.kept}
        for path in self.run_dir.checkpoints.iterdir():
            if re.fullmatch(r"step-\d+\.ckpt(\.partial)?", path.name) and path not in wanted:
                storage.remove(path)


def _is_finite(module: LightningModule) -> bool:
    trained = [
        parameter
        for parameter in module.parameters()
        if parameter.requires_grad and not is_lazy(parameter) and parameter.numel()
    ]
    return not trained or bool(torch.nn.utils.get_total_norm(trained, norm_type=math.inf).isfinite())
