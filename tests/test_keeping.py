"""Nothing that a run has made is destroyed, and no secret gets out."""

import os
import re
import resource
import signal
import sys

import pytest
import torch
import yaml
from helpers import (
    assert_same_run,
    assert_same_weights,
    checkpoint,
    rows,
    slow,
    snapshot,
    summary,
    weights,
    write_config,
)

from pl_train.cli import main

FIT = ["fit", "--config", "config.yaml", "--run.dir"]


@pytest.mark.parametrize(("at", "every", "good_step"), [(9, 3, 6), slow(8, 3, 6), slow(8, 1, 7), (1, 1, None)])
def test_the_last_checkpoint_from_before_the_trouble_is_kept_and_named(cli, at, every, good_step):
    cli.add("scoring")
    write_config(cli.cwd, model={"class_path": "scoring.Explodes", "init_args": {"at": at}})
    for _ in range(2):
        result = cli(*FIT, "run", "--checkpoint.every_steps", every)
        assert result.status == 1, result.out
        if good_step is None:
            assert "There is no checkpoint from before the trouble" in result.out
        else:
            assert f"is run/checkpoints/previous.ckpt, of step {good_step}." in result.out
            assert max(each.abs().max() for each in weights(cli.cwd / "run", "previous").values()) < 100


def test_going_back_inside_a_run_moves_the_rest_aside(cli):
    write_config(cli.cwd, checkpoint={"keep_best": 9})
    cli(*FIT, "run", "--evaluation.test_after_fit").ok()
    before = snapshot(cli.cwd / "run")
    back = ["fit", "--config", "run", "--ckpt_path", "run/checkpoints/step-10.ckpt", "--trainer.max_steps", 20]
    assert "kept in run/superseded/" in cli(*back, env={"KILL": "step:2"}).killed().out
    cli(*back).ok()
    (aside,) = (cli.cwd / "run/superseded").iterdir()
    lost = {path.name for path, content in before.items() if content and content not in snapshot(aside).values()}
    assert lost == {".pl-train-0.json", "train.log", "packages.txt", "toy.py"}  # which the run still has
    cli(*FIT, "short", "--trainer.max_steps", 20).ok()
    assert_same_run(cli.cwd / "run", cli.cwd / "short")
    assert "of step 30" in cli("validate", "--config", aside).ok().out


def test_going_back_again_with_other_settings_goes_back_again(cli):
    write_config(cli.cwd, checkpoint={"keep_best": 9})
    cli(*FIT, "run").ok()
    back = ["fit", "--config", "run", "--ckpt_path", "run/checkpoints/step-10.ckpt", "--run.accept_changes"]
    for rate in (0.1, 0.001):
        assert "goes back to step 10" in cli(*back, "--model.lr", rate).ok().out
    assert "is finished" in cli(*back, "--model.lr", 0.001).ok().out


def test_a_run_that_has_to_start_over_keeps_its_best_checkpoint(cli):
    write_config(cli.cwd)
    cli(*FIT, "run", env={"KILL": "step:25"}).killed()
    best = weights(cli.cwd / "run", "best")
    for name in ("last", "previous"):
        (cli.cwd / f"run/checkpoints/{name}.ckpt").unlink()
    cli(*FIT, "run").ok()
    (aside,) = (cli.cwd / "run/superseded").iterdir()
    assert_same_weights(weights(aside, "best"), best)


def test_after_damage_the_newest_kept_checkpoint_is_used(cli):
    write_config(cli.cwd, checkpoint={"keep_best": 3})
    cli(*FIT, "run").ok()
    for name in ("last", "previous"):
        (path := cli.cwd / f"run/checkpoints/{name}.ckpt").unlink()  # it is also a step-N.ckpt
        path.write_bytes(b"damaged")
    assert "from step 30, run/checkpoints/step-30.ckpt" in cli(*FIT, "run", "--trainer.max_epochs", 4).ok().out


@pytest.mark.parametrize("is_reused", [True, slow(False)])
def test_a_process_whose_run_was_moved_writes_nothing_at_the_old_place(cli, is_reused):
    write_config(cli.cwd)
    old = cli.start(*FIT, "run", env={"KILL": "step:14", "SIGNAL": "SIGSTOP"})
    old.until(lambda: os.waitid(os.P_PID, old.pid, os.WSTOPPED | os.WNOHANG))
    (cli.cwd / "run").rename(cli.cwd / "moved")
    if is_reused:
        cli(*FIT, "run", "--seed_everything", 8).ok()
    before = snapshot(cli.cwd / "run")
    os.kill(old.pid, signal.SIGCONT)
    result = old.wait()
    assert result.status == 1 and "was moved or removed" in result.out, result.out
    assert snapshot(cli.cwd / "run") == before and (cli.cwd / "run").exists() == is_reused
    cli("fit", "--config", "moved").ok()
    assert summary(cli.cwd / "moved")["step"] == 30


@pytest.mark.forked_ranks  # the stand-in's ranks would not inherit that it is ignored
@pytest.mark.parametrize("flags", [[], slow(["--trainer.devices=2", "--data.batch_size=2", "--data.workers=1"])])
def test_sighup_saves_unless_it_is_ignored(cli, flags):
    write_config(cli.cwd)
    hang_up = {"KILL": "step:5", "SIGNAL": "SIGHUP"}
    assert cli(*FIT, "run", *flags, env=hang_up).status == 143
    assert checkpoint(cli.cwd / "run")["global_step"] == 5

    def nohup():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        return main([*FIT, "run", *flags])

    cli.fork(nohup, env=hang_up).wait().ok()
    assert summary(cli.cwd / "run")["status"] == "finished"


@pytest.mark.parametrize("devices", [1, slow(2)])
def test_a_closed_output_does_not_end_training(cli, devices):
    def into_closed_pipe():
        reader, writer = os.pipe()
        os.close(reader)
        for stream in (sys.stdout, sys.stderr):
            os.dup2(writer, stream.fileno())
        return main([*FIT, "run", f"--trainer.devices={devices}", "--evaluation.test_after_fit"])

    write_config(cli.cwd)
    cli.fork(into_closed_pipe).wait().ok()
    assert "finished" in (cli.cwd / "run/train.log").read_text() and (cli.cwd / "run/eval/test.json").exists()


def test_an_error_after_some_training_leaves_its_metrics(cli):
    write_config(cli.cwd, trainer={"enable_checkpointing": False}, optimizer="SGD", lr_scheduler="ReduceLROnPlateau")
    assert cli(*FIT, "run", "--checkpoint.monitor", "absent").status == 2
    assert len(rows(cli.cwd / "run")) > 3


@pytest.mark.parametrize(("command", "limit"), [("fit", 1500), slow("fit", 5000), slow("validate", 1500)])
def test_a_limit_on_writing_gives_a_short_message(cli, command, limit):
    def limited():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        return main([command, "--config", write_config(cli.cwd)])

    result = cli.fork(limited).wait()
    assert result.status == 1 and "Cannot write" in result.out and "Traceback" not in result.out, result.out


SECRETS = {
    "HUB_CREDENTIALS": '{"type": "account", "private_key": "HUSHONE123"}',
    "SSH_KEY": "BEGIN\nHUSHTWO456 it's long enough to be wrapped HUSHTHREE789\nEND",
    "DB_PASSWORD": "/HUSHFOUR//HUSHFIVE/",
    "PIN_TOKEN": "90417263",
}
LEAK = re.compile(rb"HUSH[A-Z]{3}|90417263")


def confide(cli, **more):
    cli.add("confided")
    arguments = {"credentials": "${oc.env:HUB_CREDENTIALS}", "text": "${oc.env:${run.tags.0}}"}
    arguments |= {"path": "${oc.env:DB_PASSWORD}", "number": "${oc.decode:${oc.env:PIN_TOKEN}}"} | more
    write_config(cli.cwd, model={"class_path": "confided.Net", "init_args": arguments}, run={"tags": ["SSH_KEY"]})


def assert_no_leak(cli, *outputs):
    files = {path: content for path, content in snapshot(cli.cwd).items() if path.name != "received"}
    assert [
        name for name, content in [*files.items(), *((each, each.encode()) for each in outputs)] if LEAK.search(content)
    ] == []


def test_a_secret_is_masked_however_it_is_parsed_or_printed(cli):
    confide(cli)
    first = cli(*FIT, "run", "--trainer.max_epochs", 1, env=SECRETS).ok()
    received = (cli.cwd / "received").read_text()
    again = cli("fit", "--config", "run", "--trainer.max_epochs", 2, env=SECRETS).ok()
    assert (cli.cwd / "received").read_text() == received and len(LEAK.findall(received.encode())) == 6
    assert checkpoint(cli.cwd / "run")["hyper_parameters"]["similar"] == '"type": "account", and more'
    assert_no_leak(cli, first.out, again.out, cli(*FIT, "run", "--print_config", env=SECRETS).ok().out)


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("fit --model.fails true", 1),
        ("fit --model.number ${oc.env:SSH_KEY}", 2),
        ("fit --ckpt_path ${oc.env:DB_PASSWORD}", 2),
        slow("fit --model.fails true --trainer.devices 2", 1),
        slow("check --model.fails true", 1),
        slow("sweep --model.fails true --grid data.size=8", 1),
    ],
)
def test_a_secret_is_masked_in_errors(cli, arguments, status):
    confide(cli)
    command, *flags = arguments.split()
    result = cli(command, "--config", "config.yaml", *flags, env=SECRETS)
    assert result.status == status and "${oc.env:" in result.out, result.out
    assert_no_leak(cli, result.out)


class Marks:
    def __reduce__(self):
        return os.makedirs, ("marker", 0o777, True)


@pytest.mark.parametrize(
    "grant",
    [{"weights_only": False}, slow({"pl_train": {"weights_only": False}}), slow({"validate": {"weights_only": False}})],
)
def test_a_run_cannot_allow_its_own_checkpoint_to_run_code(cli, grant):
    write_config(cli.cwd, trainer={"max_steps": 1})
    cli(*FIT, "run").ok()
    torch.save(checkpoint(cli.cwd / "run") | {"more": Marks()}, cli.cwd / "run/checkpoints/best.ckpt")
    config = cli.cwd / "run/config.yaml"
    config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | grant))
    cli("validate", "--config", "run").refused("--weights_only false")
    assert not (cli.cwd / "marker").exists()
    cli("validate", "--config", "run", "--weights_only", "false").ok()
    assert (cli.cwd / "marker").exists()


def test_print_config_builds_nothing(cli):
    spec = {"class_path": "logging.FileHandler", "init_args": {"filename": "marker"}}
    printed = cli("fit", "--config", write_config(cli.cwd, zero={"config": {"a": spec}}), "--print_config").ok().out
    assert yaml.safe_load(printed)["zero"]["config"] == {"a": spec} and not (cli.cwd / "marker").exists()
