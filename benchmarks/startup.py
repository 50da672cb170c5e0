"""How long `--help` takes, against stock LightningCLI's: python benchmarks/startup.py"""

import argparse
import os
import statistics
import subprocess
import sys
import time

STOCK = ["-c", "from lightning.pytorch.cli import LightningCLI; LightningCLI()", "--help"]
COMMANDS = {
    "LightningCLI --help": STOCK,
    "pl-train --help": ["-m", "pl_train", "--help"],
    "pl-train --version": ["-m", "pl_train", "--version"],
    "pl-train fit --help": ["-m", "pl_train", "fit", "--help"],
}


def measure(arguments: list[str]) -> tuple[float, float]:
    """The wall and the CPU time of one new process."""
    began, before = time.perf_counter(), os.times()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    after = os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return time.perf_counter() - began, cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    # In turns, so that a busy spell slows all alike.
    rounds = [{name: measure(each) for name, each in COMMANDS.items()} for _ in range(parser.parse_args().repeats)]
    medians = {name: [statistics.median(each[name][n] for each in rounds) for n in (0, 1)] for name in COMMANDS}
    print("| Command | Wall | CPU | Share of stock's wall time |\n|---|---|---|---|")
    for name, (wall, cpu) in medians.items():
        print(f"| `{name}` | {wall:.2f} s | {cpu:.2f} s | {wall / medians['LightningCLI --help'][0]:.3f} |")


if __name__ == "__main__":
    main()
