"""Which samples a predicting rank takes."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler

from pl_train.compat.loaders import LoaderWrapper, changed_loader, indices_of, with_indices, without_workers
from pl_train.errors import ConfigError
from pl_train.features.prediction import Settings, parts
from pl_train.features.prediction.splitting import Splitter, samples_in
from pl_train.runtime.checkpoint_io import checksum
from pl_train.runtime.rank_group import RankGroup


class IndexedShard:
    """This rank's batch sampler: the batches that one process would make, less those that are done or another's."""

    def __init__(self, loader: DataLoader[Any], limit: float, settings: Settings, ranks: RankGroup) -> None:
        self.settings, self.ranks, self.is_batched = settings, ranks, loader.batch_sampler is not None
        indices = indices_of(loader)
        sampler: Any = indices.sampler if type(indices) is BatchSampler else indices
        if isinstance(sampler, RandomSampler | DistributedSampler):
            sampler = range(len(loader.dataset))  # type: ignore[arg-type]
        is_plain = type(indices) is BatchSampler
        self.source: Any = BatchSampler(sampler, indices.batch_size, False) if is_plain else sampler
        self.limit = limit if isinstance(limit, int) else None if limit == 1 else int(limit * len(self.source))
        self.done: Any = ()
        self._loader, self._splitter = loader, Splitter()
        self.keys: deque[list[int]] = deque()  # of the batches on their way to the model

    def _batches(self) -> Iterator[list[int]]:
        for batch in itertools.islice(self.source, self.limit):
            yield [int(index) for index in (batch if self.is_batched else [batch])]

    def _own(self) -> Iterator[list[int]]:
        start, stop = self.settings.range or (0, float("inf"))
        taken = (batch for number, batch in enumerate(self._batches()) if self.settings.takes_batch(number))
        left = ([index for index in batch if start <= index < stop and index not in self.done] for batch in taken)
        return itertools.islice(filter(None, left), self.ranks.rank, None, self.ranks.size)

    def __iter__(self) -> Iterator[Any]:
        self.keys.clear()
        for batch in self._own():
            self.keys.append(batch)
            yield batch if self.is_batched else batch[0]

    def __len__(self) -> int:
        return self._length

    def plan(self, done: Any) -> None:
        self.done = done
        self._length = sum(1 for _ in self._own())

    def lines(self, output: Any, predict: Callable[[Any], Any]) -> list[tuple[int, list[Any]]]:
        """`predict` gives the output for another loader's first batch, and leaves no trace."""
        keys = self.keys.popleft()

        def predict_larger() -> tuple[Any, int]:
            return predict(with_indices(without_workers(self._loader), [[*keys, keys[0]]])), len(keys) + 1

        values = self._splitter.split_or_probe(output, len(keys), predict_larger) if self.is_batched else [output]
        return [(key, [value]) for key, value in zip(keys, values, strict=True)]

    def last_lines(self) -> list[tuple[int, list[Any]]]:
        return []

    def missing(self, index: parts.Index) -> int:
        return sum(key not in index for batch in self._batches() for key in batch)


class StreamedShard(LoaderWrapper):
    """This rank's batches of a loader without indices, which every rank reads."""

    def __init__(self, loader: Any, limit: float, settings: Settings, ranks: RankGroup) -> None:
        if settings.range:
            raise ConfigError("prediction.range needs a map-style dataset. For an iterable one, use prediction.shard.")
        self.loader, self.settings, self.ranks = loader, settings, ranks
        self.limit = limit if isinstance(limit, int) else None if limit == 1 else int(limit * len(loader))
        self.keys: deque[tuple[int, int | None]] = deque()  # each with its batch's size, if that is known
        self._splitter = Splitter()
        self._samples: list[Any] = []  # the first of the latest batch, unless a worker has loaded it
        self.count = 0
        first = next(iter(loader), None) if ranks.size > 1 else None
        firsts = ranks.all_gather(repr(apply_to_collection(first, torch.Tensor, checksum)))
        self.shards_itself = len(set(firsts)) > 1

    def __len__(self) -> int:
        raise TypeError("It is not known how many batches are left.")

    def plan(self, done: Any) -> None:
        self.done = done

    def __iter__(self) -> Iterator[Any]:
        size, rank, turns = self.ranks.size, self.ranks.rank, itertools.count()
        for number, (count, batch) in enumerate(itertools.islice(_with_sizes(self.loader, self._samples), self.limit)):
            self.count = number + 1
            key = number * size + rank if self.shards_itself else number
            is_left = self.settings.takes_batch(number) and key not in self.done
            if is_left and (self.shards_itself or next(turns) % size == rank):
                self.keys.append((key, count))
                yield batch

    def lines(self, output: Any, predict: Callable[[Any], Any]) -> list[tuple[int, list[Any]]]:
        key, count = self.keys.popleft()
        if getattr(self.loader, "batch_size", True) is None:
            return [(key, [output])]
        count = samples_in(output) if count is None else count

        def predict_larger() -> tuple[Any, int]:
            samples = [self._samples[0]] * (count + 1)
            return predict([self.loader.collate_fn(samples)]), count + 1

        return [(key, self._splitter.split_or_probe(output, count, predict_larger) if count else [])]

    def last_lines(self) -> list[tuple[int, list[Any]]]:
        most, size = self.ranks.all_reduce_max(self.count)[0], self.ranks.size if self.shards_itself else 1
        numbers = filter(self.settings.takes_batch, range(self.count, most)) if self.shards_itself else ()
        keys = [number * size + self.ranks.rank for number in numbers]
        return [*((key, []) for key in keys if key not in self.done), (parts.LAST, [most * size])]

    def missing(self, index: parts.Index) -> int:
        return sum(key not in index for key in range(index.total or 0))


def _with_sizes(loader: Any, latest: list[Any]) -> Iterator[tuple[int | None, Any]]:
    if type(loader) is DataLoader and loader.batch_size:
        return iter(changed_loader(loader, collate_fn=partial(_collate_with_size, loader.collate_fn, latest)))
    return ((None, batch) for batch in loader)


def _collate_with_size(collate: Callable[[Any], Any], latest: list[Any], samples: list[Any]) -> tuple[int, Any]:
    latest[:] = samples[:1]
    return len(samples), collate(samples)
