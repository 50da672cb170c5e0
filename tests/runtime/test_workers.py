"""Loader workers that are new interpreters, as on macOS and from Python 3.14 on."""

import multiprocessing
import sys
import time
import types
from pathlib import Path

import pytest
from helpers import assert_same_run, checkpoint, slow, write_config

from pl_train.cli import main

FIT = ["fit", "--config", "config.yaml", "--checkpoint.every_steps", "3", "--run.dir"]


def start(cli, method, **env):
    def command():
        multiprocessing.set_start_method(method, force=True)
        multiprocessing.set_forkserver_preload(["torch", "lightning", "pl_train.run"])
        sys.modules["__main__"] = types.ModuleType("__main__")  # or each worker would run pytest's
        return main([*FIT, "run"])

    return cli.fork(command, env=env)


@pytest.mark.parametrize(
    ("method", "kind", "name"),
    [
        ("forkserver", "generator", "SIGINT"),
        slow("forkserver", "stream", "SIGUSR1"),
        slow("forkserver", "map", "SIGKILL"),
        slow("spawn", "map", "SIGTERM"),
        slow("spawn", "stream", "SIGINT"),
    ],
)
def test_a_signal_to_the_whole_job_saves_and_the_resume_is_exact(cli, method, kind, name):
    cli.add("machines")
    data, trainer = {"workers": 1, "kind": kind, "size": 80}, {"max_epochs": 1, "limit_val_batches": 0}
    write_config(cli.cwd, model={"class_path": "machines.Pooled"}, data=data, trainer=trainer)
    cli(*FIT, "whole").ok()
    stopped = start(cli, method, KILL="step:7", SIGNAL=name).wait()
    assert stopped.status == {"SIGINT": 130, "SIGKILL": -9}.get(name, 143), stopped.out
    assert "Traceback" not in stopped.out and "resource_tracker" not in stopped.out, stopped.out
    assert checkpoint(cli.cwd / "run")["global_step"] == (6 if name == "SIGKILL" else 7)
    assert "pooled [1]" in start(cli, method).wait().ok().out
    assert_same_run(cli.cwd / "run", cli.cwd / "whole")


def test_a_dataset_can_end_its_own_programs_and_the_loader_a_stuck_worker(cli):
    cli.add("machines")
    write_config(cli.cwd, data={"class_path": "machines.Decoding"}, trainer={"max_steps": 2})

    def fit_and_wait_for_the_worker():  # here, as an orphan would end by itself
        status = main([*FIT, "run"])
        while Path(f"/proc/{Path('stuck').read_text()}/fd/0").exists():
            time.sleep(0.05)
        return status

    cli.fork(fit_and_wait_for_the_worker).wait().ok()


@pytest.mark.slow
def test_ctrl_c_while_a_worker_is_still_importing(cli):
    cli.add("machines")
    write_config(
        cli.cwd, model={"class_path": "machines.Starting"}, data={"workers": 1}, trainer={"limit_val_batches": 0}
    )
    stopped = start(cli, "spawn", KILL="epoch_start:1", SIGNAL="SIGINT").wait()
    assert stopped.status == 130 and "Traceback" not in stopped.out, stopped.out
    assert checkpoint(cli.cwd / "run")["global_step"] >= 1
