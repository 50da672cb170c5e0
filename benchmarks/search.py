"""A search beside a grid over the same ranges, on `digits`: python benchmarks/search.py [SEED ...]"""

import statistics
import sys
import tempfile
from pathlib import Path

from common import fork, ours, wait

import pl_train

COMMON = ["sweep", "--config=digits", "--run.dir=runs", "--run.quiet=true", "--run.save_source=false"]
WAYS = {
    "grid": ["--grid=optimizer.lr=1e-5,6.3e-5,4e-4,2.5e-3,1.6e-2,1e-1", "--grid=model.width=8,16,32"],
    "search": ["--search=optimizer.lr=loguniform(1e-5,1e-1)", "--search=model.width=choice(8,16,32)", "--trials=18"],
}


def measure(way: str, seed: int) -> tuple[float, int]:
    """The best validation loss of a finished run, and the steps of all runs."""
    with tempfile.TemporaryDirectory() as folder:
        status = wait(fork(ours(*COMMON, *WAYS[way], f"--seed_everything={seed}"), Path(folder)))
        assert status == 0, Path(folder, "output.txt").read_text()
        runs = pl_train.report(Path(folder, "runs"))
    return runs.query("status == 'finished'")["best_value"].min(), int(runs["step"].sum())


def main(seeds: list[int]) -> None:
    import optuna  # noqa: F401, or each fork would import it
    import sklearn.datasets  # noqa: F401

    print("| Seed | Grid's best loss | Its steps | Search's best loss | Its steps | Of the grid's |")
    rows = []
    for seed in seeds:
        (grid_loss, grid_steps), (loss, steps) = (measure(way, seed) for way in WAYS)
        rows.append((grid_loss, grid_steps, loss, steps, steps / grid_steps))
        print("| {} | {:.4f} | {:,.0f} | {:.4f} | {:,.0f} | {:.2f} |".format(seed, *rows[-1]), flush=True)
    means = (statistics.fmean(column) for column in zip(*rows, strict=True))
    print("| Mean | {:.4f} | {:,.0f} | {:.4f} | {:,.0f} | {:.2f} |".format(*means))


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])) or [0, 1, 2])
