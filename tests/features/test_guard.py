import random

import pytest
import torch
from helpers import (
    assert_same_run,
    assert_same_weights,
    checkpoint,
    column,
    matrix,
    remarks,
    rows,
    slow,
    summary,
    weights,
    write_config,
)

from pl_train.features.guard.tally import Window

FIT = ["fit", "--config", "config.yaml", "--run.dir", "run"]
SCALER = {
    "class_path": "lightning.pytorch.plugins.MixedPrecision",
    "init_args": {"precision": "16-mixed", "device": "cpu"},
}


def all_finite(run):
    return all(tensor.isfinite().all() for tensor in weights(run).values())


@pytest.mark.parametrize(
    "trainer",
    [
        {},
        {"devices": 2},
        {"accumulate_grad_batches": 2, "gradient_clip_val": 1},
        {"plugins": [SCALER], "gradient_clip_val": 1},
    ],
    ids=["plain", "one of two ranks", "accumulation", "scaler"],
)
def test_a_nan_step_is_skipped_counted_and_reported(cli, trainer):
    write_config(cli.cwd, model={"bad_steps": [2, 3, 7], "norm": True}, trainer=trainer)
    out = cli(*FIT).ok().out
    assert out.count("Skipped step 2:") == 1 and "skipped     3 steps" in out
    assert summary(cli.cwd / "run")["skipped_steps"] == 3 and column(cli.cwd / "run", "skipped_steps")[-1] == 3
    assert all_finite(cli.cwd / "run") and None not in column(cli.cwd / "run", "val_loss")


def test_a_spoiled_buffer_that_is_too_large_to_restore_is_named(cli):
    cli.add("copying")
    write_config(cli.cwd, model={"class_path": "copying.Quantizing", "init_args": {"bad_steps": [2]}})
    result = cli(*FIT)
    assert result.status == 1 and result.out.count("The buffer blocks.2.codes now holds NaN") == 1, result.out


def test_an_infinite_loss_with_finite_gradients_is_skipped_on_all_ranks(cli):
    cli.add("overflowing")
    write_config(cli.cwd, model={"class_path": "overflowing.InfiniteLoss"}, trainer={"devices": 2, "max_steps": 3})
    cli(*FIT).ok()
    assert checkpoint(cli.cwd / "run")["optimizer_states"][0]["state"][0]["step"] == 2


@pytest.mark.parametrize(("flags", "count"), [([], 10), (["--guard.max_skipped_in_a_row", 3], 3)])
def test_too_many_in_a_row_end_the_run(cli, flags, count):
    write_config(cli.cwd, model={"bad_steps": list(range(12, 30))})
    result = cli(*FIT, *flags)
    assert (
        result.status == 1 and f"not finite in {count} steps in a row" in result.out and "Traceback" not in result.out
    )
    assert all_finite(cli.cwd / "run") and summary(cli.cwd / "run")["status"] == "failed"


def test_the_scalers_early_overflows_are_not_counted(cli):
    cli.add("overflowing")
    fused = {"class_path": "AdamW", "init_args": {"fused": True}}
    write_config(
        cli.cwd,
        model={"class_path": "overflowing.Steep"},
        optimizer=fused,
        trainer={"plugins": [SCALER], "gradient_clip_val": 1},
    )
    cli(*FIT, "--guard.max_skipped_in_a_row", 2).ok()
    assert checkpoint(cli.cwd / "run")["MixedPrecision"]["scale"] <= 2**16 / 2**5
    assert summary(cli.cwd / "run")["skipped_steps"] == 0


def test_weights_that_blow_up_do_not_replace_a_good_checkpoint(cli):
    scheduler = {"class_path": "StepLR", "init_args": {"step_size": 9, "gamma": 1e40}, "interval": "step"}
    write_config(
        cli.cwd, optimizer={"class_path": "SGD", "init_args": {"lr": 0.01, "weight_decay": 9}}, lr_scheduler=scheduler
    )
    result = cli(*FIT, "--checkpoint.every_steps", 1)
    assert result.status == 1 and "no longer finite" in result.out
    assert all_finite(cli.cwd / "run") and checkpoint(cli.cwd / "run")["global_step"] == 9


NORMS = {
    "plain": {},
    "accumulation": {"trainer": {"accumulate_grad_batches": 2}},
    "two ranks": {"trainer": {"devices": 2}},
    "scaler": {"trainer": {"plugins": [SCALER]}},
    "bf16": {"trainer": {"precision": "bf16-true"}},
    "manual optimization": {"model": {"class_path": "watching.ClipsByHand"}, "trainer": {"gradient_clip_val": None}},
}


@pytest.mark.parametrize("setup", matrix(NORMS, ["accumulation", "scaler", "manual optimization"]))
def test_grad_norm_is_logged_before_clipping(cli, setup):
    cli.add("watching")
    keys = {"model": {"class_path": "watching.Measuring"}} | NORMS[setup]
    trainer = {"gradient_clip_val": 0.01, "max_epochs": 2} | keys.pop("trainer", {})
    write_config(cli.cwd, trainer=trainer, **keys)
    cli(*FIT).ok()
    logged = [
        row for row in rows(cli.cwd / "run") if row.get("grad_norm") or row.get("measured")
    ]  # null on an overflow
    assert len(logged) >= 4 and min(row["measured"] for row in logged) > 0.1
    assert [row["grad_norm"] for row in logged] == pytest.approx([row["measured"] for row in logged], rel=1e-5)


@pytest.mark.parametrize("stage", [slow(1), 2, slow(3)])
def test_zero_logs_ddps_grad_norm(cli, stage):
    write_config(cli.cwd, trainer={"devices": 2, "gradient_clip_val": 0.1, "max_epochs": 1})
    cli(*FIT).ok()
    cli(*FIT[:-1], "zero", "--zero.stage", stage).ok()
    assert column(cli.cwd / "zero", "grad_norm") == pytest.approx(column(cli.cwd / "run", "grad_norm"), rel=1e-3)


def test_a_modules_own_grad_norm_stays_alone(cli):
    cli.add("watching")
    write_config(cli.cwd, model={"class_path": "watching.OwnNorm"})
    cli(*FIT).ok()
    assert column(cli.cwd / "run", "grad_norm") == [-1] * 3


FUSED_ADAM = {"class_path": "AdamW", "init_args": {"fused": True}}
LEAVING_OUT = {
    "buffers, accumulation and ema": {"trainer": {"accumulate_grad_batches": 2}, "ema": {"decay": 0.5}},
    "two ranks": {"trainer": {"devices": 2}},
    "zero": {"trainer": {"devices": 2}, "zero": {"stage": 2}},
    "manual optimization": {"model": {"class_path": "toy.ByHand"}},
    "the scaler with a fused optimizer": {"trainer": {"plugins": [SCALER]}, "optimizer": FUSED_ADAM},
    "8-bit": {"bitsandbytes": True},
}


@pytest.mark.parametrize("setup", matrix(LEAVING_OUT, ["buffers, accumulation and ema", "two ranks"]))
def test_steps_that_are_left_out_run_and_change_nothing_and_are_not_counted(cli, setup):
    keys = {"model": {"norm": True, "bad_steps": [5]}} | LEAVING_OUT[setup]
    guard = {"skip_steps": [[4, 8]], "max_skipped_in_a_row": 1}
    write_config(cli.cwd, **keys, guard=guard, checkpoint={"keep_every": 1})
    assert "guard       leaves out step 4 to 7" in cli(*FIT).ok().out
    run = cli.cwd / "run"
    states = {step: checkpoint(run, f"history-{step}") for step in (3, 4, 8, 9)}
    assert_same_weights(states[4]["state_dict"], states[8]["state_dict"])
    torch.testing.assert_close(*(states[step]["optimizer_states"][0]["state"] for step in (4, 8)), rtol=0, atol=0)
    for first, second in ((3, 4), (8, 9)):
        assert not torch.equal(*(states[step]["state_dict"]["head.bias"] for step in (first, second)))
    assert summary(run)["skipped_steps"] == 0 and 7 in column(run, "step")
    cli(*FIT[:-1], "killed", env={"KILL": "step:7"}).killed()
    cli(*FIT[:-1], "killed").ok()
    assert_same_run(cli.cwd / "killed", run)


def test_steps_that_are_past_cannot_be_left_out(cli):
    write_config(cli.cwd, guard={"skip_steps": [[2, 4]]})
    cli(*FIT, "--guard.skip_steps", "[[4, 4]]").refused("[[7, 8]]")
    cli(*FIT, "--guard.skip_steps", "[4, 5]").refused("guard.skip_steps")
    cli(*FIT, env={"KILL": "step:15"}).killed()
    out = cli(*FIT, "--guard.skip_steps", "[[2, 6], [12, 13]]").ok().out
    assert "has step 4, which has been trained already" in out and "because guard.skip_steps has changed" in out
    cli(*FIT, "--guard.skip_steps", "[[20, 21]]").refused("--ckpt_path step:20")


def spiking(cli, steps, **keys):
    cli.add("watching")
    write_config(cli.cwd, model={"class_path": "watching.Spiking", "init_args": {"steps": steps}}, **keys)


@pytest.mark.parametrize(
    "keys", [{}, {"trainer": {"devices": 2, "max_epochs": 6}}, slow({"zero": {"stage": 1}})], ids=["one", "two", "zero"]
)
def test_a_spike_is_skipped_as_if_it_were_left_out_also_after_a_kill(cli, keys):
    spiking(cli, [13, 22], checkpoint={"every_steps": 4}, **keys)
    out = cli(*FIT, "--guard.skip_spikes", "true").ok().out
    assert [line.partition(":")[0] for line in remarks(out)] == ["Skipped step 13", "Skipped step 22"]
    assert "To see why: pl-train explain --config run --step 22" in out
    cli(*FIT[:-1], "left_out", "--guard.skip_steps", "[[13, 14], [22, 23]]").quiet()
    assert_same_weights(weights(cli.cwd / "left_out"), weights(cli.cwd / "run"))
    cli(*FIT[:-1], "killed", "--guard.skip_spikes", "true", env={"KILL": "step:22"}).killed()
    cli("fit", "--config", "killed").ok()
    assert_same_run(cli.cwd / "killed", cli.cwd / "run")
    assert summary(cli.cwd / "killed")["first_skipped_step"] == 13


def test_a_lasting_spike_is_reported_once_or_ends_the_run(cli):
    spiking(cli, list(range(15, 30)))
    (said,) = remarks(cli(*FIT).ok().out)
    assert said.startswith("Step 15 is a spike") and summary(cli.cwd / "run")["skipped_steps"] == 0
    result = cli(*FIT[:-1], "skipping", "--guard.skip_spikes", "true", "--guard.max_skipped_in_a_row", 4)
    assert result.status == 1 and "spiked in 4 steps in a row, up to step 18" in result.out


@pytest.mark.parametrize("seed", range(5))
def test_the_rule_for_spikes_is_as_stated(seed):
    draw, window, norms = random.Random(seed), Window(), []
    for _ in range(300):
        norm = draw.choice([0.0, 1.0, draw.lognormvariate(0, 2), draw.lognormvariate(0, 2)])
        recent = sorted(norms[-100:])
        assert window.ratio(norm) == (norm / recent[len(recent) * 3 // 4] if len(recent) >= 10 else 0)
        window.add(norm)
        norms += [norm] * (norm > 0)
        window = Window(window.norms) if draw.random() < 0.1 else window
