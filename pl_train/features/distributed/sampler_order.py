"""Tells where Lightning's `DistributedSampler` changes what the training loader was told to do."""

from typing import Any

from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler, SubsetRandomSampler, WeightedRandomSampler

from pl_train.feature import Context, Feature

UNORDERED = (SubsetRandomSampler, WeightedRandomSampler)  # to which another shuffle does no harm


class SamplerOrder(Feature):
    """Warns of a training sampler that Lightning shuffles or drops. The data stays as stock Lightning has it."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._said: set[str] = set()

    def is_enabled(self) -> bool:
        return self.ranks.size > 1

    def on_training_loader_sharded(self, trainer: Trainer, given: DataLoader[Any], sharded: DataLoader[Any]) -> None:
        sampler, new = _sampler_of(given), _sampler_of(sharded)
        is_wrapped, shuffles = isinstance(new, DistributedSamplerWrapper), getattr(new, "shuffle", False)
        if type(sampler) is SequentialSampler:
            if shuffles:  # so usual that it is no warning
                self.lines["sampler"] = "shuffled, as Lightning does on several ranks, though the loader has no shuffle"
            return
        if is_wrapped and (type(sampler) in UNORDERED or not shuffles):
            return
        if type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(given.dataset):  # type: ignore[arg-type]
            return
        name = type(sampler).__name__
        if name not in self._said:
            self._said.add(name)
            effect = "shuffles the order of" if is_wrapped else "shuffles the whole dataset, and ignores"
            print(
                f"On several ranks Lightning {effect} the training sampler {name}. To keep it, shard it by rank "
                "yourself and set trainer.use_distributed_sampler to false."
            )


def _sampler_of(loader: DataLoader[Any]) -> Any:
    return getattr(loader.batch_sampler, "sampler", loader.sampler)
