"""Divides the samples of a map-style loader among the ranks, so that each goes to exactly one."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from numbers import Integral
from typing import Any, NamedTuple

from lightning.fabric.utilities.data import sized_len
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, Sampler, SequentialSampler

from pl_train.compat.loaders import indices_of, is_indexed, with_indices
from pl_train.runtime import rng


class Place(NamedTuple):
    """This rank's place among those that divide the data, and its ways to reach them."""

    rank: int
    size: int
    broadcast: Callable[[Any], Any]  # returns the first rank's value
    all_gather: Callable[[Any], list[Any]]


class Shard(Sampler[Any]):
    """This rank's part of what `source` yields, of which at most `limit` items are read."""

    def __init__(self, source: Iterable[Any], place: Place, limit: int | None) -> None:
        self.source, self.place, self.limit = source, place, limit
        self._drawn = 0  # private, so that a resume does not take it for the user's state

    @property
    def drawn(self) -> int:
        """How many items the latest pass has. A sampler's own length may be wrong."""
        return self._drawn

    # Lightning looks for these two, to set the epoch.
    @property
    def sampler(self) -> Any:
        return getattr(self.source, "sampler", None)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.source, "set_epoch"):
            self.source.set_epoch(epoch)

    def _count(self) -> int:
        count = len(self.source)  # type: ignore[arg-type]
        return count if self.limit is None else min(count, self.limit)

    def _items(self) -> list[Any]:
        return list(itertools.islice(self.source, self.limit))


class StridedShard(Shard):
    """For a sampler of all the data. The first rank's order holds, since a random one may differ on each."""

    def __iter__(self) -> Iterator[Any]:
        # Each rank draws the random numbers that it does in Lightning, which replaces a RandomSampler.
        with rng.preserved() if isinstance(self.source, RandomSampler) else nullcontext():
            items = self._items()
        if type(self.source) not in (SequentialSampler, DistributedSampler):
            items = self.place.broadcast(items)
        items = items[self.place.rank :: self.place.size]
        self._drawn = len(items)
        yield from items

    def __len__(self) -> int:
        return len(range(self.place.rank, self._count(), self.place.size))


class UnpaddedShard(Shard):
    """For a sampler that divides the data itself. Its padding is found by comparing the ranks' indices."""

    def __iter__(self) -> Iterator[Any]:
        items = self._items()
        batches = [each if isinstance(each, list) else [each] for each in items]
        indices = [index for batch in batches for index in batch]
        are_numbers = all(isinstance(each, Integral) for each in indices)
        shards = dict(self.place.all_gather((self.place.rank, list(map(int, indices)) if are_numbers else [])))
        padding, positions = _padding(shards, self.place.rank), itertools.count()
        unpadded = []
        for item, batch in zip(items, batches, strict=True):
            if kept := [index for index in batch if next(positions) not in padding]:
                unpadded.append(kept if isinstance(item, list) else item)
        self._drawn = len(unpadded)
        yield from unpadded

    def __len__(self) -> int:
        return self._count()  # at most


def _padding(shards: dict[int, list[int]], rank: int) -> set[int]:
    """The positions at which the shard of `rank` repeats an index only to be as long as the others."""
    seen: set[int] = set()
    repeats = []
    if len({len(each) for each in shards.values()}) == 1:
        for position, row in enumerate(zip(*shards.values(), strict=True)):
            for owner, index in zip(shards, row, strict=True):
                if index in seen:
                    repeats.append((owner, position))
                seen.add(index)
    are_meant = len(repeats) >= len(shards)  # more than any padding needs
    return set() if are_meant else {position for owner, position in repeats if owner == rank}


def least_batches(loader: Any) -> int:
    """How many batches the pass that `loader` has begun is certain to have."""
    if not is_indexed(loader) or type(loader).__iter__ is not DataLoader.__iter__:
        return 0
    indices = indices_of(loader)
    shard, batch_size = (indices.sampler, indices.batch_size) if type(indices) is BatchSampler else (indices, 1)
    return shard.drawn // batch_size if isinstance(shard, Shard) else 0


def sharded(loader: DataLoader[Any], place: Place, may_divide: bool, max_batches: int | None) -> DataLoader[Any]:
    """A copy of `loader` that loads this rank's samples. A sampler without a length is read up to `max_batches`."""
    indices = indices_of(loader)
    is_plain = type(indices) is BatchSampler
    sampler, batch_size = (indices.sampler, indices.batch_size) if is_plain else (indices, 1)
    count, drop_last = sized_len(sampler), is_plain and indices.drop_last
    limit = max_batches * batch_size if max_batches and count is None else None
    shard: Shard
    if not may_divide or any(
        isinstance(each, DistributedSampler) for each in (sampler, getattr(sampler, "sampler", 0))
    ):
        shard = UnpaddedShard(sampler, place, limit)
    else:
        limit = limit and limit * place.size
        if count is not None and drop_last:
            limit = count - count % batch_size  # the samples that one process would keep
        if type(sampler) is RandomSampler and not sampler.replacement and count == len(loader.dataset):  # type: ignore[arg-type]
            sampler = DistributedSampler(loader.dataset, num_replicas=1, rank=0)  # the same shuffle on every rank
        shard, drop_last = StridedShard(sampler, place, limit), False
    return with_indices(loader, BatchSampler(shard, batch_size, drop_last) if is_plain else shard)
