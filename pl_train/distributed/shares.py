"""Which samples a predicting rank takes on."""

import itertools
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler

from pl_train.checkpoint.trainable import checksum
from pl_train.distributed import parts
from pl_train.distributed.team import Team
from pl_train.errors import ConfigError
from pl_train.internals.reentry import LoaderWrapper, indices_of


@dataclass
class PredictionSettings:
    """What `predict` takes on, and where it writes. The job that completes the data set merges all the parts.

    Args:
        dir: The folder for predictions.jsonl. By default, the run's eval folder.
        shard: `i/n`, from 0: this job takes every nth batch.
        range: `[start, stop]`: this job takes the samples from start up to, not including, stop.
        overwrite: Replace an earlier result.
    """

    dir: str | None = None
    shard: str | None = None
    range: tuple[int, int] | None = None
    overwrite: bool = False

    def __post_init__(self) -> None:
        found = re.fullmatch(r"(\d+)/(\d+)", self.shard or "0/1")
        if not found or int(found[1]) >= int(found[2]):
            raise ConfigError(f"prediction.shard is i/n with i from 0 to n - 1, such as 0/4, and not '{self.shard}'.")
        if self.range and not 0 <= self.range[0] < self.range[1]:
            raise ConfigError("prediction.range is [start, stop], with 0 <= start < stop.")

    def takes_batch(self, number: int) -> bool:
        index, count = map(int, (self.shard or "0/1").split("/"))
        return number % count == index


class IndexedWork:
    """The batch sampler of this rank: the batches that one process would make, less what is done or another's."""

    def __init__(self, loader: DataLoader[Any], limit: float, settings: PredictionSettings, team: Team) -> None:
        self.settings, self.team, self.is_batched = settings, team, loader.batch_sampler is not None
        indices = indices_of(loader)
        sampler: Any = indices.sampler if type(indices) is BatchSampler else indices
        if isinstance(sampler, RandomSampler | DistributedSampler):
            sampler = range(len(loader.dataset))  # type: ignore[arg-type]
        self.source: Any = (
            BatchSampler(sampler, indices.batch_size, False) if type(indices) is BatchSampler else sampler
        )
        self.limit = limit if isinstance(limit, int) else None if limit == 1 else int(limit * len(self.source))
        self.done: Any = ()
        self.keys: deque[list[int]] = deque()  # of the batches on their way to the model

    def _batches(self) -> Iterator[list[int]]:
        for batch in itertools.islice(self.source, self.limit):
            yield [int(index) for index in (batch if self.is_batched else [batch])]

    def _own(self) -> Iterator[list[int]]:
        start, stop = self.settings.range or (0, float("inf"))
        taken = (batch for number, batch in enumerate(self._batches()) if self.settings.takes_batch(number))
        left = ([index for index in batch if start <= index < stop and index not in self.done] for batch in taken)
        return itertools.islice(filter(None, left), self.team.rank, None, self.team.size)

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

    def lines(self, output: Any) -> list[tuple[int, list[Any]]]:
        keys = self.keys.popleft()
        values = parts.split(output, len(keys)) if self.is_batched else [output]
        return [(key, [value]) for key, value in zip(keys, values, strict=True)]

    def last_lines(self) -> list[tuple[int, list[Any]]]:
        return []

    def missing(self, index: parts.Index) -> int:
        return sum(key not in index for batch in self._batches() for key in batch)


class StreamedWork(LoaderWrapper):
    """A loader without indices is read by every rank, and divided by whole batches."""

    def __init__(self, loader: Any, limit: float, settings: PredictionSettings, team: Team) -> None:
        if settings.range:
            raise ConfigError("prediction.range needs a map-style data set. For an iterable one, use prediction.shard.")
        self.loader, self.settings, self.team = loader, settings, team
        self.limit = limit if isinstance(limit, int) else None if limit == 1 else int(limit * len(loader))
        self.keys: deque[int] = deque()
        self.count = 0
        firsts = (
            team.all_gather(repr(apply_to_collection(next(iter(loader), None), torch.Tensor, checksum)))
            if team.size > 1
            else []
        )
        self.divides_itself = len(set(firsts)) > 1

    def __len__(self) -> int:
        raise TypeError("It is not known how many batches are left.")

    def plan(self, done: Any) -> None:
        self.done = done

    def __iter__(self) -> Iterator[Any]:
        size, rank, turns = self.team.size, self.team.rank, itertools.count()
        for number, batch in enumerate(itertools.islice(self.loader, self.limit)):
            self.count = number + 1
            key = number * size + rank if self.divides_itself else number
            is_left = self.settings.takes_batch(number) and key not in self.done
            if is_left and (self.divides_itself or next(turns) % size == rank):
                self.keys.append(key)
                yield batch

    def lines(self, output: Any) -> list[tuple[int, list[Any]]]:
        is_batched = getattr(self.loader, "batch_size", True) is not None
        return [(self.keys.popleft(), parts.split(output, None) if is_batched else [output])]

    def last_lines(self) -> list[tuple[int, list[Any]]]:
        most, size = self.team.largest(self.count)[0], self.team.size if self.divides_itself else 1
        numbers = filter(self.settings.takes_batch, range(self.count, most)) if self.divides_itself else ()
        keys = [number * size + self.team.rank for number in numbers]
        return [*((key, []) for key in keys if key not in self.done), (parts.LAST, [most * size])]

    def missing(self, index: parts.Index) -> int:
        return sum(key not in index for key in range(index.total or 0))
