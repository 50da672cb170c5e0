"""A resume compares the steps that it repeats with their record. The toy saves after every 10 steps."""

import re

import pytest
from helpers import slow, summary, write_config

from pl_train.features.resume.step_record import is_measurement

FIT = ["fit", "--config", "config.yaml", "--run.dir", "run"]
MODULE = "pl_train.features.resume.reproduction"
FORGETFUL = {"class_path": "repeating.Forgetful"}
REPRODUCED = ["steps 10 to 14 reproduced exactly"]


@pytest.fixture
def killed(cli):
    """Start a run of this config, and kill it as its 16th batch begins."""
    cli.add("repeating")

    def start(kill="step:16", **config):
        write_config(cli.cwd, **config)
        return cli(*FIT, env={"KILL": kill}).killed()

    return start


def repeated(result):
    return [" ".join(text.split()) for text in re.findall(r"^repeated +(.*(?:\n {12}.*)*)", result.out, re.MULTILINE)]


def verdict(cli):
    found = summary(cli.cwd / "run")["repeated"]
    return found and (found["verdict"], found["steps"])


def test_repeated_steps_reproduce(cli, killed):
    assert repeated(killed()) == []
    assert repeated(cli(*FIT).quiet()) == REPRODUCED
    assert verdict(cli) == ("reproduced", [10, 14])
    assert not (cli.cwd / "run/.unsaved_steps").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "steps"),
    [
        ({"model": {"class_path": "repeating.Silent"}, "trainer": {"log_every_n_steps": 50}}, "steps 10 to 14"),
        ({"trainer": {"accumulate_grad_batches": 3, "log_every_n_steps": 1}}, "steps 4 to 5"),
        ({"model": {"class_path": "toy.ByHand"}}, "steps 10 to 14"),
        ({"model": {"bad_steps": [11, 13], "norm": True}}, "steps 10 to 14"),
        ({"trainer": {"devices": 2}, "data": {"size": 80}}, "steps 10 to 14"),
        ({"trainer": {"devices": 2}, "data": {"size": 80}, "zero": {"stage": 2}}, "steps 10 to 14"),
        ({"model": {"class_path": "repeating.Timed", "init_args": {"name": "stepTime"}}}, "steps 10 to 14"),
        ({"trainer": {"callbacks": ["DeviceStatsMonitor", "LearningRateMonitor"]}}, "steps 10 to 14"),
        ({"checkpoint": {"every_steps": 7}}, "step 14"),
        ({"kill": "save:3"}, "steps 10 to 19"),
    ],
    ids=str,
)
def test_no_false_alarm(cli, killed, config, steps):
    killed(**config)
    assert repeated(cli(*FIT).ok()) == [f"{steps} reproduced exactly"]


def test_the_first_step_that_differs_is_named_until_the_cause_is_fixed(cli, killed):
    killed(model=FORGETFUL, trainer={"log_every_n_steps": 50})
    pattern = r"step 12 is the first that differs: its loss is (\S+), and was (\S+)\. This resume is not bit-exact\. .*"
    # The second of these gives what the first did, so it must be compared with the original.
    for kill in ("step:5", "step:9"):
        (message,) = repeated(cli(*FIT, env={"KILL": kill}).killed())
        now, was = map(float, re.fullmatch(pattern, message).groups())
        assert now / was == pytest.approx(2 / 12)
    assert repeated(cli(*FIT, env={"FIXED": 1}).ok()) == REPRODUCED
    assert verdict(cli) == ("reproduced", [10, 14])


@pytest.mark.slow
def test_a_difference_stays_in_the_summary(cli, killed):
    killed(model=FORGETFUL)
    cli(*FIT, env={"KILL": "step:11"}).killed()
    cli(*FIT, env={"KILL": "step:4"}).killed()
    assert repeated(cli(*FIT).ok()) == ["steps 20 to 22 reproduced exactly"]
    assert verdict(cli) == ("differs", [10, 12])


@pytest.mark.slow
def test_manual_optimization_differs(cli, killed):
    killed(model={"class_path": "repeating.ForgetfulByHand"})
    assert repeated(cli(*FIT).ok())[0].startswith("step 10 is the first that differs")


@pytest.mark.slow
@pytest.mark.parametrize(("every", "steps"), [(100, "10 to 18"), (12, "12 to 18")])
def test_a_second_kill_during_the_repeat_loses_none_of_the_record(cli, killed, every, steps):
    killed("step:20")
    assert repeated(cli(*FIT, "--checkpoint.every_steps", every, env={"KILL": "step:5"}).killed()) == []
    assert repeated(cli(*FIT).ok()) == [f"steps {steps} reproduced exactly"]


@pytest.mark.slow
def test_a_stop_during_the_repeat_reports_what_was_compared(cli, killed):
    killed()
    assert repeated(cli(*FIT, env={"KILL": "step:2", "SIGNAL": "SIGTERM"})) == ["steps 10 to 11 reproduced exactly"]
    assert verdict(cli) == ("reproduced", [10, 11])


@pytest.mark.slow
def test_nothing_is_said_where_nothing_is_repeated(cli, killed):
    killed("step:6")
    assert repeated(cli(*FIT, env={"KILL": "step:15", "SIGNAL": "SIGTERM"})) == []  # with no checkpoint, it starts over
    assert repeated(cli(*FIT, env={"KILL": "step:4"}).killed()) == []
    branch = [*FIT[:-1], "branch", "--ckpt_path", "run/checkpoints/last.ckpt", "--seed_everything", 8]
    assert repeated(cli(*branch, env={"KILL": "step:3"}).killed()) == repeated(cli(*branch).ok()) == []
    assert repeated(cli(*FIT, "--ckpt_path", "run/checkpoints/step-10.ckpt").ok()) == []
    assert verdict(cli) is None


@pytest.mark.parametrize(
    ("flags", "what"),
    [
        (["--model.lr", 0.5, "--run.accept_changes"], "the config"),
        slow(["--trainer.devices", 2], "the number of ranks"),
        slow(["--trainer.max_epochs", 4], "the run's length"),
    ],
)
def test_steps_under_other_conditions_are_not_compared(cli, killed, flags, what):
    killed()
    because = f"cannot be compared, because {what} has changed"
    assert repeated(cli(*FIT, *flags, env={"KILL": "step:3"}).killed()) == [f"steps 10 to 14 {because}"]
    # The checkpoint fits the first command again, but the record does not.
    assert repeated(cli(*FIT).ok()) == [f"steps 10 to 11 {because}"]
    assert verdict(cli) == ("not compared", [10, 11])


@pytest.mark.slow
def test_a_changed_config_is_compared_with_itself_after_a_save(cli, killed):
    killed()
    cli(*FIT, "--model.lr", 0.5, "--run.accept_changes", env={"KILL": "step:14"}).killed()
    assert repeated(cli(*FIT, "--model.lr", 0.5).ok()) == ["steps 20 to 22 reproduced exactly"]


@pytest.mark.slow
def test_other_threads_are_not_compared(cli, killed, monkeypatch):
    killed()
    monkeypatch.setattr("pl_train.execute.threads_per_rank", lambda layout: 2)
    assert repeated(cli(*FIT).ok())[0].endswith("because the number of CPU threads has changed")


@pytest.mark.slow
def test_a_features_reason_explains_a_difference(cli, killed, monkeypatch):
    killed(model=FORGETFUL)
    monkeypatch.setattr("pl_train.features.distributed.gradient_order.GradientOrder.why_inexact", lambda *_: "of that")
    assert repeated(cli(*FIT).ok()) == ["steps 10 to 14 cannot be compared, because of that"]


@pytest.mark.slow
def test_steps_without_a_loss_are_not_said_to_reproduce(cli, killed):
    killed(model={"class_path": "repeating.Lossless"})
    assert repeated(cli(*FIT).ok()) == ["steps 10 to 14 cannot be compared, because they have no loss"]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model": FORGETFUL}, "steps 10 to 13 cannot be compared, because GPU kernels are not deterministic"),
        slow({"model": FORGETFUL, "trainer": {"deterministic": True}}, "step 12 is the first that differs"),
        slow({}, "steps 10 to 13 reproduced exactly"),
    ],
)
def test_as_on_a_gpu_where_losses_are_read_only_with_a_row(cli, killed, monkeypatch, config, words):
    monkeypatch.setattr(f"{MODULE}.is_on_gpu", lambda trainer: True)
    killed(**config)
    assert repeated(cli(*FIT).ok())[0].startswith(words)


@pytest.mark.slow
def test_a_logged_value_that_differs_is_named_without_a_claim(cli, killed):
    killed(model={"class_path": "repeating.Timed", "init_args": {"name": 'a "tick"'}})
    (message,) = repeated(cli(*FIT).ok())
    assert message.startswith('the loss of steps 10 to 14 reproduced, but at step 11 a "tick" is 0.')
    assert verdict(cli) == ("logs differ", [10, 14])


@pytest.mark.parametrize("name", ["time/mfu", "epoch_time", "tokensPerSec", "GPU memory (MiB)", "peak_GiB", "RSS"])
def test_a_measurement_is_known_by_a_whole_word(name):
    assert is_measurement(name) and not any(map(is_measurement, ["timestep_loss", "items", "gram", "val/rms"]))


@pytest.mark.slow
def test_the_record_is_capped_and_may_be_torn(cli, killed, monkeypatch):
    monkeypatch.setattr("pl_train.features.resume.step_record.MAX_BYTES", 500)
    killed("step:20", trainer={"log_every_n_steps": 50})
    record = cli.cwd / "run/.unsaved_steps"
    header, *lines = (content := record.read_bytes())[content.rindex(b'{"after"') :].splitlines(keepends=True)
    assert 3 < len(lines) < 9
    record.write_bytes(b"".join([header, *lines[:2], lines[2][:9], b"\0\xff" * 9]))
    assert repeated(cli(*FIT).quiet()) == ["steps 10 to 11 reproduced exactly"]


@pytest.mark.gpu
def test_an_ordinary_gpu_resume_raises_no_alarm(cli, killed):
    killed(trainer={"accelerator": "gpu"})
    cli(*FIT).ok()
    assert verdict(cli) in [("reproduced", [10, 13]), ("not compared", [10, 13])]
