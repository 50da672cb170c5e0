"""What the user says holds: flags, seeds of branches, changed model objects, quoted text and weights files."""

import json
import os
import random
import sys

import pytest
import safetensors.torch
import torch
import yaml
from helpers import assert_same_run, assert_same_weights, column, slow, summary, weights, write_config

import pl_train

FIT = ["fit", "--config", "config.yaml", "--run.dir"]


def loss(run):
    return json.loads((run / "eval/validate.json").read_text())["val_loss"]


def test_weights_named_for_an_evaluation_are_the_ones_evaluated(cli):
    write_config(cli.cwd)
    cli(*FIT, "base", "--trainer.max_epochs", 1).ok()
    cli(*FIT, "other", "--trainer.max_epochs", 2).ok()
    cli(*FIT, "run", "--weights.path", "base", "--evaluation.test_after_fit").ok()
    assert "using       run/checkpoints/best.ckpt" in (cli.cwd / "run/eval/test.log").read_text()
    for name in ("other", "base"):
        cli("validate", "--config", "run", "--weights.path", name).ok()
        assert loss(cli.cwd / "run") == summary(cli.cwd / name)["best"]["value"]
    cli("validate", *FIT[1:], "run", "--weights.path", "base").ok()  # the flags of its `fit`
    assert loss(cli.cwd / "run") == summary(cli.cwd / "run")["best"]["value"]
    cli("export", "--config", "run", "--weights", "other", "--out", "a.safetensors").ok()
    assert_same_weights(safetensors.torch.load_file(cli.cwd / "a.safetensors"), weights(cli.cwd / "other", "best"))
    cli("validate", "--config", "run", "--weights", "other", "--ckpt_path", "last").refused("Give only one")
    cli("fit", "--config", "run", "--weights", "other", "--trainer.max_epochs", 4).refused("set another run.dir")


@pytest.mark.parametrize("command", ["fit", "validate"])
def test_wandb_false_starts_no_run_of_a_wandb_logger(cli, command):
    write_config(cli.cwd, trainer={"logger": {"class_path": "WandbLogger", "init_args": {"save_dir": "."}}})
    cli(command, "--config", "config.yaml", "--wandb", "false").ok()
    assert list(cli.cwd.rglob("*.wandb")) == []


@pytest.mark.parametrize(
    ("data", "devices"),
    [
        ({"kind": "subset"}, 1),
        slow({"kind": "generator", "workers": 2}, 1),
        slow({"workers": 1, "persistent": True}, 1),
        slow({"batch_size": 2}, 2),
    ],
)
def test_a_branch_with_another_seed_differs_from_the_fork_on(cli, data, devices):
    cli.add("scoring")
    trainer = {"log_every_n_steps": 1, "devices": devices}
    write_config(cli.cwd, model={"class_path": "scoring.Records"}, data=data, trainer=trainer)
    cli(*FIT, "whole").ok()
    cli(*FIT, "parent", "--trainer.max_steps", 4).ok()
    branch = ["--ckpt_path", "parent/checkpoints/last.ckpt", "--checkpoint.every_steps", 1, "--seed_everything"]
    cli(*FIT, "same", *branch, 7).ok()
    assert_same_weights(weights(cli.cwd / "same"), weights(cli.cwd / "whole"))
    cli(*FIT, "new", *branch, 8).ok()

    def both(name):
        return column(cli.cwd / "whole", name)[4:], column(cli.cwd / "new", name)

    left = len(column(cli.cwd / "whole", "noise")) // 3 - 4  # steps in the epoch of the fork
    for name in ("noise", "features"):
        assert all(old != new for old, new in zip(*both(name), strict=True))
    old, new = both("first")
    assert old[:left] == new[:left] and old[left:] != new[left:]
    if devices == 1:  # the same split
        assert sum(both("ids")[0]) == sum(both("ids")[1])
    for step in (3, left + 3):
        cli(*FIT, f"killed{step}", *branch, 8, env={"KILL": f"step:{step}"}).killed()
        cli("fit", "--config", f"killed{step}").ok()
        assert_same_run(cli.cwd / f"killed{step}", cli.cwd / "new")


@pytest.mark.parametrize("is_given", [True, False])
def test_a_model_that_the_user_has_changed_is_evaluated_as_it_is(cli, is_given):
    def notebook():
        sys.path.insert(0, ".")
        import toy

        run = pl_train.Run(write_config(cli.cwd), {"run.dir": "run"}, model=toy.Net() if is_given else None).fit()
        best = run.validate()["val_loss"]
        assert best == summary(cli.cwd / "run")["best"]["value"]
        for parameter in run.model.head.parameters():
            parameter.data.zero_()
        torch.save({"other": torch.zeros(1)}, "wrong.pt")
        with pytest.raises(pl_train.ConfigError, match="nothing that fits"):
            run.validate({"weights": "wrong.pt"})
        for _ in range(2):
            assert run.validate()["val_loss"] == pytest.approx(torch.tensor(4.0).log().item())
        assert not safetensors.torch.load_file(run.export("a.safetensors"))["head.weight"].any()
        assert run.validate({"ckpt_path": "best"})["val_loss"] == run.validate()["val_loss"] == best

    cli.fork(notebook).wait().ok()


def test_quoted_text_stays_text_through_a_runs_config(cli):
    cli.add("confided")
    draw = random.Random(0)
    texts = [
        "1234e56",
        "1e-4",
        "007",
        "1_000",
        "true",
        "no",
        "null",
        "~",
        "2026-01-02",
        "1:30",
        ".inf",
        "[a]",
        "a: b",
        "",
    ]
    texts += ["".join(draw.choices("019eE+-._x:", k=draw.randint(1, 6))) for _ in range(200)]
    write_config(cli.cwd, model={"class_path": "confided.Texts"})
    (cli.cwd / "more.yaml").write_text(json.dumps({"model": {"texts": texts, "text": "12e3", "optional": "1e5"}}))
    for arguments in ([*FIT, "run", "--config", "more.yaml"], ["fit", "--config", "run", "--trainer.max_epochs", 4]):
        cli(*arguments).quiet()
        assert (cli.cwd / "received").read_text() == repr([texts, "12e3", "1e5"])
    assert yaml.safe_load((cli.cwd / "run/config.yaml").read_text())["model"]["init_args"]["texts"] == texts


def test_what_a_weights_file_loses_in_loading_is_named(cli):
    write_config(cli.cwd, trainer={"max_steps": 1})
    cli(*FIT, "run").ok()
    state = weights(cli.cwd / "run")
    torch.save(
        state | {"head.weight": state["head.weight"].double() / 3, "head.bias": state["head.bias"] / 0 * 0},
        cli.cwd / "a.pt",
    )
    out = cli("validate", "--config", "config.yaml", "--weights", "a.pt").ok().out
    assert "rounded from float64 to float32 (1): head.weight" in out and "with NaN (1): head.bias" in out
    torch.save(state | {"m.head.bias": state["head.bias"]}, cli.cwd / "a.pt")
    flags = ["--weights.path", "a.pt", "--weights.strip_prefix", "m."]
    cli("validate", "--config", "config.yaml", *flags).refused("the same name: head.bias")


@pytest.mark.parametrize(
    "arguments",
    [
        *(f"fit --{key} memory://bucket/a" for key in ("run.name", "cli", "zero.config")),
        "fit --run.dir simplecache::memory://bucket/a",
        "predict --prediction.dir memory://bucket/a",
        "init memory://bucket",
        "report . --out memory://bucket/a.html",
    ],
)
def test_a_url_is_refused_where_only_a_path_works(cli, arguments):
    command, *flags = arguments.split()
    config = [] if command in ("init", "report") else ["--config", write_config(cli.cwd)]
    cli(command, *config, *flags).refused("is a URL")
    assert list(cli.cwd.glob("memory*")) == []


def test_an_export_follows_the_umask(cli):
    def export():
        os.umask(0o027)
        pl_train.Run(write_config(cli.cwd)).export("a.safetensors")

    cli.fork(export).wait().ok()
    assert (cli.cwd / "a.safetensors").stat().st_mode & 0o777 == 0o640
