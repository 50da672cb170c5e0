"""Time `report` on many long runs, against parsing every line of their metrics.

python benchmarks/report_speed.py [--runs 100] [--steps 100000] [--every 1]
"""

import argparse
import json
import math
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

REPORT = """
import sys, pathlib, pl_train.commands.report as r
r.report([pathlib.Path(sys.argv[1])], *map(pathlib.Path, sys.argv[2:]))
"""
PARSE_ALL = """
import json, pathlib, sys
for path in pathlib.Path(sys.argv[1]).glob("*/metrics.jsonl"):
    for line in path.open():
        json.loads(line)
"""


def write_runs(root: Path, runs: int, steps: int, every: int) -> None:
    rows = []
    for step in range(0, steps, every):
        where = {"step": step, "epoch": step // 1000}
        loss = 1 + 3 * math.exp(-5 * step / steps)
        lr = 5e-4 * (1 + math.cos(math.pi * step / steps))
        rows.append(where | {"train_loss": loss + random.gauss(0, 0.1), "lr": lr, "time/step": random.gauss(0.1, 0.01)})
        if (step + every) % 1000 < every:
            rows.append(where | {"val_loss": loss + 0.1, "val_acc": 1 / loss})
    metrics = "".join(json.dumps(row) + "\n" for row in rows)
    for number in range(runs):
        folder = root / f"run-{number}"
        folder.mkdir(parents=True)
        (folder / "metrics.jsonl").write_text(metrics)
        config = {"seed_everything": number, "trainer": {f"setting_{index}": index for index in range(80)}}
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        best = {"metric": "val_loss", "mode": "min", "value": 1 + random.random(), "step": steps}
        summary = {"format": 1, "status": "finished", "step": steps, "best": best}
        (folder / "summary.json").write_text(json.dumps(summary))
    print(f"{runs} runs, {runs * len(rows):,} lines, {runs * len(metrics) / 1e6:,.0f} MB")


def measure(code: str, *arguments: Path) -> tuple[float, float]:
    """Wall and CPU seconds of a new process, imports included."""
    start, cpu = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([sys.executable, "-c", code, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--every", type=int, default=1, help="steps between logged rows")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root, out = Path(scratch, "runs"), Path(scratch, "report.html")
        write_runs(root, args.runs, args.steps, args.every)
        times = {
            "parse every line": measure(PARSE_ALL, root),
            "table": measure(REPORT, root),
            "table and page": measure(REPORT, root, out),
        }
        for name, (wall, cpu) in times.items():
            print(f"{name:17} {wall:6.1f} s wall {cpu:6.1f} s CPU  ratio {cpu / times['parse every line'][1]:.3f}")
        print(f"page: {out.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
