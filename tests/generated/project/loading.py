"""Datasets, samplers, collate objects and the data module. Arguments that end in `state` are specs of state.py."""

import random

import lightning.pytorch as pl
import numpy as np
import torch
from state import keep, use
from torch.utils import data


class Points(data.Dataset):
    def __init__(self, size, state=""):
        self.features = torch.sin(torch.arange(1.0, size + 1)[:, None] * torch.arange(1.0, 9)) + 0.2
        keep(self, "transform", state)

    def __len__(self):
        return len(self.features)

    def __getitem__(self, index):
        features = self.features[index]
        return features + 0.3 * use(self, "transform", features[0]), index % 4, index


class Stream(data.IterableDataset):
    def __init__(self, points, rank, ranks, shuffles):
        self.points, self.order = points, list(range(rank, len(points), ranks))
        self.rng = random.Random(6) if shuffles else None

    def __iter__(self):
        if self.rng:
            self.rng.shuffle(self.order)
        worker = data.get_worker_info()
        for index in self.order[worker.id :: worker.num_workers] if worker else self.order:
            yield self.points[index]


class Reshuffling(data.Sampler):
    def __init__(self, size, state):
        self.order = list(range(size))
        keep(self, "offset", state)

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        np.random.shuffle(self.order)
        offset = int(97 * use(self, "offset", self.order[0] / len(self)))
        return iter([(index + offset) % len(self) for index in self.order])


class Buckets(data.Sampler):
    def __init__(self, size, batch_size):
        self.buckets, self.rng = [list(range(8)), list(range(8, size))], np.random.default_rng(7)
        self.batch_size = batch_size

    def __len__(self):
        return sum(map(len, self.buckets)) // self.batch_size

    def __iter__(self):
        for bucket in self.buckets:
            self.rng.shuffle(bucket)
            yield from (bucket[at : at + self.batch_size] for at in range(0, len(bucket), self.batch_size))


class Collate:
    def __init__(self, state):
        keep(self, "mixer", state)

    def __call__(self, samples):
        features, *rest = data.default_collate(samples)
        return [features * (1 + 0.3 * use(self, "mixer", features.mean())), *rest]


CONTAINERS = {
    "subset": lambda points: data.Subset(points, range(len(points) - 1, -1, -1)),
    "concat": lambda points: data.ConcatDataset([data.Subset(points, range(4, len(points))), Points(4)]),
    "many": lambda points: data.Subset(
        data.ConcatDataset([*map(Points, [1] * 70), points]), range(70, 70 + len(points))
    ),
}


class Data(pl.LightningDataModule):
    def __init__(
        self,
        size: int = 16,
        val_size: int = 7,
        batch_size: int = 4,
        order: str = "shuffle",
        containers: str = "",
        workers: int = 0,
        persistent: bool = False,
        val_workers: int = 0,
        val_order: str = "sequential",
        collate_method: bool = False,
        dataset_state: str = "",
        val_state: str = "",
        sampler_state: str = "",
        collate_state: str = "",
        transfer_state: str = "",
    ):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.batch_size, self.rng = batch_size, np.random.default_rng(8)
        keep(self, "jitter", transfer_state)

    def setup(self, stage):
        self.points = Points(self.hparams.size, self.hparams.dataset_state)
        for name in self.hparams.containers.split():
            self.points = CONTAINERS[name](self.points)
        self.val_points = Points(self.hparams.val_size, self.hparams.val_state)

    def collate(self, samples):
        features, *rest = data.default_collate(samples)
        return [features + 0.3 * self.rng.random(), *rest]

    def on_before_batch_transfer(self, batch, dataloader_idx):
        if not self.trainer.training:
            return batch
        return [batch[0] + 0.3 * use(self, "jitter", batch[0].mean()), *batch[1:]]

    def loader(self, points, order, **options):
        size, rank, ranks = len(points), self.trainer.global_rank, self.trainer.world_size
        if order.endswith("stream"):
            points = Stream(points, rank, ranks, shuffles=order == "shuffled_stream")
        options |= {
            "shuffle": lambda: {"shuffle": True},
            "generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(9)},
            "weighted": lambda: {"sampler": data.WeightedRandomSampler(range(1, size + 1), size)},
            "subset": lambda: {"sampler": data.SubsetRandomSampler(range(size))},
            "distributed": lambda: {"sampler": data.DistributedSampler(points, ranks, rank)},
            "in_place": lambda: {"sampler": Reshuffling(size, self.hparams.sampler_state)},
            "buckets": lambda: {"batch_sampler": Buckets(size, self.batch_size), "batch_size": 1},
        }.get(order, dict)()
        options["persistent_workers"] = self.hparams.persistent and options["num_workers"] > 0
        return data.DataLoader(points, **{"batch_size": self.batch_size} | options)

    def train_dataloader(self):
        given = self.hparams
        collate = self.collate if given.collate_method else None
        collate = Collate(given.collate_state) if given.collate_state else collate
        # Each worker of a stream has a last batch of its own, and BatchNorm cannot train on one sample.
        drop_last = given.order.endswith("stream") and given.workers > 1
        return self.loader(self.points, given.order, num_workers=given.workers, collate_fn=collate, drop_last=drop_last)

    def val_dataloader(self):
        return self.loader(self.val_points, self.hparams.val_order, num_workers=self.hparams.val_workers)

    def test_dataloader(self):
        return self.val_dataloader()
