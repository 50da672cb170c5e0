"""`weights` and `export`."""

import shutil
import sys

import pytest
import safetensors.torch
import torch
from helpers import assert_same_weights, checkpoint, weights, write_config

START = [
    "fit",
    "--config",
    "config.yaml",
    "--run.dir",
    "run",
    "--model.lr",
    0,
    "--trainer.max_steps",
    1,
    "--weights.path",
]


@pytest.fixture(scope="module")
def trained(shared_cli):
    shared_cli("fit", "--config", write_config(shared_cli.cwd), "--run.dir", "first").ok()
    return shared_cli.cwd / "first"


@pytest.fixture
def state(cli, trained):
    write_config(cli.cwd)
    return weights(shutil.copytree(trained, cli.cwd / "first"), "best")


@pytest.mark.parametrize(
    "source", ["first", "first/checkpoints/best.ckpt", "state.pt", "nested.pth", "exported.safetensors"]
)
def test_each_kind_of_file_starts_a_run_with_a_new_optimizer(cli, state, source):
    torch.save(state, cli.cwd / "state.pt")
    torch.save({"model": state, "iteration": 3}, cli.cwd / "nested.pth")
    cli("export", "--config", "first", "--out", "exported.safetensors").ok()
    cli(*START, source).ok()
    assert_same_weights(weights(cli.cwd / "run"), state)
    assert checkpoint(cli.cwd / "run")["optimizer_states"][0]["state"][0]["step"] == 1


def test_a_pickled_module_needs_trust(cli, state):
    torch.save(torch.nn.ModuleDict({"head": torch.nn.Linear(16, 4)}), cli.cwd / "module.pt")
    cli(*START, "module.pt").refused("module.pt could run code", "--weights_only false")
    assert (
        "2 tensors from module.pt"
        in cli(*START, "module.pt", "--weights_only", "false", "--weights.strict", "false").ok().out
    )


def test_prefixes_are_suggested_and_applied(cli, state):
    torch.save({f"module.{name}": each for name, each in state.items()}, cli.cwd / "wrapped.pt")
    cli(*START, "wrapped.pt", "--weights.strict", "false").refused(
        "nothing that fits", "weights.strip_prefix: 'module.'"
    )
    cli(*START, "wrapped.pt", "--weights.strip_prefix", "module.").ok()
    assert_same_weights(weights(cli.cwd / "run"), state)

    torch.save({name[8:]: each for name, each in state.items() if name.startswith("encoder.")}, cli.cwd / "part.pt")
    other = [*START, "part.pt", "--run.dir", "other"]
    cli(*other).refused("weights.add_prefix: 'encoder.'")
    cli(*other, "--weights.add_prefix", "encoder.", "--weights.strict", "false").ok()
    assert torch.equal(weights(cli.cwd / "other")["encoder.0.weight"], state["encoder.0.weight"])


def test_strict_names_each_kind_of_mismatch_and_lenient_lists_them(cli, state):
    odd = {name: each for name, each in state.items() if name != "head.bias"} | {
        "head.weight": torch.ones(2, 2),
        "extra": torch.ones(1),
    }
    torch.save(odd, cli.cwd / "odd.pt")
    named = ["missing (1): head.bias", "unexpected (1): extra", "wrong shape (1): head.weight ([2, 2], wanted [4, 16])"]
    cli(*START, "odd.pt").refused(*named)
    assert not (cli.cwd / "run").exists()
    out = cli(*START, "odd.pt", "--weights.strict", "false").ok().out
    assert all(line in out for line in named)
    assert torch.equal(weights(cli.cwd / "run")["embedding.weight"], state["embedding.weight"])


@pytest.mark.parametrize("name", ["missing.pt", "junk.pt", "junk.safetensors", "."])
def test_a_file_that_is_no_weights_is_refused(cli, name):
    write_config(cli.cwd)
    for junk in ("junk.pt", "junk.safetensors"):
        (cli.cwd / junk).write_text("version https://git-lfs.github.com/spec/v1\n")
    cli(*START, name).refused(name)


def test_a_resume_wins_over_weights(cli, state):
    fit = ["fit", "--config", "config.yaml", "--weights.path", "first", "--run.dir"]
    cli(*fit, "whole").ok()
    cli(*fit, "run", env={"KILL": "step:15"}).killed()
    shutil.rmtree(cli.cwd / "first")
    cli(*fit, "run").ok()
    assert_same_weights(weights(cli.cwd / "run"), weights(cli.cwd / "whole"))


def test_export_writes_tied_weights_whole_and_overwrites_nothing_else(cli):
    cli.add("tied")
    config = write_config(
        cli.cwd, model={"class_path": "tied.Net"}, bitsandbytes=True, trainer={"devices": 2, "max_epochs": 1}
    )
    cli("fit", "--config", config, "--run.dir", "run").ok()
    cli("export", "--config", "run", "--out", "new/model.safetensors").ok()
    cli("export", "--config", "run", "--out", "toy.py").refused("left alone")

    def load_strictly():
        sys.path.insert(0, ".")
        import tied

        model = tied.Net()
        model.load_state_dict(safetensors.torch.load_file("new/model.safetensors"), strict=True)
        assert_same_weights(model.state_dict(), weights("run", "best"))

    cli.fork(load_strictly).wait().ok()
