"""Plain modules for the tests of speed, beside those of toy.py."""

import copy
import json
import os
import random
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import torch
import toy
from torch import nn
from torch.nn import functional
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.data import DataLoader, TensorDataset


class Body(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 512), nn.BatchNorm1d(512), nn.Tanh(), nn.Dropout(dropout))
        self.last = nn.Linear(512, 8)

    def forward(self, features):
        return self.last(self.layers(features))


class Small(pl.LightningModule):
    """One submodule that is worth compiling."""

    def __init__(self, dropout: float = 0.1):
        super().__init__()
        self.body, self.head = Body(dropout), nn.Linear(8, toy.CLASSES)

    def loss(self, batch):
        return functional.cross_entropy(self.head(self.body(batch[0])), batch[1])

    def training_step(self, batch, batch_idx):
        toy.reach("step")
        loss = self.loss(batch)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3, eps=1e-3)  # so that rounding is not magnified


class Moody(nn.Module):
    """Depends on Python in each way that a recorded graph would miss."""

    def __init__(self):
        super().__init__()
        self.layer, self.is_flipped = nn.Linear(8, 8), False

    def forward(self, features):
        self.is_flipped = not self.is_flipped
        return self.layer(self.disturbed(features))

    def disturbed(self, features):
        features = features * random.random() + torch.as_tensor(np.random.rand(8), dtype=torch.float32).to(
            features.device
        )
        return features if features[0, 0] > 0.5 else -features


class Pythonic(Small):
    def __init__(self):
        super().__init__()
        self.body, self.calls = Moody(), 0

    def training_step(self, batch, batch_idx):
        self.calls += 1
        if self.global_step == 12:
            self.body.layer.register_forward_hook(lambda layer, inputs, output: output * 3)
        self.log("is_flipped", float(self.body.is_flipped))
        weight = 1 + self.global_step % 3 + self.current_epoch + batch_idx % 2 + self.calls % 5 + random.random()
        return super().training_step(batch, batch_idx) * weight


class Drawing(nn.Module):
    """Everything that a second forward pass could get wrong."""

    def __init__(self):
        super().__init__()
        self.layer = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        self.norm, self.dropout = nn.BatchNorm1d(8), nn.Dropout(0.3)
        self.register_buffer("large", torch.zeros(70_000))

    def forward(self, features, *, gain):
        self.large += 1
        with Path("forwards").open("a") as file:
            file.write(".")
        return (self.dropout(self.norm(self.layer(features))) * gain * (random.random() + np.random.rand())).tanh()


class Recomputed(Small):
    def __init__(self):
        super().__init__()
        self.body = Drawing()

    def loss(self, batch):
        return functional.cross_entropy(self.head(self.body(batch[0], gain=2)), batch[1])


class Teaching(Small):
    def on_train_start(self):
        teacher = copy.deepcopy(self.body).eval()
        nn.init.zeros_(teacher.last.weight)
        assert torch.equal(teacher(torch.ones(1, 8))[0], teacher.last.bias)


class Cramped(toy.Net):
    """Runs out of memory above FITS samples, a number for each rank, after it has changed all that a step can."""

    def __init__(self):
        super().__init__(norm=True)
        self.seen, self.count = [], 0

    def training_step(self, batch):
        loss = super().training_step(batch)
        self.seen.append(random.random() + np.random.rand())
        self.count += 1
        self.head.bias.data.mul_(0.99)
        if len(batch[0]) > int(os.environ["FITS"].split(",")[self.global_rank]):
            raise torch.OutOfMemoryError("too many")
        return loss * (1 + (self.global_step == 0) * (self.seen[0] + self.count))


class Huge(toy.Net):
    def training_step(self, batch):
        return torch.empty(1 << 60, dtype=torch.uint8)  # more than there are addresses


class Clock:
    """Stands in for the `time` module: a batch takes 3 s to load, 1 s to train on and 100 s to validate."""

    now = 1.0

    @classmethod
    def perf_counter(cls):
        return cls.now


class Language(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Embedding(10, 16), nn.Dropout(0.1), nn.Linear(16, 10), nn.Tanh())

    def training_step(self, batch):
        Clock.now += 1
        return functional.cross_entropy(self.net(batch[0]).flatten(0, 1), batch[0].flatten())

    def validation_step(self, batch):
        Clock.now += 100

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Text(pl.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(TensorDataset(torch.arange(22 * 7).view(22, 7) % 10), batch_size=4, collate_fn=collate)

    def val_dataloader(self):
        return DataLoader(TensorDataset(torch.zeros(1, 7, dtype=torch.int64)))


def collate(samples):
    Clock.now += 3
    return torch.utils.data.default_collate(samples)


class Chatty(toy.Net):
    """Logs in many ways, and writes down what the trainer makes of it."""

    def __init__(self):
        super().__init__()
        self.notes = []

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch)
        self.log("summed", loss, on_step=False, on_epoch=True, reduce_fx="sum")
        self.log("weighted", loss, on_epoch=True, batch_size=batch_idx + 1)
        self.log("inferred", loss.double(), on_step=False, on_epoch=True)
        self.log("largest", loss.bfloat16(), True, on_epoch=True, reduce_fx="max")
        self.log("number", batch_idx if batch_idx % 3 else loss, on_epoch=True)
        self.log_dict({"wide": loss[None], "plain": loss * 2})
        changing = loss.detach().clone()
        self.log("changed_later", changing)
        changing += 1
        if batch_idx % 4 == 2:
            self.log("seldom", loss, prog_bar=True, on_epoch=True)
        if "CONFLICT" in os.environ:
            self.log("conflict", loss, prog_bar=batch_idx > 3)
        return loss

    def on_before_optimizer_step(self, optimizer):
        self.log("norm", self.head.weight.grad.norm())

    def on_train_batch_end(self, *_):
        trainer = self.trainer
        assert all(type(value) is float for value in trainer.progress_bar_metrics.values())
        numbers = {name: float(value) for name, value in trainer.callback_metrics.items()}
        self.notes.append([numbers, dict(trainer.progress_bar_metrics)])

    on_validation_end = on_train_batch_end

    def on_train_end(self):
        self.on_train_batch_end()
        Path("notes.json").write_text(json.dumps(self.notes))


class Compiling(Language):
    """Uses what torch refuses, or leaves uncompiled, under an ordinary dispatch mode."""

    def __init__(self, uses: str):
        super().__init__()
        self.uses = uses
        self.compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager", fullgraph=True)

    def training_step(self, batch):
        x = torch.ones(4, 16)
        if self.uses == "compile":
            assert self.compiled(torch.zeros(())) == 1
        elif self.uses == "cond":
            torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        else:
            flex_attention(*[x[None, None]] * 3)
        return super().training_step(batch)
