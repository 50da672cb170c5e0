"""`evaluation`: Evaluate exactly or under a seed; test after fit."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler

from pl_train.compat import results
from pl_train.compat.attributes import FRAMEWORK_ATTRIBUTES
from pl_train.compat.loaders import LoaderWrapper, indices_of, is_indexed, with_indices
from pl_train.compat.patching import replaced
from pl_train.errors import ConfigError
from pl_train.feature import Feature, Section
from pl_train.hooks import FillerBatch, user_callbacks
from pl_train.runtime import rng
from pl_train.runtime.console import print_block
from pl_train.runtime.files import write_text
from pl_train.runtime.rank_group import RankGroup
from pl_train.runtime.run_dir import RunDir
from pl_train.runtime.walk import Backup, Node, walk

END = object()


@dataclass
class Settings(Section):
    """How validation and tests run.

    Args:
        exact: On several ranks, count each sample once. False pads the ranks to equal shards, as Lightning does.
        seed: Validate and test under this seed, and leave training's RNG state as it was.
        test_after_fit: Test the best checkpoint once `fit` has finished.
    """

    exact: bool = True
    seed: int | None = None
    test_after_fit: bool = False

    free_on_resume, in_dry_run = ("exact", "test_after_fit"), {"test_after_fit": False}

    def follow_up(self, run_dir: RunDir, has_trained: bool) -> tuple[str, dict[str, Any]] | None:
        is_due = self.test_after_fit and (has_trained or not (run_dir.eval / "test.json").exists())
        return ("test", {"ckpt_path": None, "wandb": False}) if is_due else None


class Evaluation(Feature):
    """Seeds each evaluation if asked, and writes the metrics of `validate` and `test` to the eval folder."""

    commands = ("fit", "validate", "test")

    def is_enabled(self) -> bool:
        return self.settings.seed is not None or self.context.command != "fit"

    def evaluating(self, trainer: Trainer) -> AbstractContextManager[None]:
        if self.settings.seed is None:
            return nullcontext()
        devices = {trainer.strategy.root_device, *(each.device for each in trainer.lightning_module.parameters())}
        return rng.seeded((self.settings.seed + trainer.global_rank) % 2**32, list(devices))

    def finish(self, trainer: Trainer, result: Any) -> Any:
        if self.context.command == "fit":
            return result
        metrics = {name: value for each in result for name, value in each.items()}
        if self.ranks.rank == 0:
            path = self.context.folder / f"{self.context.command}.json"
            floats = {name: value for name, value in metrics.items() if isinstance(value, float)}
            nulls = {name: None for name, value in floats.items() if not math.isfinite(value)}  # which JSON lacks
            write_text(path, json.dumps(metrics | nulls, indent=2) + "\n")
            shown = {name: f"{value:.6g}" if name in floats else str(value) for name, value in metrics.items()}
            print_block((shown if self.context.config.settings.verbose else {}) | {"saved": str(path)})
        return metrics


class SamplerShard:
    """Every `size`th of the first `count` items of `source`, from `rank` on."""

    def __init__(self, source: Iterable[Any], count: int | None, rank: int, size: int) -> None:
        self.source, self.count, self.rank, self.size = source, count, rank, size

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.source, self.rank, self.count, self.size)

    def __len__(self) -> int:
        if self.count is None:
            raise TypeError("The sampler has no length.")
        return len(range(self.rank, self.count, self.size))


class LockstepLoader(LoaderWrapper):
    """Yields filler batches until every rank's loader has ended, because a step may hold a collective."""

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
        while True:
            batch = next(batches, END)
            has_batch = batch is not END
            spare = batch if has_batch else spare
            anyone_has, anyone_lacks_spare = self.ranks.all_reduce_max(has_batch, spare is END)
            if not anyone_has:
                return
            if anyone_lacks_spare:
                offers = self.ranks.all_gather([batch] if has_batch else [])
                spare = spare if spare is not END else next(offer[0] for offer in offers if offer)
            yield batch if has_batch else FillerBatch(spare)


class ExactEvaluation(Feature):
    """Shards validation and test data without padding, and reduces the logged values over all ranks' samples."""

    commands = ("fit", "validate", "test")

    def is_enabled(self) -> bool:
        return self.settings.exact and self.ranks.size > 1

    def shard_loaders(self, trainer: Trainer, loaders: list[Any]) -> list[Any]:
        return [self._shard(loader, trainer) if is_indexed(loader) else loader for loader in loaders]

    def _shard(self, loader: DataLoader[Any], trainer: Trainer) -> DataLoader[Any]:
        indices = indices_of(loader)
        is_plain = type(indices) is BatchSampler
        sampler = indices.sampler if is_plain else indices
        place = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        may_shard = self.context.built["trainer"]["use_distributed_sampler"]
        if isinstance(sampler, DistributedSampler):
            # The user's own. Its padding is at the end of the last ranks' shards.
            unpadded = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
            shard = SamplerShard(sampler, min(unpadded, len(sampler)), 0, 1)
            drop_last = is_plain and indices.drop_last
        elif not may_shard or isinstance(getattr(indices, "sampler", None), DistributedSampler):
            return loader
        else:
            count, drop_last = sized_len(sampler), False
            if is_plain and indices.drop_last and count is not None:
                count -= count % indices.batch_size  # the samples that one process would drop
            if isinstance(sampler, RandomSampler) and not sampler.replacement:
                # The ranks would each shuffle differently. Lightning too seeds this shuffle alike on all.
                sampler = DistributedSampler(loader.dataset, num_replicas=1, rank=0)
            shard = SamplerShard(sampler, count, place["rank"], place["num_replicas"])
        return with_indices(loader, BatchSampler(shard, indices.batch_size, drop_last) if is_plain else shard)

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

        with replaced(strategy, "all_gather", checked):
            yield

    @contextmanager
    def running_filler(self, trainer: Trainer) -> Iterator[None]:
        """Discard what the batch logs, and what the module and the user's callbacks collect of it."""
        owners = {str(n): each for n, each in enumerate([trainer.lightning_module, *user_callbacks(trainer)])}
        backup = Backup(filter(_is_collected, walk(owners, _may_collect, max_items=math.inf)))
        with results.discarding_logs(trainer):
            yield
        backup.restore()

    def on_loader_evaluated(self, trainer: Trainer) -> None:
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


def _may_collect(node: Node) -> bool:
    return node.owner is None or (isinstance(node.value, dict) and _is_collected(node))


def _is_collected(node: Node) -> bool:
    is_own = node.attribute not in FRAMEWORK_ATTRIBUTES if node.attribute else isinstance(node.owner, dict)
    return is_own and isinstance(node.value, list | dict | int | float | torch.Tensor)
