"""Modules that count their validation samples in many places, and loaders that are hard to divide among ranks."""

import array
import collections
import dataclasses
import functools
import itertools
import json
import queue
import random
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import torch
import torch.distributed as dist
import toy
from torch.distributed.fsdp import fully_shard
from torch.utils import data
from torchmetrics import CatMetric, MetricCollection, SumMetric

from pl_train.data import budget_loader, interleaved_loader, mixed_loader

SEEN, COUNT = [], 0


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


class Evaluator:
    everyone = 0

    def __init__(self):
        self.by_class = collections.defaultdict(list)
        self.inner = {"deep": [Slotted()]}


def make_counter():
    count = 0

    def add(size):
        nonlocal count
        count += size
        return count

    return add


def extend(items, size):
    items += [0] * size


class Counting(pl.Callback):
    def on_validation_epoch_start(self, trainer, module):
        self.metric, self.count = SumMetric(), 0

    def on_validation_batch_start(self, trainer, module, batch, batch_idx):
        self.count += len(batch[2])

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.metric.update(len(batch[2]))

    def on_validation_epoch_end(self, trainer, module):
        module.log("callback_metric", self.metric.compute())
        module.log("callback_count", float(self.count), sync_dist=True, reduce_fx="sum")


class Everywhere(toy.Net):
    """Each value that it logs is the number of samples. With `barrier`, every rank must run every step."""

    def __init__(self, barrier: bool = False):
        super().__init__(norm=True)
        self.barrier = barrier
        self.child, self.collection = SumMetric(), MetricCollection({"a": SumMetric(), "b": SumMetric()})
        self.register_buffer("kept", torch.zeros(1))
        self.register_buffer("unkept", torch.zeros(1), persistent=False)

    def configure_callbacks(self):
        return Counting()

    def on_validation_epoch_start(self):
        global COUNT
        COUNT = Evaluator.everyone = 0
        for each in (SEEN.clear, self.kept.zero_, self.unkept.zero_, self.collection.reset):
            each()
        self.listed, self.named = [CatMetric()], {"n": SumMetric()}
        self.array, self.tensor, self.bytes = np.zeros((2, 2)), torch.zeros(1), array.array("b")
        self.evaluator, self.closure, self.partial = Evaluator(), make_counter(), functools.partial(extend, [])
        self.long = {index: [] for index in range(20_000)}
        self.counter, self.generator = collections.Counter(), np.random.default_rng(self.global_rank)
        self.trainer.datamodule.count = 0

    def validation_step(self, batch, batch_idx):
        global COUNT
        self(batch[0], batch[2])
        size = len(batch[2])
        for metric in (self.child, self.collection, self.named["n"]):
            metric.update(size)
        self.listed[0].update(batch[2].float())
        self.log("child", self.child)
        self.log("logged", float(size), reduce_fx="sum")
        self.kept += size
        self.unkept = self.unkept + size
        self.array[1] += size
        self.tensor.add_(size)
        self.bytes.extend([0] * size)
        self.evaluator.inner["deep"][0].count += size
        Evaluator.everyone += size
        COUNT += size
        self.trainer.datamodule.count += size
        self.closure(size)
        self.partial(size)
        for index in batch[2].tolist():
            SEEN.append(index)
            self.evaluator.by_class[index % 2].append(index)
            self.long[index].append(index)
            self.counter[index] += 1
            self.generator.random()
        if self.barrier:
            dist.barrier()

    def on_validation_epoch_end(self):
        draws = np.random.default_rng(self.global_rank).random(100).tolist().index(self.generator.random())
        counts = {
            "buffer": self.kept,
            "other_buffer": self.unkept,
            "array": self.array[1, 0],
            "tensor": self.tensor,
            "bytes": len(self.bytes),
            "slot": self.evaluator.inner["deep"][0].count,
            "helper": sum(map(len, self.evaluator.by_class.values())),
            "class": Evaluator.everyone,
            "global": COUNT,
            "global_list": len(SEEN),
            "datamodule": self.trainer.datamodule.count,
            "closure": self.closure(0),
            "partial": len(self.partial.args[0]),
            "long": sum(map(len, self.long.values())),
            "counter": self.counter.total(),
            "generator": draws,
        }
        self.log_dict({name: float(each) for name, each in counts.items()}, sync_dist=True, reduce_fx="sum")
        self.log_dict({"listed": float(len(self.listed[0].compute())), "named": self.named["n"].compute()})
        self.log_dict(self.collection.compute())


class Sharded(Everywhere):
    def configure_model(self):
        for child in (self.embedding, self.encoder, *self.blocks, self.head):
            fully_shard(child, mesh=self.device_mesh["data_parallel"])


def count_up():
    count = 0
    while True:
        yield (count := count + 1)


class Writing(toy.Net):
    """Its step does what cannot be undone. With `gathers`, every rank must run every step."""

    def __init__(self, gathers: bool = False):
        super().__init__(norm=True)
        self.gathers = gathers

    def on_validation_start(self):
        self.handle = Path(f"handle{self.global_rank}.txt").open("a")  # noqa: SIM115
        self.large, self.unused = (np.zeros((1 << 28) + 1, dtype=np.uint8) for _ in range(2))
        self.queue, self.ids, self.numbers = queue.Queue(), itertools.count(), count_up()
        self.dataset = toy.Points(0)

    def validation_step(self, batch, batch_idx):
        lines = "".join(f"{index}\n" for index in batch[2].tolist())
        with Path("appended.txt").open("a") as file:
            file.write(lines)
        torch.save(batch, f"batch{self.global_rank}-{batch_idx}.pt")
        self.handle.write(lines)
        self.large[7] += 1
        self.dataset.size += 1
        self.queue.put((next(self.ids), next(self.numbers)))
        if self.gathers:
            self.all_gather(batch[2].sum())

    def on_validation_end(self):
        self.handle.close()


class LateCollectives(toy.Net):
    """Only a step that some rank has no batch for starts a collective, or calls for one later."""

    def __init__(self, kind: str):
        super().__init__()
        self.kind, self.count, self.cached = kind, SumMetric(), SumMetric()
        self.reduce = torch.compile(self.reduce, backend="aot_eager", fullgraph=True)

    def reduce(self, value):
        dist.all_reduce(value)
        return value + 1

    def validation_step(self, batch, batch_idx):
        self.count.update(len(batch[2]))
        self.cached.update(len(batch[2]))
        if batch_idx == 0:
            self.cached.compute()
        elif self.kind == "metric":
            self.log("count", self.count)
        elif self.kind == "compiled":
            assert self.reduce(torch.ones(1)) == 3
        elif self.kind == "group":
            dist.group.WORLD.allreduce([torch.ones(1)]).wait()

    def on_validation_epoch_end(self):
        self.log("cached", self.cached.compute())


class Noisy(toy.Net):
    """Its validation draws from the generators that training uses."""

    def __init__(self):
        super().__init__(norm=True)
        self.generator = random.Random(0)

    def training_step(self, batch, batch_idx):
        return self.loss(batch)[0] * (self.generator.random() + random.random())

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", torch.rand(len(batch[2])).mean() + self.generator.random() + random.random())


class Listing(toy.Net):
    """Writes down which samples each loader has given, in order of their numbers."""

    def on_validation_epoch_start(self):
        self.seen = collections.defaultdict(list)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.seen[dataloader_idx] += (batch[1] if isinstance(batch[0], str) else batch)[2].tolist()

    def on_validation_epoch_end(self):
        ranks = [self.seen] * self.trainer.world_size
        if len(ranks) > 1:
            dist.all_gather_object(ranks, self.seen)
        names = self.trainer.datamodule.val_dataloader()
        seen = {name: sorted(index for rank in ranks for index in rank[n]) for n, name in enumerate(names)}
        if self.trainer.is_global_zero:
            with Path("seen.jsonl").open("a") as file:
                print(json.dumps(seen), file=file)


class Shuffling(data.Sampler):
    def __init__(self, size, seed=None):
        self.size, self.generator = size, np.random.default_rng(seed)

    def __len__(self):
        return self.size

    def __iter__(self):
        return iter(self.generator.permutation(self.size).tolist())


class Buckets:
    """A batch sampler without a length."""

    def __iter__(self):
        order = random.sample(range(13), 13)
        return (order[start : start + 3] for start in range(0, 13, 3))


class Contiguous(data.DistributedSampler):
    def __iter__(self):
        padded = [index % len(self.dataset) for index in range(self.total_size)]
        return iter(padded[self.rank * self.num_samples :][: self.num_samples])


class OwnBatches(data.BatchSampler):
    pass


class Loaders(toy.Data):
    """Each loader but those named "drawn ..." holds 13 samples once."""

    def val_dataloader(self):
        points, place = toy.Points(13), (self.trainer.world_size, self.trainer.global_rank)
        parts = {"a": data.Subset(points, range(9)), "b": data.Subset(points, range(9, 13))}
        samplers = {
            "drawn by weight": data.WeightedRandomSampler([1.0] * 13, 9),
            "subset": data.SubsetRandomSampler(range(13)),
            "weighted": data.WeightedRandomSampler([1.0] * 13, 13, replacement=False),
            "own generator": Shuffling(13),
            "contiguous": Contiguous(points, *place),
        }
        loaders = {name: data.DataLoader(points, 4, sampler=each) for name, each in samplers.items()}
        return loaders | {
            "workers": data.DataLoader(points, 2, sampler=Shuffling(13), num_workers=1),
            "buckets": data.DataLoader(points, batch_sampler=Buckets()),
            "own batches": data.DataLoader(
                points, batch_sampler=OwnBatches(data.DistributedSampler(points, *place), 4, False)
            ),
            "mixed": mixed_loader(parts, 4),
            "drawn by ratio": mixed_loader(parts, 4, {"a": 1, "b": 1}, steps_per_epoch=5),
            "budget": budget_loader(points, [3] * 13, 3),
            "budget in order": budget_loader(points, range(1, 14), 20, train=False),
            "interleaved": interleaved_loader({name: data.DataLoader(each, 4) for name, each in parts.items()}),
        }


class Reshuffled(toy.Data):
    """Which samples are validated depends on a generator of the batch sampler's."""

    def val_dataloader(self):
        return data.DataLoader(toy.Points(40), batch_sampler=OwnBatches(Shuffling(40, seed=1), 4, False))
