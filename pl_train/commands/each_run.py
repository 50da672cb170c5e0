"""`validate` or `test` on a folder of runs, such as a sweep's."""

import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pl_train.commands.grid import Point
from pl_train.commands.report.comparison import natural
from pl_train.commands.report.survey import RunInfo, survey
from pl_train.config import files
from pl_train.config.layers import OURS
from pl_train.errors import ConfigError, TrainingError
from pl_train.runtime.curves import printable
from pl_train.runtime.remote import places, urls
from pl_train.runtime.run_dir import RunDir


def runs_in(source: str) -> list[RunInfo]:
    """The runs under `source`, if that is a folder of runs and not itself a config or a run."""
    if not isinstance(files.inline(source), str) or source in files.recipes():
        return []
    place, path = urls.checked(source, "--config"), places.locate(source, "--config")
    if RunDir(path).is_run() or (not os.path.isdir(path) if isinstance(place, Path) else path.is_file()):  # noqa: PTH112
        return []
    try:
        return sorted(survey([place]), key=lambda run: natural(run.dir.name))
    except ConfigError:  # for the config's reader to report
        return []


def evaluate_each(
    command: str, configs: Sequence[str], runs: list[RunInfo], overrides: Point, command_line: str
) -> int:
    """The first of `configs` is the folder."""
    from pl_train.run import CommandRun  # noqa: F401, only now, as it imports torch; and once for all the forks
    from pl_train.runtime.launcher import refuse_launcher
    from pl_train.runtime.processes import run_in_subprocess

    refuse_launcher(f"{command} on a folder of runs")
    if "run.dir" in {name.removeprefix(f"{OURS}.") for name, _ in overrides}:
        raise ConfigError(f"{configs[0]} holds several runs, and each gets its own results. Leave out --run.dir.")
    notes, failures = [], 0
    metrics: dict[str, Any] = {}
    for number, run in enumerate(runs, 1):
        name = run.dir.name.removeprefix(f"{Path.cwd()}/")
        if not run.dir.trained_weights():
            notes.append(f"{name} is left out: it has no checkpoint.")
            continue
        print(f"=== {number} of {len(runs)}: {printable(name)}", flush=True)
        try:
            metrics |= run_in_subprocess(_evaluate, command, [name, *configs[1:]], overrides, command_line)
        except (ConfigError, TrainingError) as error:
            print(f"pl-train: {error}", file=sys.stderr, flush=True)
            notes.append(f"{name} failed: {str(error).strip().splitlines()[-1]}")
            failures += 1
        print()
    print(*map(printable, notes), f"Evaluated {len(runs) - len(notes)} of {len(runs)} runs.", sep="\n")
    if names := [name for name, value in metrics.items() if isinstance(value, float)]:
        words = [configs[0], "--metrics", ",".join(names[:3]), "--over", "seed_everything"]
        print(printable(f"For the table: pl-train report {shlex.join(words)}"))
    return int(bool(failures) or len(notes) == len(runs))


def _evaluate(command: str, configs: list[str], overrides: Point, command_line: str) -> dict[str, float]:
    from pl_train.run import CommandRun

    return getattr(CommandRun(configs, overrides, command_line, command), command)()
