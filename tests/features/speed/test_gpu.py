"""These need a CUDA GPU, and have never been run. Those of CUDA graphs are in test_graphs.py."""

import sys
import warnings

import pytest
import torch
import toy
from helpers import assert_same_run, weights, write_config
from lightning.pytorch import Callback

import pl_train

pytestmark = pytest.mark.gpu
ON_GPU = {"accelerator": "cuda", "devices": 1, "deterministic": True, "gradient_clip_val": 0.5}
WAIT = "called a synchronizing CUDA operation"
SMALL = {"class_path": "speedy.Small", "init_args": {"dropout": 0.0}}


@pytest.mark.parametrize(
    "model",
    [{"class_path": "graphed.Flat"}, SMALL, {"class_path": "speedy.Pythonic"}],
    ids=["whole step", "submodules", "depends on Python"],
)
@pytest.mark.parametrize("with_graphs", [False, True])
def test_compiled_it_trains_as_eager_does(cli, model, with_graphs):
    keys = {"data": {"size": 43, "workers": 1}, "lr_scheduler": "pl_train.WarmupCosine"}
    config = write_config(cli.cwd, model=model, trainer=ON_GPU, **keys)
    cli("fit", "--config", config, "--run.dir", "eager").ok()
    cli("fit", "--config", config, "--run.dir", "fast", "--speed.tf32=false", f"--speed.cuda_graph={with_graphs}").ok()
    torch.testing.assert_close(weights(cli.cwd / "fast"), weights(cli.cwd / "eager"), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("keys", [{"speed": True}, {"bitsandbytes": True}], ids=str)
def test_a_resume_is_exact(cli, keys):
    keys = keys | {"checkpoint": {"every_steps": 3}, "data": {"workers": 1}}
    config = write_config(cli.cwd, model={"class_path": "speedy.Small"}, trainer=ON_GPU, **keys)
    cli("fit", "--config", config, "--run.dir", "whole").ok()
    assert cli("fit", "--config", config, "--run.dir", "resumed", env={"KILL": "step:15"}).status == -9
    cli("fit", "--config", config, "--run.dir", "resumed").ok()
    assert_same_run(cli.cwd / "whole", cli.cwd / "resumed")


class WatchingWaits(Callback):
    """Has torch warn of each wait in four steps."""

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        torch.cuda.set_sync_debug_mode("warn" if 5 <= batch_idx < 9 else "default")
        if batch_idx == 5:
            batch[1].sum().item()  # to show that a wait is seen
            print("four steps:")


WAITS = [
    ({}, 1),
    ({"bitsandbytes": True}, 1),
    ({"speed": True}, 0),
    ({"speed": {"cuda_graph": True}, "ema": {"decay": 0.9}}, 0),
]


@pytest.mark.parametrize(("keys", "most"), WAITS, ids=str)
def test_waits_in_a_step_that_is_not_logged(cli, keys, most):
    def fit():
        sys.path.insert(0, ".")
        import graphed

        warnings.simplefilter("always", UserWarning)
        model = graphed.Net()
        model.configure_callbacks = WatchingWaits
        trainer = ON_GPU | {"max_epochs": 1, "deterministic": False, "enable_progress_bar": False}
        pl_train.Run({"trainer": trainer, **keys}, model=model, data=toy.Data()).fit()

    before, during = cli.fork(fit).wait().ok().out.split("four steps:")
    assert WAIT in before and during.count(WAIT) <= 4 * most
