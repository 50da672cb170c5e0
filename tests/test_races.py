"""Signals and other processes that come at the worst moment."""

import sys

import pytest
import torch
from helpers import checkpoint, slow, summary, write_config

import pl_train
from pl_train.errors import Stopped
from pl_train.runtime.run_dir import RunDir

FIT = ["fit", "--config", "config.yaml", "--run.dir", "run"]


def configure(cli, name, **more):
    cli.add("racing")
    write_config(cli.cwd, model={"class_path": f"racing.{name}"}, **more)


@pytest.mark.parametrize("command", ["validate", "fit --run.dir=branch --seed_everything=5"])
def test_a_checkpoint_that_is_replaced_before_it_is_loaded_is_refused(cli, command):
    configure(cli, "Overtaken")
    cli(*FIT).ok()
    result = cli(*command.split(), "--config=run", "--ckpt_path=last", env={"REPLACE": "run/checkpoints/last.ckpt"})
    assert result.status == 2 and "was of step 30 when" in result.out and "with step 20." in result.out, result.out
    assert not (cli.cwd / "run/eval/validate.json").exists()


@pytest.mark.slow
def test_a_branch_does_not_keep_its_parents_next_checkpoint_as_its_start(cli):
    configure(cli, "OvertakenEarly")
    cli(*FIT).ok()
    branch, kept = ["fit", "--config=run", "--ckpt_path=last", "--run.dir=branch"], RunDir(cli.cwd / "branch")
    result = cli(*branch, env={"REPLACE": "run/checkpoints/last.ckpt"})
    assert result.status == 2 and "with step 20." in result.out and not kept.parent_checkpoint.exists(), result.out
    cli(*branch).ok()
    assert checkpoint(kept.path, "parent")["global_step"] == 20


@pytest.mark.slow
def test_a_save_that_gets_no_thread_fails_the_run(cli):
    configure(cli, "OutOfThreads")
    result = cli(*FIT)
    assert result.status == 1 and "can't start new thread" in result.out, result.out
    assert summary(cli.cwd / "run")["status"] == "failed"


@pytest.mark.slow
def test_a_checkpoint_whose_counters_lightning_makes_up_is_not_taken_for_another(cli):
    write_config(cli.cwd, trainer={"max_epochs": 1})
    cli(*FIT).ok()
    old = {name: each for name, each in checkpoint(cli.cwd / "run").items() if name not in ("loops", "pl_train")}
    torch.save(old | {"pytorch-lightning_version": "1.4.9"}, cli.cwd / "old.ckpt")
    cli(*FIT, "--run.dir=branch", "--ckpt_path=old.ckpt", "--trainer.max_steps=15").ok()
    assert summary(cli.cwd / "branch")["step"] == 15


def test_a_signal_that_meets_a_finalizer_still_stops_the_command(cli):
    configure(cli, "Finalizing")
    result = cli("test", *FIT[1:])
    assert result.status == 143 and result.out.endswith("Stopped.\n") and "Traceback" not in result.out, result.out


@pytest.mark.slow
def test_a_signal_while_a_loaders_worker_starts_ends_the_process(cli):
    configure(cli, "Forking", data={"workers": 1})
    result = cli.cold(*FIT)  # whose exit waits for its workers
    assert result.status == 143 and "Traceback" not in result.out, result.out


@pytest.mark.parametrize("devices", [1, slow(2)])
def test_a_signal_after_the_last_step_leaves_the_test_to_the_next_fit(cli, devices):
    write_config(cli.cwd, trainer={"max_epochs": 1, "devices": devices}, evaluation={"test_after_fit": True})
    late = {"KILL": "train_end:1", "SIGNAL": "SIGTERM", "KILL_RANK": devices - 1, "KILL_ALONE": 1}
    run = RunDir(cli.cwd / "run")
    for epochs in (1, 2):  # the second time, there is a test of the shorter run
        fit = [*FIT, f"--trainer.max_epochs={epochs}"]
        assert cli(*fit, env=late).status == 143
        assert summary(run.path)["status"] == "finished" and len(run.read_evaluations()) == epochs - 1
        assert "is finished" in cli(*fit).ok().out and len(run.read_evaluations()) == epochs
    cli(*fit).ok()
    assert len(run.read_evaluations()) == 2


@pytest.mark.slow
def test_after_slurms_warning_the_test_still_runs(cli):
    slurm = {"class_path": "SLURMEnvironment", "init_args": {"requeue_signal": "SIGHUP"}}
    write_config(cli.cwd, trainer={"max_epochs": 1, "plugins": [slurm]}, evaluation={"test_after_fit": True})
    cli(*FIT, env={"KILL": "train_end:1", "SIGNAL": "SIGHUP"}).ok()
    assert (cli.cwd / "run/eval/test.json").exists()


@pytest.mark.slow
def test_a_save_that_loses_a_connection_after_a_signal_is_a_failure(cli):
    configure(cli, "Disconnected")
    result = cli(*FIT, env={"KILL": "step:3", "SIGNAL": "SIGTERM"})
    assert result.status == 1 and "ConnectionResetError" in result.out, result.out


def test_a_signal_after_the_last_step_ends_a_script(cli):
    def script():
        sys.path.insert(0, ".")
        with pytest.raises(Stopped):
            pl_train.Run("config.yaml", {"run.dir": "run"}).fit()

    write_config(cli.cwd, trainer={"max_epochs": 1})
    cli.fork(script, env={"KILL": "train_end:1", "SIGNAL": "SIGTERM"}).wait().ok()
    assert summary(cli.cwd / "run")["status"] == "finished"


@pytest.mark.slow
def test_a_signal_while_one_rank_still_replays_its_stream_is_no_failure(cli):
    cli.add("racing")
    write_config(cli.cwd, data={"class_path": "racing.Streaming"}, trainer={"devices": 2})
    assert cli(*FIT, env={"KILL": "step:5", "SIGNAL": "SIGTERM"}).status == 143
    result = cli(*FIT, env={"KILL": "step:1", "SIGNAL": "SIGUSR1", "SLOW_RANK": 1})
    assert result.status == 143 and summary(cli.cwd / "run")["status"] == "interrupted", result.out


def test_a_sweep_goes_on_after_a_point_that_keeps_an_executor(cli):
    configure(cli, "KeepsExecutor", trainer={"max_steps": 1})
    cli("sweep", *FIT[1:], "--grid", "model.width=4,8").ok()
    assert summary(cli.cwd / "run/width=8")["status"] == "finished"
