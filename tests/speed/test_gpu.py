"""These need a CUDA GPU, and have never been run."""

import sys
import warnings

import pytest
import torch
import toy
from helpers import assert_same_run, weights, write_config
from lightning.pytorch import Callback

import pl_train

# Unlike `is_available`, this does not start CUDA, which the forked commands could not inherit.
pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA GPU")
ON_GPU = {"accelerator": "cuda", "devices": 1, "deterministic": True, "gradient_clip_val": 0.5}
SMALL = {"class_path": "speedy.Small", "init_args": {"dropout": 0.0}}


@pytest.mark.parametrize("model", [SMALL, {"class_path": "speedy.Pythonic"}], ids=["plain", "depends on Python"])
@pytest.mark.parametrize("with_graphs", [False, True])
def test_trains_as_eager_does(cli, model, with_graphs):
    keys = {"data": {"size": 43, "workers": 1}, "lr_scheduler": "pl_train.WarmupCosine"}
    config = write_config(cli.cwd, model=model, trainer=ON_GPU, **keys)
    cli("fit", "--config", config, "--run.dir", "eager").ok()
    cli("fit", "--config", config, "--run.dir", "fast", "--speed.tf32=false", f"--speed.cuda_graph={with_graphs}").ok()
    torch.testing.assert_close(weights(cli.cwd / "fast"), weights(cli.cwd / "eager"), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("keys", [{"speed": True}, {"speed": {"cuda_graph": True}}, {"bitsandbytes": True}], ids=str)
def test_a_resume_is_exact(cli, keys):
    keys = keys | {"checkpoint": {"every_steps": 3}, "data": {"workers": 1}}
    config = write_config(cli.cwd, model={"class_path": "speedy.Small"}, trainer=ON_GPU, **keys)
    cli("fit", "--config", config, "--run.dir", "whole").ok()
    assert cli("fit", "--config", config, "--run.dir", "resumed", env={"KILL": "step:15"}).status == -9
    cli("fit", "--config", config, "--run.dir", "resumed").ok()
    assert_same_run(cli.cwd / "whole", cli.cwd / "resumed")


def test_cuda_graph_with_accumulation_is_refused(cli):
    keys = {"speed": {"cuda_graph": True}, "distributed": {"global_batch_size": 8}}
    config = write_config(cli.cwd, model=SMALL, trainer=ON_GPU, **keys)
    cli("fit", "--config", config).refused("accumulated")


class WatchingWaits(Callback):
    """Has torch warn of each wait in four steps."""

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        torch.cuda.set_sync_debug_mode("warn" if 4 <= batch_idx < 8 else "default")


@pytest.mark.parametrize(("keys", "most"), [({}, 1), ({"bitsandbytes": True}, 1), ({"speed": True}, 0)], ids=str)
def test_waits_in_a_step_that_is_not_logged(cli, keys, most):
    def fit():
        sys.path.insert(0, ".")
        import speedy

        warnings.simplefilter("always", UserWarning)
        model = speedy.Small()
        model.configure_callbacks = WatchingWaits
        trainer = ON_GPU | {"max_epochs": 1, "deterministic": False}
        pl_train.Run({"trainer": trainer, **keys}, model=model, data=toy.Data()).fit()

    assert cli.fork(fit).wait().ok().out.count("called a synchronizing CUDA operation") <= 4 * most
