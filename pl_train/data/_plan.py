"""Shared by the data helpers: a batch sampler whose order depends only on the seed and the epoch."""

import copy
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import distributed
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Sampler, default_collate

from pl_train.errors import ConfigError, suggest


def ranks() -> tuple[int, int]:
    """Return this process's rank and the world size."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


class ShardedSampler(DistributedSampler[Any]):
    """Base class of the batch samplers. Every rank computes the same epoch and takes its shard, without communicating.

    It subclasses `DistributedSampler` so that Lightning sets its epoch and does not shard it again.
    """

    is_undivided = False  # whether it yields what one process would

    def __init__(self) -> None:
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        self.epoch = 0

    # Looked up on each use, because a loader may be built before the process group exists.
    @property
    def rank(self) -> int:  # type: ignore[override]
        return 0 if self.is_undivided else ranks()[0]

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return 1 if self.is_undivided else ranks()[1]

    def generator(self, *key: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key))

    def pl_train_for_evaluation(self) -> Sampler[Any]:
        """Return the sampler to validate or test with. Evaluation shards that itself, without padding."""
        undivided = copy.copy(self)
        undivided.is_undivided = True
        return _Ordinary(undivided)


class _Ordinary(Sampler[Any]):
    """Hides that `source` is a `DistributedSampler`."""

    def __init__(self, source: ShardedSampler) -> None:
        self.source = source

    def __len__(self) -> int:
        return len(self.source)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.source)

    def set_epoch(self, epoch: int) -> None:
        self.source.set_epoch(epoch)


def repeat_passes(one_pass: Callable[[int], Any], length: int, start: int) -> Iterator[Any]:
    """Chain passes over a source, from position `start`. No item repeats until the source is exhausted."""
    first, offset = divmod(start, length)
    yield from one_pass(first)[offset:]
    for number in itertools.count(first + 1):
        yield from one_pass(number)


def check_ratios(ratios: Mapping[str, float] | None, names: Sequence[str], steps: int | None) -> None:
    if not names:
        raise ConfigError("There are no data sources to combine.")
    if steps is not None and steps < 1:
        raise ConfigError(f"steps_per_epoch must be at least 1, got {steps}.")
    if ratios is None:
        return
    for name, ratio in ratios.items():
        if name not in names:
            raise ConfigError(f"ratios names '{name}', which is not one of {list(names)}.{suggest(name, names)}")
        if not 0 <= ratio < math.inf:
            raise ConfigError(f"The ratio of '{name}' must be 0 or more, got {ratio}.")
    if missing := [name for name in names if name not in ratios]:
        raise ConfigError(f"ratios leaves out {missing}. Give each source a ratio; 0 disables it.")
    if not any(ratios.values()):
        raise ConfigError("Every ratio is 0, which leaves nothing to train on.")


def apportion(total: int, ratios: Mapping[str, float], names: Sequence[str]) -> list[int]:
    """Split `total` by `ratios` into integer counts, each within 1 of its exact value."""
    exact = np.array([ratios[name] for name in names]) * total / sum(ratios.values())
    counts = np.floor(exact).astype(int)
    counts[np.argsort(counts - exact, kind="stable")[: total - counts.sum()]] += 1
    for name, count in zip(names, counts, strict=True):
        if ratios[name] and not count:
            raise ConfigError(f"'{name}' would never be drawn in an epoch of {total}. Raise steps_per_epoch.")
    return counts.tolist()


def indexed_length(dataset: Any, name: str) -> int:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise ConfigError(f"{name} is a {type(dataset).__name__}, but must be map-style: sized and read by index.")
    if not len(dataset):
        raise ConfigError(f"{name} is empty.")
    return len(dataset)


def fetch(dataset: Any, indices: list[int]) -> list[Any]:
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(indices)
    return [dataset[index] for index in indices]


class _BatchedDataset(Dataset[list[Any]]):
    """Wraps a dataset so that a list of indices fetches a list of samples."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, indices: list[int]) -> list[Any]:
        return fetch(self.dataset, indices)


def batch_loader(
    dataset: Dataset, sampler: ShardedSampler, collate_fn: Callable | None = None, **options: Any
) -> DataLoader:
    # Passed as `sampler`, because Lightning would try to rebuild a `batch_sampler` around its own sampler.
    collate_fn = collate_fn or default_collate
    return DataLoader(_BatchedDataset(dataset), batch_size=None, sampler=sampler, collate_fn=collate_fn, **options)
