"""Our keys beside callbacks and modules that copy, average, swap or reset the weights themselves."""

import sys
from functools import partial

import pytest
import torch
from helpers import (
    assert_same_run,
    assert_same_weights,
    checkpoint,
    column,
    matrix,
    remarks,
    slow,
    weights,
    write_config,
)

import pl_train

FIT = ["fit", "--config", "config.yaml", "--run.dir", "run"]
SWA = {"swa_lrs": 0.02, "swa_epoch_start": 1, "annealing_epochs": 2, "device": "cpu"}
LERP = {"avg_fn": "copying.lerp"}
CALLBACKS = {
    "swa": {"class_path": "StochasticWeightAveraging", "init_args": SWA},
    "swa with a function": {"class_path": "StochasticWeightAveraging", "init_args": SWA | LERP},
    "ema": {"class_path": "EMAWeightAveraging", "init_args": {"decay": 0.9}},
    "mean": {"class_path": "WeightAveraging", "init_args": {"use_buffers": False}},
}
QUANTIZED = [f"{name} in {linear}" for name in CALLBACKS for linear in ("int8", "nf4")]


def configure(cli, callback, **more):
    cli.add("copying")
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


@pytest.mark.slow
def test_a_model_object_that_comes_quantized_keeps_its_frozen_weights(cli):
    def fit_twice():
        sys.path.insert(0, ".")
        import toy

        model, frozen = toy.Net(width=64), {"params.freeze": ["^blocks"]}
        pl_train.Run("config.yaml", frozen | {"run.dir": "first", "bitsandbytes.linear": "nf4"}, model=model).fit()
        pl_train.Run("config.yaml", {"run.dir": "run", "trainer.callbacks": [CALLBACKS["ema"]]}, model=model).fit()

    write_config(cli.cwd)
    cli.fork(fit_twice).wait().ok()
    assert torch.equal(*(weights(cli.cwd / run)["blocks.0.0.weight"] for run in ("first", "run")))


@pytest.mark.parametrize("kill", ["step:6", slow("step:14")], ids=["before pruning", "after"])
def test_the_lottery_ticket_resets_to_the_weights_that_were_loaded(cli, kill):
    pruning = {"class_path": "ModelPruning", "init_args": {"pruning_fn": "l1_unstructured", "amount": 0.1}}
    configure(cli, pruning, checkpoint={"every_steps": 4})
    cli(*FIT, "--run.dir=first", "--trainer.callbacks=[]", "--model.width=16").ok()
    path = "first/checkpoints/last.ckpt"
    fit = [*FIT, "--model.width=16", f"--weights={path}"]
    cli(*fit, env={"KILL": kill}).killed()
    cli(*fit).ok()
    model = {"class_path": "copying.Preloaded", "init_args": {"path": path}}
    write_config(cli.cwd, model=model, trainer={"callbacks": [pruning]}, optimizer="SGD")
    cli(*FIT, "--run.dir=by_hand").ok()
    assert_same_weights(weights(cli.cwd / "run"), weights(cli.cwd / "by_hand"))


def test_a_copy_from_before_the_weights_loaded_is_named(cli):
    configure(cli, {"class_path": "copying.OwnAverage"})
    cli(*FIT, "--run.dir=first", "--trainer.max_epochs=1").ok()
    fit = [*FIT, "--weights=first", "--trainer.max_epochs=1"]
    cli(*fit).quiet()
    (warning,) = remarks(cli(*fit, "--run.dir=early", "--trainer.callbacks.hook=setup").ok().out)
    assert "keeps the old ones: OwnAverage.average['embedding.weight']" in warning


@pytest.mark.slow
def test_a_weight_that_is_computed_from_another_is_no_copy(cli):
    cli.add("copying")
    write_config(cli.cwd, model={"class_path": "copying.Normed"}, trainer={"max_epochs": 1})
    first = remarks(cli(*FIT, "--run.dir=first").ok().out)
    assert remarks(cli(*FIT, "--weights=first").ok().out) == first


@pytest.mark.slow
def test_lightnings_copy_of_the_hyperparameters_is_not_named(cli):
    def fit(weights):
        sys.path.insert(0, ".")
        import copying

        model = copying.GivenHead(torch.nn.Linear(16, 4))
        pl_train.Run("config.yaml", {"run.dir": f"from {weights}", "weights": weights}, model=model).fit()

    cli.add("copying")
    write_config(cli.cwd, trainer={"max_epochs": 1, "enable_checkpointing": False})
    cli(*FIT, "--trainer.enable_checkpointing=true").ok()
    plain, loaded = (remarks(cli.fork(partial(fit, each)).wait().ok().out) for each in (None, "run"))
    assert loaded == plain


@pytest.mark.slow
def test_a_quantized_averaged_model_of_the_users_fails_with_the_reason(cli):
    cli.add("copying")
    write_config(cli.cwd, model={"class_path": "copying.HoldsAveragedModel"})
    result = cli(*FIT, "--bitsandbytes.linear=int8")
    assert result.status == 1 and "holds frozen weights as packed integers" in result.out, result.out


def test_ema_holds_in_a_weights_only_file_and_on_a_resume_whatever_the_module_calls_its_keys(cli):
    arguments = {"dirpath": "mine", "filename": "best", "monitor": "val_loss", "save_weights_only": True}
    trainer = {"callbacks": [{"class_path": "ModelCheckpoint", "init_args": arguments}]}
    cli.add("copying")
    write_config(cli.cwd, model={"class_path": "copying.Renaming"}, trainer=trainer, ema={"decay": 0.9})
    cli(*FIT, "--run.dir=whole").ok()
    assert_same_weights(torch.load(cli.cwd / "mine/best.ckpt")["state_dict"], weights(cli.cwd / "whole", "best"))
    out = cli("validate", "--config=whole", "--ckpt_path=mine/best.ckpt", "--ema=false").ok().out
    assert "`ema: false` changes nothing here" in out
    cli(*FIT, env={"KILL": "step:14"}).killed()
    cli(*FIT).ok()
    assert_same_run(cli.cwd / "run", cli.cwd / "whole")


def test_an_edit_in_a_validation_hook_reaches_training_under_ema_or_is_named(cli):
    cli.add("copying")
    write_config(cli.cwd, model={"class_path": "copying.Shrinking"})
    cli(*FIT, "--run.dir=plain").ok()
    cli(*FIT, "--ema.decay=0.9").quiet()
    assert_same_weights(checkpoint(cli.cwd / "run")["pl_train"]["trained"], weights(cli.cwd / "plain"))
    (warning,) = remarks(
        cli(*FIT, "--run.dir=lost", "--ema.decay=0.9", "--model.hook=on_validation_epoch_end").ok().out
    )
    assert "validation has changed ema's average of head.weight," in warning


@pytest.mark.parametrize(
    "keys",
    [{"trainer": {"callbacks": ["copying.OwnAverage"]}}, slow({"model": {"class_path": "copying.SelfAveraging"}})],
    ids=["callback", "module"],
)
def test_ema_leaves_training_alone_beside_a_swap_of_the_users(cli, keys):
    cli.add("copying")
    write_config(cli.cwd, **keys)
    cli(*FIT, "--run.dir=plain").ok()
    cli(*FIT, "--ema.decay=0.9").ok()
    assert_same_weights(checkpoint(cli.cwd / "run")["pl_train"]["trained"], weights(cli.cwd / "plain"))
    assert_same_weights(weights(cli.cwd / "run", "best"), weights(cli.cwd / "plain", "best"))


@pytest.mark.slow
def test_a_change_at_the_end_of_training_applies_to_the_average(cli):
    configure(cli, "copying.Halving", ema={"decay": 0.9})
    cli(*FIT).ok()
    assert torch.equal(weights(cli.cwd / "run", "final")["head.weight"], weights(cli.cwd / "run")["head.weight"] / 2)


@pytest.mark.slow
def test_ema_beside_an_averaging_callback_is_warned_of(cli):
    configure(cli, CALLBACKS["ema"], ema={"decay": 0.9})
    assert "ema and EMAWeightAveraging both average" in cli(*FIT, "--trainer.max_epochs=1").ok().out


def test_the_average_of_a_weight_that_is_frozen_later_reaches_it(cli):
    cli.add("copying")
    write_config(cli.cwd, model={"class_path": "copying.FreezingLater"}, ema={"decay": 0.4})
    cli(*FIT).ok()
    last = checkpoint(cli.cwd / "run")
    torch.testing.assert_close(last["state_dict"]["head.weight"], last["pl_train"]["trained"]["head.weight"])


@pytest.mark.parametrize("assigns", [False, slow(True)])
def test_a_write_to_a_quantized_weight_through_its_parameter_stops_the_run(cli, assigns):
    cli.add("copying")
    write_config(cli.cwd, model={"class_path": "copying.Momentum", "init_args": {"assigns": assigns}})
    result = cli(*FIT, "--bitsandbytes.linear=int8")
    assert result.status == 2 and "written to the packed weights of teacher." in result.out, result.out


@pytest.mark.slow
def test_pruning_a_quantized_layer_is_refused(cli):
    pruning = {"class_path": "ModelPruning", "init_args": {"pruning_fn": "l1_unstructured"}}
    configure(cli, pruning, params={"freeze": ["^blocks"]})
    cli(*FIT, "--bitsandbytes.linear=nf4").refused("ModelPruning cannot prune")


def test_what_a_callback_does_past_params_is_named(cli):
    cli.add("copying")
    thawing = {"class_path": "BackboneFinetuning", "init_args": {"unfreeze_backbone_at_epoch": 1}}
    params = {"freeze": [r"^blocks\.0"], "decay_biases_and_norms": False}
    write_config(cli.cwd, model={"class_path": "copying.WithBackbone"}, trainer={"callbacks": [thawing]}, params=params)
    thawed, added = remarks(cli(*FIT).ok().out)
    assert "params.freeze no longer holds for blocks.0.0.weight, blocks.0.0.bias:" in thawed
    assert "blocks.1.0.bias have lr 0.01 and weight decay 0.01." in added
