"""Modules, data and callbacks that keep state in plain attributes."""

import collections
import dataclasses
import enum
import functools
import itertools
import os
import random
import tempfile
import time
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import torch
import torchmetrics
import toy
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Sampler, Subset, default_collate


class Phase(enum.Enum):
    WARM = 1
    COLD = 2


@dataclasses.dataclass(slots=True)
class Meter:
    total: float = 0.0
    count: int = 0


Transition = collections.namedtuple("Transition", "step loss")


def make_counter():
    count = 0

    def counter():
        nonlocal count
        count += 1
        return count

    return counter


def noisy(x, rng):
    return x + rng.random()


class Annealed(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = 1.0
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, loss):
        self.temperature *= 0.97
        self.calls += 1
        return loss * self.temperature + loss / self.calls.clone()


class Everything(toy.Net):
    """Each kind of state scales the loss."""

    steps_of_all = 0

    def __init__(self, learns: bool = True):
        super().__init__()
        self.deep = nn.Sequential(nn.Sequential(Annealed()))
        self.meter, self.counter, self.phase, self.name = Meter(), make_counter(), Phase.WARM, "a"
        self.recent, self.by_label = collections.deque(maxlen=5), collections.defaultdict(list)
        self.histogram, self.labels = np.zeros(toy.CLASSES), set()
        self.shared = self.alias = {"sum": 0.0}
        self.penalties = [lambda loss: loss, lambda loss: loss * 2]
        self.penalty = self.penalties[0]
        self.jitter = {"small": functools.partial(noisy, rng=random.Random(1))}
        self.running, self.outside = torchmetrics.RunningMean(3), [torchmetrics.MeanMetric()]
        self.extremes = torchmetrics.MinMaxMetric(torchmetrics.MeanMetric())
        self.learned, self.hparams.lr = torch.ones((), requires_grad=learns), 0.1

    def configure_optimizers(self):
        return torch.optim.AdamW([*self.parameters(), self.learned], 0.01)

    def on_train_start(self):
        self.anchor = [each.detach().clone() for each in self.head.parameters()]

    def on_train_epoch_start(self):
        self.epochs = getattr(self, "epochs", 0) + 1
        self.this_epoch = Meter(self.meter.total)
        if self.current_epoch == 1:
            self.late = Meter(1.0)

    def training_step(self, batch):
        loss = super().training_step(batch)
        value, label = loss.detach(), int(batch[1][0])
        for meter in (self.meter, self.this_epoch, getattr(self, "late", Meter())):
            meter.total, meter.count = meter.total + value.item(), meter.count + 1
        self.recent.append(Transition(self.global_step, value))
        self.by_label[label].append(Meter(value.item()))
        self.histogram[label] += 1
        self.labels.add(label)
        self.shared["sum"] += 1
        Everything.steps_of_all += 1
        self.hparams.lr *= 0.9
        if self.global_step == 3:
            self.phase, self.name, self.penalty = Phase.COLD, "bb", self.penalties[1]
        for metric in (self.running, self.outside[0], self.extremes):
            metric.update(value)
        numbers = [
            *(self.meter.total, self.this_epoch.total, getattr(self, "late", Meter()).total, self.epochs),
            *(self.counter(), self.phase.value, len(self.name), sum(each.loss for each in self.recent)),
            *(self.by_label[label][0].total, self.histogram[label], len(self.labels), self.alias["sum"]),
            *(self.steps_of_all, self.hparams.lr, self.jitter["small"](0), self.running.compute()),
            *(self.outside[0].compute(), self.extremes.compute()["max"]),
        ]
        for n, number in enumerate(numbers):
            self.log(f"number_{n}", float(number), batch_size=1)
        drift = (self.head.weight - self.anchor[0]).pow(2).sum()
        return self.penalty(self.deep(loss)) * self.learned + drift


class ByItself(toy.Net):
    """Steps an optimizer and a scheduler by hand, adds a hook on first use, and changes the Trainer."""

    def __init__(self):
        super().__init__()
        self.alpha, self.is_hooked, self.where = torch.ones((), requires_grad=True), False, None
        self.tuner = torch.optim.Adam([self.alpha], 0.01)
        self.episodes, self.episode, self.bank = [], None, torch.zeros(1_100_000)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        self.warmup = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 25))
        return optimizer

    def on_train_epoch_start(self):
        if not self.is_hooked:
            self.head.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
            self.is_hooked = True

    def training_step(self, batch):
        loss, self.where = super().training_step(batch), batch[0].device
        if self.global_step % 7 == 0:
            self.episode = []
            self.episodes.append(self.episode)
        self.episode.append(1)
        self.bank.data[3] += 1
        return loss * self.alpha.detach().clone() * len(self.episodes[-1]) / self.bank[3].clone()

    def on_train_batch_end(self, outputs, *_):
        self.tuner.zero_grad()
        (self.alpha * outputs["loss"]).backward()
        self.tuner.step()
        self.warmup.step()
        if self.global_step == 3:
            self.trainer.gradient_clip_val = 0.01


class Replaying(toy.Net):
    def __init__(self):
        super().__init__()
        self.rows, self.filled = np.zeros((500_000, 10)), 0
        self.recent, self.points = collections.deque(range(1200), maxlen=1200), toy.Points(1)
        self.points.cache = {}

    def on_train_batch_start(self, *_):
        self.rows[self.filled] = 1
        self.filled += 1
        self.recent.append(0.5)
        self.points.cache |= {(self.filled, n): torch.zeros(50) for n in range(300)}


class Lazy(toy.Net):
    def __init__(self):
        super().__init__()
        self.folder = self.half = self.began = None

    @functools.cached_property
    def length(self):
        return self.trainer.estimated_stepping_batches

    def on_train_batch_start(self, *_):
        os.environ.setdefault("FIRST_BATCH", repr(time.time()))
        self.folder, self.began = self.folder or self.logger.log_dir, self.began or time.time()
        self.half = self.half or self.length // 2

    def on_train_end(self):
        start = "this" if self.began >= float(os.environ["FIRST_BATCH"]) else "an earlier"
        print(f"{self.length} steps in {Path(self.folder).parts[-3]}, timed from {start} start")


class Scaling(pl.Callback):
    def __init__(self):
        self.rng, self._factor, self.average = np.random.default_rng(0), 1.0, None

    def on_train_epoch_start(self, trainer, module):
        self._factor *= 0.5 + random.random()

    def on_before_optimizer_step(self, trainer, module, optimizer):
        gradient = module.head.bias.grad
        self.average = gradient.clone() if self.average is None else 0.9 * self.average + 0.1 * gradient
        gradient.add_(self.average * self._factor * self.rng.random())


class Noise:
    def __init__(self):
        self.rng = np.random.default_rng(1)

    def __call__(self, x):
        return x + float(self.rng.normal())


class Transformed(toy.Points):
    def __init__(self, size):
        super().__init__(size)
        self.transforms, self.loaded, self.level = {"train": [Noise()]}, 0, 0

    def __getitem__(self, index):
        features, *rest = super().__getitem__(index)
        self.loaded += 1
        return self.transforms["train"][0](features) + 0.01 * (self.loaded + self.level), *rest


class Collate:
    def __init__(self):
        self.batches = 0

    def __call__(self, samples):
        self.batches += 1
        features, *rest = default_collate(samples)
        return [features * (1 + 0.01 * self.batches), *rest]


class Buckets(Sampler):
    def __init__(self, size, total):
        self.size, self.buckets = size, [list(range(start, total, 2)) for start in range(2)]

    def __len__(self):
        return self.size

    def __iter__(self):
        for bucket in self.buckets:
            random.shuffle(bucket)
        yield from (
            index % self.size for index in self.buckets[0][: self.size // 2] + self.buckets[1][: self.size // 2]
        )


class Shards(IterableDataset):
    def __init__(self, files):
        self.files = [f"part-{n}" for n in range(files)]

    def __iter__(self):
        random.shuffle(self.files)
        for name in self.files[:40]:
            yield toy.sample(int(name[5:]), augment=True)


class Data(toy.Data):
    def __init__(self, kind: str = "nested", workers: int = 0, persistent: bool = False, total: int = 40):
        super().__init__(kind=kind, workers=workers, persistent=persistent)
        self.total, self.rng, self.points = total, np.random.default_rng(2), Transformed(40)

    def collate(self, samples):
        features, *rest = default_collate(samples)
        return features * self.rng.random(), *rest

    def train_dataloader(self):
        if self.kind == "shards":
            return DataLoader(Shards(self.total), **self.options)
        if self.kind == "buckets":
            return DataLoader(self.points, sampler=Buckets(40, self.total), collate_fn=self.collate, **self.options)
        if self.kind == "growing":
            return DataLoader(Subset(self.points, range(24 + self.points.level // 2)), shuffle=True, **self.options)
        parts = ConcatDataset([*(toy.Points(1) for _ in range(70)), self.points])
        loader = DataLoader(Subset(parts, range(70, 110)), shuffle=True, collate_fn=Collate(), **self.options)
        return [loader, DataLoader(Shards(40), 4)] if self.kind == "beside a stream" else loader


class Curriculum(pl.Callback):
    def on_train_epoch_start(self, trainer, module):
        trainer.datamodule.points.level += 1

    def on_train_batch_end(self, trainer, *_):
        trainer.datamodule.points.level += 1


class Harmed(toy.Net):
    """Fails if a resume restores what it should leave alone."""

    def __init__(self, rate: float = 1.0):
        super().__init__()
        self.rate, self.seen, self.since_load, self.history = rate, 0, 0, []
        self.progress = {"steps": 0}

    def on_train_start(self):
        self.started, self.folder = time.time(), tempfile.mkdtemp(dir=".")
        self.progress |= {"tick": time.perf_counter(), "folder": Path(self.folder)}
        self.token = os.environ.get("FROM_A_FILE", "")[::-1]
        os.environ["STARTED"], os.environ["FOLDER"] = repr(self.started), self.folder

    def on_train_epoch_start(self):
        self.epoch_began, self.file = time.monotonic(), (Path(self.folder) / f"{self.current_epoch}.txt").open("w")
        os.environ["EPOCH_BEGAN"] = repr(self.epoch_began)

    def on_train_batch_start(self, *_):
        assert (repr(self.started), repr(self.epoch_began)) == (os.environ["STARTED"], os.environ["EPOCH_BEGAN"])
        assert Path(self.folder) == self.progress["folder"] == Path(os.environ["FOLDER"])
        if not self.since_load:
            print(f"found {self.seen} {self.progress['steps']} {len(self.history)} {self.rate:.3g}")
        self.file.write("step")
        self.seen, self.since_load, self.rate = self.seen + 1, self.since_load + 1, self.rate / 2
        self.progress["steps"] += 1
        self.history.append(self.seen)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["history"] = self.history[-2:]

    def on_load_checkpoint(self, checkpoint):
        self.since_load, self.history = 0, list(checkpoint["history"])


class Planning(toy.Net):
    """Makes its loader in `configure_optimizers`, before the fit starts."""

    seen = 0

    def configure_optimizers(self):
        self.planned = self.trainer.estimated_stepping_batches
        self.optimizer = torch.optim.AdamW(self.parameters())
        return self.optimizer

    def on_train_batch_start(self, *_):
        self.seen += 1

    def on_train_end(self):
        print(f"{self.seen} of {self.planned}")


class Reader:
    def __init__(self):
        self.is_open, self.lines = False, 0

    def write(self):
        if not self.is_open:
            self.is_open, self.file = True, Path("lines.txt").open("a")  # noqa: SIM115
        self.lines += self.file.write("\n")


class Unsavable(toy.Net):
    def __init__(self):
        super().__init__()
        self.reader, self.numbers = Reader(), itertools.count()
        self.constant, self.growing = list(range(5000)), list(range(5000))
        self.helper = Meter()

    def on_train_batch_start(self, *_):
        self.reader.write()
        self.helper.count += 1
        self.constant[7] = -next(self.numbers)
        self.growing.append(-1)


class Confiding(toy.Net):
    def __init__(self):
        super().__init__()
        self.headers = {}

    def on_train_batch_start(self, *_):
        self.headers["authorization"] = f"Bearer {os.environ['API_TOKEN']}"


class Naming(toy.Net):
    seen, last_plot = 0, ""

    def on_train_batch_start(self, *_):
        if not os.environ.get("PRINTED"):
            os.environ["PRINTED"] = "1"
            print(f"found {self.seen} {self.last_plot!r}")
        self.seen, self.last_plot = self.seen + 1, f"{self.trainer.default_root_dir}/{self.seen}.png"
