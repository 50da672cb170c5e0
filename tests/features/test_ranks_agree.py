"""The ranks train one model, log what they mean and get their own data, or the run says so."""

import json
import re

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
    stock_weights,
    summary,
    weights,
    write_config,
)

FIT = ["fit", "--config", "config.yaml", "--run.dir"]
FINDS_UNUSED = {"strategy": "ddp_find_unused_parameters_true"}


def configure(cli, name, how=None, **trainer):
    cli.add("ranks_agree")
    model = {"class_path": f"ranks_agree.{name}", "init_args": {"how": how} if how else {}}
    return write_config(cli.cwd, model=model, data=False, trainer={"devices": 2, "max_epochs": 2} | trainer)


def ddp(**options):
    return {"strategy": {"class_path": "lightning.pytorch.strategies.DDPStrategy", "init_args": options}}


FINETUNING = {
    "class_path": "lightning.pytorch.callbacks.BackboneFinetuning",
    "init_args": {"unfreeze_backbone_at_epoch": 1, "backbone_initial_lr": 0.02},
}
UNFREEZING = {
    "in the step": ("Unfreezes", None, {}),
    "by a callback": ("Finetuned", None, {"callbacks": [FINETUNING]}),
    "while accumulating": ("Unfreezes", None, {"accumulate_grad_batches": 2, **ddp(gradient_as_bucket_view=True)}),
    "freezing the rest": ("Unfreezes", "swaps", {}),
    "and freezing again": ("Unfreezes", "freezes_again", FINDS_UNUSED),
    "in manual optimization": ("UnfreezesByHand", None, {}),
}


@pytest.mark.parametrize("case", matrix(UNFREEZING, quick=["in the step"]))
def test_unfreezing_on_two_ranks_trains_as_on_one(cli, case):
    name, how, trainer = UNFREEZING[case]
    configure(cli, name, how, **trainer)
    cli(*FIT, "two").ok()
    cli(*FIT, "one", "--trainer.devices", 1).ok()
    torch.testing.assert_close(weights(cli.cwd / "two"), weights(cli.cwd / "one"))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["never", *UNFREEZING])
def test_three_ranks_resume_exactly_before_and_after_unfreezing(cli, case):
    name, how, trainer = UNFREEZING.get(case, ("Base", None, {}))
    configure(cli, name, how, devices=3, max_epochs=3, **trainer)
    cli(*FIT, "whole").ok()
    killed = [*FIT, "killed", "--checkpoint.every_steps", 1]
    for kill in ("step:3", "step:3", "step:3", "step:3"):
        cli(*killed, env={"KILL": kill}).killed()
    cli(*killed).ok()
    assert_same_weights(weights(cli.cwd / "killed"), weights(cli.cwd / "whole"))


@pytest.mark.parametrize(
    ("name", "how", "trainer", "names", "cause"),
    [
        ("Drifts", "edits", {}, "head.bias.", "your code changes weights"),
        slow("Drifts", "rate", {}, "backbone.0.weight", "the learning rates differ"),
        slow("UnfreezesByHand", "bare_backward", {}, "head.weight, head.bias.", "a `loss.backward()`"),
        slow("Unfreezes", None, ddp(static_graph=True), "backbone.0.weight", "these parameters were added or unfrozen"),
    ],
)
def test_unequal_weights_are_saved_and_then_fail_the_run(cli, name, how, trainer, names, cause):
    configure(cli, name, how, **trainer)
    step = 2 if name == "UnfreezesByHand" else 4  # as `global_step` counts
    result = cli(*FIT, "run", "--checkpoint.every_steps", step)
    assert result.status == 1 and "Traceback" not in result.out, result.out
    assert f"weights differ at step 4: {names}" in result.out and f"likely cause: {cause}" in result.out
    assert summary(cli.cwd / "run")["status"] == "failed" and checkpoint(cli.cwd / "run")["global_step"] == step


@pytest.mark.slow
def test_unequal_weights_without_checkpoints_and_when_they_are_allowed(cli):
    configure(cli, "Drifts", "edits")
    result = cli(*FIT, "unsaved", "--trainer.enable_checkpointing", False)
    assert result.status == 1 and "weights differ at step 8: head.bias." in result.out
    cli(*FIT, "allowed", "--distributed.compare_weights", False).quiet()


@pytest.mark.slow
def test_a_stop_and_the_resume_tell_of_unequal_weights(cli):
    configure(cli, "Drifts", "edits", max_epochs=3)
    stopped = cli(*FIT, "run", env={"KILL": "step:6", "SIGNAL": "SIGTERM"})
    assert stopped.status == 143 and "weights differ at step 6" in stopped.out
    assert "different values of head.bias, and now all have rank 0's" in cli(*FIT, "run").ok().out


@pytest.mark.parametrize("more", [[], slow(["--ema.decay", 0.5])], ids=["plain", "ema"])
def test_validation_scores_the_buffers_that_are_saved_and_training_keeps_its_own(cli, more):
    config = configure(cli, "Normed")
    cli(*FIT, "run", *more).ok()
    cli("validate", "--config", "run", "--ckpt_path", "last", "--trainer.devices", 1).ok()
    scored = json.loads((cli.cwd / "run/eval/validate.json").read_text())["val_loss"]
    assert column(cli.cwd / "run", "val_loss")[-1] == pytest.approx(scored, rel=1e-5)
    trained = weights(cli.cwd / "run") | checkpoint(cli.cwd / "run")["pl_train"].get("trained", {})
    assert_same_weights(trained, stock_weights(cli, config))


EARLY_STOPPING = {"class_path": "lightning.pytorch.callbacks.EarlyStopping", "init_args": {"monitor": "epoch_end/owl"}}


@pytest.mark.parametrize(
    "more",
    [
        [],
        slow(["--evaluation.exact", False]),
        slow(["--trainer.callbacks+", "ranks_agree.ReadsAlone", "--trainer.limit_val_batches", 0]),
    ],
    ids=["plain", "padded", "read by one rank"],
)
def test_logged_values_are_matched_by_name(cli, more):
    validates = "--trainer.limit_val_batches" not in more
    configure(cli, "Logs", log_every_n_steps=1, callbacks=[] if validates else [EARLY_STOPPING])
    cli(*FIT, "run", *more).ok()
    logged = {}
    for row in rows(cli.cwd / "run"):
        for name, value in row.items():
            logged.setdefault(name, set()).add(value)
    places = ["step/{}", "update/{}", "both/{}_step", "both/{}_epoch", "metric/{}", "batch_end/{}", "epoch_end/{}"]
    places += ["val/{}_step", "val/{}_epoch", "val_end/{}"] * validates
    means = {"cat": 2, "dog": 200, "fox": 7, "owl": 9}
    expected = {place.format(kind): {mean} for place in places for kind, mean in means.items()}
    expected |= {"largest/cat": {3}, "largest/dog": {300}, "uneven": {3}}
    assert {name: logged.get(name) for name in expected} == expected


@pytest.mark.slow
def test_values_that_other_ranks_logged_survive_a_resume(cli):
    configure(cli, "Logs", log_every_n_steps=1)
    cli(*FIT, "whole").ok()
    cli(*FIT, "killed", "--checkpoint.every_steps", 1, env={"KILL": "step:7"}).killed()
    cli(*FIT, "killed").ok()
    assert rows(cli.cwd / "killed") == rows(cli.cwd / "whole")


SAME = "Ranks 0 and 1 get the same samples from the training loader"
WARNINGS = {
    "stream": f"{SAME}. Lightning does not shard an IterableDataset",
    "short stream": SAME,
    "augmented stream": "Ranks 0 and 1 seem to get the same samples",
    "one of two": f"{SAME} ['whole'].",
    "curriculum": "On several ranks Lightning shuffles the order of the training sampler Backwards.",
    "fewer": "On several ranks Lightning shuffles the whole dataset, and ignores the training sampler RandomSampler.",
    "in batches": "On several ranks Lightning shuffles the whole dataset, and ignores the training sampler Backwards.",
    **dict.fromkeys(["sharded stream", "shuffled", "weighted", "in order"]),
}


@pytest.mark.parametrize("how", matrix(WARNINGS, quick=["stream", "curriculum"]))
def test_warnings_about_the_training_data(cli, how):
    configure(cli, "Loads", how, reload_dataloaders_every_n_epochs=1)
    out, start = cli(*FIT, "run").ok().out, WARNINGS[how]
    assert [line[: len(start or line)] for line in remarks(out)] == ([start] if start else [])
    assert bool(re.search(r"^sampler +shuffled", out, re.MULTILINE)) == (how == "in order")


@pytest.mark.slow
def test_a_sampler_that_is_left_alone_must_shard_itself(cli):
    configure(cli, "Loads", "curriculum", use_distributed_sampler=False)
    assert remarks(cli(*FIT, "run").ok().out) == [f"{SAME}. Give it a DistributedSampler, or split its data by rank."]
