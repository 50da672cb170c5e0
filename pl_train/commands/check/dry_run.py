"""The short runs that `check` makes, each in a process of its own."""

import json
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pl_train.commands.check import probes
from pl_train.commands.check.redirect import RedirectedConfig, redirect
from pl_train.errors import Stopped
from pl_train.features.run import DEBUG_BATCHES, debug_limits
from pl_train.run import CommandRun
from pl_train.runtime.processes import run_in_subprocess
from pl_train.runtime.run_dir import RunDir

EPOCHS = 3
Seen = dict[str, Any]


class DryRunner:
    """Runs the redirected config in `scratch`, with a probe, and returns what the probe saw."""

    def __init__(self, configs: Sequence[str], overrides: Sequence[tuple[str, Any]], scratch: Path) -> None:
        self.scratch = scratch
        self.config = run_in_subprocess(_prepare, configs, overrides, scratch)
        self.changes: dict[str, Any] = {}  # for all the runs from here on

    def timed(self) -> Seen:
        """Run the first steps of the config as it is."""
        seen = self._fit("timed", probes.Stopwatch, {}, may_stop=True)
        last = RunDir(self.scratch / "timed").last
        files = [file for file in (last, *last.rglob("*")) if file.is_file()]
        seen["checkpoint_bytes"] = sum(file.stat().st_size for file in files)
        self.clear("timed")
        return seen

    def traced(self, name: str, accumulation: int, may_stop: bool = False) -> Seen:
        """Start or resume a run of a few short epochs."""
        accumulation = min(2, accumulation)
        short = self._limits() | {"trainer.max_epochs": EPOCHS, "trainer.accumulate_grad_batches": accumulation}
        short |= {"trainer.limit_train_batches": DEBUG_BATCHES * accumulation}
        return self._fit(name, probes.Tracer, short | {"distributed.global_batch_size": None}, may_stop)

    def evaluate(self, name: str, stage: str) -> dict[str, float]:
        overrides = self.changes | self._limits() | {"run.dir": self.scratch / name}
        return run_in_subprocess(_evaluate, self.config.file, overrides, stage, self.scratch)

    def clear(self, name: str) -> None:
        shutil.rmtree(self.scratch / name, ignore_errors=True)

    def seen(self) -> Seen:
        """What the probe saw of the latest fit, also of one that failed."""
        path = self.scratch / "seen.json"
        return json.loads(path.read_text()) if path.exists() else {}

    def _limits(self) -> dict[str, Any]:
        limits = debug_limits(self.config.real["trainer"])
        del limits["max_steps"]  # which a module may size its schedule by
        return {f"trainer.{name}": value for name, value in limits.items()}

    def _fit(self, name: str, callback: type[probes.Probe], overrides: dict[str, Any], may_stop: bool) -> Seen:
        for file in ("seen.json", "stop"):
            (self.scratch / file).unlink(missing_ok=True)
        if may_stop:
            (self.scratch / "stop").touch()
        spec = {"class_path": callback, "init_args": {"folder": self.scratch}}
        overrides = self.changes | overrides | {"run.dir": self.scratch / name, "trainer.callbacks+": [spec]}
        run_in_subprocess(_fit, self.config.file, overrides, self.scratch)
        return self.seen() | {"skipped": RunDir(self.scratch / name).read_summary().get("skipped_steps", 0)}


def _confine_to(scratch: Path) -> None:
    sys.dont_write_bytecode = True
    os.environ.update(PYTHONDONTWRITEBYTECODE="1", WANDB_MODE="offline", WANDB_SILENT="true")
    os.environ.update({f"WANDB_{name}": str(scratch) for name in ("DIR", "CACHE_DIR", "DATA_DIR")})
    os.environ.pop("SLURM_JOB_ID", None)  # a dry run is never requeued


def _prepare(configs: Sequence[str], overrides: Sequence[tuple[str, Any]], scratch: Path) -> RedirectedConfig:
    _confine_to(scratch)
    return redirect(CommandRun(configs, overrides).config, scratch)


def _fit(config: Path, overrides: dict[str, Any], scratch: Path) -> None:
    _confine_to(scratch)
    try:
        CommandRun(config, overrides).fit()
    except Stopped:
        seen = scratch / "seen.json"
        if not (seen.exists() and json.loads(seen.read_text())["stopped"]):
            raise  # not the probe's signal, but the user's


def _evaluate(config: Path, overrides: dict[str, Any], stage: str, scratch: Path) -> dict[str, float]:
    _confine_to(scratch)
    result = getattr(CommandRun(config, overrides), stage)()
    return {} if stage == "predict" else result
