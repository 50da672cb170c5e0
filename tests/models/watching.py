"""Modules that look at their Trainer."""

import json
from pathlib import Path

import lightning.pytorch as pl
import torch
import toy
from lightning.pytorch.cli import LightningCLI, OptimizerCallable


class Looks(toy.Net):
    def on_fit_end(self):
        trainer, saver = self.trainer, self.trainer.checkpoint_callback
        seen = {
            "loggers": [type(each).__name__ for each in trainer.loggers],
            "takes figures": self.logger is not None and hasattr(self.logger.experiment, "add_figure"),
            "log_dir": trainer.log_dir,
            "files": sorted(path.name for path in Path(trainer.log_dir).glob("[!.]*.*")),
            "root": trainer.default_root_dir,
            "saver": saver and [type(saver).__name__, saver.monitor, saver.best_model_path],
            "stopper": trainer.early_stopping_callback and trainer.early_stopping_callback.monitor,
        }
        print("SEEN", json.dumps(seen).replace(f"{Path.cwd()}/", ""))

    on_test_end = on_fit_end


class Writes(Looks):
    def on_train_end(self):
        Path(self.trainer.default_root_dir, "note.txt").touch()


class OwnSaver(Looks):
    def configure_callbacks(self):
        return pl.callbacks.ModelCheckpoint(monitor="val_loss", mode="max")


class Draws(toy.Net):
    def on_train_epoch_end(self):
        self.logger.experiment.add_figure("samples", None)
        self.logger.experiment["a"]["b"].log(1)
        self.logger.experiment.save("notes.txt")
        self.logger.log_hyperparams({"width": 1}, {"hp/loss": 0})
        self.trainer.progress_bar_callback.get_metrics(self.trainer, self)
        self.logger.log_text("words", columns=["a"], data=[["b"]])


class Evaluating(toy.Net):
    def __init__(self):
        super().__init__()
        self.blocks.eval()


class LateLayer(toy.Net):
    def configure_optimizers(self):
        self.extra = torch.nn.Linear(1, 1)
        return super().configure_optimizers()


class LateNumber(toy.Net):
    def on_fit_start(self):
        self.count = 2

    def forward(self, *inputs):
        return super().forward(*inputs) / self.count


class NoTestSet(toy.Data):
    def test_dataloader(self):
        raise ValueError("set test_file in order to test")


class InHparams(toy.Net):
    def __init__(self, optimizer: OptimizerCallable):
        super().__init__()

    def configure_optimizers(self):
        return self.hparams.optimizer(self.parameters())


def main():
    LightningCLI()


class Measuring(toy.Net):
    def on_before_optimizer_step(self, optimizer):
        self.log("measured", torch.nn.utils.get_total_norm([each.grad.float() for each in self.parameters()]))


class ClipsByHand(toy.Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch))
        self.log("measured", torch.nn.utils.clip_grad_norm_(self.parameters(), 0.01))
        self.optimizers().step()


class OwnNorm(toy.Net):
    def on_before_optimizer_step(self, optimizer):
        self.log("grad_norm", -1.0, on_step=False, on_epoch=True, batch_size=1)


class Spiking(toy.Net):
    """The last rank's loss is far too large in these steps."""

    def __init__(self, steps: list[int]):
        super().__init__(norm=True)
        self.steps = steps

    def training_step(self, batch):
        is_spike = self.global_step in self.steps and self.global_rank == self.trainer.world_size - 1
        return super().training_step(batch) * (500 if is_spike else 1)
