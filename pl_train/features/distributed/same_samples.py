"""Warns of ranks that train on the same samples."""

import itertools
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor
from torch.utils.data import DistributedSampler, IterableDataset

from pl_train.feature import Context, Feature
from pl_train.runtime.checkpoint_io import checksum

BATCHES = 4
DEPTH = 6


class Part(NamedTuple):
    """A tensor, string or number in a batch."""

    digest: int | None  # None if it cannot be read
    is_float: bool = False
    is_varied: bool = False  # whether it is a tensor whose samples differ


Batches = list[list[Part]]


class SameSamples(Feature):
    """Compares the ranks' first batches from each training loader that no `DistributedSampler` shards."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._seen: dict[str, Batches] = {}  # by the loader's place among several
        self._streams: set[str] = set()
        self._count = 0

    def is_enabled(self) -> bool:
        return self.ranks.size > 1

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, *_: Any) -> None:
        for place, loader, own in _by_loader("", trainer.train_dataloader, batch):
            if not _is_sharded(loader):
                self._seen.setdefault(place, []).append(list(_parts(own)))
            if isinstance(getattr(loader, "dataset", None), IterableDataset):
                self._streams.add(place)
        self._count += 1
        if self._count == BATCHES:
            self._compare(trainer)

    def on_training_ending(self, trainer: Trainer) -> None:
        if self._count < BATCHES:
            self._compare(trainer)

    def _compare(self, trainer: Trainer) -> None:
        self.on_train_batch_start = None  # type: ignore[assignment, method-assign]
        # Ranks that share a model, as under tensor parallelism, share their data too.
        shard = (trainer.distributed_sampler_kwargs or {}).get("rank", self.ranks.rank)
        reports = self.ranks.gather((shard, self._seen))
        for place in self._seen:
            ranks = [(rank, shard, seen[place]) for rank, (shard, seen) in enumerate(reports) if place in seen]
            is_stream = place in self._streams
            for (one, shard, first), (other, other_shard, second) in itertools.combinations(ranks, 2):
                if shard != other_shard and (verb := _likeness(first, second, is_stream)):
                    advice = (
                        "Lightning does not shard an IterableDataset: split it by rank in its __iter__."
                        if is_stream
                        else "Give it a DistributedSampler, or split its data by rank."
                    )
                    print(f"Ranks {one} and {other} {verb} the same samples from the training loader{place}. {advice}")
                    break


def _likeness(first: Batches, second: Batches, is_stream: bool) -> str | None:
    """How sure it is that two ranks get the same samples, as a verb, or None if they do not."""
    sizes = {len(batch) for batch in (*first, *second)}
    if first == second and any(first) and all(part.digest is not None for batch in first for part in batch):
        return "get"
    if not is_stream or len(sizes) > 1:
        return None
    # Each rank may augment the same inputs in its own way, which leaves their labels or indices.
    columns = list(zip(zip(*first, strict=True), zip(*second, strict=True), strict=True))
    has_same_labels = any(
        one == other and len(set(one)) == BATCHES and all(part.is_varied for part in one) for one, other in columns
    )
    return "seem to get" if has_same_labels and all(one == other or one[0].is_float for one, other in columns) else None


def _is_sharded(loader: Any) -> bool:
    batches = getattr(loader, "batch_sampler", None)
    samplers = getattr(loader, "sampler", None), batches, getattr(batches, "sampler", None)
    return any(isinstance(each, DistributedSampler) for each in samplers)


def _by_loader(place: str, loaders: Any, batch: Any) -> Iterator[tuple[str, Any, Any]]:
    """Each loader with its own part of the batch, which is nested as the loaders are."""
    if isinstance(loaders, CombinedLoader):
        loaders = loaders.iterables
    if isinstance(loaders, Mapping) and isinstance(batch, Mapping) and loaders.keys() == batch.keys():
        keys = list(loaders)
    elif isinstance(loaders, list | tuple) and isinstance(batch, list | tuple) and len(loaders) == len(batch):
        keys = [index for index, each in enumerate(loaders) if not isinstance(each, Tensor | list | tuple | Mapping)]
    else:
        keys = []
    for key in keys:
        yield from _by_loader(f"{place} [{key!r}]", loaders[key], batch[key])
    if not keys:
        yield place, loaders, batch


def _parts(value: Any, depth: int = DEPTH) -> Iterator[Part]:
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield Part(zlib.crc32(value.tobytes()), value.dtype.kind == "f")
    elif isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested:
        is_varied = value.ndim > 0 and bool((value != value[:1]).any())
        yield Part(checksum(value.flatten().clone()), value.is_floating_point(), is_varied)
    elif isinstance(value, str | bytes | int | float | np.generic):
        yield Part(zlib.crc32(repr(value).encode()))
    elif depth and (members := _members(value)) is not None:
        for each in members:
            yield from _parts(each, depth - 1)
    elif value is not None:
        yield Part(None)


def _members(value: Any) -> Any:
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, list | tuple):
        return value
    return None if isinstance(value, Tensor) else getattr(value, "__dict__", {}).values() or None
