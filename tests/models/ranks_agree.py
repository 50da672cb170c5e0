"""Modules whose ranks may come to differ: in their weights, their buffers, what they log, or not in their data."""

import lightning.pytorch as pl
import torch
import torchmetrics
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader
from toy import reach


def points(size):
    return torch.sin(torch.arange(size * 4.0) ** 1.5).reshape(size, 4)


class Base(pl.LightningModule):
    def __init__(self, how: str = ""):
        super().__init__()
        self.how = how
        self.backbone = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 16))
        self.head = nn.Linear(16, 1)

    def loss(self, batch):
        return (self.head(self.backbone(batch)) - batch.sum(1, keepdim=True)).pow(2).mean()

    def training_step(self, batch):
        reach("step")
        return self.loss(batch)

    def train_dataloader(self):
        # Each step is on the same samples, however many ranks share them.
        samples, size = points(24), self.trainer.world_size
        sampler = data.DistributedSampler(samples, size, self.global_rank, shuffle=False)
        return DataLoader(samples, 6 // size, sampler=sampler)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.5)


class Finetuned(Base):
    def configure_optimizers(self):
        return torch.optim.SGD(self.head.parameters(), lr=0.05, momentum=0.5)


class Unfreezes(Base):
    def __init__(self, how: str = ""):
        super().__init__(how)
        self.backbone.requires_grad_(False)

    def training_step(self, batch):
        if self.global_step == 2:
            self.backbone.requires_grad_(True)
            self.head.requires_grad_(self.how != "swaps")
        if self.global_step == 5 and self.how == "freezes_again":
            self.backbone[2].requires_grad_(False)
        return super().training_step(batch)


class UnfreezesByHand(Unfreezes):
    def __init__(self, how: str = ""):
        super().__init__(how)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch)
        loss.backward() if self.how == "bare_backward" else self.manual_backward(loss)
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


class Drifts(Base):
    @torch.no_grad()
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.how == "edits" and self.global_step == 3:
            self.head.bias += batch.mean()
        if self.how == "rate" and self.global_step == 3:
            self.optimizers().param_groups[0]["lr"] /= 1 + self.global_rank


class Normed(Base):
    """In manual optimization DDP leaves each rank its own buffers, and this training depends on one."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.backbone.insert(0, nn.BatchNorm1d(4, momentum=0.5))

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch - self.backbone[0].running_mean))
        self.optimizers().step()

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))

    def val_dataloader(self):
        return DataLoader(points(8), 2)


class Logs(Base):
    """All ranks log cat and dog, each in its own order. Only one logs each of fox and owl."""

    def __init__(self):
        super().__init__()
        self.metrics = nn.ModuleDict({kind: torchmetrics.MeanMetric() for kind in ("cat", "dog", "fox", "owl")})

    def scores(self):
        return [{"cat": 1.0, "dog": 100.0}, {"fox": 7.0, "dog": 300.0, "owl": 9.0, "cat": 3.0}][self.global_rank]

    def log_all(self, place, **options):
        for kind, score in self.scores().items():
            self.log(f"{place}/{kind}", score, sync_dist=True, **options)

    def training_step(self, batch, batch_idx):
        self.log("mean_rank", float(self.global_rank), sync_dist=True)
        assert self.trainer.callback_metrics["mean_rank"] == 0.5
        self.log_all("step")
        self.log_all("largest", reduce_fx="max")
        self.log_all("both", on_epoch=True, batch_size=1)
        if batch_idx < 1 + self.global_rank:
            self.log("uneven", 1.0 + 3 * self.global_rank, sync_dist=True, on_step=False, on_epoch=True, batch_size=1)
        for kind, score in self.scores().items():
            self.metrics[kind](score)
            self.log(f"metric/{kind}", self.metrics[kind], on_step=False, on_epoch=True)
        return super().training_step(batch)

    def on_before_optimizer_step(self, optimizer):
        self.log_all("update")

    def on_train_batch_end(self, *_):
        self.log_all("batch_end")

    def on_train_epoch_end(self):
        self.log_all("epoch_end")

    def validation_step(self, batch):
        self.log_all("val", on_step=True, batch_size=1)

    def on_validation_epoch_end(self):
        self.log_all("val_end")

    val_dataloader = Base.train_dataloader


class ReadsAlone(pl.Callback):
    """As a progress bar does."""

    def on_train_epoch_end(self, trainer, pl_module):
        if trainer.is_global_zero:
            assert trainer.callback_metrics["metric/cat"] == 2


class Stream(data.IterableDataset):
    def __init__(self, indices, noise=0.0):
        self.indices, self.noise = indices, noise

    def __iter__(self):
        return ((points(24)[index] + self.noise, index, torch.arange(4)) for index in self.indices)


class Backwards(data.Sampler):
    def __iter__(self):
        return reversed(range(24))

    def __len__(self):
        return 24


class Loads(Base):
    def training_step(self, batch):
        return self.loss((batch["sharded"] if isinstance(batch, dict) else batch)[0])

    def train_dataloader(self):
        samples, rank = data.TensorDataset(points(24)), self.global_rank
        sharded = DataLoader(Stream(range(rank, 24, 2)), 2)
        return {
            "stream": DataLoader(Stream(range(24)), 2),
            "short stream": DataLoader(Stream(range(4)), 2),
            "augmented stream": DataLoader(Stream(range(24), noise=rank / 10), 2),
            "sharded stream": sharded,
            "one of two": {"sharded": sharded, "whole": DataLoader(Stream(range(12)), 1)},
            "shuffled": DataLoader(samples, 2, shuffle=True),
            "in order": DataLoader(samples, 2),
            "curriculum": DataLoader(samples, 2, sampler=Backwards()),
            "weighted": DataLoader(samples, 2, sampler=data.WeightedRandomSampler(torch.ones(24), 24)),
            "fewer": DataLoader(samples, 2, sampler=data.RandomSampler(samples, num_samples=8)),
            "in batches": DataLoader(samples, batch_sampler=data.BatchSampler(Backwards(), 2, False)),
        }[self.how]
