"""Keeps summary.json and metrics.jsonl in step with the checkpoints, and closes a run with its summary."""

import os
import platform
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from importlib.metadata import version
from typing import Any

from lightning.pytorch import LightningModule, Trainer

import pl_train
from pl_train.checkpoint.keeper import Keeper
from pl_train.checkpoint.start import Start
from pl_train.checkpoint.storage import KEY
from pl_train.errors import Stopped
from pl_train.internals.hooks import Hooks, Rest
from pl_train.internals.trainer import logged_hyperparameters
from pl_train.optim.guard import Guard
from pl_train.rundir import write_text
from pl_train.secrets import Secrets
from pl_train.speed.throughput import Throughput
from pl_train.tracking.metrics_file import MetricsFile
from pl_train.tracking.progress import duration

SECONDS_BETWEEN_SUMMARIES = 10.0


def _now() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")


def provenance(command: str) -> dict[str, Any]:
    def git(*arguments: str) -> str:
        return subprocess.run(
            ["git", *arguments], capture_output=True, text=True, timeout=10, check=True
        ).stdout.strip()

    try:
        commit = {
            "commit": git("rev-parse", "HEAD"),
            "dirty": bool(git("--no-optional-locks", "status", "--porcelain", "-uno")),
        }
    except (OSError, subprocess.SubprocessError):
        commit = None
    versions = {"pl-train": pl_train.__version__, "python": platform.python_version()}
    versions |= {name: version(name) for name in ("torch", "lightning")}
    return {"versions": versions, "git": commit, "command": command, "slurm_job": os.environ.get("SLURM_JOB_ID")}


class Hyperparameters(Hooks):
    """Lightning's logging of them, without secrets."""

    def __init__(self, secrets: Secrets) -> None:
        self.secrets = secrets

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        values = logged_hyperparameters(trainer)
        for logger in trainer.loggers:
            if values is not None:
                logger.log_hyperparams(self.secrets.mask(values))
            logger.log_graph(pl_module)
            logger.save()


class Record(Hooks):
    """On rank 0 only."""

    def __init__(
        self,
        start: Start,
        config_text: str,
        saved: dict[str, Any],
        metrics: MetricsFile,
        sources: tuple[Keeper | None, Guard, Throughput],
    ) -> None:
        self.start, self.config_text, self.saved, self.metrics = start, config_text, saved, metrics
        self.keeper, self.guard, self.throughput = sources
        self._earlier = start.run_dir.read_summary().get("timings", {}) if start.ckpt_path else {}
        self._began = self._written = time.monotonic()
        self._started = self._earlier.get("started", _now())
        self._trainer: Trainer | None = None

    @contextmanager
    def keeping(self, command: str) -> Iterator[None]:
        self._provenance = provenance(command)
        if not self.saved:
            self.metrics.cut_back(0)
            self._open()
        try:
            yield
        except BaseException as error:
            if self._trainer or not self.saved:  # a refused resume leaves the run as it was
                with suppress(OSError):
                    self._write("interrupted" if isinstance(error, Stopped) else "failed")
            raise
        self._write("finished")

    def _open(self) -> None:
        write_text(self.start.run_dir.config, self.config_text)
        self.start.run_dir.update_summary(status="running", id=self.start.run_id, **self._provenance)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trainer = trainer
        if self.saved:
            self._open()
            self.on_reentry(trainer)

    def on_reentry(self, trainer: Trainer) -> None:
        self.metrics.cut_back(self.saved.get("metrics_bytes", 0))

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint.setdefault(KEY, {})["metrics_bytes"] = self.metrics.synced_size()

    def on_rest(self, trainer: Trainer, rest: Rest) -> None:
        if time.monotonic() - self._written > SECONDS_BETWEEN_SUMMARIES:
            with suppress(OSError):
                self._write("running")

    @property
    def _seconds(self) -> float:
        return self._earlier.get("seconds", 0) + time.monotonic() - self._began

    def _write(self, status: str) -> None:
        self._written = time.monotonic()
        speed = self.throughput.steps_per_second or self._earlier.get("steps_per_second")
        self.start.run_dir.update_summary(
            status=status,
            step=self._trainer.global_step if self._trainer else 0,
            epoch=self._trainer.current_epoch if self._trainer else 0,
            best=self.keeper.best if self.keeper else None,
            skipped_steps=self.guard.skipped,
            timings={
                "started": self._started,
                "updated": _now(),
                "seconds": round(self._seconds, 2),
                "steps_per_second": speed,
            },
        )

    def closing_facts(self) -> dict[str, str]:
        speed = self.throughput.steps_per_second
        steps = self._trainer.global_step if self._trainer else 0
        facts = {
            "finished": f"{steps:,} steps in {duration(self._seconds)}" + (f", {speed:.1f} steps/s" if speed else "")
        }
        if self.guard.skipped:
            facts["skipped"] = f"{self.guard.skipped} steps whose loss or gradient was not finite"
        if advice := self.throughput.advice():
            facts["advice"] = advice
        return facts


def best_of(summary: dict[str, Any]) -> dict[str, str]:
    best = summary.get("best")
    return {"best": f"{best['metric']} {best['value']:.5g} at step {best['step']:,}"} if best else {}
