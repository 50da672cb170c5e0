"""`params`, `ema`, `checkpoint.trainable_only` and `evaluation.seed`."""

import functools
import json

import pytest
import safetensors.torch
import torch
from helpers import assert_same_run, assert_same_weights, checkpoint, column, rows, slow, summary, weights, write_config

FIT = ["fit", "--config", "config.yaml", "--run.dir", "run"]


def settings_by_name(run):
    groups = checkpoint(run)["pl_train"]["built"]["optimizers"][0]["groups"]
    live = checkpoint(run)["optimizer_states"][0]["param_groups"]
    return {name: values for group, values in zip(groups, live, strict=True) for name in group["params"]}


@pytest.mark.parametrize(
    "optimizer", [None, {"class_path": "AdamW", "init_args": {"lr": 0.01}}], ids=["module's", "config's"]
)
def test_freezing_groups_layer_decay_and_undecayed_biases(cli, optimizer):
    params = {
        "freeze": [r"^encoder\.0"],
        "groups": [{"match": "^head", "lr": 0.1, "weight_decay": 0.3}],
        "decay_biases_and_norms": False,
        "layer_decay": {"rate": 0.5, "layers": ["^embedding|^encoder", r"^blocks\.(\d+)"]},
    }
    write_config(cli.cwd, params=params, optimizer=optimizer)
    out = cli(*FIT).ok().out
    cli("export", "--config", "config.yaml", "--out", "first.safetensors").ok()

    found = {name: (group["lr"], group["weight_decay"]) for name, group in settings_by_name(cli.cwd / "run").items()}
    assert (found["head.weight"], found["head.bias"]) == ((pytest.approx(0.1), 0.3), (pytest.approx(0.1), 0))
    assert (found["blocks.1.0.weight"], found["blocks.0.0.bias"]) == ((0.005, 0.01), (0.0025, 0))
    assert (found["embedding.weight"], found["encoder.1.weight"]) == ((0.00125, 0.01), (0.00125, 0))
    assert "1,924 trainable" in out and "^head, 64 parameters, lr 0.1, decay 0.3" in out
    first, last = safetensors.torch.load_file(cli.cwd / "first.safetensors"), weights(cli.cwd / "run")
    assert [name for name in last if torch.equal(first[name], last[name])] == ["encoder.0.weight", "encoder.0.bias"]


@pytest.mark.parametrize(
    "scheduler",
    [
        {"class_path": "pl_train.WarmupCosine", "init_args": {"warmup_steps": 3, "min_lr": 0.001}},
        {"class_path": "OneCycleLR", "init_args": {"max_lr": 0.01, "total_steps": 30}, "interval": "step"},
        {"class_path": "CosineAnnealingLR", "init_args": {"T_max": 4}},
    ],
    ids=lambda spec: spec["class_path"],
)
def test_schedules_keep_the_groups_ratio(cli, scheduler):
    write_config(cli.cwd, params={"groups": [{"match": "^head", "lr": 0.05}]}, lr_scheduler=scheduler)
    cli(*FIT).ok()
    rest, head = column(cli.cwd / "run", "lr/0"), column(cli.cwd / "run", "lr/1")
    assert len(set(rest)) > 2 and head == pytest.approx([5 * rate for rate in rest])


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"freeze": [r"^encodr\."]}, ["params.freeze", "encoder.0.bias"]),
        ({"groups": [{"match": "heda", "lr": 1}]}, ["params.groups", "head.bias"]),
        ({"freeze": ["("]}, ["regular expression"]),
        ({"freeze": ["."]}, ["no parameter to train"]),
        ({"freeze": ["head"], "groups": [{"match": "head", "lr": 1}]}, ["frozen"]),
    ],
    ids=str,
)
def test_a_pattern_that_does_nothing_is_refused(cli, params, words):
    write_config(cli.cwd, params=params)
    cli(*FIT).refused(*words)


def test_the_average_is_validated_saved_and_exported_and_leaves_training_alone(cli):
    write_config(cli.cwd, data={"size": 4}, trainer={"max_epochs": 1})
    history = []
    for epochs in (1, 2, 3):
        cli(*FIT, "--run.dir", "plain", "--trainer.max_epochs", epochs).ok()
        history.append(weights(cli.cwd / "plain"))
    cli(*FIT, "--trainer.max_epochs", 3, "--ema.decay", 0.75).ok()
    run = cli.cwd / "run"

    expected = (history[0]["head.weight"] * 0.75 + history[1]["head.weight"] * 0.25) * 0.75 + history[2][
        "head.weight"
    ] * 0.25
    assert torch.allclose(weights(run)["head.weight"], expected)
    assert_same_weights(checkpoint(run)["pl_train"]["trained"], history[2])
    assert column(run, "val_loss")[1:] != column(cli.cwd / "plain", "val_loss")[1:]
    cli("validate", "--config", "run").ok()
    assert json.loads((run / "eval/validate.json").read_text())["val_loss"] == summary(run)["best"]["value"]
    cli("export", "--config", "run", "--out", "out.safetensors").ok()
    assert_same_weights(safetensors.torch.load_file(cli.cwd / "out.safetensors"), weights(run, "best"))


def test_the_average_leaves_training_alone_when_a_callback_restores_a_checkpoint(cli):
    cli.add("tuning")
    write_config(cli.cwd, trainer={"callbacks": ["tuning.LateFinder"]})
    cli(*FIT, "--run.dir", "plain").ok()
    cli(*FIT, "--ema.decay", 0.9).ok()
    last = checkpoint(cli.cwd / "run")
    assert last["global_step"] == 30
    assert_same_weights(last["pl_train"]["trained"], weights(cli.cwd / "plain"))


def test_the_average_is_refused_with_pruning(cli):
    pruning = {"class_path": "ModelPruning", "init_args": {"pruning_fn": "l1_unstructured"}}
    write_config(cli.cwd, trainer={"callbacks": [pruning]}, ema={"decay": 0.9})
    cli(*FIT).refused("ema", "ModelPruning")
    cli(*FIT, "--trainer.callbacks.apply_pruning=false", "--trainer.max_epochs=1").ok()


@pytest.mark.parametrize("model", ["tuning.Pruned", slow("tuning.Growing")])
def test_a_weight_that_training_renames_or_reshapes_ends_the_average(cli, model):
    cli.add("tuning")
    write_config(cli.cwd, model={"class_path": model}, ema={"decay": 0.9})
    result = cli(*FIT)
    assert result.status == 2 and "renamed, removed or reshaped head.weight" in result.out, result.out


@pytest.mark.parametrize("more", [[], slow(["--bitsandbytes.linear", "true"]), slow(["--trainer.devices", 2])], ids=str)
def test_trainable_only_checkpoints(cli, more):
    write_config(cli.cwd, trainer={"max_epochs": 1})
    cli(*FIT, "--run.dir", "base").ok()
    tune = [
        *FIT,
        "--weights.path",
        "base",
        "--params.freeze",
        "[^blocks, ^embedding]",
        "--trainer.max_epochs",
        3,
        *more,
    ]
    cli(*tune, "--run.dir", "whole").ok()
    cli(*tune, "--checkpoint.trainable_only", env={"KILL": "step:12"}).killed()
    cli(*tune, "--checkpoint.trainable_only").ok()
    run = cli.cwd / "run"

    assert {name.split(".")[0] for name in weights(run)} == {"encoder", "head"}
    assert rows(run) == rows(cli.cwd / "whole")
    cli("export", "--config", "run", "--out", "out.safetensors").ok()
    assert_same_weights(safetensors.torch.load_file(cli.cwd / "out.safetensors"), weights(cli.cwd / "whole", "best"))
    cli("validate", "--config", "run").ok()

    cli(*FIT, "--run.dir", "base", "--trainer.max_epochs", 2).ok()
    cli("validate", "--config", "run").refused("frozen weights", "no longer the same")


def test_seeded_validation_compares_across_epochs_and_leaves_training_alone(cli):
    write_config(cli.cwd, data={"noisy_val": True}, evaluation={"seed": 5})
    cli(*FIT).ok()
    cli(*FIT, "--run.dir", "unvalidated", "--trainer.limit_val_batches", 0).ok()
    assert_same_weights(weights(cli.cwd / "run"), weights(cli.cwd / "unvalidated"))
    cli(*FIT, "--run.dir", "still", "--model.lr", 0).ok()
    assert len(set(column(cli.cwd / "still", "val_loss"))) == 1


@pytest.mark.parametrize(
    "more",
    [
        {"zero": {"stage": 2}, "ema": {"decay": 0.9}, "bitsandbytes": True},
        slow({"zero": {"stage": 3}}),
        slow({"speed": {"compile": False}, "ema": {"decay": 0.9}}),
        slow({"speed": True, "ema": {"decay": 0.9}}),
    ],
    ids=["ZeRO 2", "ZeRO 3", "fused", "compiled"],
)
def test_the_keys_combine_on_two_ranks_and_resume_exactly(cli, more, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))  # builds no C++
    base = ["fit", "--config", write_config(cli.cwd, "base.yaml", trainer={"max_epochs": 1}), "--run.dir", "base"]
    cli(*base).ok()
    keys = {
        "weights": {"path": "base"},
        "params": {"freeze": [r"^blocks\.0"], "groups": [{"match": "^head", "lr": 0.03}]},
        "checkpoint": {"trainable_only": True, "every_steps": 1},
        "activation_checkpointing": ["Sequential"],
        "evaluation": {"seed": 1, "test_after_fit": True},
        "lr_scheduler": "pl_train.WarmupCosine",
    }
    write_config(cli.cwd, data={"val_size": 9}, trainer={"devices": 2, "max_epochs": 2}, **keys, **more)
    cli(*FIT, "--run.dir", "whole").ok()
    cli(*FIT, env={"KILL": "step:8"}).killed()
    assert "from step 7" in cli(*FIT).ok().out
    run = cli.cwd / "run"

    assert_same_run(run, cli.cwd / "whole")
    assert "blocks.0.0.weight" not in weights(run)
    tested = json.loads((run / "eval/test.json").read_text())["test_loss"]
    assert tested == pytest.approx(summary(run)["best"]["value"], abs=1e-5)
    cli("export", "--config", "run", "--out", "out.safetensors").ok()
    exported = safetensors.torch.load_file(cli.cwd / "out.safetensors")
    assert torch.equal(exported["blocks.0.0.weight"], weights(cli.cwd / "base", "best")["blocks.0.0.weight"])
