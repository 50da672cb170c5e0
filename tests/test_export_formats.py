"""`export --format hf` and `--format adapter`."""

import os
import runpy
import sys

import chats
import pytest
import safetensors.torch
import torch
import transformers
from helpers import PROGRAMS, matrix, slow, snapshot, uninstall, weights, write_config

import pl_train

FIT = ["fit", "--config", "config.yaml", "--run.dir", "run"]
EXPORT = ["export", "--config", "run", "--out", "out"]
KINDS = ["full", "lora", "dora", "added", "on a tied layer", "with a saved head", "t5", "gpt2"]
KINDS += ["second adapter", "from an adapter", "mixed"]


@pytest.fixture(autouse=True)
def base(cli):
    cli.add("holding")
    chats.write_model(cli.cwd / "base")


def train(cli, kind, *flags):
    spec = {"class_path": "holding.Distilling"} if kind == "several" else {"class_path": "holding.Net"}
    spec["init_args"] = {} if kind == "several" else {"kind": kind}
    write_config(cli.cwd, model=spec, data=False, trainer={"max_epochs": 1})
    cli(*FIT, *flags).ok()
    cli("test", "--config", "run").ok()
    return torch.load(cli.cwd / "logits.pt")


def loaded_logits(cli, folder="out"):
    def load():
        uninstall("pl_train")
        sys.argv[1:] = [folder]
        runpy.run_path(PROGRAMS / "load_export.py")

    cli.fork(load).wait().ok()
    return torch.load(cli.cwd / f"{folder}.pt")


@pytest.mark.parametrize("kind", matrix(KINDS, ["full", "added", "on a tied layer"]))
def test_transformers_gives_the_runs_logits(cli, kind):
    logits = train(cli, kind)
    out = cli(*EXPORT, "--format", "hf").ok().out
    torch.testing.assert_close(loaded_logits(cli), logits, atol=2e-5, rtol=0)
    assert "self.tokenizer" in out and "not exported" not in out
    assert ("untied" in out) == (kind in ("on a tied layer", "with a saved head"))


@pytest.mark.parametrize("kind", matrix(["lora", "dora", "t5", "gpt2"], ["lora"]))
def test_from_nf4_the_adapters_are_merged_into_the_values_that_the_run_used(cli, kind):
    logits = train(cli, kind, "--bitsandbytes.linear=nf4", "--checkpoint.trainable_only=true")
    assert "the NF4 values that the run has computed with" in cli(*EXPORT, "--format", "hf").ok().out
    command = [sys.executable, PROGRAMS / "load_export.py", "out"]  # a new interpreter, to be sure of the imports
    cli.fork(lambda: os.execv(sys.executable, command)).wait().ok()
    torch.testing.assert_close(torch.load(cli.cwd / "out.pt"), logits, atol=2e-5, rtol=0)


def test_without_nf4_they_are_merged_into_the_original_weights(cli):
    train(cli, "lora", "--bitsandbytes.linear=nf4", "--checkpoint.trainable_only=true")
    cli(*EXPORT, "--format=hf", "--bitsandbytes=false").ok()
    cli(*EXPORT, "--format=adapter", "--out=adapter").ok()
    torch.testing.assert_close(loaded_logits(cli), loaded_logits(cli, "adapter"), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    "kind", matrix(["lora", "added", "with a saved head", "prompt", "second adapter"], ["added", "second adapter"])
)
def test_peft_loads_the_adapter_alone(cli, kind):
    logits = train(cli, kind)
    assert "not exported" not in cli(*EXPORT, "--format", "adapter").ok().out
    assert torch.equal(loaded_logits(cli, "out"), logits)
    assert [each.name for each in (cli.cwd / "out").glob("*.safetensors")] == ["adapter_model.safetensors"]


def test_of_several_models_one_is_chosen_and_the_rest_is_named(cli):
    logits = train(cli, "several")
    cli(*EXPORT, "--format=hf").refused("--module: lm, teacher")
    cli(*EXPORT, "--format=hf", "--module=teachr").refused("Did you mean 'teacher'")
    cli(*EXPORT, "--format=adapter").refused("no model with a peft adapter")
    assert not (cli.cwd / "out").exists()
    assert "2 trained tensors: scale.weight, scale.bias\n" in cli(*EXPORT, "--format=hf", "--module=lm").ok().out
    torch.testing.assert_close(loaded_logits(cli), logits, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("kind", "format", "words"),
    [
        ("deeper head", "hf", "no longer those of its config: lm_head"),
        ("fewer blocks", "hf", "no longer those of its config: model.layers.1"),
        slow("prompt", "hf", "Use --format adapter"),
        slow("with a bias", "hf", "Use --format adapter"),
        slow("mixed", "adapter", "Use --format hf"),
    ],
)
def test_a_model_that_would_load_as_another_is_refused(cli, kind, format, words):
    train(cli, kind)
    cli(*EXPORT, "--format", format).refused(words)
    assert not (cli.cwd / "out").exists()


def test_a_processor_goes_with_the_model(cli):
    train(cli, "full", "--model=holding.Captioning")
    assert " self.processor\n" in cli(*EXPORT, "--format=hf").ok().out
    loaded = transformers.AutoProcessor.from_pretrained(cli.cwd / "out")
    assert (loaded.patch_size, loaded.image_processor.size["shortest_edge"]) == (3, 12)
    assert loaded.tokenizer.get_vocab() == transformers.AutoTokenizer.from_pretrained(cli.cwd / "base").get_vocab()


def test_a_replaced_layer_is_named(cli):
    train(cli, "another activation")
    assert "act_fn is a SiLUActivation, not your Tanh" in cli(*EXPORT, "--format=hf").ok().out


@pytest.mark.parametrize("flags", ["", slow("--trainer.precision=bf16-true"), slow("--bitsandbytes.linear=nf4")])
def test_a_weight_that_was_unfrozen_in_training_is_named(cli, flags):
    train(cli, "lora", "--model=holding.Unfreezing", *flags.split())
    assert "1 trained tensor: lm.base_model.model.model.norm.weight\n" in cli(*EXPORT, "--format=adapter").ok().out


def test_an_adapter_that_holds_a_quantized_layer(cli):
    chats.write_model(cli.cwd / "base", tie_word_embeddings=False)
    train(cli, "on a tied layer", "--bitsandbytes.linear=nf4")
    cli(*EXPORT, "--format=adapter").ok()
    saved = safetensors.torch.load_file(cli.cwd / "out/adapter_model.safetensors")
    name = "base_model.model.lm_head.base_layer.weight"
    assert torch.equal(saved[name], weights(cli.cwd / "run")[f"lm.{name}"])


def test_an_object_that_is_frozen_after_training_exports_as_it_was_trained(cli):
    def notebook():
        sys.path.insert(0, ".")
        from holding import Unfreezing

        config = {"run": {"dir": "run"}, "trainer": {"max_epochs": 1}, "bitsandbytes": {"linear": "nf4"}}
        run = pl_train.Run(config, model=Unfreezing()).fit()
        run.test()
        run.model.requires_grad_(False)
        run.export("out", format="hf")
        run.export("adapter", format="adapter")

    assert "1 trained tensor: lm.base_model.model.model.norm.weight\n" in cli.fork(notebook).wait().ok().out
    torch.testing.assert_close(loaded_logits(cli), torch.load(cli.cwd / "logits.pt"), atol=2e-5, rtol=0)


def test_only_an_earlier_export_is_replaced(cli):
    train(cli, "lora")
    before = snapshot(cli.cwd / "base")
    cli(*EXPORT, "--format=hf", "--out=base").refused("so it is left alone")
    assert snapshot(cli.cwd / "base") == before
    cli(*EXPORT, "--format=adapter").ok()
    cli(*EXPORT, "--format=hf").ok()
    assert not list((cli.cwd / "out").glob("adapter*"))  # or from_pretrained would apply it a second time
    cli(*EXPORT, "--format=gguf").refused("hf or adapter")
    cli(*EXPORT, "--module=lm").refused("--module goes with it")


def test_checkpoints_are_averaged(cli):
    train(cli, "full", "--checkpoint.keep_every=2")
    cli(*EXPORT, "--format=hf", "--ckpt_path=[run/checkpoints/history-2.ckpt, last]").ok()
    pair = [weights(cli.cwd / "run", name)["lm.model.norm.weight"] for name in ("history-2", "last")]
    exported = safetensors.torch.load_file(cli.cwd / "out/model.safetensors")["model.norm.weight"]
    torch.testing.assert_close(exported, sum(pair) / 2)


def test_a_notebooks_model_keeps_its_adapters(cli):
    def notebook():
        sys.path.insert(0, ".")
        from holding import Net

        model = Net()
        run = pl_train.Run({"run": {"dir": "run"}, "trainer": {"max_epochs": 1}}, model=model).fit()
        run.test()
        keys = list(model.state_dict())
        assert run.export("out", format="hf").name == "out"
        assert list(model.state_dict()) == keys

    cli.fork(notebook).wait().ok()
    torch.testing.assert_close(loaded_logits(cli), torch.load(cli.cwd / "logits.pt"), atol=2e-5, rtol=0)
