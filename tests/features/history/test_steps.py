"""`ckpt_path: step:N` is the run as it stood before step N, whether that was saved or not."""

import json
import shutil
import sys

import pytest
import torch
from helpers import (
    assert_same_weights,
    checkpoint,
    column,
    matrix,
    remarks,
    rows,
    slow,
    snapshot,
    summary,
    weights,
    write_config,
)
from safetensors.torch import load_file

import pl_train

FIT = ["fit", "--config", "config.yaml", "--run.dir"]
COSINE = {"class_path": "pl_train.WarmupCosine", "init_args": {"warmup_steps": 2}}
SETUPS = {
    "workers": {"data": {"workers": 2}, "model": {"norm": True}},
    "two ranks": {"trainer": {"devices": 2, "max_epochs": 4}},
    "manual optimization": {"model": {"class_path": "toy.ByHand"}},
    "a stream": {"data": {"kind": "stream"}, "trainer": {"max_steps": 25}},
    "accumulation and ema": {"trainer": {"accumulate_grad_batches": 3, "max_epochs": 5}, "ema": {"decay": 0.7}},
    "persistent workers": {"data": {"workers": 1, "persistent": True, "kind": "sampler"}},
    "validation in mid-epoch": {"trainer": {"val_check_interval": 7}, "data": {"noisy_val": True}},
    "epoch hooks": {"model": {"class_path": "toy.Staged"}},
    "zero": {"trainer": {"devices": 2, "max_epochs": 4}, "zero": {"stage": 2}},
}


def state(saved):
    return {key: saved[key] for key in ("state_dict", "optimizer_states", "lr_schedulers", "global_step", "epoch")}


def assert_same_state(first, second):
    torch.testing.assert_close(*(_numbers(state(each)) for each in (first, second)), rtol=0, atol=0)


def _numbers(value):
    if isinstance(value, dict):
        return {key: _numbers(each) for key, each in value.items() if not isinstance(each, str)}
    return list(map(_numbers, value)) if isinstance(value, list | tuple) else value


def exported(cli, run, step, *flags):
    out = cli("export", "--config", run, "--ckpt_path", f"step:{step}", "--out", "out.safetensors", *flags).ok().out
    return load_file(cli.cwd / "out.safetensors"), out


@pytest.mark.parametrize("setup", matrix(SETUPS, ["workers", "two ranks", "manual optimization"]))
def test_a_replayed_step_equals_the_one_that_was_saved_and_a_branch_goes_on_as_the_run_did(cli, setup):
    write_config(cli.cwd, **SETUPS[setup], lr_scheduler=COSINE)
    cli(*FIT, "kept", "--checkpoint.keep_every", 1).ok()
    cli(*FIT, "run").ok()
    before = snapshot(cli.cwd / "run")
    for step in (0, 7, 10):
        out = cli("fit", "--config", "run", "--ckpt_path", f"step:{step}", "--run.dir", step).quiet().out
        assert f"from step {step}, " in out and ("replayed    exactly" in out or step == 10)
        branch = cli.cwd / str(step)
        if step:
            assert_same_state(checkpoint(branch, "parent"), checkpoint(cli.cwd / "kept", f"history-{step}"))
        assert_same_state(checkpoint(branch), checkpoint(cli.cwd / "run"))
        assert rows(branch) == [row for row in rows(cli.cwd / "run") if row["step"] >= step]
    assert snapshot(cli.cwd / "run") == before


@pytest.fixture(scope="module")
def trained(shared_cli):
    write_config(shared_cli.cwd, checkpoint={"keep_every": 4}, trainer={"log_every_n_steps": 5})
    shared_cli(*FIT, "run").ok()
    shared_cli(*FIT, "all", "--checkpoint.keep_every", 1).ok()
    return shared_cli


@pytest.fixture
def copied(cli, trained):
    for name in ("run", "all"):
        shutil.copytree(trained.cwd / name, cli.cwd / name)
    shutil.copy(trained.cwd / "config.yaml", cli.cwd)
    return cli


def test_history_is_kept_across_kills_and_goes_back_with_the_run(copied):
    def kept(run):
        return {path.name: path for path in (copied.cwd / run).glob("checkpoints/history-*")}

    assert sorted(kept("run")) == sorted(f"history-{step}.ckpt" for step in range(4, 30, 4))
    for place in ("step:9", "save:3", "validation:3"):
        copied(*FIT, "killed", env={"KILL": place}).killed()
    copied(*FIT, "killed").ok()
    assert kept("killed").keys() == kept("run").keys()
    for name, path in kept("killed").items():
        assert_same_state(torch.load(path), torch.load(kept("run")[name]))

    copied("fit", "--config", "run", "--ckpt_path", kept("run")["history-8.ckpt"], "--trainer.max_steps", 10).ok()
    assert sorted(kept("run")) == ["history-4.ckpt", "history-8.ckpt"]
    assert len(list(copied.cwd.glob("run/superseded/*/checkpoints/history-*"))) == 7
    copied("validate", "--config", "run", "--ckpt_path", "step:11").refused("its last is step 9", "step:10 is")


def test_each_command_takes_a_step(copied):
    assert "replaying" not in exported(copied, "run", 12)[1]
    found, out = exported(copied, "run", 14)
    assert "from step 12 to step 14" in out and "the run's, up to step 14" in out
    assert_same_weights(found, weights(copied.cwd / "all", "history-14"))
    for command, result in [("validate", "validate.json"), ("test", "test.json"), ("predict", "predictions.jsonl")]:
        out = copied(command, "--config", "run", "--ckpt_path", "step:14").ok().out
        assert "run as it was before step 14" in out
        copied(command, "--config", "all", "--ckpt_path", "all/checkpoints/history-14.ckpt").ok()
        assert (copied.cwd / "run/eval" / result).read_text() == (copied.cwd / "all/eval" / result).read_text()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("validate --config run --ckpt_path step:31", "its last is step 29"),
        ("explain --config run --step 30", "has not trained step 30"),
        ("validate --config run --ckpt_path step:-1", "counted from 0"),
        ("validate --config run --ckpt_path step:1.5", "counted from 0"),
        ("explain --config run --step first", "counted from 0"),
        ("validate --config config.yaml --ckpt_path step:3", "Name its directory"),
        ("explain --config config.yaml", "Name its directory"),
        ("fit --config run --ckpt_path step:3", "Set a new run.dir"),
        ("fit --config run --ckpt_path step:3 --run.dir all", "all has checkpoints of its own"),
        ("fit --config config.yaml --ckpt_path step:3 --run.dir new", "as --config"),
        ("fit --config run --ckpt_path final --run.dir new", "no checkpoint at run/checkpoints/final.ckpt"),
        ("explain --config run --step 3 --out all", "not empty"),
        ("fit --config config.yaml --checkpoint.keep_every 0", "above 0"),
        ("fit --config config.yaml --trainer.enable_checkpointing false", "keep_every"),
    ],
)
def test_what_is_refused_leaves_nothing(copied, arguments, words):
    before = snapshot(copied.cwd)
    copied(*arguments.split(), env={"PYTHONDONTWRITEBYTECODE": "1"}).refused(words)
    assert {path for path in snapshot(copied.cwd) if "__pycache__" not in path.parts} <= set(before)


def test_a_replay_that_differs_fails_and_names_the_changed_code(copied):
    toy = copied.cwd / "toy.py"
    toy.write_text(toy.read_text().replace("hidden + block(hidden)", "hidden - block(hidden)"))
    # No row lies between steps 12 and 13, so the replay must go on to see it.
    result = copied("fit", "--config", "run", "--ckpt_path", "step:13", "--run.dir", "branch")
    assert result.status == 1 and "The replay differs from run: at step 14" in result.out
    assert "The code has changed since attempt 1 of run: toy.py." in result.out and "Traceback" not in result.out
    assert not (copied.cwd / "branch").exists()
    found, out = exported(copied, "run", 13, "--run.use_saved_source", "true")
    assert remarks(out) == ["Wrote 11 tensors to out.safetensors."]
    assert_same_weights(found, weights(copied.cwd / "all", "history-13"))


def test_a_replay_with_nothing_to_compare_says_so(copied):
    (copied.cwd / "run/metrics.jsonl").write_text("")
    assert "but not verified" in exported(copied, "run", 14)[1]


def test_a_damaged_checkpoint_is_passed_over(copied):
    (copied.cwd / "run/checkpoints/history-16.ckpt").write_bytes(b"PK")
    found, out = exported(copied, "run", 16)
    assert "history-16.ckpt is damaged" in out and "from step 12 to step 16" in out
    assert_same_weights(found, weights(copied.cwd / "all", "history-16"))


@pytest.mark.parametrize("name", [slow("best"), "last", "step:13"])
def test_a_branch_is_of_the_named_run_and_the_same_command_resumes_it(copied, name):
    command = ["fit", "--config", "run", "--ckpt_path", name, "--run.dir", "branch", "--trainer.max_epochs", 4]
    command += ["--checkpoint.keep_every", 100]
    step = 13 if name == "step:13" else checkpoint(copied.cwd / "run", name)["global_step"]
    copied(*command, env={"KILL": "step:5"}).killed()  # before its first save; the replay has three steps
    shutil.move(copied.cwd / "run", copied.cwd / "away")
    assert f"from step {step}, " in copied("fit", "--config", "branch", env={"KILL": "step:7"}).killed().out
    shutil.move(copied.cwd / "away", copied.cwd / "run")
    assert "replaying" not in copied(*command).ok().out
    assert "is finished" in copied(*command).ok().out
    copied(*command[:2], "all", *command[3:]).refused("branch has checkpoints of its own")
    parent = summary(copied.cwd / "branch")["parent"]
    assert (parent["dir"], parent["step"]) == (str(copied.cwd / "run"), step)
    assert parent["id"] == summary(copied.cwd / "run")["id"]
    copied("fit", "--config", "all", "--trainer.max_epochs", 4).ok()
    assert_same_weights(weights(copied.cwd / "branch"), weights(copied.cwd / "all"))
    assert "branch/checkpoints/best.ckpt" in copied("validate", "--config", "branch").ok().out
    assert_same_weights(exported(copied, "branch", step + 1)[0], weights(copied.cwd / "all", f"history-{step + 1}"))
    copied("validate", "--config", "branch", "--ckpt_path", "step:2").refused(f"starts at step {step}", "/run`")


def test_a_branch_has_its_ancestors_curves_also_once_they_are_gone(copied):
    copied("fit", "--config", "run", "--ckpt_path", "step:12", "--run.dir", "child", "--seed_everything", 1).ok()
    copied("fit", "--config", "child", "--ckpt_path", "child/checkpoints/history-20.ckpt", "--run.dir", "to/last").ok()
    expected = [*column(copied.cwd / "run", "grad_norm")[:2], *column(copied.cwd / "child", "grad_norm")]
    for name in ("run", "child"):
        shutil.rmtree(copied.cwd / name)

    def plot():
        own, inherited = pl_train.Run("to/last").plot("grad_norm").axes[0].lines
        assert list(inherited.get_xdata()) == [4, 9, 14, 19, 24] and list(own.get_xdata()) == [24, 29]
        assert [*inherited.get_ydata()[:-1], *own.get_ydata()] == expected

    copied.fork(plot).wait().ok()
    assert "last: a branch of child from step 20" in copied("report", "to", "--out", "page.html").ok().out
    figure = next(each for each in (copied.cwd / "page.html").read_text().split("<figure>") if ">grad_norm<" in each)
    assert figure.count('<g data-run="0"') == 2


def test_each_attempt_is_replayed_with_its_own_config_and_ranks(cli):
    write_config(cli.cwd, lr_scheduler=COSINE, trainer={"max_epochs": -1, "max_steps": 6})
    attempts = [
        [],
        ["--trainer.max_steps", 13, "--guard.skip_steps", "[[8, 9]]"],
        ["--trainer.max_steps", 18, "--model.lr", 0.05, "--run.accept_changes", "true", "--trainer.devices", 2],
    ]
    for flags in attempts:
        cli(*FIT, "run", "--checkpoint.keep_every", 1, *flags).ok()
    listed = summary(cli.cwd / "run")["attempts"]
    assert [(each["from_step"], each["to_step"], each["ranks"]) for each in listed] == [
        (0, 6, 1),
        (6, 13, 1),
        (13, 18, 2),
    ]
    shutil.move(cli.cwd / "run/checkpoints", cli.cwd / "checkpoints")
    for step in (4, 6, 16):
        assert_same_weights(exported(cli, "run", step)[0], weights(cli.cwd, f"history-{step}"))
    assert "left out by guard.skip_steps" in cli("explain", "--config", "run", "--step", 8).ok().out
    assert "rank 1: batch" in cli("explain", "--config", "run", "--step", 13).ok().out


def test_what_a_killed_attempt_has_saved_is_not_taken_for_the_steps_that_were_trained_again(copied):
    run = copied.cwd / "run"
    shutil.copy(run / "checkpoints/history-8.ckpt", run / "checkpoints/last.ckpt")
    (run / "summary.json").write_text(json.dumps(summary(run) | {"status": "running"}))
    flags = ["--model.lr", 0.1, "--run.accept_changes", "true", "--trainer.max_steps", 12]
    copied("fit", "--config", "run", *flags, "--checkpoint.keep_every", "null").ok()
    assert_same_weights(exported(copied, "run", 12)[0], weights(run))
    assert not torch.equal(weights(run)["head.bias"], weights(run, "history-12")["head.bias"])


def test_a_replay_writes_no_file_of_the_users_loggers_or_checkpoints(cli):
    saver = {"class_path": "ModelCheckpoint", "init_args": {"dirpath": "mine", "every_n_train_steps": 2}}
    logger = {"class_path": "CSVLogger", "init_args": {"save_dir": "logs"}}
    write_config(cli.cwd, trainer={"callbacks": [saver], "logger": logger, "max_time": "00:01:00:00"}, wandb=True)
    cli(*FIT, "run").ok()
    before = snapshot(cli.cwd)
    assert "replayed    exactly" in cli("explain", "--config", "run", "--step", 13).ok().out
    assert snapshot(cli.cwd) == before


def test_messages_count_steps_as_the_metrics_do_in_manual_optimization(cli):
    write_config(cli.cwd, model={"class_path": "toy.ByHand"})
    stopped = cli(*FIT, "run", env={"KILL": "step:14", "SIGNAL": "SIGTERM"})
    assert "saved at step 14." in stopped.out and checkpoint(cli.cwd / "run")["global_step"] == 21
    out = cli(*FIT, "run").ok().out
    assert "from step 14," in out and "step 20  epoch 1  val_loss" in out
    best = 10 * (1 + min(range(3), key=column(cli.cwd / "run", "val_loss").__getitem__))
    assert f"at step {best}\n" in out and f"of step {best}\n" in cli("validate", "--config", "run").ok().out


def test_a_run_without_a_seed_needs_a_checkpoint_to_replay_from(cli):
    write_config(cli.cwd, seed_everything=False, checkpoint={"keep_every": 12, "keep_best": 0})
    cli(*FIT, "run").ok()
    cli("validate", "--config", "run", "--ckpt_path", "step:5").refused("as it has no seed")
    assert "replayed    exactly" in exported(cli, "run", 15)[1]


@pytest.mark.parametrize("as_objects", [slow(False), True])
def test_from_python(cli, as_objects):
    write_config(cli.cwd)

    def notebook():
        sys.path.insert(0, ".")
        import toy

        objects = {"model": toy.Net(), "data": toy.Data()} if as_objects else {}
        run = pl_train.Run("config.yaml", **objects).fit()
        first, trained = run.dir, {name: each.clone() for name, each in run.model.state_dict().items()}
        found = run.explain(3)
        assert_same_weights(run.model.state_dict(), trained)
        assert found.indices == [found.batch[2].tolist()] and found.model.global_step == 3
        assert found.loss == column(first, "train_loss_step")[1]
        found.model.training_step(found.batch).backward()
        assert found.model.head.weight.grad.any()
        run.fit({"ckpt_path": "step:3", "run.dir": "branch"})
        assert_same_weights(weights("branch", "parent"), found.model.state_dict())
        assert_same_weights(weights("branch"), weights(first))
        assert run.validate({"ckpt_path": "step:20"})["val_loss"] == column(first, "val_loss")[1]

    cli.fork(notebook).wait().ok()
