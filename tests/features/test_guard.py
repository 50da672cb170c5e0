import pytest
from helpers import checkpoint, column, summary, weights, write_config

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
    assert "Skipped step 3:" in out and "skipped     3 steps" in out
    assert summary(cli.cwd / "run")["skipped_steps"] == 3 and column(cli.cwd / "run", "skipped_steps")[-1] == 3
    assert all_finite(cli.cwd / "run") and None not in column(cli.cwd / "run", "val_loss")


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
