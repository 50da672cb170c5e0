import itertools
import json
import os
import re
import socket
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import yaml

PROGRAMS = Path(__file__).with_name("programs")  # scripts and notebook cells
# The labels in the first column of a command's opening and closing summaries.
LABELS = (
    *("run", "to resume", "resuming", "devices", "precision", "model", "batch", "length", "optimizer", "groups"),
    *("weights", "train mode", "8-bit", "zero", "ema", "wandb", "speed", "recomputed", "micro-batch", "MFU"),
    *("untested", "using", "debug", "checkpoints", "finished", "skipped", "advice", "best", "next", "saved", "cli"),
    *("monitor", "ended", "seed", "restored", "repeated", "sampler", "local copy", "guard", "replaying", "replayed"),
)
SUMMARY_ROW = re.compile(rf"^({'|'.join(f'{label:<12}' for label in LABELS)}).*\n( {{12}}.*\n)*", re.MULTILINE)
ON_FAKE_DEVICE = {
    "accelerator": {"class_path": "fake_device.Accelerator"},
    "strategy": {"class_path": "fake_device.Strategy"},
}
PROGRESS_LINE = re.compile(r"^(step \d+(/\d+)?  epoch \d|replayed up to step |Replaying consumed ).*\n", re.MULTILINE)
# From Lightning: of toy.Net on several ranks, and of toy.Data on a machine with many cores.
TOYS_WARNINGS = re.compile(r"sync_dist=True\)` when logging on epoch level|does not have many workers")


def remarks(out):
    """The lines of a command's output besides its summaries and its progress: notices, warnings and errors.

    To show that a command does not say something, compare this with the exact list. A check that some wording is absent
    passes forever once the message is reworded.
    """
    lines = PROGRESS_LINE.sub("", SUMMARY_ROW.sub("", out)).splitlines()
    return [line for line in lines if not TOYS_WARNINGS.search(line)]


_PORTS = itertools.cycle(range(200))


def free_port():
    """Below those that the system hands out, and in this xdist worker's own range, so that it is still free later."""
    first = 20000 + 200 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", first + next(_PORTS))) as server:
            return server.getsockname()[1]


def slow(*values):
    """A case of `parametrize` that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def matrix(cases, quick):
    """`cases` for `parametrize`, of which `make test` runs only those in `quick`."""
    assert set(quick) <= set(cases)
    return [case if case in quick else slow(case) for case in cases]


def write_config(folder, name="config.yaml", model=None, data=None, trainer=None, **more):
    """A config for tests/toy.py. `model` and `data` are init_args, or whole specs."""

    def spec(default, given):
        return given if given and "class_path" in given else {"class_path": default, "init_args": given or {}}

    values = {"seed_everything": 7, "model": spec("toy.Net", model), "data": spec("toy.Data", data)}
    values |= {"trainer": {"accelerator": "cpu", "max_epochs": 3, "log_every_n_steps": 2, **(trainer or {})}, **more}
    if data is False:
        del values["data"]
    (folder / name).write_text(yaml.safe_dump(values))
    return name


def checkpoint(run, name="last"):
    return torch.load(Path(run) / "checkpoints" / f"{name}.ckpt", map_location="cpu", weights_only=True)


def weights(run, name="last"):
    return checkpoint(run, name)["state_dict"]


def rows(run):
    """metrics.jsonl, timings aside."""
    lines = (Path(run) / "metrics.jsonl").read_text().splitlines()
    return [{name: value for name, value in json.loads(line).items() if not name.startswith("time/")} for line in lines]


def column(run, name):
    return [row[name] for row in rows(run) if name in row]


def summary(run):
    return json.loads((Path(run) / "summary.json").read_text())


def assert_same_weights(first, second):
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


def assert_same_run(first, second):
    assert_same_weights(weights(first), weights(second))
    assert rows(first) == rows(second)
    assert summary(first)["best"] == summary(second)["best"]
    if summary(first)["best"]:
        assert_same_weights(weights(first, "best"), weights(second, "best"))


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def uninstall(package):
    """In a fork: make `package` impossible to import, although the parent has imported it."""
    sys.modules.update(dict.fromkeys([package, *(name for name in sys.modules if name.startswith(f"{package}."))]))


def stock_weights(cli, config):
    """What LightningCLI makes of `config`. Its ranks are forked, which changes no arithmetic."""

    def fit():
        from lightning.pytorch.cli import LightningCLI

        sys.path.insert(0, ".")
        devices = yaml.safe_load(Path(config).read_text())["trainer"].get("devices", 1)
        launcher = ["--trainer.strategy=ddp_fork"] if devices > 1 else []
        stock = LightningCLI(
            args=["fit", "--config", config, "--trainer.logger=false", *launcher], save_config_callback=None
        )
        torch.save(stock.model.state_dict(), "stock.pt")

    cli.fork(fit, env={"GLOO_SOCKET_IFNAME": "lo"}).wait().ok()
    return torch.load(cli.cwd / "stock.pt")
