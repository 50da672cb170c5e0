"""Signals, damaged and unwritable files, changed configs, and checkpoints that could run code."""

import json
import os
import resource
import shutil
import signal
import time

import pytest
import torch
from helpers import assert_same_run, checkpoint, column, rows, slow, snapshot, summary, weights, write_config

from pl_train.cli import main

FIT = ["fit", "--config", "config.yaml", "--run.dir", "run"]


@pytest.fixture(scope="module")
def whole(shared_cli):
    write_config(shared_cli.cwd, data={"workers": 1})
    shared_cli(*FIT).ok()
    return shared_cli.cwd / "run"


@pytest.fixture
def finished(cli, whole):
    shutil.copy(whole.parent / "config.yaml", cli.cwd)
    return shutil.copytree(whole, cli.cwd / "run", symlinks=True)


@pytest.mark.parametrize(
    ("name", "place", "status", "step"),
    [
        ("SIGTERM", "step:14", 143, 14),
        slow("SIGINT", "step:7", 130, 7),
        slow("SIGUSR1", "step:20", 143, 20),
        slow("SIGTERM", "validation:2", 143, 10),
    ],
)
def test_a_signal_to_the_whole_job_loses_no_step(cli, whole, name, place, status, step):
    write_config(cli.cwd, data={"workers": 1})
    stopped = cli(*FIT, env={"KILL": place, "SIGNAL": name})
    assert stopped.status == status and "Traceback" not in stopped.out, stopped.out
    assert f"saved at step {step}. To resume: pl-train fit --config run" in stopped.out
    assert checkpoint(cli.cwd / "run")["global_step"] == step
    assert summary(cli.cwd / "run")["status"] == "interrupted"
    cli(*FIT).ok()
    assert_same_run(cli.cwd / "run", whole)


def test_a_signal_to_one_rank_stops_all_at_the_end_of_the_accumulation(cli):
    write_config(cli.cwd, data={"size": 80}, trainer={"devices": 2, "accumulate_grad_batches": 3})
    assert cli(*FIT, env={"KILL": "step:4", "SIGNAL": "SIGTERM", "KILL_RANK": 1, "KILL_ALONE": 1}).status == 143
    assert checkpoint(cli.cwd / "run")["global_step"] == 2
    cli(*FIT).ok()
    cli(*FIT, "--run.dir", "whole").ok()
    assert_same_run(cli.cwd / "run", cli.cwd / "whole")


def test_a_second_ctrl_c_exits_at_once_and_a_live_run_is_refused(cli):
    write_config(cli.cwd)
    stuck = cli.start(*FIT, env={"KILL": "step:12", "SIGNAL": "hang"})
    stuck.until((cli.cwd / "hanging").exists)
    os.kill(stuck.pid, signal.SIGINT)
    cli(*FIT).refused("in use by a running process")
    assert stuck.poll() is None
    os.kill(stuck.pid, signal.SIGINT)
    assert stuck.wait().status == 130
    assert "from step 10" in cli(*FIT).ok().out


def test_workers_of_a_killed_process_do_not_hold_its_lock(cli):
    write_config(cli.cwd, data={"workers": 2, "persistent": True}, trainer={"devices": 2})
    assert cli(*FIT, env={"KILL": "step:7", "KILL_ALONE": 1}).status == -signal.SIGKILL
    assert "from step 5" in cli(*FIT).ok().out


def test_an_interrupt_returns_to_python_and_fit_carries_on(cli, whole):
    def script():
        import pl_train

        run = pl_train.Run("config.yaml", {"run.dir": "run"}).fit()
        assert run.trainer.global_step == 13
        run.fit()

    write_config(cli.cwd, data={"workers": 1})
    cli.fork(script, env={"KILL": "step:13", "SIGNAL": "SIGINT"}).wait().ok()
    assert_same_run(cli.cwd / "run", whole)


def test_saves_by_time(cli):
    write_config(cli.cwd, checkpoint={"every_minutes": 1e-9})
    cli(*FIT, env={"KILL": "step:5"}).killed()
    assert checkpoint(cli.cwd / "run")["global_step"] == 4


def flip_a_weight(content):
    middle = content.index(b"/data/3") + 200
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.mark.parametrize(
    "damage", [lambda content: content[: len(content) // 2], slow(lambda content: b""), flip_a_weight]
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(cli, whole, finished, damage):
    last = finished / "checkpoints/last.ckpt"
    last.write_bytes(damage(last.read_bytes()))
    out = cli(*FIT).ok().out
    assert "last.ckpt is damaged" in out and "from step 20" in out
    assert_same_run(finished, whole)


def test_with_no_intact_checkpoint_nothing_is_touched(cli, finished):
    for path in (finished / "checkpoints").iterdir():
        path.write_bytes(b"junk")
    before = snapshot(finished)
    cli(*FIT).refused("last.ckpt is damaged")
    assert snapshot(finished) == before


def test_a_full_disk_is_a_clear_error_and_the_older_checkpoint_stays(cli, finished):
    def with_little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        return main([*FIT, "--trainer.max_epochs", "4"])

    before = snapshot(finished / "checkpoints")
    result = cli.fork(with_little_room).wait()
    assert result.status == 1 and "Cannot write" in result.out and "Traceback" not in result.out, result.out
    assert snapshot(finished / "checkpoints") == before
    assert "from step 30" in cli(*FIT, "--trainer.max_epochs", 4).ok().out


def test_a_folder_without_write_permission_is_a_clear_error(cli, finished):
    def without_privilege():
        if os.geteuid() == 0:
            import ctypes

            # Root writes anywhere, until it gives up its capabilities.
            assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()) == 0
        return main([*FIT, "--trainer.max_epochs", "4"])

    before = snapshot(finished / "checkpoints")
    (finished / "checkpoints").chmod(0o555)
    result = cli.fork(without_privilege).wait()
    (finished / "checkpoints").chmod(0o755)
    result.refused("run/checkpoints", "Permission denied")
    assert snapshot(finished / "checkpoints") == before


def test_a_finished_run_says_so_and_is_left_as_it_is(cli, finished):
    before = snapshot(finished)
    assert "is finished" in cli(*FIT, "--trainer.log_every_n_steps", 9, "--trainer.max_epochs", 2).ok().out
    assert snapshot(finished) == before


def test_a_change_to_training_is_refused_with_both_values(cli, finished):
    before = snapshot(finished)
    longer = [*FIT, "--trainer.max_epochs", 4]
    cli(*longer, "--model.lr", 0.5, "--data.batch_size", 8).refused(
        "lr: 0.01 -> 0.5", "batch_size: 4 -> 8", "--run.accept_changes"
    )
    cli(*longer, "--model.width", 8, "--run.accept_changes").refused("does not fit the model")
    after = snapshot(finished)
    assert [name for name in before if before[name] != after[name]] == [
        finished.joinpath("train.log").relative_to(finished)
    ]
    cli(*longer, "--checkpoint.every_steps", 3, "--trainer.log_every_n_steps", 1, "--run.tags", "[new]").ok()


def test_a_config_edited_inside_the_run_is_noticed(cli, finished):
    (finished / "config.yaml").write_text((finished / "config.yaml").read_text().replace("lr: 0.01", "lr: 0.02"))
    cli("fit", "--config", "run").refused("0.01 -> 0.02")


@pytest.mark.parametrize(
    ("flags", "rate", "said"),
    [
        (["--model.lr", 0.003], 0.003, "0.01 -> 0.003"),
        (["--bitsandbytes"], 0.01, "is now AdamW8bit, which starts with no state"),
        (["--optimizer", "SGD", "--optimizer.lr", 0.2], 0.2, "is now SGD"),
        (["--params.groups", "[{match: embedding, lr: 0.04}]"], 0.04, "params.groups"),
        (["--lr_scheduler", "StepLR", "--lr_scheduler.step_size", 1], 0.01 * 0.1**3, "reshapes"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_accepted_change_really_applies(cli, finished, flags, rate, said):
    assert said in cli(*FIT, "--trainer.max_epochs", 4, *flags, "--run.accept_changes").ok().out
    assert next(row["lr"] for row in rows(finished) if row["epoch"] == 3 and "lr" in row) == pytest.approx(rate)
    assert "is finished" in cli("fit", "--config", "run").ok().out


def test_regrouped_parameters_keep_their_optimizer_state(cli, whole, finished):
    cli(*FIT, "--trainer.max_epochs", 4, "--params.groups", "[{match: head, lr: 0.01}]", "--run.accept_changes").ok()
    cli(*FIT, "--run.dir", "straight", "--trainer.max_epochs", 4).ok()
    assert column(finished, "val_loss") == column(cli.cwd / "straight", "val_loss")


IN_A_CHAIN = [{"class_path": "pl_train.WarmupLinear", "init_args": {"warmup_steps": 3}}, {"class_path": "ConstantLR"}]


@pytest.mark.parametrize(
    "scheduler",
    [
        "pl_train.WarmupCosine",
        slow({"class_path": "ExponentialLR", "init_args": {"gamma": 0.9}, "interval": "step"}),
        slow({"class_path": "ChainedScheduler", "init_args": {"schedulers": IN_A_CHAIN}, "interval": "step"}),
    ],
    ids=["ours", "recursive", "chained"],
)
def test_a_schedule_goes_on_as_if_the_new_values_had_always_stood(cli, scheduler):
    write_config(cli.cwd, lr_scheduler=scheduler, trainer={"max_epochs": 1})
    cli(*FIT).ok()
    changed = ["--trainer.max_epochs", 2, "--model.lr", 0.02]
    assert "reshapes the learning-rate schedule" in cli(*FIT, *changed, "--run.accept_changes").ok().out
    cli(*FIT, *changed, "--run.dir", "straight").ok()
    assert column(cli.cwd / "run", "lr")[-6:] == column(cli.cwd / "straight", "lr")[-6:]


def test_the_best_survives_a_resume_and_a_move(cli, finished):
    best, best_weights = summary(finished)["best"], weights(finished, "best")
    moved = finished.rename(cli.cwd / "moved here")
    cli("fit", "--config", moved, "--trainer.max_epochs", 4, "--model.lr", 30, "--run.accept_changes").ok()
    assert summary(moved)["step"] == 40 and summary(moved)["best"] == best
    assert torch.equal(weights(moved, "best")["head.weight"], best_weights["head.weight"])
    assert not finished.exists()


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    "command", [["validate", "--ckpt_path"], ["fit", "--ckpt_path"], ["fit", "--weights.path"]], ids=str
)
def test_a_checkpoint_runs_no_code_unless_trusted(cli, finished, command):
    torch.save(checkpoint(finished) | {"extra": Payload()}, cli.cwd / "given.ckpt")
    arguments = [command[0], "--config", "config.yaml", command[1], "given.ckpt"]
    refused = cli(*arguments)
    assert refused.status == 2 and "given.ckpt could run code" in refused.out and "--weights_only false" in refused.out
    assert not (cli.cwd / "ran").exists() and not (cli.cwd / "runs").exists()
    torch.save(checkpoint(finished) | {"extra": time.struct_time(range(9))}, cli.cwd / "given.ckpt")
    cli(*arguments, "--weights_only", "false").ok()


def test_our_checkpoints_open_whatever_the_hyperparameters_hold(cli):
    cli.add("stateful")
    write_config(cli.cwd, model={"class_path": "stateful.RichHyperparameters"})
    cli(*FIT, env={"KILL": "step:15"}).killed()
    cli(*FIT).ok()
    saved = checkpoint(cli.cwd / "run")["hyper_parameters"]
    assert (saved["where"], saved["mode"], saved["shape"]) == ("b", "FAST", {"depth": 2, "root": "a"})


def test_plain_data_in_the_modules_own_state_resumes(cli):
    cli.add("stateful")
    write_config(cli.cwd, model={"class_path": "stateful.OwnEntry"})
    cli(*FIT, env={"KILL": "step:15"}).killed()
    assert (
        "[array([0, 1, 2]), np.float32(2.0), <Mode.FAST: 1>, PosixPath('x'), Counter({'a': 2})]" in cli(*FIT).ok().out
    )


def test_a_newer_format_is_refused(cli, finished):
    newer = checkpoint(finished)
    newer["pl_train"]["format"] = 2
    torch.save(newer, cli.cwd / "newer.ckpt")
    cli("validate", "--config", "config.yaml", "--ckpt_path", "newer.ckpt").refused(
        "newer.ckpt has format 2", "upgrade"
    )
    (finished / "summary.json").write_text(json.dumps(summary(finished) | {"format": 2}))
    cli(*FIT).refused("format 2", "upgrade")
    cli("validate", "--config", "run").refused("format 2")


def test_ckpt_path_starts_a_new_run_once_and_then_the_run_resumes_itself(cli, finished):
    branch = [*FIT, "--run.dir", "branch", "--ckpt_path", "run/checkpoints/previous.ckpt", "--trainer.max_epochs", 4]
    assert "from step 20" in cli(*branch, env={"KILL": "step:15"}).killed().out
    assert "from step 30, branch/" in cli(*branch).ok().out
    assert "branch/checkpoints/best.ckpt" in cli("validate", "--config", "branch").ok().out
    cli(*FIT, "--ckpt_path", "branch/checkpoints/last.ckpt").refused("has checkpoints of its own")
