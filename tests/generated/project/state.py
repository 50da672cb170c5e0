"""State as people keep it: what it is (KINDS), what holds it (HOLDERS), and what that is inside of (WRAPPERS).

A spec is a list of words from the inside out, such as "window slots compose". A kind alone is a plain attribute.
Each kind is a first value, and a function from the value and an input to the next value and a number.
"""

import itertools
import random
from collections import Counter, deque
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torchmetrics import MeanMetric, MinMaxMetric, SumMetric
from torchmetrics.aggregation import RunningMean


def uniform(rng, _=None):
    return rng, float(torch.rand((), generator=rng) if isinstance(rng, torch.Generator) else rng.random())


def draw_globally(value, _):
    return value, (random.random() + np.random.rand() + float(torch.rand(()))) / 3


def draw_lazily(rng, _):
    return uniform(rng or np.random.default_rng(5))


def count_in_dict(counts, _):
    counts["calls"] += 1
    return counts, counts["calls"] % 7 / 7


def average_in_place(mean, x):
    mean *= 0.8
    mean += 0.2 * float(x)
    return mean, float(mean[0])


def slide(window, x):
    window.append(float(x))
    return window, sum(window) / len(window)


def replay(buffer, x):
    buffer.append(torch.full((2,), float(x)))
    del buffer[:-6]
    return buffer, float(random.choice(buffer)[0])


def measure(metric, x):
    metric.update(float(x))
    value = metric.compute()
    return metric, float(value["max"] - value["min"] if isinstance(value, dict) else value)


def read_lazily(source, _):
    if not source["is_open"]:
        source.update(is_open=True, file=Path(__file__).open("rb"))  # noqa: SIM115
    source["file"].seek(0)
    return source, len(source["file"].read(1)) / 2


# These count evaluated samples. Given None, they return this rank's count and start again.
def tally_number(count, ids):
    return (0, count) if ids is None else (count + len(ids), 0)


def tally_array(counts, ids):
    total = float(counts[0])
    counts[0] = 0 if ids is None else total + len(ids)
    return counts, total


def tally_list(seen, ids):
    if ids is None:
        return [], sum(map(len, seen))
    seen.append(ids)
    return seen, 0


def tally_counter(counts, ids):
    if ids is None:
        return Counter(), counts.total()
    counts.update((ids % 3).tolist())
    return counts, 0


def tally_metric(metric, ids):
    if ids is not None:
        metric.update(len(ids))
        return metric, 0
    total = float(metric.compute())  # of all ranks
    metric.reset()
    return metric, total / (torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1)


KINDS = {
    "python_rng": (lambda: random.Random(1), uniform),
    "numpy_rng": (lambda: np.random.default_rng(2), uniform),
    "legacy_rng": (lambda: np.random.RandomState(3), uniform),
    "torch_rng": (lambda: torch.Generator().manual_seed(4), uniform),
    "lazy_rng": (lambda: None, draw_lazily),
    "global_rng": (lambda: None, draw_globally),
    "counter": (lambda: 0, lambda count, _: (count + 1, count % 11 / 11)),
    "counts": (lambda: {"calls": 0}, count_in_dict),
    "flag": (lambda: True, lambda is_first, _: (False, float(is_first))),
    "phase": (lambda: "warmup", lambda phase, _: ({"warmup": "main"}.get(phase, "late"), len(phase) % 3 / 3)),
    "annealed": (lambda: 1.0, lambda rate, _: (rate * 0.95, rate)),
    "array": (lambda: np.zeros(3), average_in_place),
    "tensor": (lambda: torch.zeros(3), average_in_place),
    "window": (lambda: deque(maxlen=4), slide),
    "replay": (list, replay),
    "mean_metric": (MeanMetric, measure),
    "running_metric": (lambda: RunningMean(window=3), measure),
    "minmax_metric": (lambda: MinMaxMetric(MeanMetric()), measure),
    "iterator": (lambda: itertools.cycle([0.1, 0.9, 0.4, 0.2, 0.7]), lambda values, _: (values, next(values))),
    "file": (lambda: {"is_open": False, "file": None}, read_lazily),
    "tally_number": (lambda: 0, tally_number),
    "tally_array": (lambda: np.zeros(1), tally_array),
    "tally_tensor": (lambda: torch.zeros(1), tally_array),
    "tally_list": (list, tally_list),
    "tally_counter": (Counter, tally_counter),
    "tally_metric": (SumMetric, tally_metric),
}


class Slotted:
    __slots__ = ("advance", "value")

    def __init__(self, value, advance):
        super().__init__()
        self.value, self.advance = value, advance

    def __call__(self, x):
        self.value, number = self.advance(self.value, x)
        return number


class Helper:
    def __init__(self, value, advance):
        super().__init__()
        self.value, self.advance = value, advance

    def forward(self, x):
        self.value, number = self.advance(self.value, x)
        return number


class Layer(Helper, nn.Module):
    pass


def in_closure(value, advance):
    def call(x):
        nonlocal value
        value, number = advance(value, x)
        return number

    return call


def _advance_entry(table, advance, x):
    table["value"], number = advance(table["value"], x)
    return number


HOLDERS = {
    "slots": Slotted,
    "method": lambda value, advance: Helper(value, advance).forward,
    "submodule": Layer,
    "closure": in_closure,
    "dict": lambda value, advance: partial(_advance_entry, {"value": value}, advance),
}


class Compose:
    def __init__(self, *transforms):
        self.transforms = list(transforms)

    def __call__(self, x):
        return sum(transform(x) for transform in self.transforms)


class Registry:
    def __init__(self, part):
        self.parts = {"train": {"main": (part,)}}

    def __call__(self, x):
        return self.parts["train"]["main"][0](x)


class Stage(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


def _apply(x, transform):
    return transform(x)


WRAPPERS = {
    "compose": Compose,
    "registry": Registry,
    "partial": lambda part: partial(_apply, transform=part),
    "lambda": lambda part: lambda x: part(x),
    "deep": lambda part: Stage(nn.Sequential(Stage(nn.Sequential(Stage(part))))),
}


def keep(owner, name, spec):
    """Give `owner` the attribute `name`, which holds the state that `spec` describes."""
    value = None
    if spec:
        kind, *nesting = spec.split()
        start, advance = KINDS[kind]
        value = HOLDERS[nesting[0]](start(), advance) if nesting else start()
        for wrapper in nesting[1:]:
            value = WRAPPERS[wrapper](value)
    setattr(owner, name, value)
    setattr(owner, f"{name}_spec", spec)


def use(owner, name, x):
    """Advance that state with `x`, and return a number that depends on it."""
    spec = getattr(owner, f"{name}_spec")
    if not spec:
        return 0.0
    if " " in spec:
        return getattr(owner, name)(x)
    value, number = KINDS[spec][1](getattr(owner, name), x)
    setattr(owner, name, value)
    return number
