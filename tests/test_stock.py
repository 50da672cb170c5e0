"""A stock LightningCLI config gives stock Lightning's weights, and our checkpoints open without us."""

import subprocess
import sys

import pytest
from helpers import PROGRAMS, assert_same_weights, matrix, stock_weights, weights, write_config

STEP_LR = {"class_path": "torch.optim.lr_scheduler.StepLR", "init_args": {"step_size": 1, "gamma": 0.5}}
CASES = {
    "plain": {},
    "workers": {"data": {"workers": 2}},
    "persistent workers": {
        "data": {"workers": 2, "persistent": True, "noisy_val": True},
        "trainer": {"limit_train_batches": 5},
    },
    "accumulation and clipping": {"trainer": {"accumulate_grad_batches": 3, "gradient_clip_val": 0.3}},
    "bf16": {"trainer": {"precision": "bf16-mixed"}},
    "two ranks": {"trainer": {"devices": 2}},
    "three ranks with workers and BatchNorm": {
        "trainer": {"devices": 3},
        "data": {"workers": 1, "size": 48},
        "model": {"norm": True},
    },
    "manual optimization": {"model": {"class_path": "toy.ByHand"}},
    "YAML optimizer and schedule": {
        "optimizer": {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.1, "momentum": 0.9}},
        "lr_scheduler": STEP_LR,
    },
    "streams": {"data": {"kind": "mixed"}, "trainer": {"max_steps": 23, "val_check_interval": 4}},
    "reloaded loaders": {"data": {"kind": "subset", "workers": 1}, "trainer": {"reload_dataloaders_every_n_epochs": 1}},
}


@pytest.mark.parametrize(
    "case",
    matrix(
        CASES,
        quick=[
            "plain",
            "workers",
            "accumulation and clipping",
            "two ranks",
            "manual optimization",
            "YAML optimizer and schedule",
        ],
    ),
)
def test_same_weights_as_stock(cli, case):
    config = write_config(cli.cwd, **CASES[case])
    cli("fit", "--config", config, "--run.dir", "run", "--checkpoint.every_steps", 4).ok()
    assert_same_weights(weights(cli.cwd / "run"), stock_weights(cli, config))


def test_no_seed_means_stocks_seed(cli):
    config = cli.cwd / write_config(cli.cwd)
    config.write_text(config.read_text().replace("seed_everything: 7\n", ""))
    cli("fit", "--config", config, "--run.dir", "run").ok()
    assert_same_weights(weights(cli.cwd / "run"), stock_weights(cli, config.name))


def test_the_config_that_lightning_cli_saves_runs_unchanged(cli):
    def print_config():
        from lightning.pytorch.cli import LightningCLI

        sys.path.insert(0, ".")
        LightningCLI(args=["fit", "--config", write_config(cli.cwd), "--print_config"])

    printed = cli.fork(print_config).wait().ok().out
    (cli.cwd / "saved.yaml").write_text(printed[printed.index("# lightning.pytorch") :])
    cli("fit", "--config", "saved.yaml", "--run.dir", "run").ok()
    assert_same_weights(weights(cli.cwd / "run"), stock_weights(cli, "config.yaml"))


def test_checkpoint_opens_where_pl_train_cannot_be_imported(cli):
    config = write_config(
        cli.cwd, model={"width": 64}, lr_scheduler="pl_train.WarmupCosine", bitsandbytes=True, ema=True
    )
    cli("fit", "--config", config, "--run.dir", "run").ok()
    script = PROGRAMS / "load_without_pl_train.py"
    result = subprocess.run([sys.executable, script], cwd=cli.cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout) == weights(cli.cwd / "run")["head.weight"].sum().item()
