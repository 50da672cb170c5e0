"""Runs a case and its reference, and compares them."""

import csv
import functools
import json
import shutil
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from random import Random

import torch
import yaml
from helpers import rows

from pl_train.cli import main

PROJECT = Path(__file__).with_name("project")
# What a run may say to excuse a difference from each reference. Nothing excuses one from stock or from the eager step.
DECLARATIONS = {"uninterrupted": ("not be bit-exact", "not bit-exact"), "one rank": ("may count some samples twice",)}
# Relative and absolute, after a whole run.
TOLERANCES = {"32-true": (1e-3, 1e-4), "64-true": (1e-5, 1e-6), "bf16-mixed": (5e-2, 2e-2)}
STOCK_KEYS = ("seed_everything", "model", "data", "trainer")
HANG_SECONDS = 180


@dataclass
class Verdict:
    outcome: str  # equal, declared, refused or silent
    detail: str = ""
    is_crash: bool = False


class Ended(Exception):
    """A command did not end as it should. The argument is the verdict."""


class Trial:
    """One case's commands, each in a folder with the project and its config.

    `plant` is called first in each process of the run that is judged, and not in those of its reference.
    """

    def __init__(self, cli, case, folder, plant=None):
        self.cli, self.case, self.plant, self.said = cli, case, plant, ""
        self.subject, self.reference = folder / "subject", folder / "reference"
        for each in (self.subject, self.reference):
            shutil.copytree(PROJECT, each)
            (each / "config.yaml").write_text(
                yaml.safe_dump(case.config | {"run": case.config.get("run", {}) | {"dir": "run"}})
            )
        self.has_started = False

    def fork(self, function, folder, statuses=(0,), **env):
        process = self.cli.fork(function, cwd=folder, env={"GLOO_SOCKET_IFNAME": "lo", **env})
        deadline = time.monotonic() + HANG_SECONDS
        process.until(lambda: process.poll() is not None or time.monotonic() > deadline)
        out = process.output.read_text()
        if folder == self.subject:
            self.said += out
        if process.status == 2 and not self.has_started and "Traceback" not in out:
            raise Ended(Verdict("refused", out.strip()))
        if process.status not in statuses:
            ending = "hangs" if process.status is None else f"ends with status {process.status}"
            raise Ended(Verdict("silent", f"The {folder.name} {ending}:\n{out[-3000:]}", is_crash=True))
        self.has_started = True  # so the combination is allowed, and a later refusal is a fault
        return process.status

    def run(self, folder, command, *flags, config="config.yaml", **options):
        def function():
            # The cheapest backend that traces the backward pass as the default one does.
            torch.compile = functools.partial(torch.compile, backend="aot_eager")
            if self.plant and folder == self.subject:
                self.plant()
            return main([command, "--config", config, *flags])

        return self.fork(function, folder, **options)

    @property
    def tolerance(self):
        return TOLERANCES[self.case.config["trainer"].get("precision", "32-true")]


def resume(trial):
    """A run that is killed and resumed, and one that is not."""

    def visits(folder, place):
        return path.stat().st_size if (path := folder / f"visits.{place}").exists() else 0

    def result(folder):
        found = {"logged": logged(rows(folder / "run"))}
        for path in sorted((folder / "run" / "checkpoints").iterdir()):
            if path.stem in ("last", "best", "final") or path.match("history-*.ckpt"):
                found[path.stem] = state_in(path)
        return found

    trial.run(trial.reference, "fit")
    for number, (place, fraction, name) in enumerate(trial.case.kills):
        place = place if visits(trial.reference, place) else "batch"
        done = visits(trial.subject, place)
        visit = done + 1 + int(fraction * max(visits(trial.reference, place) - done, 0))
        # A run may finish before a second kill point, or with the step that SIGTERM lets it complete.
        statuses = (143, 0) if name == "SIGTERM" else (-signal.SIGKILL, 0) if number else (-signal.SIGKILL,)
        trial.run(trial.subject, "fit", statuses=statuses, KILL=f"{place}:{visit}:{name}")
    trial.run(trial.subject, "fit")
    return difference(result(trial.reference), result(trial.subject)) or go_back(trial)


def go_back(trial):
    """A step that the killed run must replay, and the checkpoint that the other has kept. Then a branch from a step."""
    kept = list((trial.reference / "run" / "checkpoints").glob("history-*.ckpt"))
    if not kept[1:]:
        return None
    draw = Random(trial.case.seed)
    steps = sorted(int(path.stem.removeprefix("history-")) for path in kept)
    step = draw.choice(steps[:-1])
    for path in (trial.subject / "run" / "checkpoints").iterdir():
        if path.stem == f"history-{step}" or draw.random() < 0.6:
            path.unlink()
    branch = (f"--ckpt_path=step:{draw.choice([0, draw.randrange(steps[-1])])}", "--run.dir=branch")
    for command in (("explain", f"--step={step}", "--out=out"), ("fit", *branch)):
        if trial.run(trial.subject, *command, config="run", statuses=(0, 1)):
            return trial.said[-2000:]
    return difference(
        [state_in(trial.reference / "run" / "checkpoints" / f"{name}.ckpt") for name in (f"history-{step}", "last")],
        [state_in(trial.subject / name) for name in (f"out/step-{step}.ckpt", "branch/checkpoints/last.ckpt")],
    )


def state_in(path):
    saved = torch.load(path, weights_only=False)
    return {key: saved.get(key) for key in ("state_dict", "optimizer_states", "lr_schedulers")}


def stock(trial):
    """A run, and LightningCLI's of the same config without our keys."""
    config = {key: trial.case.config[key] for key in STOCK_KEYS}
    logger = {"class_path": "lightning.pytorch.loggers.CSVLogger", "init_args": {"save_dir": ".", "name": "csv"}}
    config["trainer"] = trainer = config["trainer"] | {"logger": logger, "enable_progress_bar": False}
    if trainer["devices"] > 1:
        trainer["strategy"] = trainer.get("strategy", "ddp").replace("ddp", "ddp_fork")
    (trial.reference / "config.yaml").write_text(yaml.safe_dump(config))

    def fit():
        from lightning.pytorch.cli import LightningCLI

        sys.path.insert(0, ".")
        LightningCLI(args=["fit", "--config", "config.yaml"], save_config_callback=None)

    trial.fork(fit, trial.reference)
    trial.run(trial.subject, "fit", "--evaluation.exact=false")  # stock pads the ranks' shards
    with (trial.reference / "csv" / "version_0" / "metrics.csv").open() as file:
        theirs = logged({name: float(text) for name, text in row.items() if text} for row in csv.DictReader(file))
    ours = logged(rows(trial.subject / "run"))
    # We log more: learning rates, and the validation of the final weights.
    ours = {key: ours[key][: len(values)] for key, values in theirs.items() if key in ours}
    return difference({"logged": theirs} | held(trial.reference), {"logged": ours} | held(trial.subject))


def evaluate(trial):
    """`validate` or `test` on two ranks, and on one."""
    command = ("validate", "test")[trial.case.seed % 2]
    trial.run(trial.reference, command, *ONE_RANK)
    trial.run(trial.subject, command)
    return difference(metrics(trial.reference, command), metrics(trial.subject, command), trial.tolerance)


def score(trial):
    """The last validation of a fit on two ranks, and `validate` of its checkpoint on one."""
    trial.run(trial.subject, "fit")
    path = trial.subject / "run" / "checkpoints" / "last.ckpt"
    trial.run(trial.reference, "validate", f"--ckpt_path={path}", *ONE_RANK)
    found = {name: value for row in rows(trial.subject / "run") for name, value in row.items() if "val_" in name}
    return difference(metrics(trial.reference, "validate"), found, trial.tolerance)


def train(trial):
    """A fit on two ranks, and on one with both ranks' samples in each batch. Each rank must hold that one's state."""
    trial.run(trial.reference, "fit", "--data.init_args.batch_size=8", *ONE_RANK)
    trial.run(trial.subject, "fit")
    expected, *found = trained(trial.reference), trained(trial.subject), trained(trial.subject, rank=1)
    for each in (expected, *found) if "zero" in trial.case.tags else ():
        del each["optimizers"]  # of which a rank holds only its shard
    return difference(
        {"rank 0": expected, "rank 1": expected}, {"rank 0": found[0], "rank 1": found[1]}, trial.tolerance
    )


def eager(trial):
    """A fit with `speed.compile`, and without `speed`."""
    trial.run(trial.reference, "fit", "--speed=false")
    trial.run(trial.subject, "fit")
    return difference(trained(trial.reference), trained(trial.subject), trial.tolerance)


ONE_RANK = ("--trainer.devices=1", "--trainer.strategy=auto", "--zero=false")
COMPARISONS = {each.__name__: each for each in (resume, stock, evaluate, score, train, eager)}


def judge(cli, case, folder, plant=None):
    trial = Trial(cli, case, folder, plant)
    try:
        found = COMPARISONS[case.kind](trial)
    except Ended as ended:
        return ended.args[0]
    if not found:
        return Verdict("equal")
    phrases = DECLARATIONS.get(case.reference, ())
    notices = [line for line in trial.said.splitlines() if any(phrase in line for phrase in phrases)]
    return Verdict("declared", notices[0]) if notices else Verdict("silent", found)


def logged(table):
    """The values of each metric at each step, in the order of logging."""
    found = {}
    for row in table:
        for name in sorted(row.keys() - {"step", "epoch"}):
            found.setdefault(f"{name} at step {int(row['step'])}", []).append(row[name])
    return found


def held(folder, rank=0):
    return torch.load(folder / f"rank{rank}.pt")


def trained(folder, rank=0):
    return {"logged": logged(rows(folder / "run"))} | held(folder, rank)


def metrics(folder, command):
    (path,) = folder.rglob(f"{command}.json")
    return json.loads(path.read_text())


def difference(expected, found, tolerance=(0, 0), path=""):
    """Describe the first difference between two nests of dicts, lists, tensors and plain values, if there is one."""
    if isinstance(expected, list | tuple) and isinstance(found, list | tuple):
        expected, found = dict(enumerate(expected)), dict(enumerate(found))
    if isinstance(expected, dict) and isinstance(found, dict):
        for key in expected | found:
            if (key in expected) != (key in found):
                return f"{path}[{key!r}] is {'missing' if key in expected else 'not in the reference'}"
            if described := difference(expected[key], found[key], tolerance, f"{path}[{key!r}]"):
                return described
        return None
    if isinstance(expected, torch.Tensor | float) and isinstance(found, torch.Tensor | float):
        try:
            torch.testing.assert_close(found, expected, rtol=tolerance[0], atol=tolerance[1], equal_nan=True)
        except AssertionError as error:
            return f"{path}: {' '.join(str(error).split())}"
        return None
    return None if expected == found else f"{path} is {found!r}, not {expected!r}"
