"""`bitsandbytes.linear: nf4`, with the real library."""

import copy
import random
import sys

import chats
import pytest
import torch
from helpers import assert_same_run, assert_same_weights, column, slow, weights, write_config
from torch import nn

import pl_train
from pl_train.compat.quantized import quantized_layers
from pl_train.errors import ConfigError
from pl_train.features.bitsandbytes import swaps
from pl_train.runtime.checkpoint_io import checksum

FIT = ["fit", "--config", "config.yaml", "--run.dir", "run"]


def in_nf4(layer):
    swaps().quantized_class(layer, is_nf4=True).convert(layer.requires_grad_(False), checksum)
    return layer


def as_the_library_rounds(weight):
    functional = swaps().bnb.functional
    return functional.dequantize_4bit(*functional.quantize_4bit(weight.detach(), blocksize=64, quant_type="nf4"))


def test_a_layer_has_the_librarys_values_in_a_sixth_of_the_size():
    plain = nn.Linear(192, 80)
    layer = in_nf4(copy.deepcopy(plain))
    assert torch.equal(layer.state_dict()["weight"], as_the_library_rounds(plain.weight))
    assert 6 * sum(each.nbytes for each in (*layer.parameters(), *layer.buffers())) <= plain.weight.nbytes


@pytest.mark.parametrize("seed", range(8))
def test_it_computes_as_a_plain_layer_with_its_state_dict(seed):
    draw = random.Random(torch.manual_seed(seed).initial_seed())
    plain = nn.Linear(draw.randint(1, 99), draw.randint(1, 99), bias=draw.random() < 0.5)
    layer = in_nf4(copy.deepcopy(plain))
    plain.load_state_dict(state := layer.state_dict())
    inputs = torch.randn(*draw.choices([1, 3], k=draw.randint(0, 2)), plain.in_features, requires_grad=True)
    ours, theirs = (each(inputs).relu_() for each in (layer, plain))
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), inputs) for each in (ours, theirs)))
    assert torch.equal(inputs @ layer.weight.T, inputs @ plain.weight.T)  # as a parent may read it
    layer.load_state_dict(state)
    assert_same_weights(layer.state_dict(), state)


@pytest.mark.parametrize(
    "change", [lambda w: w.data.zero_(), lambda w: w.mul_(2), lambda w: w.requires_grad_(), lambda w: w[0].zero_()]
)
def test_a_write_to_its_weight_is_refused(change):
    with pytest.raises(ConfigError, match="cannot be changed in place or unfrozen"):
        change(in_nf4(nn.Linear(8, 8)).weight)


def test_a_write_through_its_state_dict_is_not_lost_silently():
    layer, inputs = in_nf4(nn.Linear(8, 8)), torch.ones(8)
    layer.load_state_dict(layer.state_dict())
    layer(inputs)
    assert [each.data.mul_(0.999) for each in layer.state_dict().values()]
    with pytest.raises(ConfigError, match="cannot be changed in place"):
        layer(inputs)


def test_unfreezing_the_module_fails_with_the_reason(cli):
    cli.add("holding")
    chats.write_model(cli.cwd / "base")
    write_config(cli.cwd, model={"class_path": "holding.Thawing"}, data=False, trainer={"max_steps": 2})
    result = cli(*FIT, "--bitsandbytes.linear=nf4")
    assert result.status == 1 and "packed integers, which cannot be unfrozen" in result.out, result.out


def test_an_adapter_that_is_switched_off_is_left_alone(cli):
    cli.add("holding")
    chats.write_model(cli.cwd / "base")
    model = {"class_path": "holding.Net", "init_args": {"kind": "second adapter"}}
    write_config(cli.cwd, model=model, data=False, trainer={"max_steps": 1})
    assert " 14 frozen linear layers in NF4" in cli(*FIT, "--bitsandbytes.linear=nf4").ok().out


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--trainer.devices=2 --checkpoint.trainable_only=true --activation_checkpointing=[Sequential]",
        slow("--trainer.precision=bf16-mixed --ema.decay=0.9"),
        slow("--trainer.precision=bf16-true --checkpoint.trainable_only=true"),
    ],
)
def test_an_unmodified_module_resumes_exactly(cli, flags):
    write_config(cli.cwd, model={"width": 64}, params={"freeze": ["^blocks"]}, bitsandbytes={"linear": "nf4"})
    fit = [*FIT, "--checkpoint.every_steps=4", *flags.split()]
    cli(*fit, env={"KILL": "step:11"}).killed()
    out = cli(*fit).ok().out
    assert "AdamW -> AdamW8bit" in out and "2 frozen linear layers in NF4" in out and "14,404 parameters" in out
    cli(*fit, "--run.dir=whole").ok()
    assert_same_run(cli.cwd / "run", cli.cwd / "whole")
    assert column(cli.cwd / "run", "val_loss")[-1] < column(cli.cwd / "run", "val_loss")[0]
    assert ("blocks.0.0.weight" in weights(cli.cwd / "run")) == ("trainable_only" not in flags)


def test_it_trains_as_32_bits_would_from_the_rounded_weights(cli):
    write_config(cli.cwd, model={"width": 64}, params={"freeze": ["^blocks"]}, optimizer="SGD")
    cli(*FIT, "--bitsandbytes.linear=nf4").ok()
    rounded = {name: each for name, each in weights(cli.cwd / "run").items() if name.startswith("blocks")}
    torch.save(rounded, cli.cwd / "rounded.pt")
    cli(*FIT, "--run.dir=plain", "--weights={path: rounded.pt, strict: false}").ok()
    torch.testing.assert_close(weights(cli.cwd / "run"), weights(cli.cwd / "plain"))


def test_tied_and_trainable_layers_are_left_alone(cli):
    cli.add("for_8bit")
    model = {"class_path": "for_8bit.Tied"}
    write_config(cli.cwd, model=model, params={"freeze": ["^blocks.0", "^late"]}, trainer={"max_steps": 1})
    out = " ".join(cli(*FIT, "--bitsandbytes.linear=nf4").ok().out.split())
    assert "1 frozen linear layer in NF4 (1 tied or of a subclass left alone)" in out and "tied True" in out


@pytest.mark.parametrize("lora", [{"r": 2}, slow({"r": 2, "modules_to_save": ["down_proj"]}), slow(None)])
def test_a_causal_lm_is_quantized_as_it_loads_to_the_same_result(cli, lora):
    folder, path = chats.write_model(cli.cwd / "base"), chats.write_sums(cli.cwd / "sums.jsonl", 20)
    write_config(
        cli.cwd,
        model={"class_path": "pl_train.tasks.CausalLM", "init_args": {"name": folder, "lora": lora}},
        data={"class_path": "pl_train.tasks.TokenText", "init_args": {"tokenizer": folder, "path": path.name}},
        params={"freeze": [] if lora else ["mlp"]},
        bitsandbytes={"linear": "nf4"},
        checkpoint={"trainable_only": True},
    )

    def fit(run, is_early):
        from pl_train.tasks import causal_lm

        def load_and_count(*arguments, **options):
            loaded = load(*arguments, **options)
            counts.extend([len(quantized_layers(loaded))] if isinstance(loaded, nn.Module) else [])
            return loaded

        sys.path.insert(0, ".")
        load, causal_lm.load_pretrained, counts = causal_lm.load_pretrained, load_and_count, []
        if not is_early:
            causal_lm._quantizing = lambda *_: causal_lm.nullcontext()
        pl_train.Run("config.yaml", {"run.dir": run}).fit()
        assert counts == [is_early * (6 if lora is None else 12 if "modules_to_save" in lora else 14)]

    cli.fork(lambda: fit("early", True)).wait().ok()
    cli.fork(lambda: fit("late", False)).wait().ok()
    assert_same_run(cli.cwd / "early", cli.cwd / "late")
    cli("validate", "--config=late").ok()
