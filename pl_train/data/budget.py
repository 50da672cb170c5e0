"""Batches that hold as many items as fit in a budget of tokens, atoms or any other size."""

import heapq
import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, DataLoader, Dataset, SequentialSampler

from pl_train.data._plan import ShardedSampler, batch_loader, indexed_length
from pl_train.errors import ConfigError


def _pack(sizes: np.ndarray, budget: int, padded: bool) -> list[tuple[int, int]]:
    """Pack items greedily, in the given order. Return each batch's (start, stop)."""
    starts, total, largest = [0], 0, 0
    for i, size in enumerate(sizes.tolist()):
        total, largest = total + size, max(largest, size)
        if i > starts[-1] and (largest * (i + 1 - starts[-1]) if padded else total) > budget:
            starts.append(i)
            total = largest = size
    return list(pairwise([*starts, len(sizes)])) if len(sizes) else []


def _even_out(batches: list[tuple[int, int]], ranks: int) -> list[tuple[int, int]]:
    """Split the largest batches until the count divides by `ranks`. Repeat batches only if none can be split."""
    if not len(batches) % ranks:
        return batches
    heap = sorted((start - stop, start, stop) for start, stop in batches)
    while len(heap) % ranks and heap[0][0] < -1:
        _, start, stop = heapq.heappop(heap)
        for left, right in pairwise([start, (start + stop) // 2, stop]):
            heapq.heappush(heap, (left - right, left, right))
    batches = [(start, stop) for _, start, stop in heap]
    return batches + [batches[i % len(batches)] for i in range(-len(batches) % ranks)]


class _TrainBatches(ShardedSampler):
    """Samples training batches within a budget. Each epoch swaps items of equal size and shuffles the batches.

    Items are packed only once, because Lightning and LR schedulers need every epoch to have the same length.
    """

    def __init__(self, sizes: np.ndarray, budget: int, padded: bool) -> None:
        super().__init__()
        fitting = np.flatnonzero(sizes <= budget)
        self.items = fitting[np.argsort(sizes[fitting], kind="stable")]
        self.sizes = sizes[self.items]
        # Grouping similar sizes minimizes padding. Without padding, a random order gives unbiased batches.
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


class _EvalBatches(BatchSampler):
    """Samples evaluation batches within a budget, in the dataset's order."""

    # Lightning needs arguments named `sampler` and `drop_last` to rebuild this for sharding and prediction.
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
    """Build a loader whose batches stay within `budget`. In training every rank takes the same number of steps.

    Args:
        dataset: A map-style dataset.
        sizes: The size of each of its items.
        budget: The maximum cost of a batch, per rank.
        padded: A batch costs its largest item times its number of items. If false, the sum of their sizes.
        train: Shuffle, and shard the batches across ranks. If false, keep the dataset's order, for evaluation.
        drop_oversized: In training, drop items over the budget with a warning, instead of raising an error.
            Evaluation drops nothing: such an item gets its own batch, with a warning.
        options: Passed to the `DataLoader`: `collate_fn`, `num_workers` and so on.
    """
    length, sizes = indexed_length(dataset, "The dataset"), np.asarray(sizes)
    if sizes.shape != (length,) or not (sizes >= 0).all():
        raise ConfigError(f"sizes must hold one number, 0 or more, for each of the dataset's {length} items.")
    if over := int((sizes > budget).sum()):
        found = f"{over} of {length} items are over the budget of {budget}. "
        found += f"The largest is item {sizes.argmax()}, of size {sizes.max()}."
        if train and (not drop_oversized or over == length):
            raise ConfigError(f"{found} Raise the budget{', or set drop_oversized' if over < length else ''}.")
        outcome = "They are left out of training." if train else "Each is evaluated alone."
        warnings.warn(f"{found} {outcome}", stacklevel=2)
    if train:
        return batch_loader(dataset, _TrainBatches(sizes, budget, padded), **options)
    batches = _EvalBatches(SequentialSampler(range(length)), sizes, budget, padded)
    return DataLoader(dataset, batch_sampler=batches, **options)
