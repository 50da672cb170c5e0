"""Steps that take whole batches from one loader or another, the same one on every rank."""

import math
import random
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from pl_train.data._plan import Plan, apportion, check_ratios, endless, fetch, indexed_length
from pl_train.errors import ConfigError


class _Source:
    """A loader's batches, as indices. The loader itself is never started, so skipping a batch costs nothing."""

    def __init__(self, name: str, loader: DataLoader) -> None:
        self.name = name
        self.batches: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self.sampler = getattr(self.batches, "sampler", self.batches)
        self.length = len(loader)
        if not self.length:
            raise ConfigError(f"The loader '{name}' has no batches.")

    def share(self, plan: Plan) -> tuple[int, int]:
        """Which batch in how many is this rank's."""
        return (0, 1) if isinstance(self.sampler, DistributedSampler) else (plan.rank, plan.num_replicas)

    def one_pass(self, number: int, seed: int) -> list[Any]:
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(number)
        # Whichever generator the sampler draws from, all ranks get one order, and training's stream is left alone.
        with isolate_rng(include_cuda=False):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            if isinstance(generator := getattr(self.sampler, "generator", None), torch.Generator):
                generator.manual_seed(seed)
            batches = list(self.batches)
        if len(batches) != self.length:
            raise ConfigError(f"The loader '{self.name}' has a length of {self.length}, and {len(batches)} batches.")
        return batches


class _Interleave(Plan):
    def __init__(self, sources: list[_Source], ratios: Mapping[str, float] | None, steps: int | None) -> None:
        super().__init__()
        self.sources, self.ratios, self.steps = sources, ratios, steps

    def _lengths(self) -> dict[str, int]:
        return {source.name: math.ceil(source.length / source.share(self)[1]) for source in self.sources}

    def __len__(self) -> int:
        return self.steps or sum(n for name, n in self._lengths().items() if not self.ratios or self.ratios[name])

    def _one_pass(self, at: int, number: int) -> list[Any]:
        return self.sources[at].one_pass(number, seed=int(self.generator(at, number).integers(2**32)))

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        shares = apportion(len(self), self.ratios or self._lengths(), [source.name for source in self.sources])
        streams = []
        for at, (source, share) in enumerate(zip(self.sources, shares, strict=True)):
            rank, ranks = source.share(self)
            stream = endless(partial(self._one_pass, at), source.length, start=self.epoch * share * ranks)
            streams.append(islice(stream, rank, None, ranks))
        for at in self.generator(self.epoch).permutation(np.repeat(np.arange(len(shares)), shares)):
            yield self.sources[at].name, next(streams[at])


class _Batches(Dataset[tuple[str, Any]]):
    def __init__(self, loaders: Mapping[str, DataLoader]) -> None:
        self.readers: dict[str, tuple[Any, Callable[[Any], Any], bool]] = {
            name: (loader.dataset, loader.collate_fn, loader.batch_sampler is not None)
            for name, loader in loaders.items()
        }

    def __len__(self) -> int:
        return sum(len(dataset) for dataset, _, _ in self.readers.values())

    def __getitem__(self, key: tuple[str, Any]) -> tuple[str, Any]:
        name, index = key
        dataset, collate, batched = self.readers[name]
        return name, collate(fetch(dataset, index) if batched else dataset[index])


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(initializers: list[Callable[[int], None]], worker: int) -> None:
    for initializer in initializers:
        initializer(worker)


def interleaved_loader(
    loaders: Mapping[str, DataLoader], ratios: Mapping[str, float] | None = None, steps_per_epoch: int | None = None
) -> DataLoader:
    """A training loader of `(name, batch)` pairs. At each step all ranks take a batch of the same name.

    Each loader keeps its batch size, sampler and collate function. They share one pool of all their workers.

    Args:
        loaders: Loaders of map-style data sets, by name.
        ratios: Each loader's part of the steps, by name. By default, its length.
        steps_per_epoch: By default, enough for as many batches as the loaders hold.
    """
    check_ratios(ratios, list(loaders), steps_per_epoch)
    for name, loader in loaders.items():
        if getattr(type(loader), "__iter__", None) is not DataLoader.__iter__:
            raise ConfigError(f"The loader '{name}' is a {type(loader).__name__}, but must be a plain DataLoader.")
        indexed_length(loader.dataset, f"The data set of '{name}'")
    every = loaders.values()
    initializers = [loader.worker_init_fn for loader in every if loader.worker_init_fn]
    return DataLoader(
        _Batches(loaders),
        batch_size=None,
        sampler=_Interleave([_Source(name, loader) for name, loader in loaders.items()], ratios, steps_per_epoch),
        collate_fn=_unchanged,
        num_workers=sum(loader.num_workers for loader in every),
        pin_memory=any(loader.pin_memory for loader in every),
        persistent_workers=any(loader.persistent_workers for loader in every),
        prefetch_factor=max((loader.prefetch_factor for loader in every if loader.prefetch_factor), default=None),
        worker_init_fn=partial(_start_worker, initializers) if initializers else None,
    )
