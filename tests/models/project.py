"""Projects that have a LightningCLI of their own, each a function or class for `cli`. As a script, the last one."""

import argparse
import os
import sys
from pathlib import Path

import lightning.pytorch as pl
import torch
import toy
from jsonargparse import lazy_instance
from lightning.pytorch.callbacks import EarlyStopping, GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, OptimizerCallable, SaveConfigCallback
from lightning.pytorch.cli import instantiate_class as build
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.loops import _EvaluationLoop, _FitLoop
from lightning.pytorch.tuner import Tuner
from omegaconf import OmegaConf
from toy import Data, Net

LOGGER = {"class_path": "lightning.pytorch.loggers.CSVLogger", "init_args": {"save_dir": "logs"}}


class KeepWeights(pl.Callback):
    def on_train_end(self, trainer, pl_module):
        if trainer.is_global_zero:
            torch.save(pl_module.state_dict(), "stock.pt")


class Shrink(pl.Callback):
    """Changes the weights, so that leaving it out shows."""

    def __init__(self, factor: float = 0.99):
        self.factor, self.epochs = factor, 0

    def on_train_epoch_start(self, trainer, pl_module):
        self.epochs += 1
        with torch.no_grad():
            pl_module.head.weight *= self.factor


class Sized(Net):
    def __init__(self, width: int, batch_size: int, lr: float = 0.01):
        super().__init__(width, lr / batch_size)


class Wide(Data):
    @property
    def width(self):
        return self.size // 5


class Injected(Net):
    def __init__(self, optimizer: OptimizerCallable = torch.optim.SGD, optimizer_init: dict | None = None):
        super().__init__()
        self.optimizer, self.optimizer_init = optimizer, optimizer_init

    def configure_optimizers(self):
        return (
            build(self.parameters(), self.optimizer_init) if self.optimizer_init else self.optimizer(self.parameters())
        )


def fixed():
    LightningCLI(Net, Data)


def subclasses():
    LightningCLI(Net, Data, subclass_mode_model=True, subclass_mode_data=True, seed_everything_default=11)


def defaults():
    trainer = {"gradient_clip_val": 0.1, "callbacks": [Shrink()], "logger": LOGGER}
    LightningCLI(Net, Data, trainer_defaults=trainer, parser_kwargs={"fit": {"default_config_files": ["fit.yaml"]}})


class Linked(LightningCLI):
    def __init__(self):
        super().__init__(Sized, Wide)

    def add_arguments_to_parser(self, parser):
        parser.link_arguments("data.batch_size", "model.batch_size")
        parser.link_arguments("data.width", "model.width", apply_on="instantiate")
        parser.add_argument("--clip", type=float, default=1.0)
        parser.link_arguments("clip", "trainer.gradient_clip_val", compute_fn=lambda clip: clip / 10)


class Added(LightningCLI):
    """Its `checkpoint` and `run` are keys of ours too."""

    def __init__(self):
        super().__init__(Net, Data)

    def add_arguments_to_parser(self, parser):
        parser.add_lightning_class_args(ModelCheckpoint, "checkpoint")
        parser.add_lightning_class_args(Shrink, "shrink")
        parser.set_defaults(
            {"checkpoint.monitor": "val_loss", "trainer.logger": lazy_instance(CSVLogger, save_dir="x")}
        )
        parser.add_argument("-r", "--run", default="unnamed")
        parser.add_argument("--double-lr", action="store_true")
        parser.add_argument("--scales", type=float, nargs="+", default=[1.0])

    def before_instantiate_classes(self):
        config = self.config[self.subcommand]
        config.model.lr *= (2 if config.double_lr else 1) * sum(config.scales) * len(config.run)


def stamped():
    OmegaConf.register_new_resolver("now", lambda: os.environ["NOW"])
    LightningCLI(Net, Data, parser_kwargs={"parser_mode": "omegaconf"})


def resolvers():
    OmegaConf.register_new_resolver("half", lambda number: number // 2)
    LightningCLI(parser_kwargs={"parser_mode": "omegaconf"})


class OwnOptimizers(LightningCLI):
    def __init__(self):
        super().__init__(Net, Data)

    def add_arguments_to_parser(self, parser):
        parser.add_optimizer_args(torch.optim.SGD, "sgd")
        parser.add_lr_scheduler_args(torch.optim.lr_scheduler.ExponentialLR)

    @staticmethod
    def configure_optimizers(lightning_module, optimizer, lr_scheduler=None):
        return [optimizer], [{"scheduler": lr_scheduler, "interval": "step"}]


class LinkedOptimizer(LightningCLI):
    def __init__(self):
        super().__init__(Injected, Data)

    def add_arguments_to_parser(self, parser):
        parser.add_optimizer_args(torch.optim.RMSprop, link_to="model.optimizer_init")


class Hooks(LightningCLI):
    def __init__(self):
        super().__init__(Net, Data)

    def after_instantiate_classes(self):
        self.trainer.callbacks.append(GradientAccumulationScheduler({1: 2}))

    def before_fit(self):
        torch.nn.init.normal_(self.model.head.weight)
        self.trainer.validate(self.model, self.datamodule, verbose=False)

    def fit(self, model, datamodule, **options):
        self.trainer.fit(model, datamodule.train_dataloader(), datamodule.val_dataloader(), **options)

    def after_fit(self):
        toy.reach("after_fit")
        (result,) = self.trainer.test(datamodule=self.datamodule, ckpt_path="best", verbose=False)
        print("tested", result["test_loss"])


class Tuned(LightningCLI):
    def __init__(self):
        super().__init__(Net, Data)

    def before_fit(self):
        Tuner(self.trainer).lr_find(self.model, datamodule=self.datamodule, num_training=15, min_lr=1e-4, max_lr=0.1)


class QuietLoop(_EvaluationLoop):
    pass


class Clipping(pl.Trainer):
    def __init__(self, clip: float = 0.05, **options):
        super().__init__(**options)
        self.gradient_clip_val = clip
        self.test_loop.__class__ = QuietLoop

    def predict(self, *args, **kwargs):
        return super().predict(*args, return_predictions=False, **kwargs)


def trainer_subclass():
    LightningCLI(Net, Data, trainer_class=Clipping)


def make_trainer(**options) -> pl.Trainer:
    trainer = pl.Trainer(**options)
    trainer.accumulate_grad_batches = 2
    return trainer


def trainer_function():
    LightningCLI(Net, Data, trainer_class=make_trainer)


def not_run():
    cli = LightningCLI(Net, Data, run=False, args=[word for word in sys.argv[1:] if word != "fit"])
    cli.trainer.fit(cli.model, cli.datamodule)


def own_arguments():
    pl.seed_everything(5)
    arguments = [sys.argv[1], "--model.lr=0.5", "--model.width=8", *sys.argv[2:], "--data.size=24"]
    LightningCLI(Net, Data, args=arguments, seed_everything_default=False)


def own_flags():
    parser = argparse.ArgumentParser()
    parser.add_argument("--shrink", type=float, default=1.0)
    options, rest = parser.parse_known_args()
    LightningCLI(Net, Data, args=rest, trainer_defaults={"callbacks": [Shrink(options.shrink)]})


class Substituting(LightningArgumentParser):
    def parse_string(self, content, *args, **kwargs):
        return super().parse_string(content.replace("$WIDTH", "12"), *args, **kwargs)


def own_parser():
    LightningCLI(Net, Data, parser_class=Substituting)


def toml():
    LightningCLI(Net, Data, parser_kwargs={"parser_mode": "toml"})


# What does not train, or not as a run.


def no_cli():
    pass


def exits():
    sys.exit(3)


class Looping(pl.Trainer):
    def __init__(self, **options):
        super().__init__(**options)
        self.fit_loop.__class__ = type("OwnLoop", (_FitLoop,), {})


def own_loop():
    LightningCLI(Net, Data, trainer_class=Looping)


class Bypassing(pl.Trainer):
    def fit(self, model, datamodule=None, ckpt_path=None):
        pl.Trainer.fit(self, model, datamodule=datamodule)


def bypassing():
    LightningCLI(Net, Data, trainer_class=Bypassing)


class TwoDevices(LightningCLI):
    def __init__(self):
        super().__init__(Net, Data)

    def instantiate_trainer(self):
        return super().instantiate_trainer(devices=2)


class TwoFits(Hooks):
    def after_fit(self):
        self.trainer.fit(self.model, self.datamodule)


class ChoosesCheckpoint(LightningCLI):
    def __init__(self):
        super().__init__(Net, Data)

    def before_instantiate_classes(self):
        self.config[self.subcommand].ckpt_path = os.environ["CHOSEN"]


class ChoosesLate(LightningCLI):
    def __init__(self):
        super().__init__(Net, Data)

    def fit(self, model, datamodule, **_):
        self.trainer.fit(model, datamodule, ckpt_path=os.environ["CHOSEN"])


def in_a_block():
    with torch.autocast("cpu"):
        LightningCLI(Net, Data)


def moves():
    os.chdir("..")
    LightningCLI(Net, Data)


class Uploading(SaveConfigCallback):
    def save_config(self, trainer, pl_module, stage):
        print("uploads", self.config.note)


class Noted(LightningCLI):
    def __init__(self):
        super().__init__(Net, Data, Uploading, parser_kwargs={"parser_mode": os.environ.get("MODE", "omegaconf")})

    def add_arguments_to_parser(self, parser):
        parser.add_argument("--note", type=str | int, default="")

    def after_predict(self):
        print("predicted", len(self.trainer.predict_loop.predictions))


def writing():
    saver, stopper = ModelCheckpoint("kept", save_last=True), EarlyStopping("val_loss")
    LightningCLI(Net, Data, trainer_defaults={"callbacks": [saver, stopper], "logger": LOGGER})


class InScript(Net):
    def training_step(self, batch):
        return super().training_step(batch) * float(os.environ["SCALE"]) * (1 + self.global_rank * SCRIPT_RANK)


if __name__ == "__main__":
    os.environ["SCALE"], SCRIPT_RANK = "0.5", int(os.environ.get("LOCAL_RANK", 0))
    with Path("script runs").open("a") as file:
        file.write(".")
    pl.seed_everything(9)
    torch.multiprocessing.set_start_method("fork")
    LightningCLI(datamodule_class=Data)
    Path("after the call").touch()
