"""Plain modules and data, as a user would write them. Nothing here imports pl-train.

With KILL="place:n", a process kills its whole group on reaching `place` for the nth time; see `reach`.
"""

import collections
import os
import random
import signal
import threading
import time
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, get_worker_info

CLASSES = 4
_visits = collections.Counter()


def reach(place):
    _visits[place] += 1
    if os.environ.get("KILL") != f"{place}:{_visits[place]}" or os.environ.get("RANK", "0") != os.environ.get(
        "KILL_RANK", "0"
    ):
        return
    action = os.environ.get("SIGNAL", "SIGKILL")
    for thread in threading.enumerate() if action in ("SIGKILL", "hang") and "KILL_AT_ONCE" not in os.environ else ():
        if thread.name == "pl-train save":  # so that a test knows which checkpoint is the last
            thread.join()
    if action == "raise":
        raise ZeroDivisionError("the user's own bug")
    if action == "hang":
        Path("hanging").touch()
        for _ in range(6000):
            time.sleep(0.1)
    if os.environ.get("KILL_ALONE"):
        os.kill(os.getpid(), getattr(signal, action))
    else:
        os.killpg(0, getattr(signal, action))


def sample(index, augment):
    features = torch.sin(torch.arange(8.0) * (index + 1))
    if augment:
        features = features + 0.1 * (random.random() + np.random.rand() + torch.rand(8))
    if "LOADS" in os.environ:
        with Path(os.environ["LOADS"]).open("a") as file:
            file.write(f"{index}\n")
    return features.float(), index % CLASSES, index


class Points(Dataset):
    def __init__(self, size, augment=False, rng=None):
        self.size, self.augment, self.rng = size, augment, rng

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        features, label, index = sample(index, self.augment)
        return features + (self.rng.random() if self.rng else 0), label, index


class Stream(IterableDataset):
    """Shuffles through a buffer, and its order in place."""

    def __init__(self, size, augment):
        self.order, self.augment = list(range(size)), augment

    def __iter__(self):
        worker, buffer = get_worker_info(), []
        if self.augment:
            random.shuffle(self.order)
        for index in self.order[worker.id :: worker.num_workers] if worker else self.order:
            buffer.append(sample(index, self.augment))
            if len(buffer) > 6:
                yield buffer.pop(int(torch.randint(len(buffer), ())) if self.augment else 0)
        yield from buffer


class Reshuffling(Sampler):
    """Each epoch's order depends on all before it, and each index on the global generator."""

    def __init__(self, size):
        self.order = list(range(size))

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        np.random.shuffle(self.order)
        for index in self.order:
            yield (index + int(torch.randint(3, ()))) % len(self.order)


class Bookmarked:
    """A loader with a state of its own."""

    def __init__(self, size, batch_size, augment):
        self.batches, self.batch_size, self.augment, self.passes, self.place = (
            size // batch_size,
            batch_size,
            augment,
            0,
            0,
        )

    def __len__(self):
        return self.batches

    def __iter__(self):
        if self.place == self.batches:
            self.passes, self.place = self.passes + 1, 0
        while self.place < self.batches:
            first = (self.place + self.passes) % self.batches * self.batch_size
            self.place += 1
            yield torch.utils.data.default_collate([sample(first + n, self.augment) for n in range(self.batch_size)])

    def state_dict(self):
        return {"passes": self.passes, "place": self.place}

    def load_state_dict(self, state):
        self.passes, self.place = state["passes"], state["place"]


class Data(pl.LightningDataModule):
    def __init__(
        self,
        size: int = 40,
        val_size: int = 13,
        batch_size: int = 4,
        workers: int = 0,
        persistent: bool = False,
        kind: str = "map",
        augment: bool = True,
        noisy_val: bool = False,
    ):
        super().__init__()
        self.size, self.val_size, self.kind, self.augment, self.noisy_val = size, val_size, kind, augment, noisy_val
        self.options = {"batch_size": batch_size, "num_workers": workers, "persistent_workers": persistent}

    def train_dataloader(self):
        size, augment, options = self.size, self.augment, self.options
        points = Points(size, augment)
        return {
            "map": lambda: DataLoader(points, shuffle=True, **options),
            "stream": lambda: DataLoader(Stream(size, augment), **options),
            "sampler": lambda: DataLoader(points, sampler=Reshuffling(size), **options),
            "generator": lambda: DataLoader(
                Points(size, augment, np.random.default_rng(1)),
                shuffle=True,
                generator=torch.Generator().manual_seed(2),
                **options,
            ),
            "bookmarked": lambda: Bookmarked(size, options["batch_size"], augment),
            "several": lambda: [
                DataLoader(each, shuffle=True, **options) for each in (points, Points(size // 3, augment))
            ],
            "mixed": lambda: [
                DataLoader(Stream(size, augment), **options),
                DataLoader(Points(size // 3, augment), shuffle=True, **options),
            ],
            "subset": lambda: DataLoader(
                torch.utils.data.Subset(points, random.sample(range(size), size - 8)), shuffle=True, **options
            ),
        }[self.kind]()

    def val_dataloader(self):
        return DataLoader(Points(self.val_size, self.noisy_val), **self.options)

    test_dataloader = predict_dataloader = val_dataloader


class Net(pl.LightningModule):
    def __init__(self, width: int = 16, lr: float = 0.01, norm: bool = False, bad_steps: list[int] | None = None):
        super().__init__()
        self.save_hyperparameters()
        self.lr, self.bad_steps = lr, bad_steps or ()
        self.embedding = nn.Embedding(CLASSES * 20, width, padding_idx=0)
        self.encoder = nn.Sequential(
            nn.Linear(8, width), nn.BatchNorm1d(width) if norm else nn.LayerNorm(width), nn.Tanh()
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Dropout(0.1)) for _ in range(2)
        )
        self.head = nn.Linear(width, CLASSES)
        self.accuracy = torchmetrics.classification.MulticlassAccuracy(CLASSES, average="micro")
        self.val_accuracy = self.accuracy.clone()

    def forward(self, features, index):
        hidden = self.encoder(features) + self.embedding(index % self.embedding.num_embeddings)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.head(hidden)

    def loss(self, batch):
        if isinstance(batch[0], list):
            batch = [torch.cat(column) for column in zip(*batch, strict=True)]
        features, label, index = batch
        if self.training and self.global_step in self.bad_steps and self.global_rank == self.trainer.world_size - 1:
            features = features * float("nan")
        logits = self(features, index)
        metric = self.accuracy if self.training else self.val_accuracy
        metric(logits.argmax(1), label)
        return nn.functional.cross_entropy(logits, label), metric, len(label)

    def training_step(self, batch):
        reach("step")
        loss, accuracy, size = self.loss(batch)
        self.log("train_loss", loss, on_epoch=True, prog_bar=True, batch_size=size)
        self.log("train_accuracy", accuracy, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            reach("validation")
        loss, accuracy, size = self.loss(batch)
        self.log("val_loss", loss, batch_size=size)
        self.log("val_accuracy", accuracy)

    def test_step(self, batch):
        self.log("test_loss", self.loss(batch)[0], batch_size=len(batch[0]))

    def predict_step(self, batch):
        reach("predict")
        return {
            "index": batch[2],
            "label": self(batch[0], batch[2]).argmax(1),
            "name": [f"#{n}" for n in batch[2].tolist()],
        }

    def on_train_epoch_end(self):
        reach("epoch_end")

    def on_train_end(self):
        reach("train_end")

    def on_save_checkpoint(self, checkpoint):
        reach("save")

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.lr)


class ByHand(Net):
    """Two optimizers. The second gathers its gradients over two batches."""

    def __init__(self, width: int = 16, lr: float = 0.01):
        super().__init__(width, lr)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch)
        head, body = self.optimizers()
        self.manual_backward(loss)
        for optimizer in [head, body][: 1 + batch_idx % 2]:
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        body = [parameter for name, parameter in self.named_parameters() if not name.startswith("head")]
        return torch.optim.Adam(self.head.parameters(), self.lr), torch.optim.AdamW(body, self.hparams.lr / 2)


class Staged(Net):
    """Its epoch hook freezes, sets a plain attribute and draws a number, and resets a buffer that the steps add to."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.encoder.requires_grad_(False)
        self.scale = random.random() + self.current_epoch
        self.seen.zero_()

    def training_step(self, batch):
        self.seen += 1
        return super().training_step(batch) * self.scale / self.seen.clone()
