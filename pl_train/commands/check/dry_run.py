"""The short runs that `check` makes, each in a process of its own."""

import json
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pl_train.commands.check import outcome, probes
from pl_train.commands.check.redirect import RedirectedConfig, redirect
from pl_train.config.layers import OURS
from pl_train.config.redirect import confine_to, redirect_objects
from pl_train.errors import Stopped
from pl_train.features.run import DEBUG_BATCHES, debug_limits
from pl_train.run import CommandRun
from pl_train.runtime.processes import run_in_subprocess
from pl_train.runtime.run_dir import RunDir
from pl_train.runtime.yaml_files import as_list

EPOCHS = 3
Seen = dict[str, Any]


class DryRunner:
    """Runs the redirected config in `scratch`, with a probe, and returns what the probe saw."""

    def __init__(self, configs: Sequence[str], overrides: Sequence[tuple[str, Any]], scratch: Path) -> None:
        self.scratch = scratch
        self.config = run_in_subprocess(_prepare, configs, overrides, scratch)
        self.changes: dict[str, Any] = {}  # of our keys, for all the runs from here on

    def timed(self) -> Seen:
        """Run the first steps of the config as it is."""
        seen = self._fit("timed", probes.Stopwatch, {}, may_stop=True)
        last = RunDir(self.scratch / "timed").last
        files = [file for file in (last, *last.rglob("*")) if file.is_file()]
        seen["checkpoint_bytes"] = sum(file.stat().st_size for file in files)
        self.clear("timed")
        return seen

    def traced(
        self, name: str, accumulation: int, may_stop: bool = False, probe: type[probes.Probe] = probes.Tracer
    ) -> Seen:
        """Start or resume a run of a few short epochs."""
        accumulation = min(2, accumulation)
        short = self._limits() | {"max_epochs": EPOCHS, "accumulate_grad_batches": accumulation}
        short |= {"limit_train_batches": DEBUG_BATCHES * accumulation, "log_every_n_steps": 1}
        return self._fit(name, probe, short, may_stop, {"distributed.global_batch_size": None})

    def evaluate(self, name: str, stage: str) -> dict[str, float]:
        """`seen()` is empty afterwards unless the stage has got as far as its loop."""
        (self.scratch / "seen.json").unlink(missing_ok=True)
        return self._run(stage, name, probes.Witness, self._limits(), {})

    def clear(self, name: str) -> None:
        shutil.rmtree(self.scratch / name, ignore_errors=True)

    def seen(self) -> Seen:
        """What the probe saw of the latest fit, also of one that failed."""
        path = self.scratch / "seen.json"
        return json.loads(path.read_text()) if path.exists() else {}

    def _limits(self) -> dict[str, Any]:
        limits = debug_limits(self.config.real["trainer"])
        del limits["max_steps"]  # which a module may size its schedule by
        return limits

    def _fit(
        self, name: str, probe: type[probes.Probe], limits: Seen, may_stop: bool, changes: Seen | None = None
    ) -> Seen:
        for file in ("seen.json", "stop"):
            (self.scratch / file).unlink(missing_ok=True)
        if may_stop:
            (self.scratch / "stop").touch()
        saved, run_dir = self._run("fit", name, probe, limits, changes or {}), RunDir(self.scratch / name)
        summary = run_dir.read_summary()
        seen = self.seen() | {"saved": saved, "logs": outcome.logs(run_dir)}
        return seen | {"skipped": summary.get("skipped_steps", 0), "monitor": summary.get("monitor")}

    def _run(self, command: str, name: str, probe: type[probes.Probe], limits: Seen, changes: Seen) -> Any:
        changes = self.changes | changes | {"run.dir": self.scratch / name}
        overrides = {f"{OURS}.{key}": value for key, value in changes.items()}
        adjust = partial(_adjust, self.scratch, probe, limits)
        return run_in_subprocess(_run, command, self.config.file, overrides, adjust, self.scratch)


def _adjust(scratch: Path, probe: type[probes.Probe], limits: Seen, arguments: dict[str, Any]) -> None:
    redirect_objects(arguments, scratch)
    arguments |= limits | {"callbacks": [*as_list(arguments["callbacks"]), probe(str(scratch))]}


def _prepare(configs: Sequence[str], overrides: Sequence[tuple[str, Any]], scratch: Path) -> RedirectedConfig:
    confine_to(scratch)
    return redirect(CommandRun(configs, overrides).config, scratch)


def _run(command: str, config: Path, overrides: dict[str, Any], adjust: Any, scratch: Path) -> dict[str, float]:
    confine_to(scratch)
    try:
        result = getattr(CommandRun(config, overrides, None, command, adjust), command)()
    except Stopped:
        seen = scratch / "seen.json"
        if not (seen.exists() and json.loads(seen.read_text())["stopped"]):
            raise  # not the probe's signal, but the user's
        return {}
    if command == "fit":  # here, where the user's classes are imported
        return dict(outcome.saved(RunDir(overrides[f"{OURS}.run.dir"])))
    return result if command in ("validate", "test") else {}
