"""Keeps summary.json and metrics.jsonl consistent with the checkpoints."""

import time
from contextlib import suppress
from datetime import datetime
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from pl_train.errors import Stopped, TrainingError
from pl_train.feature import Feature
from pl_train.features.checkpoint.late_state import LateState
from pl_train.features.guard import Guard
from pl_train.features.logging.loggers import Loggers
from pl_train.features.logging.throughput import Throughput
from pl_train.hooks import SafePoint
from pl_train.runtime.console import duration, print_block
from pl_train.runtime.files import write_text
from pl_train.runtime.run_dir import describe_best

SECONDS_BETWEEN_SUMMARIES = 10.0


def _now() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")


class RunRecord(Feature):
    """Writes config.yaml and summary.json on rank 0, and prints the summary that ends a fit."""

    requires = ("checkpoint", "guard")
    saves = {"metrics_bytes": "The size of metrics.jsonl, to which a resume truncates it."}
    _trainer: Trainer | None = None
    _reached = (0, 0)  # the step and the epoch. A test after `fit` sets the Trainer's to those of its checkpoint
    _is_open = False  # a resume opens the record only once it trains, so that a refused one leaves the run as it was

    def is_enabled(self) -> bool:
        return self.ranks.rank == 0

    def before_trainer(self, arguments: dict[str, Any]) -> None:
        context = self.context
        self._run_dir, self._metrics = context.start.run_dir, self.find(Loggers).metrics_file
        self._earlier = self._run_dir.read_summary().get("timings", {}) if context.start.ckpt_path else {}
        self._began = self._written = time.monotonic()
        self._started = self._earlier.get("started", _now())
        self._tally, self._reports = self.find(Guard).tally, 0
        if not context.saved_by_this_run:
            self._open()

    def _open(self) -> None:
        config, start, self._is_open = self.context.config, self.context.start, True
        self._truncate()
        write_text(self._run_dir.config, config.to_yaml(config.for_run(start)))
        self._run_dir.update_summary(status="running", id=start.run_id)

    def _truncate(self) -> None:
        self._metrics.truncate(self.context.saved_by_this_run.get("metrics_bytes", 0))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trainer = trainer
        if not self._is_open:
            self._open()

    def on_resume(self, trainer: Trainer) -> None:
        self._truncate()

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        return {"metrics_bytes": self._metrics.size()}

    def on_safe_point(self, trainer: Trainer, point: SafePoint) -> None:
        # At once after a report of the guard's, for `explain` to find.
        if time.monotonic() - self._written > SECONDS_BETWEEN_SUMMARIES or self._reports != self._tally.reports:
            self._reports = self._tally.reports
            with suppress(OSError):
                self._write("running")

    def on_training_ended(self, trainer: Trainer) -> None:
        self._reached, self._trainer = (trainer.global_step, trainer.current_epoch), None

    def on_failure(self, error: BaseException) -> None:
        if self._is_open:
            with suppress(OSError, TrainingError):
                self._write("interrupted" if isinstance(error, Stopped) else "failed")

    def finish(self, trainer: Trainer, result: Any) -> Any:
        self._is_open = False
        summary, speed = self._write("finished"), self.find(Throughput).steps_per_second
        rate = f", {speed:.1f} steps/s" if speed else ""
        print_block({"finished": f"{summary['step']:,} steps in {duration(summary['timings']['seconds'])}{rate}"})
        for feature in self.context.features:
            print_block(feature.describe_result())
        print_block(describe_best(summary))
        can_validate = trainer.enable_validation and not self.find(LateState).names
        command = "validate" if can_validate else "export --out model.safetensors"
        print_block({"next": self.context.command_for(command)} if self.context.command_line else {})
        return result

    def _write(self, status: str) -> dict[str, Any]:
        self._written, trainer = time.monotonic(), self._trainer
        step, epoch = (trainer.global_step, trainer.current_epoch) if trainer else self._reached
        summary: dict[str, Any] = {"status": status, "step": step, "epoch": epoch, "best": None}
        summary["metrics_at_best"] = {}
        for feature in self.context.features:
            summary |= feature.summary()
        summary["timings"] = {
            "started": self._started,
            "updated": _now(),
            "seconds": round(self._earlier.get("seconds", 0) + self._written - self._began, 2),
            "steps_per_second": self.find(Throughput).steps_per_second or self._earlier.get("steps_per_second"),
        }
        self._run_dir.update_summary(**summary)
        return summary
