"""With the real bitsandbytes, which runs on a CPU."""

import json
import sys

import pytest
import torch
from helpers import assert_same_weights, checkpoint, column, remarks, slow, summary, uninstall, weights, write_config

from pl_train.cli import main

FIT = ["fit", "--config", "config.yaml", "--run.dir", "run"]


@pytest.fixture(autouse=True)
def models(cli):
    cli.add("for_8bit")


def state_widths(run, optimizer=0):
    """The type of each parameter's first moment, by the parameter's name."""
    saved = checkpoint(run)
    names = [
        name for group in saved["pl_train"]["built"]["optimizers"][optimizer]["groups"] for name in group["params"]
    ]
    states = saved["optimizer_states"][optimizer]["state"]
    return {names[n]: state["__bnb_optimizer_quant_state__"]["state1"].dtype for n, state in states.items()}


@pytest.mark.parametrize("subclass", [False, slow(True)])
def test_an_unmodified_module_keeps_all_but_the_width_of_its_state(cli, subclass):
    write_config(
        cli.cwd,
        model={"class_path": "for_8bit.Tied", "init_args": {"subclass": subclass}},
        trainer={"log_every_n_steps": 1},
    )
    out = cli(*FIT, "--bitsandbytes", "true").ok().out
    cli(*FIT, "--run.dir", "plain").ok()
    run, plain = cli.cwd / "run", cli.cwd / "plain"

    assert (
        f"kinds ['bitsandbytes', '{'for_8bit' if subclass else 'bitsandbytes'}', 'bitsandbytes']" in out
        and "tied True" in out
    )
    assert "Adam -> Adam8bit, 3 embeddings with 32-bit state; saves 0.05 MB" in out
    assert [line.split()[0] for line in remarks(out)] == ["kinds", "tied"]  # the module's own
    assert column(run, "train_loss_step")[0] == column(plain, "train_loss_step")[0]
    assert column(run, "val_loss") == pytest.approx(column(plain, "val_loss"), abs=0.02)
    assert weights(run).keys() == weights(plain).keys() and not weights(run)["extra.weight"][3].any()
    # Adam's decay goes through its moments; AdamW's would leave this unused row almost where it began.
    assert torch.allclose(weights(run)["extra.weight"][99], weights(plain)["extra.weight"][99], atol=1e-5)
    assert column(run, "lr/0") == column(plain, "lr/0") and column(run, "lr/1") == column(plain, "lr/1")
    assert checkpoint(run)["optimizer_states"][0]["param_groups"][0]["betas"] == (0.8, 0.9)
    widths = state_widths(run)
    assert widths["blocks.0.0.weight"] == torch.uint8
    assert widths["embedding.weight"] == widths["extra.weight"] == widths["late.weight"] == torch.float32


def test_several_optimizers_with_ranks_and_precision(cli):
    write_config(
        cli.cwd, model={"class_path": "toy.ByHand", "init_args": {"width": 64}}, bitsandbytes={"embedding": False}
    )
    assert "Adam -> Adam8bit, AdamW -> AdamW8bit;" in cli(*FIT).ok().out
    assert state_widths(cli.cwd / "run", 1)["embedding.weight"] == torch.uint8

    trainer = {"devices": 2, "precision": "16-mixed", "accumulate_grad_batches": 2, "gradient_clip_val": 1}
    write_config(cli.cwd, model={"width": 64}, optimizer="AdamW", bitsandbytes=True, trainer=trainer)
    assert "bf16-mixed (in place of 16-mixed" in cli(*FIT, "--run.dir", "ranks").ok().out
    assert column(cli.cwd / "ranks", "val_loss")[-1] < column(cli.cwd / "ranks", "val_loss")[0]


def test_hugging_face_models(cli):
    import transformers

    config = transformers.GPT2Config(
        vocab_size=64, n_positions=8, n_embd=64, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(cli.cwd / "tiny")
    write_config(cli.cwd, model={"class_path": "for_8bit.Hub"}, trainer={"max_steps": 2, "log_every_n_steps": 1})
    assert "3 embeddings" in cli(*FIT, "--bitsandbytes").ok().out
    cli(*FIT, "--run.dir", "plain").ok()
    assert column(cli.cwd / "run", "train_loss")[0] == column(cli.cwd / "plain", "train_loss")[0]
    assert column(cli.cwd / "run", "dropout_is_on") == [1, 1]
    refused = cli(*FIT, "--run.dir", "stable", "--bitsandbytes.embedding", "stable")
    assert refused.status == 2 and "damages pretrained weights" in refused.out


def test_stable_embeddings_train_from_scratch(cli):
    write_config(cli.cwd, bitsandbytes={"embedding": "stable"})
    cli(*FIT).ok()
    assert weights(cli.cwd / "run")["embedding.norm.weight"].ne(1).any()
    cli("validate", "--config", "run").ok()
    cli(*FIT, "--run.dir", "second stage", "--weights.path", "run").ok()


def without_bitsandbytes(cli, *arguments):
    def command():
        sys.modules.pop("pl_train.compat.bitsandbytes", None)
        uninstall("bitsandbytes")
        return main(list(arguments))

    return cli.fork(command).wait()


def test_frozen_linear_layers_in_int8(cli):
    write_config(cli.cwd, model={"width": 64}, params={"freeze": ["^blocks"]}, bitsandbytes={"linear": True})
    cli(*FIT, env={"KILL": "step:15"}).killed()
    assert "2 frozen linear layers in int8" in cli(*FIT).ok().out
    cli(*FIT, "--run.dir", "whole").ok()
    cli(*FIT, "--run.dir", "plain", "--bitsandbytes", "false").ok()
    run, plain = cli.cwd / "run", cli.cwd / "plain"

    assert_same_weights(weights(run), weights(cli.cwd / "whole"))
    # The encoder lies below the int8 layers, and learns through them.
    assert column(run, "val_loss") == pytest.approx(column(plain, "val_loss"), abs=0.02)
    assert torch.allclose(weights(run)["encoder.0.weight"], weights(plain)["encoder.0.weight"], atol=0.02)
    assert len(weights(run)["blocks.0.0.weight"][0].unique()) < len(weights(plain)["blocks.0.0.weight"][0].unique())
    without_bitsandbytes(cli, "validate", "--config", "run", "--bitsandbytes", "false").ok()
    assert json.loads((run / "eval/validate.json").read_text())["val_loss"] == pytest.approx(
        summary(run)["best"]["value"], abs=1e-5
    )


def test_a_run_validates_without_the_library_but_does_not_train(cli):
    write_config(cli.cwd, bitsandbytes=True, trainer={"max_epochs": 1})
    without_bitsandbytes(cli, *FIT).refused("pip install bitsandbytes")
    assert not (cli.cwd / "run").exists()
    cli(*FIT).ok()
    without_bitsandbytes(cli, "validate", "--config", "run").ok()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"optimizer": "SGD", "bitsandbytes": True}, ["SGD", "Only Adam and AdamW"]),
        ({"model": {"class_path": "for_8bit.Plain"}, "bitsandbytes": {"optimizer": True}}, ["SGD"]),
        ({"optimizer": {"class_path": "Adam", "init_args": {"amsgrad": True}}, "bitsandbytes": True}, ["amsgrad"]),
        ({"model": {"class_path": "for_8bit.NoTable"}, "bitsandbytes": {"embedding": True}}, ["no nn.Embedding"]),
        ({"bitsandbytes": {"linear": True}}, ["no frozen nn.Linear"]),
        ({"model": {"class_path": "for_8bit.Loaded"}, "bitsandbytes": {"embedding": "stable"}}, ["pretrained"]),
        ({"weights": {"path": "toy.py"}, "bitsandbytes": {"embedding": "stable"}}, ["pretrained"]),
    ],
    ids=lambda value: str(value)[:50],
)
def test_what_cannot_apply_is_refused(cli, changes, words):
    write_config(cli.cwd, **changes)
    cli(*FIT).refused(*words)
    assert not (cli.cwd / "run").exists()


def test_nothing_stays_patched(cli):
    def script():
        import bitsandbytes

        import pl_train

        pl_train.Run("config.yaml", {"bitsandbytes.embedding": "stable"}).fit()
        manager = bitsandbytes.optim.GlobalOptimManager.get_instance()
        assert not manager.pid2config and not manager.module_weight_config_triple
        assert not torch.nn.modules.module._global_module_registration_hooks
        run = pl_train.Run("config.yaml").fit()
        assert type(run.model.embedding) is torch.nn.Embedding and type(run.trainer.optimizers[0]) is torch.optim.AdamW

    write_config(cli.cwd, trainer={"max_steps": 2})
    cli.fork(script).wait().ok()
