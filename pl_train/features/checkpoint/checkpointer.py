"""Decides when to save and when to stop, and keeps the last, the previous and the best checkpoints."""

import math
import re
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from torch.nn.parameter import is_lazy

from pl_train.compat.loop_state import validates_in_lockstep
from pl_train.compat.results import logs_training_epochs
from pl_train.errors import ConfigError, Stopped, TrainingError, suggest
from pl_train.feature import Context, Feature
from pl_train.features.checkpoint import is_saving
from pl_train.features.resume import Resume
from pl_train.hooks import Position, SafePoint, user_hook
from pl_train.runtime import files
from pl_train.runtime.checkpoint_io import cannot_write

LONG_VALIDATION_SECONDS = 5.0
FIRST_LOADER = "/dataloader_idx_0"  # what Lightning adds to a name when there are several


class Checkpointer(Feature, Checkpoint):
    """Saves at safe points, and stops the run there after a signal.

    last.ckpt is written after each validation, before a long one, at the configured intervals, on a signal and at the
    end. The one before it stays as previous.ckpt. The `keep_best` best are step-N.ckpt, and best.ckpt links to the
    first. As a `Checkpoint`, this is last among Lightning's callbacks, and is the `trainer.checkpoint_callback`.
    """

    requires = ("resume",)
    saves = {"keeper": "The `monitor` and `mode`, the value and step of each checkpoint `kept`, and `has_validated`."}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.run_dir, self.stop, self.monitor = context.start.run_dir, context.stop, self.settings.metric
        self.kept: list[dict[str, Any]] = []  # the value and step of each of the best, best first
        self.saved_step: int | None = None
        self._saved_at = time.monotonic()
        self._counted_from = 0
        self._validation_seconds = math.inf
        self._is_validated = self._is_due = self._is_saved = self._has_validated = False
        self._was_finite = False

    def is_enabled(self) -> bool:
        return is_saving(self.context.built["trainer"])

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

    def summary(self) -> dict[str, Any]:
        return {"best": {"metric": self.monitor, "mode": self.settings.mode, **self.kept[0]} if self.kept else None}

    def on_failure(self, error: BaseException) -> None:
        if isinstance(error, Stopped) and self.saved_step is not None:
            how = self.context.command_for("fit") if self.context.command_line else "run.fit()"
            print(f"The last checkpoint was saved at step {self.saved_step:,}. To resume: {how}")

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
        saved = self.context.saved_by_this_run.get("keeper")
        if saved and saved["monitor"] == self.monitor + FIRST_LOADER:
            self.monitor += FIRST_LOADER
        if saved and (saved["monitor"], saved["mode"]) == (self.monitor, self.settings.mode):
            self.kept = [each for each in saved["kept"] if self._file(each).exists()][: self.settings.keep_best]
        elif saved and saved["kept"]:
            print(f"The best checkpoint is chosen again, by the {self.settings.mode} of {self.monitor}.")
        if saved:
            self.saved_step = trainer.global_step
            self._has_validated = saved["has_validated"]
            self._is_saved = True
        if self.kept and trainer.is_global_zero:
            files.link(self._file(self.kept[0]), self.run_dir.best)
        self._saved_at, self._counted_from = time.monotonic(), trainer.global_step
        self._was_finite = _is_finite(pl_module)
        self.stop.defers = not self.find(Resume).saved

    def on_resume(self, trainer: Trainer) -> None:
        self.stop.defers = True  # not before, as a replay can be long and has nothing to save

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validation_began = time.monotonic()

    def on_validation_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        # With the step already saved, a long validation need not be waited for.
        can_leave = self._is_saved and self.saved_step == trainer.global_step and trainer.state.fn == "fit"
        if can_leave and (self.ranks.size == 1 or validates_in_lockstep(trainer)):
            self._stop_if_asked(self.ranks.all_reduce_max(self.stop.number)[0])

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._is_validated = self._has_validated = True
            self._validation_seconds = time.monotonic() - self._validation_began

    def on_safe_point(self, trainer: Trainer, point: SafePoint) -> None:
        self._is_saved = False
        is_scored = self._is_validated or (point.ends_epoch and not trainer.enable_validation)
        if point.position is None and not is_scored and not point.ends_epoch:
            return
        self._is_due |= self._is_validated or point.ends_run
        self._is_validated = False
        has_new_best = is_scored and self._save_if_best(trainer, point)
        is_unmonitored = (is_scored or point.ends_run) and self._lacks_monitor(trainer, point)
        if point.position is not None:
            wants_save = self._is_due or has_new_best or is_unmonitored or self._is_time(trainer, point)
            number, wants = self.ranks.all_reduce_max(self.stop.number, wants_save)
            if wants or number:
                self._save_last(trainer, point.position)
            self._stop_if_asked(0 if point.ends_run else number)
        elif point.ends_epoch and has_new_best and trainer.is_global_zero:
            self._link_best()
        if is_unmonitored:
            logged = list(trainer.callback_metrics)
            raise ConfigError(
                f"checkpoint.monitor: '{self.monitor}' is never logged.{suggest(self.monitor, logged)}\n"
                f"Logged so far: {', '.join(logged) or 'nothing'}."
            )

    def _stop_if_asked(self, number: int) -> None:
        if number:
            raise Stopped(number)

    def _is_time(self, trainer: Trainer, point: SafePoint) -> bool:
        steps, minutes = self.settings.every_steps, self.settings.every_minutes
        if point.position == "validation":
            return self._validation_seconds > LONG_VALIDATION_SECONDS
        if steps and trainer.global_step // steps > self._counted_from // steps:
            return True
        return minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes

    def _lacks_monitor(self, trainer: Trainer, point: SafePoint) -> bool:
        if self.settings.monitor is None or self.ranks.any(self.monitor in trainer.callback_metrics):
            return False
        if not point.ends_epoch:
            may_come = logs_training_epochs(trainer) or user_hook(trainer, "on_train_epoch_end")
            return self._has_validated and not may_come
        return self._has_validated or not trainer.enable_validation

    def _save_if_best(self, trainer: Trainer, point: SafePoint) -> bool:
        """Save the current weights among the best, if they belong there."""
        if self.monitor not in trainer.callback_metrics and self.monitor + FIRST_LOADER in trainer.callback_metrics:
            self.monitor += FIRST_LOADER
            print(f"The best checkpoint is chosen on the first of the validation loaders, by {self.monitor}.")
        logged = trainer.callback_metrics.get(self.monitor)
        value = self.ranks.all_gather(math.nan if logged is None else float(logged))[0]
        candidate = {"value": value, "step": trainer.global_step}
        sign = 1 if self.settings.mode == "min" else -1
        rivals = [each for each in self.kept if each["step"] != trainer.global_step]
        ranked = sorted([*rivals, candidate], key=lambda each: sign * each["value"])[: self.settings.keep_best]
        if not math.isfinite(value) or candidate not in ranked:
            return False
        self.kept = ranked
        self._save(trainer, self._file(candidate), point.position)
        return True

    def _save_last(self, trainer: Trainer, position: Position) -> None:
        if self._was_finite and self.ranks.any(not _is_finite(trainer.lightning_module)):
            raise TrainingError(
                f"The weights are no longer finite at step {trainer.global_step}, so they were not saved. "
                "The last good checkpoint is intact. Try a lower learning rate."
            )
        fresh = self.run_dir.checkpoints / "next.ckpt"
        self._save(trainer, fresh, position)
        if trainer.is_global_zero:
            try:
                if self.run_dir.last.exists():
                    files.link(self.run_dir.last, self.run_dir.previous)
                files.rename(fresh, self.run_dir.last)
                self._link_best()
            except OSError as error:
                raise cannot_write(self.run_dir.last, error) from None
        self.ranks.barrier()  # no rank leaves before the files have their names
        self._saved_at, self._is_due, self._is_saved = time.monotonic(), False, True
        self.saved_step = self._counted_from = trainer.global_step

    def _save(self, trainer: Trainer, path: Path, position: Position | None) -> None:
        if trainer.is_global_zero and path.is_dir():
            files.remove(path)
        with self.find(Resume).saving_at(position):
            trainer.save_checkpoint(path, weights_only=False)

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        best = {"monitor": self.monitor, "mode": self.settings.mode, "kept": self.kept}
        return {"keeper": best | {"has_validated": self._has_validated}}

    def _file(self, entry: dict[str, Any]) -> Path:
        return self.run_dir.checkpoints / f"step-{entry['step']}.ckpt"

    def _link_best(self) -> None:
        """Update best.ckpt, and remove the checkpoints that are no longer kept. last.ckpt must list the new ones."""
        if not self.kept:
            return
        files.link(self._file(self.kept[0]), self.run_dir.best)
        wanted = {self._file(each) for each in self.kept}
        for path in self.run_dir.checkpoints.iterdir():
            if re.fullmatch(r"step-\d+\.ckpt(\.partial)?", path.name) and path not in wanted:
                files.remove(path)


def _is_finite(module: LightningModule) -> bool:
    trained = [each for each in module.parameters() if each.requires_grad and not is_lazy(each) and each.numel()]
    return not trained or bool(torch.nn.utils.get_total_norm(trained, norm_type=math.inf).isfinite())
