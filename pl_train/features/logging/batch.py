"""Describes the batch that an optimizer step trains on."""

import math
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.combined_loader import CombinedLoader
from torch.utils.data import BatchSampler, DataLoader

from pl_train.compat.loaders import batch_size_of, is_indexed
from pl_train.runtime.run_length import accumulation_in


def describe_batch(trainer: Trainer) -> str:
    """The effective batch with its factors, and where the steps of this epoch have another."""
    first, *others = CombinedLoader(trainer.train_dataloader).flattened
    ranks = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", trainer.world_size)
    size, accumulation = batch_size_of(first), accumulation_in(trainer, trainer.current_epoch)
    factors = f"{ranks} rank{'s' * (ranks > 1)} x {accumulation} accumulated"
    if not size:
        return f"of varied size ({factors})"
    wanted, factors = size * ranks * accumulation, f"({size} x {factors})"
    more = [f"{each * ranks * accumulation}" if (each := batch_size_of(one)) else "some" for one in others]
    if more:
        return f"{wanted} {factors} from the first loader, and {' and '.join(more)} from the others"
    samples = _samples_in_epoch(first, size, trainer.num_training_batches) * ranks
    if 0 < samples < wanted:
        return f"{samples}, not {wanted} {factors}: an epoch has only {samples} samples, and its end forces a step"
    rest = samples % wanted
    return f"{wanted} {factors}" + (f"\nAn epoch has {samples:,} samples, so its last step has {rest}" if rest else "")


def _samples_in_epoch(loader: Any, size: int, batches: float) -> int:
    """On this rank, or 0 if that is not known."""
    if batches == math.inf:
        return 0
    is_plain = isinstance(loader, DataLoader) and type(loader.batch_sampler) is BatchSampler
    count = sized_len(loader.batch_sampler.sampler if is_indexed(loader) else loader.dataset) if is_plain else None
    return int(min(count or math.inf, batches * size))
