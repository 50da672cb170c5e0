"""Habits of ordinary modules, each of which works under stock Lightning."""

import pytest
import safetensors.torch
import torch
from helpers import (
    assert_same_run,
    assert_same_weights,
    checkpoint,
    remarks,
    slow,
    stock_weights,
    summary,
    write_config,
)

FIT = ["fit", "--config", "config.yaml", "--run.dir", "run"]


def configure(cli, name, **more):
    cli.add("habits")
    return write_config(cli.cwd, model={"class_path": f"habits.{name}"}, **more)


@pytest.mark.parametrize("name", ["Pooling", "WithoutRate", "Lazy"])
def test_it_trains(cli, name):
    configure(cli, name, trainer={"max_steps": 2, "num_sanity_val_steps": 0, "log_every_n_steps": 1})
    cli(*FIT).ok()
    assert checkpoint(cli.cwd / "run")["global_step"] == 2


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("Defaults", {}),
        slow("Collecting", {}),
        slow("Sparse", {"trainer": {"devices": 2}, "data": {"size": 80}}),
        ("TwoLosses", {"data": {"class_path": "habits.TwoLoaders"}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_resumes_exactly_from_its_directory(cli, name, more):
    configure(cli, name, checkpoint={"every_steps": 1}, **more)
    said = remarks(cli(*FIT, "--run.dir", "whole").ok().out)
    assert ["val_loss/dataloader_idx_0" in line for line in said] == [True] * (name == "TwoLosses"), said
    cli(*FIT, env={"KILL": "validation:1"}).killed()
    cli("fit", "--config", "run", env={"KILL": "step:4"}).killed()
    assert set(remarks(cli(*FIT).ok().out)) <= set(said)
    assert_same_run(cli.cwd / "run", cli.cwd / "whole")
    assert summary(cli.cwd / "run")["best"]


def test_a_module_written_for_wandb_runs_without_it(cli):
    configure(cli, "ForWandb", wandb={"mode": "disabled"}, trainer={"max_epochs": 1})
    assert "saves in run/checkpoints" in cli(*FIT).ok().out
    cli("validate", "--config", "run").ok()
    assert sorted(path.name for path in (cli.cwd / "run/images").iterdir()) == ["pixels-0.png", "pixels-1.png"]


def test_the_result_of_stochastic_weight_averaging_is_kept(cli):
    averaging = {"class_path": "StochasticWeightAveraging", "init_args": {"swa_lrs": 0.01, "swa_epoch_start": 1}}
    config = write_config(cli.cwd, trainer={"callbacks": [averaging], "limit_val_batches": 0})
    cli(*FIT).ok()
    cli("export", "--config", "run", "--out", "out.safetensors").ok()
    exported = safetensors.torch.load_file(cli.cwd / "out.safetensors")
    cli(*FIT, "--run.dir", "next", "--ckpt_path", "run/checkpoints/final.ckpt").refused("weights.path")
    assert_same_weights(exported, stock_weights(cli, config))
    assert not torch.equal(exported["head.bias"], checkpoint(cli.cwd / "run")["state_dict"]["head.bias"])


def test_a_changed_patience_applies(cli):
    early = {"class_path": "EarlyStopping", "init_args": {"monitor": "val_loss", "patience": 1, "min_delta": 9}}
    write_config(cli.cwd, trainer={"callbacks": [early], "max_epochs": 4})
    cli(*FIT, env={"KILL": "step:15"}).killed()
    cli(*FIT, "--trainer.callbacks.patience", 50, "--run.accept_changes").ok()
    assert summary(cli.cwd / "run")["step"] == 40


def test_a_file_named_like_the_library_keeps_its_traceback(cli):
    cli.add("lightning_module")
    result = cli("fit", "--model", "lightning_module.Net", "--data", "toy.Data")
    assert result.status == 1 and 'lightning_module.py", line 8' in result.out


def test_gathering_unequal_shares_names_the_key(cli):
    configure(cli, "Gathering", trainer={"devices": 2, "max_epochs": 1})
    result = cli(*FIT)
    assert result.status == 2 and "evaluation.exact" in result.out, result.out
    cli(*FIT, "--evaluation.exact", "false").ok()


def test_a_checkpoint_name_with_braces_and_a_strategys_own_timeout(cli):
    write_config(
        cli.cwd, trainer={"devices": 2, "strategy": {"class_path": "DDPStrategy", "init_args": {"timeout": "0:00:12"}}}
    )
    saver = ["--trainer.callbacks+=ModelCheckpoint", "--trainer.callbacks.filename", "{epoch}-{val_loss:.2f}"]
    assert "12000ms" in cli(*FIT, *saver, env={"KILL": "step:7", "SIGNAL": "hang", "KILL_RANK": 1}).out
    assert len(list(cli.cwd.rglob("epoch=0-val_loss=*.ckpt"))) == 1
