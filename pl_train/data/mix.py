"""Batches that draw their samples from several data sets, by ratio."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, DataLoader, Dataset

from pl_train.data._plan import Plan, apportion, check_ratios, endless, indexed_length, planned_loader
from pl_train.errors import ConfigError


class _Mix(Plan):
    def __init__(
        self, lengths: dict[str, int], ratios: Mapping[str, float], batch_size: int, steps: int | None
    ) -> None:
        super().__init__()
        self.names, self.lengths = list(lengths), list(lengths.values())
        self.ratios, self.batch_size, self.steps = ratios, batch_size, steps

    def __len__(self) -> int:
        samples = sum(length for name, length in zip(self.names, self.lengths, strict=True) if self.ratios[name])
        return self.steps or math.ceil(samples / (self.batch_size * self.num_replicas))

    def _one_pass(self, source: int, number: int) -> np.ndarray:
        return sum(self.lengths[:source]) + self.generator(source, number).permutation(self.lengths[source])

    def __iter__(self) -> Iterator[list[int]]:
        shares = apportion(len(self) * self.num_replicas * self.batch_size, self.ratios, self.names)
        order = self.generator(self.epoch).permutation(np.repeat(np.arange(len(shares)), shares))
        indices = np.empty_like(order)
        for source, share in enumerate(shares):
            stream = endless(partial(self._one_pass, source), self.lengths[source], start=self.epoch * share)
            indices[order == source] = np.fromiter(stream, dtype=indices.dtype, count=share)
        for batch in indices.reshape(-1, self.batch_size)[self.rank :: self.num_replicas]:
            yield batch.tolist()


def mixed_loader(
    datasets: Mapping[str, Dataset],
    batch_size: int,
    ratios: Mapping[str, float] | None = None,
    steps_per_epoch: int | None = None,
    **options: Any,
) -> DataLoader:
    """A training loader whose batches mix `datasets`. Each is used up, across epochs, before any of it comes again.

    Args:
        datasets: Map-style data sets, by name, whose samples can share a batch.
        batch_size: Samples in a batch, on each rank.
        ratios: Each data set's part of the samples, by name. By default, its length.
        steps_per_epoch: By default, enough for as many samples as the data sets hold.
        options: For the `DataLoader`: `collate_fn`, `num_workers` and so on.
    """
    check_ratios(ratios, list(datasets), steps_per_epoch)
    if batch_size < 1:
        raise ConfigError(f"batch_size must be at least 1, and is {batch_size}.")
    lengths = {name: indexed_length(dataset, f"The data set '{name}'") for name, dataset in datasets.items()}
    plan = _Mix(lengths, ratios or lengths, batch_size, steps_per_epoch)
    return planned_loader(ConcatDataset(datasets.values()), plan, **options)
