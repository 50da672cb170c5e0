"""Batches that hold as many items as fit in a budget of tokens, atoms or any other size."""

import heapq
import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, DataLoader, Dataset, SequentialSampler

from pl_train.data._plan import Plan, indexed_length, planned_loader
from pl_train.errors import ConfigError


def _pack(sizes: np.ndarray, budget: int, padded: bool) -> list[tuple[int, int]]:
    """The start and stop of each batch, when items are taken in this order."""
    starts, total, largest = [0], 0, 0
    for at, size in enumerate(sizes.tolist()):
        total, largest = total + size, max(largest, size)
        if at > starts[-1] and (largest * (at + 1 - starts[-1]) if padded else total) > budget:
            starts.append(at)
            total = largest = size
    return list(pairwise([*starts, len(sizes)])) if len(sizes) else []


def _even_out(batches: list[tuple[int, int]], ranks: int) -> list[tuple[int, int]]:
    """Halve the fullest batches until each rank has as many. Only when all are single items do any come twice."""
    if not len(batches) % ranks:
        return batches
    heap = sorted((start - stop, start, stop) for start, stop in batches)
    while len(heap) % ranks and heap[0][0] < -1:
        _, start, stop = heapq.heappop(heap)
        for left, right in pairwise([start, (start + stop) // 2, stop]):
            heapq.heappush(heap, (left - right, left, right))
    batches = [(start, stop) for _, start, stop in heap]
    return batches + [batches[at % len(batches)] for at in range(-len(batches) % ranks)]


class _Shuffled(Plan):
    """Packs once, because Lightning and schedules need every epoch to be as long as the first.

    Each epoch then deals items of equal size into one another's places, and shuffles the batches.
    """

    def __init__(self, sizes: np.ndarray, budget: int, padded: bool) -> None:
        super().__init__()
        fitting = np.flatnonzero(sizes <= budget)
        self.items = fitting[np.argsort(sizes[fitting], kind="stable")]
        self.sizes = sizes[self.items]
        # Like sizes together waste the least padding. Without padding, a random order gives unbiased batches.
        self.places = np.arange(len(fitting)) if padded else self.generator().permutation(len(fitting))
        self.batches = _pack(self.sizes[self.places], budget, padded)

    def __len__(self) -> int:
        return -(-len(self.batches) // self.num_replicas)

    def __iter__(self) -> Iterator[list[int]]:
        generator = self.generator(self.epoch)
        items = self.items[np.lexsort((generator.random(len(self.items)), self.sizes))][self.places]
        batches = generator.permutation(_even_out(self.batches, self.num_replicas))
        for start, stop in batches[self.rank :: self.num_replicas]:
            yield items[start:stop].tolist()


class _InOrder(BatchSampler):
    # Lightning rebuilds a batch sampler by these names, `sampler` and `drop_last`, to shard it and to predict.
    def __init__(
        self, sampler: Iterable[int], sizes: np.ndarray, budget: int, padded: bool, drop_last: bool = False
    ) -> None:
        self.sampler, self.drop_last = sampler, drop_last
        self.items = np.fromiter(sampler, dtype=int)
        self.batches = _pack(sizes[self.items], budget, padded)

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[list[int]]:
        return (self.items[start:stop].tolist() for start, stop in self.batches)


def budget_loader(
    dataset: Dataset,
    sizes: Sequence[int] | np.ndarray,
    budget: int,
    padded: bool = True,
    train: bool = True,
    drop_oversized: bool = False,
    **options: Any,
) -> DataLoader:
    """A loader whose batches stay within `budget`. In training every rank takes the same number of steps.

    Args:
        dataset: A map-style data set.
        sizes: The size of each of its items.
        budget: The most that a batch may cost, on each rank.
        padded: A batch costs its largest item times its number of items. If false, the sum of their sizes.
        train: Shuffle, and share the batches among the ranks. If false, keep the data set's order, for evaluation.
        drop_oversized: Train without the items that are over the budget, with a warning, instead of refusing them.
            Evaluation leaves nothing out: there, such an item is a batch of its own, with a warning.
        options: For the `DataLoader`: `collate_fn`, `num_workers` and so on.
    """
    length, sizes = indexed_length(dataset, "The data set"), np.asarray(sizes)
    if sizes.shape != (length,) or not (sizes >= 0).all():
        raise ConfigError(f"sizes must hold one number, 0 or more, for each of the data set's {length} items.")
    if over := int((sizes > budget).sum()):
        found = (
            f"{over} of {length} items are over the budget of {budget}. "
            f"The largest is item {sizes.argmax()}, of size {sizes.max()}."
        )
        if train and (not drop_oversized or over == length):
            raise ConfigError(f"{found} Raise the budget{', or set drop_oversized' if over < length else ''}.")
        outcome = "They are left out of training." if train else "Each is evaluated alone."
        warnings.warn(f"{found} {outcome}", stacklevel=2)
    if train:
        return planned_loader(dataset, _Shuffled(sizes, budget, padded), **options)
    batches = _InOrder(SequentialSampler(range(length)), sizes, budget, padded)
    return DataLoader(dataset, batch_sampler=batches, **options)
