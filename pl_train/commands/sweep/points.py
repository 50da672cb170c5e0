"""Fits each point of a grid that no other worker has."""

from collections.abc import Sequence

from pl_train.commands import grid
from pl_train.commands.sweep.worker import Worker
from pl_train.errors import ConfigError, RunInUse, Stopped, TrainingError
from pl_train.runtime.remote.claim import Claim


def sweep(configs: Sequence[str], overrides: grid.Point, axes: dict[str, list[str]], command_line: str) -> int:
    points = grid.points(axes)
    worker = Worker(configs, overrides, list(points.values()), "--grid", command_line)
    left = dict(enumerate(points, 1))
    while True:
        for number, name in list(left.items()):
            try:
                if _take(worker, name, f"{number} of {len(points)}: {name}", points[name]):
                    del left[number]
            except Stopped:
                print(f"The sweep stopped at point {number} of {len(points)}. The same command resumes it.")
                raise
        if not (left and worker.waits()):
            return worker.conclude(list(points), list(left.values()), "point")


def _take(worker: Worker, name: str, heading: str, point: grid.Point) -> bool:
    """Return False if another worker holds it. The run's own lock decides that, and ends with its holder."""
    run_dir = worker.run_dir(name)
    if run_dir.may_be_running() or (run_dir.url and _is_claimed_elsewhere(Claim(run_dir.url))):
        return False
    if (
        run_dir.read_summary().get("status") == "failed"
        and run_dir.summary.stat().st_mtime > worker.began
        and not run_dir.url
    ):
        worker.failures[name] = f"in another worker. See {run_dir.log}"
        return True
    try:
        worker.fit(name, heading, point)
    except RunInUse:
        print("Another worker has taken it.")
        return False
    except (ConfigError, TrainingError) as error:
        worker.note_failure(name, error)
    return True


def _is_claimed_elsewhere(claim: Claim) -> bool:
    return claim.may_be_live() and not claim.is_from_here()
