"""Counts each sample once when several ranks validate or test."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer

from pl_train.compat import results
from pl_train.compat.loaders import LoaderWrapper, is_indexed
from pl_train.compat.patching import replaced
from pl_train.errors import ConfigError
from pl_train.feature import Context, Feature
from pl_train.features.evaluation.shards import Place, least_batches, sharded
from pl_train.features.evaluation.uneven import UnevenSteps
from pl_train.hooks import UnevenBatch
from pl_train.runtime.rank_group import RankGroup

END = object()


class LockstepLoader(LoaderWrapper):
    """Goes on until every rank's loader has ended, because a step may hold a collective."""

    def __init__(self, loader: Any, ranks: RankGroup) -> None:
        self.loader, self.ranks = loader, ranks
        length = sized_len(loader)
        self._length, self._is_unsized = ranks.all_reduce_max(length or 0, length is None)

    def __len__(self) -> int:
        if self._is_unsized:
            raise TypeError("The loader has no length.")
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return self._align(iter(self.loader))

    def _align(self, batches: Iterator[Any]) -> Iterator[Any]:
        spare: Any = END
        first = [*itertools.islice(batches, 1)]  # only now has the shard counted its samples
        batches = itertools.chain(first, batches)
        (minus_certain,) = self.ranks.all_reduce_max(-least_batches(getattr(self.loader, "source", self.loader)))
        for spare in itertools.islice(batches, -minus_certain):  # which all ranks have, so they need not ask
            yield spare
        while True:
            batch = next(batches, END)
            has_batch = batch is not END
            spare = batch if has_batch else spare
            anyone_has, anyone_lacks, anyone_lacks_spare = self.ranks.all_reduce_max(
                has_batch, not has_batch, spare is END
            )
            if not anyone_has:
                return
            if anyone_lacks_spare:
                offers = self.ranks.all_gather([batch] if has_batch else [])
                spare = spare if spare is not END else next(offer[0] for offer in offers if offer)
            yield UnevenBatch(spare, is_filler=not has_batch) if anyone_lacks else batch


class ExactEvaluation(Feature):
    """Shards validation and test data without padding, and reduces the logged values over all ranks' samples."""

    commands = ("fit", "validate", "test")

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._is_evaluating = self._has_idled = False
        self._uneven: UnevenSteps | None = None  # for the current loader
        self._reported: set[str] = set()

    def is_enabled(self) -> bool:
        return self.settings.exact and self.ranks.size > 1

    def shard_loaders(self, trainer: Trainer, loaders: list[Any]) -> list[Any]:
        given = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        place = Place(given["rank"], given["num_replicas"], self._broadcast, self._all_gather)
        may_divide = self.context.built["trainer"]["use_distributed_sampler"]
        limit = trainer.limit_test_batches if trainer.testing else trainer.limit_val_batches
        max_batches = limit if isinstance(limit, int) else None
        return [sharded(each, place, may_divide, max_batches) if is_indexed(each) else each for each in loaders]

    # A resume replays the samplers outside any evaluation, each rank for itself.
    def _broadcast(self, value: Any) -> Any:
        assert self.context.trainer
        with torch.inference_mode(False):
            return self.context.trainer.strategy.broadcast(value) if self._is_evaluating else value

    def _all_gather(self, value: Any) -> list[Any]:
        return self.ranks.all_gather(value) if self._is_evaluating else [value]

    def align_loaders(self, trainer: Trainer, loaders: list[Any]) -> list[Iterable[Any]]:
        return [LockstepLoader(loader, self.ranks) for loader in loaders]

    @contextmanager
    def evaluating(self, trainer: Trainer) -> Iterator[None]:
        """Refuse to gather tensors of unequal shapes, which aborts under gloo and hangs under NCCL."""
        strategy, gather = trainer.strategy, trainer.strategy.all_gather

        def checked(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            shapes = self.ranks.all_gather(list(tensor.shape))
            if any(shape != shapes[0] for shape in shapes):
                raise ConfigError(
                    f"self.all_gather needs equal shapes and got {shapes[:4]}, as the ranks hold unequal numbers of "
                    "samples.\nSet evaluation.exact to false to pad them as Lightning does, or use "
                    "torch.distributed.all_gather_object."
                )
            return gather(tensor, *args, **kwargs)

        with replaced(strategy, "all_gather", checked), replaced(self, "_is_evaluating", True):
            self._has_idled = False
            try:
                yield
            except Exception as error:
                if self._has_idled:
                    error.add_note(
                        "This rank had fewer batches than others. `evaluation.exact: false` pads the shards."
                    )
                raise

    def run_uneven_step(self, trainer: Trainer, step: Callable[[], None], is_filler: bool) -> bool:
        self._uneven = self._uneven or UnevenSteps(trainer, self.ranks)
        self._has_idled |= is_filler
        has_run, lasting = self._uneven.run(step, is_filler)
        if new := [each for each in dict.fromkeys(lasting) if each not in self._reported]:
            self._reported.update(new)
            print(
                "This evaluation may count some samples twice. A rank that ran out of batches repeated one to keep up "
                f"with the others, and not all of that could be undone: {'; '.join(new[:10])}."
            )
        return has_run

    def on_loader_evaluated(self, trainer: Trainer) -> None:
        self._uneven = None
        ranks = self.ranks.all_gather(results.epoch_sums(trainer))
        for key in dict.fromkeys(key for rank in ranks for key in rank):
            shares = [rank[key] for rank in ranks if key in rank]
            values = torch.stack([share["sums"]["value"] for share in shares])
            reduction = shares[0]["meta"]["reduce_fx"]
            if reduction == "mean":
                total = values.double().sum() / sum(share["sums"]["cumulated_batch_size"] for share in shares)
            else:
                total = getattr(values.double(), reduction)()
            results.set_epoch_value(trainer, key, shares[0], total.to(values.dtype))
