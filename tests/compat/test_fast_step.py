"""The shortcuts through Lightning's step change nothing but its cost."""

import collections
import contextlib
import json
import sys

import lightning.pytorch as pl
import pytest
import toy
from helpers import assert_same_run, assert_same_weights, stock_weights, weights, write_config
from lightning.pytorch.core import module as core_module
from lightning.pytorch.loops import training_epoch_loop
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.logger_connector import _LoggerConnector, result

import pl_train

CHATTY = {"class_path": "speedy.Chatty"}
ONE_EPOCH = {"trainer": {"accelerator": "cpu", "max_epochs": 1, "limit_val_batches": 0}, "run": {"quiet": True}}


@pytest.fixture(autouse=True)
def models(cli):
    cli.add("speedy")


def test_logged_values_are_stocks_at_every_step(cli):
    trainer = {"val_check_interval": 4, "accumulate_grad_batches": 2}
    config = write_config(cli.cwd, model=CHATTY, data={"size": 42}, trainer=trainer)
    cli("fit", "--config", config, "--run.dir", "run").ok()
    ours = json.loads((cli.cwd / "notes.json").read_text())
    (cli.cwd / "notes.json").unlink()
    assert_same_weights(weights(cli.cwd / "run"), stock_weights(cli, config))
    assert ours == json.loads((cli.cwd / "notes.json").read_text())


def test_with_the_patches_switched_off_a_run_is_the_same_and_lightnings_own_step_runs(cli):
    def count():
        model = Counted()
        pl_train.Run(ONE_EPOCH, model=model, data=toy.Data()).fit()
        assert model.calls["LightningModule.log"] == 4 and model.calls["_call_strategy_hook"] >= 4

    config = write_config(cli.cwd, model=CHATTY, trainer={"val_check_interval": 4}, checkpoint={"every_steps": 3})
    off = {"PL_TRAIN_FAST_STEP": 0}
    cli("fit", "--config", config, "--run.dir", "patched").ok()
    cli("fit", "--config", config, "--run.dir", "plain", env=off).ok()
    assert_same_run(cli.cwd / "plain", cli.cwd / "patched")
    cli.fork(count, env=off).wait().ok()


def test_logging_one_name_in_two_ways_is_still_refused(cli):
    result = cli("fit", "--config", write_config(cli.cwd, model=CHATTY), env={"CONFLICT": 1})
    assert result.status != 0 and "twice in `training_step` with different arguments" in result.out


def test_a_profiler_still_sees_every_hook(cli):
    config = write_config(cli.cwd, trainer={"profiler": "simple", "max_epochs": 1})
    out = cli("fit", "--config", config).ok().out
    assert "[LightningModule]Net.optimizer_zero_grad" in out and "SingleDeviceStrategy.backward" in out


class Counted(toy.Net):
    """Counts the functions that are called from its fifth step to its ninth."""

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 4:
            self.calls = collections.Counter()
            sys.setprofile(self.count)
        elif batch_idx == 8:
            sys.setprofile(None)

    def count(self, frame, event, function):
        if event == "call":
            self.calls[frame.f_code.co_qualname] += 1

    def training_step(self, batch):
        loss = self.head(self.encoder(batch[0])).sum()
        self.log("loss", loss, prog_bar=True)
        return loss


def test_a_step_leaves_out_what_made_stocks_slow(cli):
    def compare():
        ours, stock = Counted(), Counted()
        pl_train.Run(ONE_EPOCH, {"trainer.enable_progress_bar": False}, model=ours, data=toy.Data()).fit()
        pl.Trainer(**ONE_EPOCH["trainer"], enable_progress_bar=False).fit(stock, toy.Data())
        slow = ("getfullargspec", "LightningModule.log", "_call_lightning_module_hook")
        for name in (*slow, "_call_strategy_hook", "_call_callback_hooks", "convert_tensors_to_scalars"):
            assert stock.calls[name] >= 4 and not ours.calls[name], name
        assert ours.calls["is_overridden"] <= stock.calls["is_overridden"] / 4
        assert ours.calls["Module.__setattr__"] < stock.calls["Module.__setattr__"] / 10

    cli.fork(compare).wait().ok()


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_stays_patched(cli, fails):
    owners = (core_module, training_epoch_loop, call, result, _LoggerConnector, pl.LightningModule, pl.Trainer)

    def look():
        return [{name: each for name, each in vars(owner).items() if not name.startswith("__")} for owner in owners]

    def fit():
        before, model = look(), toy.Net()
        keys = {"activation_checkpointing": ["Sequential"], "speed": {"compile": False}}
        run = pl_train.Run(ONE_EPOCH | keys, model=model, data=toy.Data())
        with pytest.raises(ZeroDivisionError) if fails else contextlib.nullcontext():
            run.fit()
        assert look() == before
        assert not any("forward" in vars(child) for child in model.modules())

    cli.fork(fit, env={"KILL": "step:5", "SIGNAL": "raise"} if fails else {}).wait().ok()
