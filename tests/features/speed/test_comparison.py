"""Compiled code is compared with eager code. Except where a test says so, Python is traced but no C++ is built."""

import re
from functools import partial

import pytest
import torch
from helpers import assert_same_run, checkpoint, matrix, remarks, rows, slow, weights, write_config

from pl_train.cli import main
from pl_train.features.speed import comparison

pytestmark = pytest.mark.forked_ranks  # which inherit what a test has patched
SPEED = "--speed={fused: false}"
MATCHED = "compiled, and matched the eager code: "


@pytest.fixture
def run(cli):
    def run(*arguments, backend="aot_eager", always_passes=False, **env):
        def command():
            torch.compile = partial(torch.compile, backend=backend)
            if always_passes:
                comparison.find_difference = lambda *_: None
            return main([*arguments, "--config", "config.yaml"])

        return cli.fork(command, env=env).wait()

    return run


@pytest.fixture
def fit(run):
    return lambda name, *flags, **options: run("fit", "--run.dir", name, *flags, **options)


def configure(cli, body="Body", reads_step=False, model=None, trainer=None, **more):
    model = model or {"class_path": "compared.Net", "init_args": {"body": body, "reads_step": reads_step}}
    write_config(cli.cwd, model=model, trainer={"max_epochs": 2, **(trainer or {})}, **more)


def notices(result):
    return [line for line in remarks(result.ok().out) if line.startswith(("From step", "By step"))]


def assert_trained_as_eager(cli, fit, name, **env):
    fit("eager", **env).ok()
    torch.testing.assert_close(weights(cli.cwd / name), weights(cli.cwd / "eager"), atol=2e-5, rtol=1e-4)
    assert rows(cli.cwd / name) == [pytest.approx(row, rel=1e-4) for row in rows(cli.cwd / "eager")]


FAULTS = {
    "output": "the (loss|output) differs from the eager code's by",
    "gradient": r"the gradient of `self.body.gain` differs from the eager code's by 1\.0%",
    "buffer": r"`self.body.total` differs from the eager code's by 1\.0%",
    "absent": "`self.body.gain` gets no gradient, where the eager code gives it one",
    "zeros": "`self.body.spare` gets a gradient, where the eager code gives it none",
}


@pytest.mark.parametrize("fault", matrix(FAULTS, quick=["gradient"]))
def test_a_difference_is_found_in_the_step_and_again_in_its_submodule(cli, fit, fault):
    configure(cli, "Miscompiled")
    result = fit("fast", SPEED, FAULT=fault)
    step, body = notices(result)
    assert re.match(f"From step 1 only the submodules are compiled, as training_step cannot be: {FAULTS[fault]}", step)
    assert re.match(f"From step 1 self.body is not compiled: {FAULTS[fault]}", body)
    assert (
        f"{MATCHED}self.body.layers\n" in result.out and "fell back to eager: training_step, self.body\n" in result.out
    )
    assert_trained_as_eager(cli, fit, "fast", FAULT=fault)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "passes", "fails"),
    [("64-true", 1e-9, 1e-6), ("32-true", 5e-4, 2e-3), ("bf16-mixed", 0.03, 0.5), ("16-true", 0.005, 0.1)],
)
def test_the_tolerance_is_that_of_the_precision(cli, fit, precision, passes, fails):
    configure(cli, "Miscompiled", trainer={"precision": precision, "max_steps": 2})
    assert f"{MATCHED}training_step\n" in fit("small", SPEED, FAULT="gradient", SIZE=passes).ok().out
    assert "`self.body.gain` differs" in notices(fit("large", SPEED, FAULT="gradient", SIZE=fails))[0]


@pytest.mark.slow
def test_the_code_for_a_later_shape_is_compared_too(cli, fit):
    configure(cli, "Miscompiled", data={"size": 43})
    assert notices(fit("fast", SPEED, FAULT="short batch"))[0].startswith("From step 10 only the submodules")
    assert_trained_as_eager(cli, fit, "fast")


@pytest.mark.parametrize("reads_step", [False, slow(True)])
def test_a_cached_draw_is_not_drawn_again(cli, fit, reads_step):
    configure(cli, "Cached", reads_step)
    assert "self.body is not compiled: the compiled code draws random numbers" in notices(fit("fast", SPEED))[1]
    assert_trained_as_eager(cli, fit, "fast")
    if not reads_step:
        assert notices(fit("unchecked", SPEED, always_passes=True)) == []
        with pytest.raises(AssertionError):
            assert_trained_as_eager(cli, fit, "unchecked")


@pytest.mark.slow
def test_with_inductor_a_backward_pass_does_not_read_a_buffers_next_value(cli, fit):
    configure(cli, "Alternating")
    step, body = notices(fit("fast", SPEED, backend="inductor"))
    assert "reads `self.body.count` after the forward pass has changed it" in step and "self.body is not" in body
    assert_trained_as_eager(cli, fit, "fast")


@pytest.mark.slow
def test_a_float64_counter_goes_on_counting(cli, fit):
    configure(cli, "Warming")
    assert "`self.body.count` " in notices(fit("fast", SPEED))[0]
    assert_trained_as_eager(cli, fit, "fast")


@pytest.mark.parametrize("body", ["UnusedHead", slow("UnusedRoot")])
def test_an_unused_output_of_a_submodule_gets_no_gradient(cli, fit, body):
    configure(cli, body, reads_step=True)
    assert "self.body is not compiled: it has several outputs with gradients" in notices(fit("fast", SPEED))[1]
    assert_trained_as_eager(cli, fit, "fast")


@pytest.mark.slow
def test_a_replaced_training_step_is_the_one_that_is_compiled(cli, fit):
    configure(cli, model={"class_path": "compared.Swapping"})
    assert notices(fit("fast", SPEED)) == []
    assert len(checkpoint(cli.cwd / "fast")["pl_train"]["compared"][0]["trusted"]) == 2
    assert_trained_as_eager(cli, fit, "fast")


@pytest.mark.parametrize(("first", "step"), [slow(0, 0), slow(1, 10)])
def test_a_gradient_penalty_runs_eagerly(cli, fit, first, step):
    configure(cli, model={"class_path": "compared.Penalised", "init_args": {"first": first}})
    (notice,) = notices(fit("fast", SPEED))
    assert notice.startswith(f"From step {step} nothing is compiled") and "`create_graph`" in notice
    assert_trained_as_eager(cli, fit, "fast")


@pytest.mark.parametrize(
    "keys",
    [
        {},
        slow({"trainer": {"accumulate_grad_batches": 2, "callbacks": ["compared.Watched"]}}),
        slow({"activation_checkpointing": ["Sequential"], "body": "Dropping", "reads_step": True}),
        slow({"body": "Dropping"}),
    ],
)
def test_a_comparison_leaves_no_trace(cli, fit, keys):
    configure(cli, **{"body": "Collecting"} | keys)
    out = fit("fast", SPEED, backend="aot_eager" if "activation_checkpointing" in keys else "eager").ok().out
    name = "training_step" if keys == {"body": "Dropping"} else "self.body"
    assert f"draws random numbers, so only `check` compares its values: {name}\n" in out
    assert_trained_as_eager(cli, fit, "fast")


@pytest.mark.slow
def test_code_that_sets_a_global_is_not_tried(cli, fit):
    configure(cli, "Global")
    assert "self.body is not compiled: it changes a global" in notices(fit("fast", SPEED))[1]
    assert_trained_as_eager(cli, fit, "fast")


@pytest.mark.parametrize(("before", "after"), [("gradient", ""), slow("", "gradient")])
def test_a_resume_keeps_the_verdict(cli, fit, before, after):
    """The resume would come to the other verdict, were it to compare again."""
    configure(cli, "Miscompiled", checkpoint={"every_steps": 1})
    options = {"SIZE": 0.002, "backend": "eager"}
    whole = fit("whole", SPEED, FAULT=before, **options).ok()
    fit("resumed", SPEED, FAULT=before, KILL="step:5", **options).killed()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(comparison, "find_difference", lambda *_: after and "it differs now")
        resumed = fit("resumed", SPEED, FAULT=before, **options)
    assert notices(resumed) == [] and len(notices(whole)) == (2 if before else 0)
    assert ("fell back to eager: training_step, self.body\n" in resumed.out) == bool(before)
    assert_same_run(cli.cwd / "whole", cli.cwd / "resumed")


@pytest.mark.slow
def test_when_one_rank_finds_a_difference_all_fall_back(cli, fit):
    configure(cli, "Miscompiled", trainer={"devices": 2})
    step, body = notices(fit("fast", SPEED, FAULT="gradient", FAULT_RANK=1))
    assert "as training_step cannot be: on rank 1, the gradient of `self.body.gain` differs" in step
    assert "self.body is not compiled: on rank 1, " in body
    saved = checkpoint(cli.cwd / "fast")["pl_train"]
    assert [each["rejected"] for each in saved["compared"]] == [["training_step", "self.body"]] * 2
    assert [each["scope"] for each in saved["compiling"]] == ["children"] * 2
    assert_trained_as_eager(cli, fit, "fast")


@pytest.mark.slow
def test_on_two_ranks_the_whole_step_is_compiled(cli, fit):
    configure(cli, trainer={"devices": 2, "accumulate_grad_batches": 2})
    assert f"{MATCHED}training_step\n" in fit("fast", SPEED).ok().out
    assert_trained_as_eager(cli, fit, "fast")


@pytest.mark.slow
def test_a_batch_that_is_not_finite_leaves_the_verdict_to_the_next(cli, fit):
    poisoning = {"class_path": "graphed.Poisoning", "init_args": {"batches": [1]}}
    configure(cli, "Miscompiled", trainer={"max_epochs": 1, "callbacks": [poisoning]})
    assert re.match("From step 2 only the submodules .* differs", notices(fit("fast", SPEED, FAULT="gradient"))[0])


CHECKED = {
    "Dropping": (0, "ok     compile     outputs, gradients and buffers match the eager code's: training_step"),
    "CachedWithDropout": (1, "FAULT  compile     training_step is wrong when compiled: the loss differs"),
    "Cached": (0, "note   compile     training_step, self.body will run eagerly: the compiled code draws"),
}


@pytest.mark.parametrize("body", matrix(CHECKED, quick=["CachedWithDropout"]))
def test_check_also_compares_a_step_that_draws(cli, run, body):
    configure(cli, body, trainer={"limit_test_batches": 0, "limit_predict_batches": 0})
    status, line = CHECKED[body]
    result = run("check", SPEED, backend="inductor" if body == "Dropping" else "eager")
    assert line in result.out and (status or "FAULT  compile" not in result.out) and result.status >= status, result.out
