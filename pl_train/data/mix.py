"""Batches that draw their samples from several datasets, by ratio."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, Dataset, Sampler, SequentialSampler

from pl_train.data._plan import ShardedSampler, apportion, batch_loader, check_ratios, indexed_length, repeat_passes
from pl_train.errors import ConfigError


class _Mix(ShardedSampler):
    """Samples batches of indices into the concatenated datasets, drawing from each dataset by ratio."""

    def __init__(
        self, lengths: dict[str, int], ratios: Mapping[str, float], batch_size: int, steps: int | None
    ) -> None:
        super().__init__()
        self.names, self.lengths = list(lengths), list(lengths.values())
        self.ratios, self.batch_size, self.steps = ratios, batch_size, steps

    def __len__(self) -> int:
        samples = sum(length for name, length in zip(self.names, self.lengths, strict=True) if self.ratios[name])
        return self.steps or math.ceil(samples / (self.batch_size * self.num_replicas))

    def pl_train_for_evaluation(self) -> Sampler[Any]:
        if self.steps or [self.ratios[name] for name in self.names] != self.lengths:
            return super().pl_train_for_evaluation()
        return BatchSampler(SequentialSampler(range(sum(self.lengths))), self.batch_size, drop_last=False)

    def _one_pass(self, source: int, number: int) -> np.ndarray:
        return sum(self.lengths[:source]) + self.generator(source, number).permutation(self.lengths[source])

    def __iter__(self) -> Iterator[list[int]]:
        counts = apportion(len(self) * self.num_replicas * self.batch_size, self.ratios, self.names)
        order = self.generator(self.epoch).permutation(np.repeat(np.arange(len(counts)), counts))
        indices = np.empty_like(order)
        for source, count in enumerate(counts):
            stream = repeat_passes(partial(self._one_pass, source), self.lengths[source], start=self.epoch * count)
            indices[order == source] = np.fromiter(stream, dtype=indices.dtype, count=count)
        for batch in indices.reshape(-1, self.batch_size)[self.rank :: self.num_replicas]:
            yield batch.tolist()


def mixed_loader(
    datasets: Mapping[str, Dataset],
    batch_size: int,
    ratios: Mapping[str, float] | None = None,
    steps_per_epoch: int | None = None,
    **options: Any,
) -> DataLoader:
    """Build a training loader that mixes `datasets`. No sample repeats, across epochs, until its dataset is used up.

    Args:
        datasets: Map-style datasets, by name, whose samples can share a batch.
        batch_size: Samples per batch, per rank.
        ratios: Each dataset's relative number of samples, by name. Defaults to its length.
        steps_per_epoch: Defaults to enough steps for the datasets' total number of samples.
        options: Passed to the `DataLoader`: `collate_fn`, `num_workers` and so on.
    """
    check_ratios(ratios, list(datasets), steps_per_epoch)
    if batch_size < 1:
        raise ConfigError(f"batch_size must be at least 1, got {batch_size}.")
    lengths = {name: indexed_length(dataset, f"The dataset '{name}'") for name, dataset in datasets.items()}
    sampler = _Mix(lengths, ratios or lengths, batch_size, steps_per_epoch)
    return batch_loader(ConcatDataset(datasets.values()), sampler, **options)
