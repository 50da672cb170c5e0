"""`Run` takes DataLoaders as `Trainer.fit` does."""

import sys

import lightning.pytorch as pl
import pytest
from helpers import assert_same_run, assert_same_weights, column, slow, weights
from torch.utils.data import DataLoader

import pl_train

TRAINER = {"accelerator": "cpu", "max_epochs": 2}


def make(batch_size=4):
    sys.path.insert(0, ".")
    import toy

    pl.seed_everything(1)
    loaders = DataLoader(toy.Points(40, True), batch_size, shuffle=True), DataLoader(toy.Points(13), 4)
    return toy.Net(), dict(zip(("train_dataloaders", "val_dataloaders"), loaders, strict=True))


def test_they_give_the_trainers_weights_and_the_run_its_best(cli):
    def notebook():
        stock, loaders = make()
        pl.seed_everything(1)  # as a run does, with the seed that was last set
        pl.Trainer(**TRAINER, logger=False, enable_checkpointing=False).fit(stock, **loaders)
        model, loaders = make()
        run = pl_train.Run({"trainer": TRAINER, "run": {"dir": "run"}}, model=model)
        assert run.best is None
        run.fit(**loaders)
        assert_same_weights(weights("run"), stock.state_dict())
        losses = column("run", "val_loss")
        step = 10 * (1 + losses.index(min(losses)))
        assert (
            run.best == {"metric": "val_loss", "mode": "min", "value": min(losses), "step": step} and run.data is None
        )
        other = DataLoader(loaders["train_dataloaders"].dataset, 8)
        assert run.validate(dataloaders=other)["val_loss"] != run.validate()["val_loss"] == min(losses)
        assert run.test(dataloaders=loaders["val_dataloaders"])["test_loss"] == pytest.approx(min(losses))
        run.test(dataloaders=other)
        pl_train.report("run", "test_loss")
        assert len(run.predict(dataloaders=other).read_text().splitlines()) == 40
        assert len(run.explain(3).indices[0]) == 4
        with pytest.raises(pl_train.ConfigError, match=r"in batches of 4 -> .* in batches of 8"):
            run.fit({"trainer.max_epochs": 3}, train_dataloaders=other)
        with pytest.raises(pl_train.ConfigError, match="train_dataloaders="):
            run.fit(other)
        with pytest.raises(pl_train.ConfigError, match="train_dataloaders="):
            pl_train.Run({}, model=model, data=other)

    out = cli.fork(notebook).wait().ok().out
    assert "run: has tests of one config with different results" in out
    cli("export", "--config", "run", "--out", "w.safetensors").ok()
    cli("validate", "--config", "run").refused("was given DataLoaders in Python")


@pytest.mark.parametrize("devices", [1, slow(2)])
def test_a_killed_run_resumes_exactly(cli, devices):
    def fit(name, **env):
        def notebook():
            model, loaders = make()
            config = {"trainer": TRAINER | {"devices": devices}, "checkpoint": {"every_steps": 2}, "run": {"dir": name}}
            pl_train.Run(config, model=model, **loaders).fit()

        return cli.fork(notebook, env=env).wait()

    fit("whole").ok()
    fit("killed", KILL="step:8").killed()
    assert "from step " in fit("killed").ok().out
    assert_same_run(cli.cwd / "killed", cli.cwd / "whole")
