"""Finds run directories and reads the state of each, changing nothing in them."""

import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pl_train.errors import ConfigError
from pl_train.runtime.attempts import in_force
from pl_train.runtime.curves import printable
from pl_train.runtime.remote.claim import Claim
from pl_train.runtime.remote.local_copy import LocalCopy
from pl_train.runtime.remote.places import locate_run, runs_under
from pl_train.runtime.run_dir import FORMAT, RunDir

# For when the summary is damaged. config.yaml and train.log alone are not enough: a project's own folder has both.
SIGNS_OF_A_RUN = [
    {"config.yaml", "metrics.jsonl"},
    {"config.yaml", ".lock"},
    {"config.yaml", "train.log", "summary.json"},
]
TAIL_BYTES = 1 << 16
Key = tuple[str, ...]


@dataclass(frozen=True)
class Best:
    """A run's best value of its monitored metric."""

    metric: str
    mode: str
    value: float


@dataclass
class RunInfo:
    """One run directory. What could not be read is None."""

    dir: RunDir
    status: str
    step: int | None = None
    best: Best | None = None
    steps_per_second: float | None = None
    settings: dict[Key, Any] | None = None
    parent: str | None = None  # where it has branched off, in words
    problems: list[str] = field(default_factory=list)


def survey(folders: Sequence[Path | str]) -> list[RunInfo]:
    """The runs in or under the folders and URLs, each once."""
    for folder in folders:
        # Path.is_dir raises where a parent cannot be searched.
        if isinstance(folder, Path) and not os.path.isdir(folder):  # noqa: PTH112
            raise ConfigError(f"{printable(folder)} is not a folder. Name a run directory, or a folder of them.")
    visited: set[Path] = set()
    tops = [top for each in folders for top in ([each] if isinstance(each, Path) else runs_under(each))]
    runs = [run for top in tops for run in _walk(top, visited)]
    if not runs:
        places = ", ".join(map(printable, folders))
        raise ConfigError(f"No runs found in {places}. A run is a folder with the summary.json that pl-train writes.")
    return runs


def _walk(top: Path, visited: set[Path]) -> Iterator[RunInfo]:
    def warn(error: OSError) -> None:
        print(f"Could not look in {printable(error.filename)}: {error.strerror}.", file=sys.stderr)

    for parent, children, files in os.walk(os.path.abspath(top), onerror=warn, followlinks=True):  # noqa: PTH100
        folder = Path(parent)
        if (real := folder.resolve()) in visited:
            children.clear()
            continue
        visited.add(real)
        summary = _summary(RunDir(folder)) if "summary.json" in files else None
        if summary or any(signs.issubset(files) for signs in SIGNS_OF_A_RUN):
            children.clear()
            yield _read(RunDir(folder), summary)
        # Real folders before links, so that a run goes by its own name and not by `latest`.
        children[:] = sorted(
            (name for name in children if not name.startswith(".")),
            key=lambda name: (os.path.islink(folder / name), name),  # noqa: PTH114
        )


def _read(folder: RunDir, summary: dict[str, Any] | None) -> RunInfo:
    if summary and summary["format"] > FORMAT:
        return RunInfo(folder, "newer format", problems=[f"it has format {summary['format']}; upgrade pl-train"])
    if summary and summary.get("status") == "running" and not _may_be_running(folder):
        # It may have ended, or started again, since its summary was read.
        summary = _summary(RunDir(locate_run(folder.url, "report")) if folder.url else folder)
        if summary and summary.get("status") == "running" and not _may_be_running(folder):
            summary["status"] = "killed"

    if summary and isinstance(summary.get("status"), str):
        is_debug = summary.get("debug") and summary["status"] == "finished"
        run = RunInfo(folder, "debug" if is_debug else summary["status"], _number(summary, "step"))
        run.steps_per_second = _number(summary.get("timings"), "steps_per_second")
        if (step := _number(parent := summary.get("parent"), "step")) is not None and isinstance(parent, dict):
            place = str(parent.get("dir") or parent.get("checkpoint")).removeprefix(f"{Path.cwd()}/")
            run.parent = printable(f"a branch of {place} from step {step:,}")
        best = summary.get("best")
        if isinstance(best, dict) and (value := _number(best, "value")) is not None:
            run.best = Best(str(best.get("metric")), str(best.get("mode")), value)
    else:
        run = RunInfo(folder, "damaged", problems=["summary.json is missing or cannot be read"])
    if run.status in ("running", "killed", "damaged"):  # the summary lags behind the metrics
        run.step = max((step for step in (run.step, _last_step(folder)) if step is not None), default=None)

    if folder.url and not folder.may_be_running() and LocalCopy(folder.url).has_unsent_checkpoints():
        run.problems.append(f"its newest checkpoints are only in {folder.path}, until `fit` uploads them")

    with suppress(ConfigError):
        run.settings = dict(_flatten(folder.read_config(), ())) or None
    if run.settings is None:
        run.problems.append("config.yaml is missing or cannot be read")
    elif summary:
        with suppress(KeyError, TypeError, AttributeError):  # in a summary that has been edited
            run.settings |= _earlier_settings(summary)
    return run


def _earlier_settings(summary: dict[str, Any]) -> dict[Key, Any]:
    """config.yaml has only the latest, but a run that has trained with others is another experiment."""
    resumes = [each for each in in_force(summary["attempts"]) if each.get("changed") and each["from_step"]]
    texts = [f"{key}={was} until step {each['from_step']}" for each in resumes for key, was in each["changed"].items()]
    return {("earlier",): ", ".join(texts).replace("init_args.", "")} if texts else {}


def _may_be_running(folder: RunDir) -> bool:
    return folder.may_be_running() or bool(folder.url and Claim(folder.url).may_be_live())


def _summary(folder: RunDir) -> dict[str, Any] | None:
    summary = folder.read_any_summary()
    return summary if isinstance(summary.get("format"), int) else None


def _number(mapping: Any, key: str) -> Any:
    value = mapping.get(key) if isinstance(mapping, dict) else None
    return value if isinstance(value, int | float) and -math.inf < value < math.inf else None


def _last_step(folder: RunDir) -> int | None:
    with suppress(OSError):
        steps = (_number(row, "step") for row in reversed(folder.read_metrics(TAIL_BYTES)))
        return next((step for step in steps if step is not None), None)
    return None


def _flatten(value: Any, key: Key) -> Iterator[tuple[Key, Any]]:
    """The leaves that are set: null and absent are the same."""
    if isinstance(value, dict):
        for name, child in value.items():
            yield from _flatten(child, key if name == "init_args" else (*key, str(name)))
    elif isinstance(value, list) and any(isinstance(child, dict) for child in value):
        for index, child in enumerate(value):
            yield from _flatten(child, (*key[:-1], f"{key[-1]}[{index}]"))
    elif value is not None and key != ("run", "dir"):
        yield key, value
