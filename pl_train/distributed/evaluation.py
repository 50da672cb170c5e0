"""Validation and tests that count each sample once, on any number of ranks."""

import itertools
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler

from pl_train.distributed.team import Team
from pl_train.errors import ConfigError
from pl_train.internals import results
from pl_train.internals.hooks import Filler, Hooks, users_callbacks
from pl_train.internals.reentry import LoaderWrapper, indices_of, is_indexed, with_indices

END = object()


@dataclass
class EvaluationSettings:
    """Validation and tests.

    Args:
        exact: On several ranks, count each sample once. False pads the ranks to equal shares, as Lightning does.
        seed: Validate and test under this seed, and leave training's random stream where it was.
        test_after_fit: Test the best checkpoint once `fit` has finished.
    """

    exact: bool = True
    seed: int | None = None
    test_after_fit: bool = False


class Share:
    """Every `size`th of the first `count` items of `source`, from `rank` on."""

    def __init__(self, source: Iterable[Any], count: int | None, rank: int, size: int) -> None:
        self.source, self.count, self.rank, self.size = source, count, rank, size

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.source, self.rank, self.count, self.size)

    def __len__(self) -> int:
        if self.count is None:
            raise TypeError("The sampler has no length.")
        return len(range(self.rank, self.count, self.size))


class InStep(LoaderWrapper):
    """Runs as long as any rank's loader does, because a step may hold a collective."""

    def __init__(self, loader: Any, team: Team) -> None:
        self.loader, self.team = loader, team
        length = sized_len(loader)
        self._length, self._is_unsized = team.largest(length or 0, length is None)

    def __len__(self) -> int:
        if self._is_unsized:
            raise TypeError("The loader has no length.")
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return self._align(iter(self.loader))

    def _align(self, batches: Iterator[Any]) -> Iterator[Any]:
        spare: Any = END
        while True:
            batch = next(batches, END)
            has_batch = batch is not END
            spare = batch if has_batch else spare
            anyone_has, anyone_lacks_spare = self.team.largest(has_batch, spare is END)
            if not anyone_has:
                return
            if anyone_lacks_spare:
                offers = self.team.all_gather([batch] if has_batch else [])
                spare = spare if spare is not END else next(offer[0] for offer in offers if offer)
            yield batch if has_batch else Filler(spare)


class ExactEvaluation(Hooks):
    def __init__(self, team: Team, may_shard: bool) -> None:
        """`may_shard` is false if the user's loaders divide the data themselves."""
        self.team, self.may_shard = team, may_shard

    def shards_loaders(self, trainer: Trainer) -> bool:
        return True

    def shard_loaders(self, trainer: Trainer, loaders: list[Any]) -> list[Any]:
        return [self._shard(loader, trainer) if is_indexed(loader) else loader for loader in loaders]

    def _shard(self, loader: DataLoader[Any], trainer: Trainer) -> DataLoader[Any]:
        indices = indices_of(loader)
        is_plain = type(indices) is BatchSampler
        sampler = indices.sampler if is_plain else indices
        place = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        if isinstance(sampler, DistributedSampler):
            # The user's own. Its padding stands at the end of the last ranks' shares.
            unpadded = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
            share = Share(sampler, min(unpadded, len(sampler)), 0, 1)
            drop_last = is_plain and indices.drop_last
        elif not self.may_shard or isinstance(getattr(indices, "sampler", None), DistributedSampler):
            return loader
        else:
            count, drop_last = sized_len(sampler), False
            if is_plain and indices.drop_last and count is not None:
                count -= count % indices.batch_size  # the samples that one process would drop
            if isinstance(sampler, RandomSampler) and not sampler.replacement:
                # The ranks would each shuffle differently. Lightning too seeds this shuffle alike on all.
                sampler = DistributedSampler(loader.dataset, num_replicas=1, rank=0)
            share = Share(sampler, count, place["rank"], place["num_replicas"])
        return with_indices(loader, BatchSampler(share, indices.batch_size, drop_last) if is_plain else share)

    def align_loaders(self, trainer: Trainer, loaders: list[Any]) -> list[Iterable[Any]]:
        self.team.in_step = True
        return [InStep(loader, self.team) for loader in loaders]

    @contextmanager
    def evaluating(self, trainer: Trainer) -> Iterator[None]:
        """Gathering tensors of unequal shapes aborts under gloo, and hangs under NCCL."""
        strategy, gather = trainer.strategy, trainer.strategy.all_gather

        def checked(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            shapes = self.team.all_gather(list(tensor.shape))
            if any(shape != shapes[0] for shape in shapes):
                raise ConfigError(
                    f"self.all_gather needs equal shapes and got {shapes[:4]}, as the ranks hold unequal numbers of "
                    "samples.\nSet evaluation.exact to false to pad them as Lightning does, or use "
                    "torch.distributed.all_gather_object."
                )
            return gather(tensor, *args, **kwargs)

        vars(strategy)["all_gather"] = checked
        try:
            yield
        finally:
            del vars(strategy)["all_gather"]

    @contextmanager
    def running_filler(self, trainer: Trainer) -> Iterator[None]:
        """Also takes back what the module and the user's callbacks have collected in lists, counters and tensors."""
        callbacks = users_callbacks(trainer)
        before = [
            (owner, {name: _snapshot(value) for name, value in vars(owner).items() if _is_collected(name, value)})
            for owner in (trainer.lightning_module, *callbacks)
        ]
        with results.discarding_logs(trainer):
            yield
        for owner, attributes in before:
            vars(owner).update(attributes)

    def on_loader_evaluated(self, trainer: Trainer) -> None:
        ranks = self.team.all_gather(results.epoch_sums(trainer))
        for key in dict.fromkeys(key for rank in ranks for key in rank):
            shares = [rank[key] for rank in ranks if key in rank]
            values = torch.stack([share["sums"]["value"] for share in shares])
            reduction = shares[0]["meta"]["reduce_fx"]
            if reduction == "mean":
                total = values.double().sum() / sum(share["sums"]["cumulated_batch_size"] for share in shares)
            else:
                total = getattr(values.double(), reduction)()
            results.set_epoch_value(trainer, key, shares[0], total.to(values.dtype))


def _is_collected(name: str, value: Any) -> bool:
    is_own_mapping = isinstance(value, dict) and name not in vars(torch.nn.Module()) and not name.startswith("_hparams")
    return isinstance(value, list | int | float | torch.Tensor) or is_own_mapping


def _snapshot(value: Any) -> Any:
    if isinstance(value, dict):
        copied = value.copy()
        copied.update({name: _snapshot(item) for name, item in value.items()})
        return copied
    return value.clone() if isinstance(value, torch.Tensor) else list(value) if isinstance(value, list) else value


class SeededEvaluation(Hooks):
    def __init__(self, seed: int) -> None:
        self.seed = seed

    @contextmanager
    def evaluating(self, trainer: Trainer) -> Iterator[None]:
        with isolate_rng():
            seed = (self.seed + trainer.global_rank) % 2**32
            random.seed(seed)
            np.random.seed(seed)
            torch.manual_seed(seed)
            yield
