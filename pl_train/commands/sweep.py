"""`pl-train sweep`: one run for each point of a grid, one after another, and then the report."""

import sys
from collections.abc import Sequence
from pathlib import Path

from pl_train.commands import grid
from pl_train.commands.report import report
from pl_train.config.layers import escape
from pl_train.errors import ConfigError, Stopped, TrainingError
from pl_train.run import CommandRun
from pl_train.runtime.curves import printable
from pl_train.runtime.launcher import refuse_launcher
from pl_train.runtime.processes import run_in_subprocess
from pl_train.runtime.run_dir import RunDir


def sweep(configs: Sequence[str], overrides: grid.Point, axes: dict[str, list[str]], command_line: str) -> int:
    refuse_launcher("sweep")
    points = {name: [*overrides, *point] for name, point in grid.points(axes).items()}
    folder = run_in_subprocess(_check_values, configs, list(points.values()))
    failed = []
    for number, (name, flags) in enumerate(points.items(), 1):
        print(f"{'' if number == 1 else chr(10)}=== {number} of {len(points)}: {name}", flush=True)
        try:
            run_in_subprocess(_fit, configs, flags, folder / name, command_line)
        except (ConfigError, TrainingError) as error:
            print(f"pl-train: {error}", file=sys.stderr, flush=True)
            failed.append(f"{name} failed: {printable(str(error).strip().splitlines()[-1])}")
        except Stopped:
            print(f"The sweep stopped at point {number} of {len(points)}. The same command resumes it.")
            raise
    print()
    if runs := [folder / name for name in points if RunDir(folder / name).is_run()]:
        report(runs)
    if failed:
        print("", *failed, f"{len(failed)} of {len(points)} points failed. The same command retries them.", sep="\n")
    return int(bool(failed))


def _check_values(configs: Sequence[str], points: list[grid.Point]) -> Path:
    """Refuse a wrong key or value before any training, and return the sweep's folder."""
    seen: set[tuple[str, str]] = set()
    folders = []
    for flags in points:
        if seen.issuperset(flags):
            continue
        seen.update(flags)
        run = CommandRun(configs, flags)
        config = run.config
        if config.values["trainer"]["num_nodes"] > 1:
            raise ConfigError("sweep runs on one node. On several, start a fit for each point.")
        root = Path(config.values["trainer"]["default_root_dir"] or ".").expanduser()
        folders.append(run.dir or root / "runs" / f"{config.name}-sweep")
    if len(set(folders)) > 1:
        raise ConfigError("The sweep's folder depends on a key of the grid. Name one folder: --run.dir FOLDER.")
    if RunDir(folders[0]).is_run() or folders[0].is_file():
        raise ConfigError(f"{folders[0]} is a run or a file. Name a folder for the sweep's runs: --run.dir FOLDER.")
    return folders[0]


def _fit(configs: Sequence[str], flags: grid.Point, run_dir: Path, command_line: str) -> None:
    run = CommandRun(configs, [*flags, ("run.dir", run_dir)], command_line)
    wandb, labels = run.config.settings.wandb, {"name": run_dir.name, "group": run_dir.parent.name}
    run.fit({f"wandb.{key}": escape(text) for key, text in labels.items() if wandb and not getattr(wandb, key)})
