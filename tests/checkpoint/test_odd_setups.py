"""Less usual parts of Lightning equal stock, and resume exactly."""

import pytest
from helpers import assert_same_run, assert_same_weights, stock_weights, summary, weights, write_config

ODD = """
import torch, toy
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

class OwnLoaders(toy.Net):
    def train_dataloader(self):
        return DataLoader(toy.Points(40, True), 4, shuffle=True)

    def val_dataloader(self):
        return [DataLoader(toy.Points(size), 4) for size in (5, 9)]

    def validation_step(self, batch, batch_idx, dataloader_idx):
        super().validation_step(batch)

class Longest(toy.Data):
    def train_dataloader(self):
        return CombinedLoader([DataLoader(toy.Points(size, True), 4, shuffle=True) for size in (40, 12)], "max_size")

class SkipsNone(toy.Net):
    def training_step(self, batch):
        loss = super().training_step([each for each in batch if each is not None])
        return None if self.global_step % 7 == 6 else loss

class Fetching(toy.Net):
    def training_step(self, dataloader_iter):
        toy.reach("step")
        return self.loss(next(dataloader_iter)[0])[0]

class Closure(toy.Net):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=1)

class HeadFirst(toy.Net):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam([each for each in self.parameters() if each.requires_grad], 0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]

class Thaw(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.blocks)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.blocks, optimizer)
"""
SCHEDULE = {"class_path": "GradientAccumulationScheduler", "init_args": {"scheduling": {0: 3, 1: 2}}}
CASES = {
    "the module's own loaders": {"model": {"class_path": "odd.OwnLoaders"}, "data": False},
    "a list of loaders of unequal length, and steps that return None": {
        "model": {"class_path": "odd.SkipsNone"},
        "data": {"class_path": "odd.Longest"},
    },
    "dataloader_iter": {"model": {"class_path": "odd.Fetching"}},
    "LBFGS": {"model": {"class_path": "odd.Closure"}},
    "BaseFinetuning": {"model": {"class_path": "odd.HeadFirst"}, "trainer": {"callbacks": ["odd.Thaw"]}},
    "an accumulation schedule": {"trainer": {"callbacks": [SCHEDULE]}},
    "validation every other epoch": {
        "trainer": {"check_val_every_n_epoch": 2, "num_sanity_val_steps": 0},
        "data": {"workers": 1, "persistent": True},
    },
}


@pytest.mark.parametrize("case", CASES)
def test_equal_to_stock_and_exact_after_kills(cli, case):
    (cli.cwd / "odd.py").write_text(ODD)
    config = write_config(cli.cwd, **CASES[case])
    cli("fit", "--config", config, "--run.dir", "whole").ok()
    assert_same_weights(weights(cli.cwd / "whole"), stock_weights(cli, config))

    fit = ["fit", "--config", config, "--run.dir", "killed", "--checkpoint.every_steps", 1]
    assert [cli(*fit, env={"KILL": kill}).status for kill in ("step:8", "step:8", "step:9")] == [-9] * 3
    assert "bit-exact" not in cli(*fit).ok().out
    assert_same_run(cli.cwd / "killed", cli.cwd / "whole")


def test_a_run_that_ran_out_of_time_goes_on_with_more(cli):
    fit = ["fit", "--config", write_config(cli.cwd), "--run.dir", "run", "--trainer.max_time"]
    cli(*fit, "{seconds: 0}").ok()
    assert summary(cli.cwd / "run")["step"] < 30
    cli(*fit, "{hours: 1}").ok()
    assert summary(cli.cwd / "run")["step"] == 30


def test_fast_dev_run_does_not_pass_for_the_real_run(cli):
    fit = ["fit", "--config", write_config(cli.cwd), "--run.dir", "run"]
    cli(*fit, "--trainer.fast_dev_run", "true").ok()
    cli(*fit).ok()
    assert summary(cli.cwd / "run")["step"] == 30


@pytest.mark.parametrize("sharded_files", [False, True])
def test_the_model_parallel_strategy_passes_through(cli, sharded_files):
    (cli.cwd / "sharded.py").write_text(
        """
import toy
from torch.distributed.fsdp import fully_shard

class Net(toy.Net):
    def configure_model(self):
        for child in (self.embedding, self.encoder, *self.blocks, self.head):
            fully_shard(child, mesh=self.device_mesh["data_parallel"])
"""
    )
    arguments = {"data_parallel_size": 2, "tensor_parallel_size": 1, "save_distributed_checkpoint": sharded_files}
    trainer = {"devices": 2, "strategy": {"class_path": "ModelParallelStrategy", "init_args": arguments}}
    fit = ["fit", "--config", write_config(cli.cwd, model={"class_path": "sharded.Net"}, trainer=trainer), "--run.dir"]
    cli(*fit, "whole").ok()
    cli(*fit, "killed", env={"KILL": "step:8"})
    assert "from step 5" in cli(*fit, "killed").ok().out
    assert summary(cli.cwd / "killed")["best"] == summary(cli.cwd / "whole")["best"]
    assert f"{summary(cli.cwd / 'whole')['best']['value']:.6g}" in cli("validate", "--config", "whole").ok().out


def test_a_number_that_the_module_never_changes_is_not_reported_as_lost(cli):
    (cli.cwd / "stamped.py").write_text(
        "import os, toy\nclass Net(toy.Net):\n  def __init__(self):\n    super().__init__()\n    self.pid = os.getpid()"
    )
    config = write_config(cli.cwd, model={"class_path": "stamped.Net"}, checkpoint={"every_steps": 1})
    assert cli("fit", "--config", config, "--run.dir", "run", env={"KILL": "step:4"}).status == -9
    out = cli("fit", "--config", config, "--run.dir", "run").ok().out
    assert "from step 3" in out and "bit-exact" not in out
