"""The run directory, evaluation, what is printed, and `Run`."""

import copy
import json
import multiprocessing
import os
import pty
import random
import re
import shutil
import signal
import sys
import warnings

import numpy as np
import pytest
import torch
import yaml
from helpers import (
    assert_same_run,
    assert_same_weights,
    checkpoint,
    column,
    remarks,
    rows,
    snapshot,
    summary,
    weights,
    write_config,
)

import pl_train
from pl_train.cli import main
from pl_train.runtime.run_dir import RunDir

FIT = ["fit", "--config", "config.yaml", "--run.dir", "run"]


@pytest.fixture(scope="module")
def fitted(shared_cli):
    # The rate grows until it does harm, so that the best checkpoint is not the last.
    growing = {"class_path": "ExponentialLR", "init_args": {"gamma": 4}}
    write_config(shared_cli.cwd, lr_scheduler=growing, trainer={"max_epochs": 6}, checkpoint={"keep_best": 3})
    return shared_cli.cwd / "run", shared_cli(*FIT).ok().out


@pytest.fixture
def run(cli, fitted):
    return shutil.copytree(fitted[0], cli.cwd / "moved")


def test_the_directory_holds_what_the_manual_says(fitted):
    run, out = fitted
    losses = column(run, "val_loss")
    best_steps = [10 * (losses.index(loss) + 1) for loss in sorted(losses)[:3]]
    kept = {path.name for path in (run / "checkpoints").iterdir()}
    assert kept == {"last.ckpt", "previous.ckpt", "best.ckpt", *(f"step-{step}.ckpt" for step in best_steps)}
    assert checkpoint(run, "best")["global_step"] == best_steps[0] != checkpoint(run)["global_step"]
    assert summary(run)["best"] == {"metric": "val_loss", "mode": "min", "value": min(losses), "step": best_steps[0]}
    assert summary(run)["command"] == f"pl-train {' '.join(FIT)}"
    assert {"format", "status", "timings", "versions", "git"} <= summary(run).keys()
    assert all(type(row["step"]) is int and type(row["epoch"]) is int for row in rows(run))
    log = (run / "train.log").read_text()
    assert "accumulate_grad_batches: 1" in log and all(line in log for line in out.splitlines())


def test_the_output_is_a_short_block_progress_and_a_summary(fitted):
    first_words = [line.split()[0] for line in fitted[1].splitlines()]
    assert [word for word in first_words if word not in ("step", "Step")] == [  # a spike, as the rate grows
        *(
            "run",
            "devices",
            "precision",
            "model",
            "batch",
            "length",
            "monitor",
            "optimizer",
            "finished",
            "ended",
            "best",
            "next",
        )
    ]
    assert "2,068 parameters, 2,068 trainable" in fitted[1] and "\r" not in fitted[1]


def test_a_terminal_gets_a_bar_that_stays_out_of_the_log(cli):
    def on_a_terminal():
        for descriptor in (1, 2):
            os.dup2(follower, descriptor)
        return main(FIT)

    write_config(cli.cwd, trainer={"max_epochs": 1})
    leader, follower = pty.openpty()
    cli.fork(on_a_terminal, env={"COLUMNS": 120}).wait().ok()
    bar = "━━━━"
    assert re.search(rf"\r[^\n]*{bar}[^\n\r]* step \d+/10 ", os.read(leader, 100_000).decode())
    assert bar not in (cli.cwd / "run/train.log").read_text()


def test_config_yaml_runs_again_as_it_is(cli, fitted, run):
    cli("fit", "--config", shutil.copy(run / "config.yaml", cli.cwd / "copy.yaml"), "--run.dir", "again").ok()
    assert_same_run(cli.cwd / "again", fitted[0])


def test_a_moved_run_validates_to_its_best_loss_and_only_gains_eval(cli, run):
    before = snapshot(run)
    assert "moved/checkpoints/best.ckpt" in cli("validate", "--config", "moved").ok().out
    cli("test", "--config", "moved/config.yaml").ok()
    assert json.loads((run / "eval/validate.json").read_text())["val_loss"] == summary(run)["best"]["value"]
    assert json.loads((run / "eval/test.json").read_text()) == {"test_loss": summary(run)["best"]["value"]}
    assert {path: content for path, content in snapshot(run).items() if path.parts[0] != "eval"} == before


def test_evaluation_says_which_weights_and_writes_beside_them(cli, run):
    config = write_config(cli.cwd)
    assert (
        "moved/checkpoints/last.ckpt"
        in cli("validate", "--config", config, "--ckpt_path", run / "checkpoints/last.ckpt").ok().out
    )
    assert json.loads((run / "eval/validate.json").read_text())["val_loss"] == column(run, "val_loss")[-1]
    assert not (cli.cwd / "runs").exists()

    assert "the model as built" in cli("validate", "--config", config, "--run.dir", "new").ok().out
    assert (cli.cwd / "new/eval/validate.json").exists()
    cli("validate", "--config", config, "--weights.path", "moved").ok()
    (result,) = cli.cwd.glob("runs/*/*/eval/validate.json")
    assert json.loads(result.read_text())["val_loss"] == summary(run)["best"]["value"]


def test_a_checkpoint_never_overrides_the_config(cli, run):
    cli("validate", "--config", "moved", "--model.width", 8).refused("does not fit the model in the config")


def test_without_run_dir_each_command_is_a_new_run_that_says_how_to_resume(cli):
    config = write_config(cli.cwd, trainer={"default_root_dir": "root"}, run={"name": "demo"})
    out = cli("fit", "--config", config, env={"KILL": "step:15"}).killed().out
    cli("fit", "--config", config, "--trainer.max_steps", 1).ok()
    first, _ = sorted(cli.cwd.glob("root/runs/demo/*"))
    resume = next(line for line in out.splitlines() if line.startswith("to resume")).split()[3:]
    assert "from step 10" in cli(*resume).ok().out
    assert summary(first)["status"] == "finished"


def test_jobs_that_start_in_the_same_second_get_a_directory_each(tmp_path):
    first = RunDir.new(tmp_path)
    second = copy.copy(first)
    with first.claimed(exclusive=True), second.claimed(exclusive=True):
        assert second.path.name == f"{first.path.name}_2"


def test_a_model_checkpoint_may_not_take_our_names(cli):
    saver = {"class_path": "ModelCheckpoint", "init_args": {"dirpath": "run/checkpoints", "save_last": True}}
    write_config(cli.cwd, trainer={"callbacks": [saver]})
    cli(*FIT).refused("another dirpath")


def test_someone_elses_folder_is_refused_untouched(cli):
    write_config(cli.cwd, trainer={"max_steps": 1})
    (cli.cwd / "run/code").mkdir(parents=True)
    (cli.cwd / "run/slurm-12.out").write_text("queued")
    (cli.cwd / "run/summary.json").write_text('{"mine": 1}')
    before = snapshot(cli.cwd / "run")
    cli(*FIT).refused("summary.json")
    assert snapshot(cli.cwd / "run") == before
    (cli.cwd / "run/summary.json").unlink()
    cli(*FIT).ok()
    assert (cli.cwd / "run/slurm-12.out").read_text() == "queued"


def test_monitors(cli):
    write_config(cli.cwd)
    result = cli(*FIT, "--checkpoint.monitor", "val_acc")
    assert result.status == 2 and "'val_acc' is never logged. Did you mean 'val_accuracy'?" in result.out
    cli(*FIT, "--checkpoint.monitor", "val_accuracy", "--checkpoint.mode", "max").ok()
    assert summary(cli.cwd / "run")["best"]["value"] == max(column(cli.cwd / "run", "val_accuracy")[1:])

    unvalidated = [*FIT, "--trainer.limit_val_batches", 0, "--run.dir"]
    cli(*unvalidated, "none").ok()
    assert summary(cli.cwd / "none")["best"] is None and not (cli.cwd / "none/checkpoints/best.ckpt").exists()
    cli(*unvalidated, "train", "--checkpoint.monitor", "train_loss_epoch").ok()
    assert summary(cli.cwd / "train")["best"]["value"] == min(column(cli.cwd / "train", "train_loss_epoch"))


def test_debug_is_short_has_no_workers_or_wandb_and_overwrites_no_run(cli):
    cli.add("reporting")
    write_config(cli.cwd, model={"class_path": "reporting.Workers"}, data={"workers": 2}, wandb={"mode": "offline"})
    for _ in range(2):
        assert "workers 0" in cli(*FIT, "--run.debug", "true").ok().out
        assert summary(cli.cwd / "run")["step"] == 3 and len(column(cli.cwd / "run", "val_loss")) == 1
    assert not (cli.cwd / "run/wandb").exists()
    assert "workers 2" in cli(*FIT, "--wandb", "false").ok().out
    assert summary(cli.cwd / "run")["step"] == 30
    before = snapshot(cli.cwd / "run")
    cli(*FIT, "--run.debug").ok()
    assert snapshot(cli.cwd / "run") == before


def test_quiet_writes_to_the_log_alone(cli):
    write_config(cli.cwd, trainer={"devices": 2})
    assert cli(*FIT, "--run.quiet", "true").ok().out == ""
    assert "finished    15 steps" in (cli.cwd / "run/train.log").read_text()


def test_a_warning_from_the_users_code_is_shown(cli):
    """Which also shows that the tests that expect no warning would see one."""
    cli.add("reporting")
    write_config(cli.cwd, model={"class_path": "reporting.Warns"}, trainer={"max_steps": 1})
    assert "UserWarning: the user's own" in remarks(cli(*FIT).ok().out)[0]


def test_the_users_loggers_and_checkpoints_work_beside_ours(cli):
    logger = {"class_path": "CSVLogger", "init_args": {"save_dir": "csv", "version": 0}}
    saver = {"class_path": "ModelCheckpoint", "init_args": {"monitor": "val_loss", "save_last": True}}
    write_config(cli.cwd, trainer={"logger": logger, "callbacks": [saver]}, evaluation={"test_after_fit": True})
    cli(*FIT).ok()
    assert "val_loss" in (cli.cwd / "csv/lightning_logs/version_0/metrics.csv").read_text()
    assert yaml.safe_load((cli.cwd / "csv/lightning_logs/version_0/hparams.yaml").read_text())["width"] == 16
    theirs = cli.cwd / "csv/lightning_logs/version_0/checkpoints/last.ckpt"
    assert (
        json.loads((cli.cwd / "run/eval/test.json").read_text())["test_loss"]
        == summary(cli.cwd / "run")["best"]["value"]
    )
    out = cli(*FIT, "--run.dir", "next", "--ckpt_path", theirs, "--trainer.max_epochs", 4).ok().out
    assert "This resume is not bit-exact" in out and summary(cli.cwd / "next")["step"] == 40


def test_running_out_of_memory_names_the_keys(cli):
    cli.add("failing")
    result = cli(
        "fit", "--config", write_config(cli.cwd, model={"class_path": "failing.OutOfMemory"}), "--run.dir", "run"
    )
    assert result.status == 1 and "activation_checkpointing" in result.out and "failing.py" in result.out
    assert summary(cli.cwd / "run")["status"] == "failed"


def global_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
    generators = [random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()]
    flags = [torch.are_deterministic_algorithms_enabled(), torch.get_num_threads(), torch.distributed.is_initialized()]
    return [
        dict(os.environ),
        list(sys.path),
        list(warnings.filters),
        sys.stdout,
        sys.excepthook,
        handlers,
        generators,
        flags,
    ]


def test_run_is_the_same_path_many_times_over_and_leaves_no_state(cli, fitted):
    def script():
        sys.argv[:] = ["notebook", "--not-a-flag"]
        before = global_state()
        pl_train.Run(
            "config.yaml", {"trainer.devices": 2, "trainer.deterministic": True, "trainer.max_steps": 2}
        ).fit().validate()
        run = pl_train.Run("config.yaml", {"run.dir": "run"}).fit()
        assert global_state() == before
        assert "configure_optimizers" not in vars(run.model)
        assert run.metrics["val_loss"].min() == summary("run")["best"]["value"]
        assert run.trainer.test(ckpt_path="best", datamodule=run.data)[0]["test_loss"] == run.metrics["val_loss"].min()
        assert run.validate()["val_loss"] == run.metrics["val_loss"].min()
        assert len(run.predict().read_text().splitlines()) == 13
        with pytest.raises(pl_train.ConfigError, match="max_steps"):
            run.fit({"trainer.max_step": 1})

    shutil.copy(fitted[0].parent / "config.yaml", cli.cwd)
    cli.fork(script).wait().ok()
    assert_same_run(cli.cwd / "run", fitted[0])


def test_run_with_objects(cli):
    def script():
        sys.path.insert(0, ".")
        import toy

        config = {"trainer": {"max_steps": 5, "accelerator": "cpu"}}
        run = pl_train.Run(config, model=toy.Net(width=8), data=toy.Data())
        assert run.dir is None and "not started" in repr(run)
        run.fit().fit({"trainer.max_steps": 12})
        assert summary(run.dir)["step"] == 12 and len(list(run.dir.parent.iterdir())) == 1

        again = pl_train.Run(config, {"run.dir": run.dir}, model=toy.Net(width=8), data=toy.Data()).fit()
        assert_same_weights(again.model.state_dict(), weights(run.dir))
        assert pl_train.Run(run.dir).model.head.in_features == 8
        with pytest.raises(pl_train.ConfigError, match="width: 8 -> 4"):
            pl_train.Run(config, {"run.dir": run.dir}, model=toy.Net(width=4), data=toy.Data()).fit()

    cli.fork(script).wait().ok()


@pytest.mark.parametrize("persistent", [False, True])
def test_a_fit_leaves_no_loader_workers(cli, persistent):
    """Those that are left to the garbage collector block it for 5 s each."""

    def fit():
        write_config(cli.cwd, data={"workers": 2, "persistent": persistent}, trainer={"max_steps": 12})
        run = pl_train.Run("config.yaml").fit()
        assert run.trainer.global_step == 12 and multiprocessing.active_children() == []

    cli.fork(fit).wait().ok()
