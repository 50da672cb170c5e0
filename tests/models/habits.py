"""Habits of ordinary modules, each of which works under stock Lightning."""

import collections
import multiprocessing
import signal
import time
import typing

import torch
import toy
from torch import nn


class Pooling(toy.Net):
    def prepare_data(self):
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(abs, [1, 2])
            pool.map_async(time.sleep, [900, 900])
        for _ in range(20):  # so that the signal finds some of them in the middle of their fork
            helper = multiprocessing.get_context("fork").Process(target=time.sleep, args=[900], daemon=True)
            helper.start()
            helper.terminate()
            helper.join(30)
            assert helper.exitcode == -signal.SIGTERM


class Defaults(toy.Net):
    def __init__(self, act=nn.ReLU(), drop: nn.Module = nn.Dropout(0.1), scale: typing.Callable = lambda x: x):  # noqa: B008
        super().__init__()
        assert callable(act) and callable(drop) and callable(scale)


class Collecting(toy.Net):
    def __init__(self):
        super().__init__()
        self.outputs, self.by_name = [], collections.defaultdict(list)

    def training_step(self, batch):
        loss = super().training_step(batch)
        self.outputs.append(loss)
        self.by_name["loss"].append(loss.item())
        return loss

    def on_train_epoch_end(self):
        self.log_dict({"mean": torch.stack(self.outputs).mean(), "most": max(self.by_name["loss"])})
        self.outputs.clear()
        self.by_name.clear()


class ForWandb(toy.Net):
    def on_validation_end(self):
        self.logger.experiment.log({"a": 1})
        self.logger.log_text("words", columns=["a"], data=[["b"]])
        self.logger.log_image("pixels", [torch.rand(3, 4, 5), torch.rand(4, 5).numpy()])
        self.trainer.checkpoint_callback and print("saves in", self.trainer.checkpoint_callback.dirpath)


class Sparse(toy.Net):
    def __init__(self):
        super().__init__()
        self.embedding.sparse = True

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class WithoutRate(toy.Net):
    def configure_optimizers(self):
        from transformers import Adafactor

        return Adafactor(self.parameters())


class Lazy(toy.Net):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.LazyLinear(16), nn.LazyBatchNorm1d())


class TwoLoaders(toy.Data):
    def val_dataloader(self):
        return [super().val_dataloader()] * 2


class TwoLosses(toy.Net):
    def validation_step(self, batch, batch_idx, dataloader_idx):
        super().validation_step(batch)


class Gathering(toy.Net):
    def validation_step(self, batch):
        self.all_gather(batch[0])
