"""Decides when to save and when to stop, and keeps the last, the previous and the best checkpoints."""

import math
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.nn.parameter import is_lazy

from pl_train.compat.loop_state import next_step, validates_in_lockstep
from pl_train.compat.patching import replaced
from pl_train.compat.results import logs_training_epochs
from pl_train.errors import ConfigError, Diverged, Stopped, TrainingError, suggest
from pl_train.feature import Context, Feature
from pl_train.features.checkpoint import is_saving
from pl_train.features.checkpoint.best import BestCheckpoints, Entry
from pl_train.features.checkpoint.fresh_metrics import FreshMetrics
from pl_train.features.checkpoint.monitor import Monitor
from pl_train.features.checkpoint.saver import Saver
from pl_train.features.checkpoint.scored_weights import ScoredWeights
from pl_train.features.guard import Guard
from pl_train.features.resume import Resume
from pl_train.hooks import Position, SafePoint, user_hook
from pl_train.runtime import files
from pl_train.runtime.checkpoint_io import peek, step_of
from pl_train.runtime.remote.urls import shown
from pl_train.runtime.run_dir import RunDir, step_of_best
from pl_train.runtime.tensors import fingerprints

LONG_VALIDATION_SECONDS = 5.0
SECONDS_BETWEEN_STOP_CHECKS, MOST_BATCHES_BETWEEN_STOP_CHECKS = 0.2, 64  # in a validation on several ranks


class Checkpointer(Feature):
    """Saves at safe points, and stops the run there after a signal.

    last.ckpt is written after each validation, before a long one, at the configured intervals, on a signal and at the
    end. The latest before it from which training went on with a finite step stays as previous.ckpt. The `keep_best`
    best are step-N.ckpt, and best.ckpt links to the first, or is the final weights if they are better still. Every
    `keep_every` steps, one stays as history-N.ckpt.
    """

    before = {"EqualWeights": "it fails the run, once the save is made", "ObjectStorage": "it uploads the files"}
    requires = ("guard", "resume")
    saves = {
        "keeper": "The `monitor` and `mode`, the value, step and metrics of each checkpoint `kept`, `has_validated`, "
        "whether the monitor `is_from_validation`, and the metrics that are `new` since the last score."
    }

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.run_dir, self.stop = context.start.run_dir, context.stop
        self.best = BestCheckpoints(self.run_dir, self.settings.keep_best, has_files=self.ranks.rank == 0)
        self._absolute = RunDir(self.run_dir.path.absolute())  # a hook may change directory while a save is written
        self.saver = Saver(self.ranks, self.settings.background)
        self._last_weights: dict[str, int] | None = None  # those in last.ckpt, if it is the run's end
        self._swapped: list[str] | None = None  # in a save of the scored weights, those that are not training's
        self._fresh = FreshMetrics()
        self._is_training = False
        self.saved_step: int | None = None  # as `global_step` counts
        self._saved_before = self._kept_step = context.start_step
        self._saved_at = time.monotonic()
        self._counted_from = 0
        self._validation_seconds = math.inf
        self._is_validated = self._is_due = self._is_saved = self._has_validated = False
        self._was_finite = self._wrote_last = False

    def is_enabled(self) -> bool:
        return is_saving(self.context.built["trainer"]) and not self.context.replay

    @property
    def monitor(self) -> Monitor:
        return self.find(Monitor)

    def summary(self) -> dict[str, Any]:
        metric, mode = self.best.ranked_by or ("", "")
        best = dict(self.best.first or {})
        return {
            "metrics_at_best": best.pop("metrics", {}),
            "best": {"metric": metric, "mode": mode, **best} if best else None,
        }

    def describe_result(self) -> dict[str, str]:
        ends_in_trouble = self.find(Guard).tally.in_a_row > 1
        return {"advice": f"The last steps were all skipped. {self._last_good()}"} if ends_in_trouble else {}

    def _last_good(self) -> str:
        went_on = self.find(Guard).tally.went_on
        path = self.run_dir.last if went_on and self.saved_step is not None else self.run_dir.previous
        if not path.exists():
            return "There is no checkpoint from before the trouble."
        step = step_of(peek(path, self.context.config.settings.trusted))
        best = f" {shown(self.run_dir.best)} is of step {step_of_best(self.best.first):,}." if self.best.first else ""
        return f"The last checkpoint from before the trouble is {shown(path)}, of step {step:,}.{best}"

    def on_failure(self, error: BaseException) -> None:
        try:
            self.saver.wait()
        except (TrainingError, RuntimeError) as failed:  # the latter if rank 0 has died
            if failed is not error and isinstance(failed, TrainingError):
                print(failed)
            return
        finally:
            self.saver.release()
        if isinstance(error, Diverged):
            with suppress(ConfigError):
                error.args = (f"{error}\n{self._last_good()}",)
        if isinstance(error, Stopped) and self.saved_step is not None:
            how = self.context.command_for("fit") if self.context.command_line else "run.fit()"
            print(f"The last checkpoint was saved at step {self._saved_before:,}. To resume: {how}")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for other in trainer.checkpoint_callbacks:
            folder = getattr(other, "dirpath", None)
            takes_our_names = getattr(other, "save_last", None) or getattr(other, "filename", None) in ("last", "best")
            if folder and takes_our_names and Path(folder).resolve() == self.run_dir.checkpoints.resolve():
                raise ConfigError(
                    f"Your {type(other).__name__} would overwrite the run's own last.ckpt or best.ckpt in {folder}. "
                    "Give it another dirpath."
                )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        saved, self._is_training = self.context.saved_by_this_run.get("keeper"), True
        if saved:
            self.best.restore(saved)
            self._fresh.is_from_validation = saved.get("is_from_validation", False)
            self.saved_step, self._has_validated = trainer.global_step, saved["has_validated"]
            self._is_saved, self._last_weights = True, fingerprints(pl_module)
        self.find(ScoredWeights).watch(trainer, self._may_be_best)
        self._saved_at, self._counted_from = time.monotonic(), trainer.global_step
        if self.context.saved_by_this_run.get("position") == "validation":
            self._kept_step = -1  # the state before the next step is yet to come
        self._was_finite = _is_finite(pl_module)
        self.stop.defers = not self.find(Resume).saved

    def on_resume(self, trainer: Trainer) -> None:
        self.stop.defers = True  # not before, as a replay can be long and has nothing to save
        new = self.context.saved.get("keeper", {}).get("new", ())
        self._fresh.scored({name: each for name, each in trainer.callback_metrics.items() if name not in new})

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validation_began = time.monotonic()
        self._fresh.validation_started(trainer.callback_metrics)
        self._batches_validated, self._next_stop_check = 0, 1

    def on_batch_evaluated(self, trainer: Trainer) -> None:
        # With the step already saved, a long validation need not be waited for.
        if not (self._is_saved and self.saved_step == trainer.global_step and trainer.state.fn == "fit"):
            return
        self._batches_validated = count = self._batches_validated + 1
        if self.ranks.size == 1:
            self._stop_if_asked(self.stop.number)
        elif count >= self._next_stop_check and validates_in_lockstep(trainer):
            # The ranks must meet at the same batch, so they also agree on the next, by the slowest's pace.
            pace = count * SECONDS_BETWEEN_STOP_CHECKS / (time.monotonic() - self._validation_began)
            gap = int(min(pace, count, MOST_BATCHES_BETWEEN_STOP_CHECKS))
            number, minus_gap = self.ranks.all_reduce_max(self.stop.number, -gap)
            self._next_stop_check = count - minus_gap
            self._stop_if_asked(number)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._is_validated = self._has_validated = True
            self._validation_seconds = time.monotonic() - self._validation_began
            self._fresh.validation_ended(trainer.callback_metrics, self.monitor.choice.name)

    def on_safe_point(self, trainer: Trainer, point: SafePoint) -> None:
        self._is_saved = False
        self.saver.check()
        is_scored = self._is_validated or (point.ends_epoch and not trainer.enable_validation)
        if point.position is None and not is_scored and not point.ends_epoch:
            return
        self._is_due |= self._is_validated or point.ends_run
        self._is_validated = False
        step = next_step(trainer, point.position)
        has_new_best = is_scored and self._is_among_best(trainer, step)
        is_unmonitored = (is_scored or point.ends_run) and self._lacks_monitor(trainer, point)
        best_file = self.best.file(trainer.global_step)
        if point.position is not None:
            history = self._history_file(step, point.position)
            wants_save = self._is_due or has_new_best or is_unmonitored or self._is_time(trainer, point)
            number, wants = self.ranks.all_reduce_max(self.stop.number, wants_save)
            if wants or number or history:
                self._save_last(trainer, point.position, best_file if has_new_best else None, history)
                self._last_weights = fingerprints(trainer.lightning_module) if point.ends_run else None
            self._stop_if_asked(0 if point.ends_run else number)
        elif has_new_best:
            self._save_scored(trainer, best_file, self.best.kept if point.ends_epoch else [])
        if is_scored:
            self.find(ScoredWeights).forget()
        if is_unmonitored:
            logged, name = list(trainer.callback_metrics), self.settings.monitor
            raise ConfigError(
                f"checkpoint.monitor: '{name}' is never logged.{suggest(name, logged)}\n"
                f"Logged so far: {', '.join(logged) or 'nothing'}."
            )

    def _history_file(self, step: int, position: Position) -> Path | None:
        every = self.settings.keep_every
        if not every or step % every or step == self._kept_step or position == "validation":
            return None
        self._kept_step = step
        return self._absolute.history(step)

    def _stop_if_asked(self, number: int) -> None:
        if number:
            self.saver.wait()
            raise Stopped(number)

    def wait_for_files(self) -> None:
        """Return once this rank can read the latest checkpoints."""
        if self._is_training and self.run_dir.url and self.ranks.layout.node_rank:
            raise TrainingError("Until training ends, only the first node has the checkpoints of a run at a URL.")
        self.saver.wait()

    def on_training_ending(self, trainer: Trainer) -> None:
        self._is_training = False
        self.saver.wait()
        self.saver.release()

    def _is_time(self, trainer: Trainer, point: SafePoint) -> bool:
        steps, minutes = self.settings.every_steps, self.settings.every_minutes
        if point.position == "validation":
            return self._validation_seconds > LONG_VALIDATION_SECONDS
        if steps and trainer.global_step // steps > self._counted_from // steps:
            return True
        return minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes

    def _lacks_monitor(self, trainer: Trainer, point: SafePoint) -> bool:
        if self.settings.monitor is None or self.monitor.settle(trainer):
            return False
        if not point.ends_epoch:
            may_come = logs_training_epochs(trainer) or user_hook(trainer, "on_train_epoch_end")
            return self._has_validated and not may_come
        return self._has_validated or not trainer.enable_validation

    def _may_be_best(self, trainer: Trainer) -> bool:
        choice = self.monitor.choice
        value = float(trainer.callback_metrics.get(choice.name, math.nan))
        return bool(self.best.with_candidate(choice, trainer.global_step, value))

    def _score(self, trainer: Trainer, metrics: dict[str, Any], step: int) -> list[Entry]:
        """Rank the current weights by the first rank's `metrics`."""
        if not self.monitor.settle(trainer):
            return []
        choice = self.monitor.choice
        value = self.ranks.all_gather(float(metrics.get(choice.name, math.nan)))[0]
        ranked = self.best.with_candidate(choice, trainer.global_step, value, step)
        for entry in (each for each in ranked if each["step"] == trainer.global_step):
            entry["metrics"] = self._fresh.since_score(metrics)
        if ranked and self.best.ranked_by != (choice.name, choice.mode):
            self.saver.wait()
            self.best.rank_by(choice)
        return ranked

    def _is_among_best(self, trainer: Trainer, step: int) -> bool:
        if ranked := self._score(trainer, {} if self._fresh.is_stale else trainer.callback_metrics, step):
            self.best.kept = ranked
        self._fresh.scored(trainer.callback_metrics)
        return bool(ranked)

    def offer_final_weights(self, trainer: Trainer, metrics: dict[str, Any]) -> None:
        """Make them best.ckpt if they are the best. The kept ones stay, for a run that is continued."""
        ranked, module = self._score(trainer, metrics, next_step(trainer, None)), trainer.lightning_module
        if not ranked or ranked[0]["step"] != trainer.global_step:
            return
        scored = self.find(ScoredWeights)
        self.saver.wait()
        if self.ranks.any(self._last_weights != fingerprints(module)):
            self._save_scored(trainer, self._absolute.best, [])
        elif scored.changed(module):  # from last.ckpt, so that it resumes as exactly
            checkpoint = peek(self.run_dir.last, self._wrote_last or self.context.config.settings.trusted)
            scored.put_into(checkpoint, module)
            trainer.strategy.checkpoint_io.save_checkpoint(checkpoint, self.run_dir.best)
        elif trainer.is_global_zero:
            files.link(self.run_dir.last, self.run_dir.best)
        self.ranks.barrier()
        self.best.final = ranked[0]

    def _save_scored(self, trainer: Trainer, path: Path, kept: list[Entry]) -> None:
        """Save where a run cannot resume."""
        with replaced(self, "_swapped", []):
            self.saver.save(trainer, path, partial(self.best.update_files, kept))

    def _save_last(self, trainer: Trainer, position: Position, best_file: Path | None, history: Path | None) -> None:
        """One file serves as `best_file` too, unless other weights were scored."""
        step = next_step(trainer, position)
        if self._was_finite and self.ranks.any(not _is_finite(trainer.lightning_module)):
            raise Diverged(
                f"The weights are no longer finite at step {step:,}, so they were not saved. Try a lower learning rate."
            )
        fresh, swapped = self._absolute.next, list[str]()
        went_on = self.find(Guard).catch_up().start_watching(trainer.global_step)
        make_last = partial(self._make_last, went_on, self.best.kept, history)

        def make_best(path: Path) -> None:
            files.rename(fresh, path) if swapped else make_last(path)

        with self.find(Resume).saving_at(position):
            if best_file:
                with replaced(self, "_swapped", swapped):
                    self.saver.save(trainer, fresh, partial(make_best, best_file))
            if not best_file or self.ranks.any(bool(swapped)):
                self.saver.save(trainer, fresh, make_last)
        self._saved_at, self._is_due, self._is_saved = time.monotonic(), False, True
        self.saved_step = self._counted_from = trainer.global_step
        self._wrote_last, self._saved_before = True, step

    def _make_last(self, went_on: bool, kept: list[Entry], *other_names: Path | None) -> None:
        """Give next.ckpt its names, in an order in which a kill may come anywhere."""
        run_dir = self._absolute
        with suppress(FileNotFoundError):
            files.sync(run_dir.metrics)  # the checkpoint says how long it is
        for name in filter(None, other_names):
            files.link(run_dir.next, name, is_lasting=False)
        if went_on and run_dir.last.exists():
            files.link(run_dir.last, run_dir.previous, is_lasting=False)
        files.rename(run_dir.next, run_dir.last, is_lasting=False)
        self.best.update_files(kept)

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        if self._swapped is not None:
            self._swapped += self.find(ScoredWeights).put_into(checkpoint, trainer.lightning_module)
        monitor, mode = self.best.ranked_by or (self.monitor.choice.name, self.monitor.choice.mode)
        flags = {"has_validated": self._has_validated, "is_from_validation": self._fresh.is_from_validation}
        ranking = {"monitor": monitor, "mode": mode, "kept": self.best.kept}
        return {"keeper": ranking | flags | {"new": self._fresh.names_since_score(trainer.callback_metrics)}}


def _is_finite(module: LightningModule) -> bool:
    trained = [each for each in module.parameters() if each.requires_grad and not is_lazy(each) and each.numel()]
    return not trained or bool(torch.nn.utils.get_total_norm(trained, norm_type=math.inf).isfinite())
