"""Saves and stops a replay at its step, and compares what it logs with the run's record."""

import json
import math
import time
from datetime import timedelta
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning_utilities import apply_to_collection

from pl_train.compat.loop_state import next_step
from pl_train.errors import Stopped, TrainingError
from pl_train.feature import Context, Feature
from pl_train.features.resume import Resume
from pl_train.features.resume.reproduction import nondeterminism
from pl_train.features.resume.step_record import is_measurement
from pl_train.hooks import Position, SafePoint
from pl_train.runtime.checkpoint_io import HYPERPARAMETERS, plain
from pl_train.runtime.console import Console
from pl_train.runtime.run_dir import follows_training, parse_rows

SECONDS_BETWEEN_DRAWS, SECONDS_BETWEEN_LINES = 0.2, 10.0


class Replay(Feature):
    """Ends with `Stopped(0)`, so that nothing runs that a finished `fit` would. Its findings go to a file."""

    requires = ("resume", "guard")
    saves = {"replay_of": "In a checkpoint that a replay has made, the run's directory and id."}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._has_saved = self._is_at_start = False
        self._read = 0  # bytes of this replay's metrics.jsonl
        self._findings: dict[str, Any] = {"compared": None, "largest": 0.0, "first": None, "other": None}
        self._next_draw = self._next_line = 0.0

    def is_enabled(self) -> bool:
        return bool(self.context.replay)

    def before_trainer(self, arguments: dict[str, Any]) -> None:
        assert self.context.replay
        self._job, self._has_saved = self.context.replay, not self.context.replay.saves
        if arguments["max_time"] is not None:  # null would also change the default of `max_epochs`
            arguments["max_time"] = timedelta(days=10**5)
        is_silent = self._job.is_quiet or self.ranks.rank > 0
        self._display = Console(self.context.config.secrets, is_silent, self.context.console.screen)
        self.context.cleanup.callback(self._display.show_status, "")
        # Any value counts where none is known to follow from training alone.
        self._has_trusted_values = any(follows_training(name) for row in self._job.record.values() for name in row)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_at_start = self._job.step == 0 and not self._has_saved
        self._next_line = self._next_line or time.monotonic() + SECONDS_BETWEEN_LINES

    def after_start_hooks(self, trainer: Trainer) -> None:
        if self._is_at_start:
            self._is_at_start = False
            self._reach(trainer, "batch")

    def on_safe_point(self, trainer: Trainer, point: SafePoint) -> None:
        if self.ranks.rank == 0:
            self._compare(trainer)
        if point.position:
            self._reach(trainer, point.position)

    def _reach(self, trainer: Trainer, position: Position) -> None:
        job, step = self._job, next_step(trainer, position)
        self._show(step)
        if position == "validation" and not job.before_validation:
            return
        if step == job.step and not self._has_saved:
            with self.find(Resume).saving_at(position):
                trainer.save_checkpoint(job.checkpoint, weights_only=False)
            self._has_saved = True
        if step >= job.until and self._has_saved:
            if self.ranks.rank == 0:
                doubts = {"doubts": self.find(Resume).doubts, "nondeterminism": self._nondeterminism(trainer)}
                job.findings.write_text(json.dumps(self._findings | doubts))
            self.ranks.barrier()
            raise Stopped(0)

    def _show(self, step: int) -> None:
        if (now := time.monotonic()) < self._next_draw:
            return
        self._next_draw, text = now + SECONDS_BETWEEN_DRAWS, f"replayed up to step {step:,} of {self._job.until:,}"
        if self._display.is_live:
            self._display.show_status(text)
        elif now >= self._next_line > 0:
            self._next_line = now + SECONDS_BETWEEN_LINES
            self._display.show(self._display.screen, f"{text}\n")

    def on_training_ending(self, trainer: Trainer) -> None:
        self._fail(f"it ends at step {next_step(trainer, None):,}, and the run went on")

    def _compare(self, trainer: Trainer) -> None:
        path = self.context.start.run_dir.metrics
        if path.stat().st_size <= self._read:
            return
        with path.open("rb") as file:
            file.seek(self._read)
            rows, self._read = list(parse_rows(file)), file.tell()
        for row in rows:
            recorded = self._job.record.get(row["step"], {}) if type(row["step"]) is int else {}
            for name in (name for name in row if name in recorded and not is_measurement(name)):
                self._judge(trainer, row["step"], name, row[name], recorded[name])

    def _judge(self, trainer: Trainer, step: int, name: str, now: Any, before: list[Any]) -> None:
        findings, decides = self._findings, follows_training(name) or not self._has_trusted_values
        findings["compared"] = step if decides else findings["compared"]
        if now in before:
            return
        difference = f"at step {step:,} {name} is {_text(now)}, and was {_text(before[-1])}"
        if not decides:
            findings["other"] = findings["other"] or difference
        elif self._nondeterminism(trainer):
            findings["first"] = findings["first"] or difference
            findings["largest"] = max(findings["largest"], min(_relative(now, each) for each in before))
        else:
            self._fail(difference)

    def _fail(self, difference: str) -> None:
        causes = [
            f"{each[0].upper()}{each[1:]}." for each in dict.fromkeys([*self._job.doubts, *self.find(Resume).doubts])
        ]
        if not self.context.start.ckpt_path:
            causes.append(
                "It began at the start, which differs if the first run alone drew random numbers to fill a cache."
            )
        advice = (
            "Look for changed code or data. `pl-train check` finds unseeded generators and state that is not saved."
        )
        raise TrainingError("\n".join([f"The replay differs from {self._job.run[0]}: {difference}.", *causes, advice]))

    def _nondeterminism(self, trainer: Trainer) -> str | None:
        speed, is_free = self.context.config.settings.speed, not torch.are_deterministic_algorithms_enabled()
        if (
            speed
            and speed.compile is not False
            and is_free
            and self.ranks.layout.is_cpu
            and torch.get_num_threads() > 1
        ):
            return "compiled kernels on several threads are not deterministic unless trainer.deterministic is true"
        return nondeterminism(trainer)

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Leave no trace of the scratch folder. A ModelCheckpoint's state is of the files there."""
        for each in trainer.checkpoint_callbacks:
            checkpoint.get("callbacks", {}).pop(each.state_key, None)
        originals = self._job.originals
        for name in (name for name in HYPERPARAMETERS if originals and name in checkpoint):
            checkpoint[name] = apply_to_collection(plain(checkpoint[name]), str, lambda text: originals.get(text, text))
        return {"replay_of": self._job.run}

    def on_failure(self, error: BaseException) -> None:
        for doubt in dict.fromkeys(self._job.doubts if not isinstance(error, TrainingError | Stopped) else ()):
            error.add_note(f"This is a replay, and {doubt}.")


def _text(value: Any) -> str:
    return "not finite" if value is None else repr(value)


def _relative(now: Any, before: Any) -> float:
    are_numbers = isinstance(now, int | float) and isinstance(before, int | float)
    return abs(now - before) / max(abs(now), abs(before), math.ulp(0)) if are_numbers else 1.0
