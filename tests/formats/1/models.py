"""The models and data of format 1's stored runs. Do not edit: checkpoints refer to these attributes and their order.

Everything here gives the same numbers on any CPU, up to rounding. So there is no argmax, and no `nn.Dropout` or
`torch.randn`, whose random streams depend on the build of torch or on the instruction set.
"""

import os
import random
import signal
from types import SimpleNamespace

import lightning.pytorch as pl
import numpy as np
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from pl_train.data import budget_loader, interleaved_loader, mixed_loader


class Points(Dataset):
    """With `augment`, each sample draws from Python's, NumPy's and torch's global generators."""

    def __init__(self, size, augment=True, first=0):
        self.size, self.augment, self.first = size, augment, first

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        features = torch.sin(torch.arange(1.0, 5.0) * (self.first + index + 1))
        target = features[:2] - features[2:]
        if self.augment:
            features = features + 0.3 * (random.random() + np.random.rand() + torch.rand(4) - 1.5)
        return features, target


class Stream(IterableDataset):
    """Shuffles through a buffer."""

    def __init__(self, size):
        self.points = Points(size)

    def __iter__(self):
        buffer = []
        for index in range(len(self.points)):
            buffer.append(self.points[index])
            if len(buffer) > 6:
                yield buffer.pop(random.randrange(len(buffer)))
        yield from buffer


class NoisyPoints(Points):
    def __init__(self, size):
        super().__init__(size, augment=False)
        self.rng = np.random.default_rng(1)

    def __getitem__(self, index):
        features, target = super().__getitem__(index)
        return features + self.rng.random() - 0.5, target


class Shuffler(Sampler):
    def __init__(self, size):
        self.size, self.rng = size, random.Random(2)

    def __len__(self):
        return self.size

    def __iter__(self):
        return iter(self.rng.sample(range(self.size), self.size))


class Data(pl.LightningDataModule):
    """Every kind has 10 training batches for each rank."""

    def __init__(self, kind: str = "map"):
        super().__init__()
        self.kind = kind

    def train_dataloader(self):
        size = 40 * self.trainer.world_size
        parts = {"first": Points(size // 2), "second": Points(size // 2, first=100)}
        return {
            "map": lambda: DataLoader(Points(size), 4, shuffle=True),
            "workers": lambda: DataLoader(Points(size), 4, shuffle=True, num_workers=2),
            "iterable": lambda: DataLoader(Stream(size), 4),
            "generators": lambda: [
                DataLoader(NoisyPoints(size), 4, sampler=Shuffler(size)),
                DataLoader(Points(size), 4, shuffle=True, generator=torch.Generator().manual_seed(3)),
            ],
            "mixed": lambda: mixed_loader(parts, 4, {"first": 3, "second": 1}),
            "budget": lambda: budget_loader(Points(size), [2] * size, 8),
            "interleaved": lambda: interleaved_loader(
                {name: DataLoader(part, 4, shuffle=True) for name, part in parts.items()}
            ),
        }[self.kind]()

    def val_dataloader(self):
        return DataLoader(Points(7, augment=False, first=200), 4)


class Net(pl.LightningModule):
    """At width 64, `hidden.weight` is large enough for 8-bit state. With STOP_AT=n, SIGTERM arrives during step n."""

    def __init__(self, width: int = 8, dropout: float = 0.2):
        super().__init__()
        self.dropout = dropout
        self.encoder, self.hidden, self.head = nn.Linear(4, width), nn.Linear(width, width), nn.Linear(width, 2)
        # Frozen weights are checked against a checksum, so the initial values must not depend on rounding.
        for parameter in self.parameters():
            parameter.data = torch.randint(-64, 65, parameter.shape) / (16 * width)

    def forward(self, features):
        hidden = self.hidden(self.encoder(features).tanh()).tanh()
        if self.training and self.dropout:
            hidden = hidden * (torch.rand(hidden.shape) > self.dropout)
        return self.head(hidden)

    def on_train_batch_start(self, batch, batch_idx):
        if os.environ.get("STOP_AT") == str(self.global_step + 1):
            os.kill(os.getpid(), signal.SIGTERM)

    def training_step(self, batch):
        features, target = batch[1] if isinstance(batch[0], str) else batch  # an interleaved batch has a name
        loss = nn.functional.mse_loss(self(features), target)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", nn.functional.mse_loss(self(batch[0]), batch[1]), batch_size=len(batch[0]))


class EpochMetrics(Net):
    """Accumulates over an epoch in three ways: `self.log`, torchmetrics, and a list of step outputs."""

    def __init__(self):
        super().__init__()
        self.error, self.outputs = torchmetrics.MeanAbsoluteError(), []

    def training_step(self, batch):
        prediction = self(batch[0])
        loss = nn.functional.mse_loss(prediction, batch[1])
        self.error(prediction, batch[1])
        self.outputs.append({"loss": loss.detach(), "size": len(prediction)})
        self.log("train_loss", loss, on_epoch=True, sync_dist=True, batch_size=len(prediction))
        self.log("largest_loss", loss, on_step=False, on_epoch=True, sync_dist=True, reduce_fx="max")
        self.log("train_error", self.error, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        self.log("collected_loss", sum(each["loss"] * each["size"] for each in self.outputs) / 40, sync_dist=True)
        self.outputs.clear()


class Scaled(Net):
    """Its step can be compiled whole, and reads a Python number that the compiled code guards on."""

    def __init__(self):
        super().__init__(dropout=0.0)
        self.repeats = 2

    def training_step(self, batch):
        return super().training_step(batch) * self.repeats


class Jitter(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(4)

    def forward(self, features):
        return features + torch.rand(features.shape, generator=self.generator) - 0.5


class Generators(Net):
    """Holds generators of each kind. Their RNG state is stored under the attribute path that leads to them."""

    def __init__(self):
        super().__init__()
        self.rng = np.random.RandomState(5)
        self.jitter = nn.Sequential(nn.Identity(), Jitter())
        # Two paths lead to this generator. It is stored under the first, which is the longer.
        noise = SimpleNamespace(rng=random.Random(6))
        self.pipeline = SimpleNamespace(stages={"none": None, "noise": noise})
        self.noise = noise

    def training_step(self, batch):
        features, target = (torch.cat(column) for column in zip(*batch, strict=True))
        shift = self.rng.rand() + self.noise.rng.random() - 1
        return super().training_step((self.jitter(features) + shift, target))
