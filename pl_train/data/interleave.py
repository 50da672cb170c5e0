"""Interleave batches from several loaders. At each step, all ranks use the same loader."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Sampler

from pl_train.data._plan import ShardedSampler, apportion, check_ratios, fetch, indexed_length, repeat_passes
from pl_train.errors import ConfigError
from pl_train.runtime import rng


class _Source:
    """Lists a loader's batches as indices. The loader is never iterated, so skipping a batch costs nothing."""

    def __init__(self, name: str, loader: DataLoader) -> None:
        self.name = name
        self.batches: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self.sampler = getattr(self.batches, "sampler", self.batches)
        self.length = len(loader)
        if not self.length:
            raise ConfigError(f"The loader '{name}' has no batches.")

    def shard(self, owner: ShardedSampler) -> tuple[int, int]:
        """Return the offset and stride of this rank's batches. A `DistributedSampler` has sharded them already."""
        return (0, 1) if isinstance(self.sampler, DistributedSampler) else (owner.rank, owner.num_replicas)

    def one_pass(self, number: int, seed: int) -> list[Any]:
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(number)
        # Seed every RNG that the sampler might use, so all ranks get the same order. Training's RNG state is restored.
        with rng.seeded(seed):
            if isinstance(generator := getattr(self.sampler, "generator", None), torch.Generator):
                generator.manual_seed(seed)
            batches = list(self.batches)
        if len(batches) != self.length:
            raise ConfigError(f"The loader '{self.name}' has length {self.length}, but yielded {len(batches)} batches.")
        return batches


class _Interleave(ShardedSampler):
    """Samples `(source name, batch indices)` pairs, choosing sources by ratio in a shuffled order."""

    def __init__(self, sources: list[_Source], ratios: Mapping[str, float] | None, steps: int | None) -> None:
        super().__init__()
        self.sources, self.ratios, self.steps = sources, ratios, steps

    def _lengths(self) -> dict[str, int]:
        return {source.name: math.ceil(source.length / source.shard(self)[1]) for source in self.sources}

    def __len__(self) -> int:
        return self.steps or sum(n for name, n in self._lengths().items() if not self.ratios or self.ratios[name])

    def pl_train_for_evaluation(self) -> Sampler[Any]:
        is_divided = any(isinstance(source.sampler, DistributedSampler) for source in self.sources)
        return self if is_divided else super().pl_train_for_evaluation()

    def _one_pass(self, index: int, number: int) -> list[Any]:
        return self.sources[index].one_pass(number, seed=int(self.generator(index, number).integers(2**32)))

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        counts = apportion(len(self), self.ratios or self._lengths(), [source.name for source in self.sources])
        streams = []
        for index, (source, count) in enumerate(zip(self.sources, counts, strict=True)):
            offset, stride = source.shard(self)
            stream = repeat_passes(partial(self._one_pass, index), source.length, start=self.epoch * count * stride)
            streams.append(islice(stream, offset, None, stride))
        for index in self.generator(self.epoch).permutation(np.repeat(np.arange(len(counts)), counts)):
            yield self.sources[index].name, next(streams[index])


class _Batches(Dataset[tuple[str, Any]]):
    """Fetches and collates one batch from the named loader's dataset."""

    def __init__(self, loaders: Mapping[str, Any]) -> None:
        self.readers = {key: (dl.dataset, dl.collate_fn, dl.batch_sampler is not None) for key, dl in loaders.items()}

    def __len__(self) -> int:
        return sum(len(dataset) for dataset, _, _ in self.readers.values())

    def __getitem__(self, key: tuple[str, Any]) -> tuple[str, Any]:
        name, index = key
        dataset, collate, batched = self.readers[name]
        return name, collate(fetch(dataset, index) if batched else dataset[index])


def _identity(batch: Any) -> Any:
    return batch


def _init_worker(initializers: list[Callable[[int], None]], worker: int) -> None:
    for initializer in initializers:
        initializer(worker)


def interleaved_loader(
    loaders: Mapping[str, DataLoader], ratios: Mapping[str, float] | None = None, steps_per_epoch: int | None = None
) -> DataLoader:
    """Build a training loader of `(name, batch)` pairs. At each step, all ranks get the same name.

    Each loader keeps its batch size, sampler and collate function. Their workers are merged into one pool.

    Args:
        loaders: Loaders of map-style datasets, by name.
        ratios: Each loader's relative number of steps, by name. Defaults to its length.
        steps_per_epoch: Defaults to the loaders' total number of batches.
    """
    check_ratios(ratios, list(loaders), steps_per_epoch)
    for name, loader in loaders.items():
        if getattr(type(loader), "__iter__", None) is not DataLoader.__iter__:
            raise ConfigError(f"The loader '{name}' is a {type(loader).__name__}, but must be a plain DataLoader.")
        indexed_length(loader.dataset, f"The dataset of '{name}'")
    sources = loaders.values()
    initializers = [loader.worker_init_fn for loader in sources if loader.worker_init_fn]
    return DataLoader(
        _Batches(loaders),
        batch_size=None,
        sampler=_Interleave([_Source(name, loader) for name, loader in loaders.items()], ratios, steps_per_epoch),
        collate_fn=_identity,
        num_workers=sum(loader.num_workers for loader in sources),
        pin_memory=any(loader.pin_memory for loader in sources),
        persistent_workers=any(loader.persistent_workers for loader in sources),
        prefetch_factor=max((loader.prefetch_factor for loader in sources if loader.prefetch_factor), default=None),
        worker_init_fn=partial(_init_worker, initializers) if initializers else None,
    )
