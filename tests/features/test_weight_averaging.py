"""Lightning's averaging callbacks copy the module before our keys change it."""

import pytest
import torch
from helpers import assert_same_run, assert_same_weights, column, matrix, slow, weights, write_config

FIT = ["fit", "--config", "config.yaml", "--run.dir", "run"]
SWA = {"swa_lrs": 0.02, "swa_epoch_start": 1, "annealing_epochs": 2, "device": "cpu"}
LERP = {"avg_fn": "lerping.lerp"}
CALLBACKS = {
    "swa": {"class_path": "StochasticWeightAveraging", "init_args": SWA},
    "swa with a function": {"class_path": "StochasticWeightAveraging", "init_args": SWA | LERP},
    "ema": {"class_path": "EMAWeightAveraging", "init_args": {"decay": 0.9}},
    "mean": {"class_path": "WeightAveraging", "init_args": {"use_buffers": False}},
}
QUANTIZED = [f"{name} in {linear}" for name in CALLBACKS for linear in ("int8", "nf4")]


def configure(cli, callback, **more):
    cli.add("lerping")
    write_config(cli.cwd, model={"width": 64}, trainer={"callbacks": [callback]}, optimizer="SGD", **more)


@pytest.mark.parametrize("case", matrix(QUANTIZED, ["ema in int8", "swa with a function in nf4"]))
def test_a_quantized_model_is_averaged_as_32_bits_would_be_from_the_rounded_weights(cli, case):
    name, linear = case.split(" in ")
    configure(cli, CALLBACKS[name], params={"freeze": ["^blocks"]})
    quantized = [*FIT, f"--bitsandbytes.linear={linear}"]
    cli(*quantized, "--run.dir=start", "--trainer.callbacks=[]", "--trainer.max_steps=1").ok()
    rounded = {key: each for key, each in weights(cli.cwd / "start").items() if key.startswith("blocks")}
    torch.save(rounded, cli.cwd / "rounded.pt")
    cli(*quantized).ok()
    cli(*FIT, "--run.dir=plain", "--weights={path: rounded.pt, strict: false}").ok()
    for which in ("best", "last", "final"):
        found = weights(cli.cwd / "run", which)
        assert torch.equal(found["blocks.0.0.weight"], rounded["blocks.0.0.weight"])
        torch.testing.assert_close(found, weights(cli.cwd / "plain", which))


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("ema", "--bitsandbytes.linear=nf4 --checkpoint.trainable_only=true"),
        slow("ema", "--bitsandbytes.linear=int8 --trainer.devices=2"),
        slow("mean", "--checkpoint.trainable_only=true"),
        slow("swa", "--bitsandbytes.linear=nf4 --checkpoint.trainable_only=true"),
    ],
)
def test_a_partly_frozen_model_resumes_exactly(cli, name, flags):
    configure(cli, CALLBACKS[name], params={"freeze": ["^blocks"]}, checkpoint={"every_steps": 4})
    fit = [*FIT, *flags.split()]
    cli(*fit, env={"KILL": "step:14"}).killed()
    cli(*fit).ok()
    cli(*fit, "--run.dir=whole").ok()
    assert_same_run(cli.cwd / "run", cli.cwd / "whole")
    assert_same_weights(weights(cli.cwd / "run", "final"), weights(cli.cwd / "whole", "final"))
    cli("validate", "--config=run").ok()


def test_the_average_starts_from_the_weights_that_were_loaded(cli):
    configure(cli, {"class_path": "EMAWeightAveraging", "init_args": {"update_starting_at_step": 25}})
    cli(*FIT, "--run.dir=first", "--trainer.callbacks=[]").ok()
    cli(*FIT, "--weights=first/checkpoints/last.ckpt").ok()
    assert column(cli.cwd / "run", "val_loss")[:2] == column(cli.cwd / "first", "val_loss")[-1:] * 2


def test_the_norms_of_stable_embeddings_are_averaged(cli):
    callback = {"class_path": "EMAWeightAveraging", "init_args": {"decay": 0.0}}
    write_config(cli.cwd, bitsandbytes={"embedding": "stable"})
    cli(*FIT, "--run.dir=plain").ok()
    cli(*FIT, f"--trainer.callbacks=[{callback}]").ok()
    assert_same_weights(weights(cli.cwd / "run"), weights(cli.cwd / "plain"))
