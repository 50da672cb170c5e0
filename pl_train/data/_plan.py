"""What the helpers share: a sampler of whole batches that depends on nothing but the seed and the epoch."""

import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import distributed
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, default_collate

from pl_train.errors import ConfigError, suggest

Collate = Callable[[list[Any]], Any]


def ranks() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


class Plan(DistributedSampler[Any]):
    """Every rank works out the same epoch and takes its own share, so they agree without talking.

    It is a `DistributedSampler` so that Lightning sets its epoch and does not shard it again.
    """

    def __init__(self) -> None:
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        self.epoch = 0

    # Looked up on each use, because a loader may be made before the process group is.
    @property
    def rank(self) -> int:  # type: ignore[override]
        return ranks()[0]

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return ranks()[1]

    def generator(self, *key: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key))


def endless(one_pass: Callable[[int], Any], length: int, start: int) -> Iterator[Any]:
    """Pass after pass over a source, from position `start`: nothing comes again before everything has come."""
    first, skipped = divmod(start, length)
    yield from one_pass(first)[skipped:]
    for number in itertools.count(first + 1):
        yield from one_pass(number)


def check_ratios(ratios: Mapping[str, float] | None, names: Sequence[str], steps: int | None) -> None:
    if not names:
        raise ConfigError("There are no sources of data to combine.")
    if steps is not None and steps < 1:
        raise ConfigError(f"steps_per_epoch must be at least 1, and is {steps}.")
    if ratios is None:
        return
    for name, ratio in ratios.items():
        if name not in names:
            raise ConfigError(f"ratios names '{name}', which is not one of {list(names)}.{suggest(name, names)}")
        if not 0 <= ratio < math.inf:
            raise ConfigError(f"The ratio of '{name}' must be 0 or more, and is {ratio}.")
    if missing := [name for name in names if name not in ratios]:
        raise ConfigError(f"ratios leaves out {missing}. Give each source a ratio; 0 switches one off.")
    if not any(ratios.values()):
        raise ConfigError("Every ratio is 0, which leaves nothing to train on.")


def apportion(total: int, ratios: Mapping[str, float], names: Sequence[str]) -> list[int]:
    """Whole shares of `total`, each within 1 of its exact share."""
    exact = np.array([ratios[name] for name in names]) * total / sum(ratios.values())
    shares = np.floor(exact).astype(int)
    shares[np.argsort(shares - exact, kind="stable")[: total - shares.sum()]] += 1
    for name, share in zip(names, shares, strict=True):
        if ratios[name] and not share:
            raise ConfigError(f"'{name}' would never be drawn in an epoch of {total}. Raise steps_per_epoch.")
    return shares.tolist()


def indexed_length(dataset: Any, name: str) -> int:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise ConfigError(f"{name} is a {type(dataset).__name__}, but must have a length and be read by index.")
    if not len(dataset):
        raise ConfigError(f"{name} is empty.")
    return len(dataset)


def fetch(dataset: Any, indices: list[int]) -> list[Any]:
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(indices)
    return [dataset[index] for index in indices]


class _ByBatch(Dataset[list[Any]]):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, indices: list[int]) -> list[Any]:
        return fetch(self.dataset, indices)


def planned_loader(dataset: Dataset, plan: Plan, collate_fn: Collate | None = None, **options: Any) -> DataLoader:
    # The plan stands as `sampler`, not as `batch_sampler`, which Lightning would try to rebuild around its own.
    collate_fn = collate_fn or default_collate
    return DataLoader(_ByBatch(dataset), batch_size=None, sampler=plan, collate_fn=collate_fn, **options)
