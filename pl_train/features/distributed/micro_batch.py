"""`distributed.auto_micro_batch`: trains with the largest batch that fits, and accumulates the rest."""

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.utils.data import BatchSampler, DataLoader

from pl_train.compat.loaders import changed_loader, is_indexed, with_indices, without_workers
from pl_train.compat.step import bare_training_step
from pl_train.errors import ConfigError, TrainingError, is_out_of_memory
from pl_train.feature import Context, Feature
from pl_train.runtime import devices, rng
from pl_train.runtime.layout import shards_model
from pl_train.runtime.side_effects import undone

NAME = "distributed.auto_micro_batch"
HELD_COPIES = 3  # of the trained weights: the accumulated gradients, and Adam's two moments
GPU_HEADROOM = 0.05  # for fragmentation


class MicroBatch(Feature):
    """Gives the training loader the largest batch size that fits. `GlobalBatch` then sets the accumulation."""

    saves = {"micro_batch": "The batch size that was found."}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._per_rank = (self.settings.global_batch_size or 0) // self.ranks.size
        saved = context.saved.get("micro_batch")
        self.size: int | None = saved if saved and self._per_rank % saved == 0 else None
        self.lines["micro-batch"] = f"{self.size}, as before the resume"
        self._trainer: Trainer | None = None  # while the training loader is made
        self._loaders = 0

    def is_enabled(self) -> bool:
        return self.settings.auto_micro_batch

    def on_model_ready(self, trainer: Trainer) -> None:
        module, ranks, zero = trainer.lightning_module, self.ranks.size, self.context.config.settings.zero
        refusals = {
            f"{ranks} ranks do not divide distributed.global_batch_size": self.settings.global_batch_size % ranks,
            "it needs the whole model on each rank, without zero or FSDP": zero or shards_model(trainer),
            "in manual optimization, accumulation is the module's job": not module.automatic_optimization,
            "lazy layers would be built by the trial": any(map(nn.parameter.is_lazy, module.parameters())),
        }
        for reason in filter(refusals.get, refusals):
            raise ConfigError(f"{NAME} cannot apply: {reason}.")

    @contextmanager
    def making_loaders(self, trainer: Trainer, is_training: bool) -> Iterator[None]:
        self._trainer, self._loaders = trainer if is_training else None, 0
        yield
        self._trainer = None

    def choose_loader(self, loader: Any) -> Any:
        if self._trainer is None:
            return loader
        self._loaders += 1
        if self._loaders > 1 or not is_indexed(loader) or type(loader.batch_sampler) is not BatchSampler:
            raise ConfigError(f"{NAME} needs one training DataLoader, with a batch_size and a map-style dataset.")
        self.size = self.size or self._find(self._trainer, loader)
        batches = BatchSampler(loader.batch_sampler.sampler, self.size, loader.batch_sampler.drop_last)
        return changed_loader(loader, batch_size=self.size, batch_sampler=batches)

    def _find(self, trainer: Trainer, loader: DataLoader[Any]) -> int:
        module, device = trainer.lightning_module, trainer.strategy.root_device
        if self.ranks.size > 1 and any(isinstance(child, nn.SyncBatchNorm) for child in module.modules()):
            raise ConfigError(f"{NAME} cannot apply: with SyncBatchNorm, a rank that is out of memory hangs the rest.")
        samples = -self.ranks.all_reduce_max(-len(loader.sampler))[0]  # type: ignore[arg-type]
        sizes = [size for size in range(min(self._per_rank, samples), 0, -1) if self._per_rank % size == 0]
        for size in sizes:
            with _without_side_effects(trainer, loader):
                fits = _fits(trainer, loader, size)
            gc.collect()
            devices.release_memory(device)
            if not self.ranks.any(not fits):
                self.lines["micro-batch"] = f"{size}, the largest that fits, in place of the loader's batch size"
                self.lines["micro-batch"] += " (never run on a GPU by pl-train's tests)" * (device.type != "cpu")
                return size
        raise TrainingError(
            f"{NAME}: not even one sample fits in memory. These keys would help: trainer.precision: bf16-mixed; "
            "activation_checkpointing; params.freeze."
        )

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        return {"micro_batch": self.size}


def _fits(trainer: Trainer, loader: DataLoader[Any], size: int) -> bool:
    device = trainer.strategy.root_device
    trained = [each for each in trainer.lightning_module.parameters() if each.requires_grad]
    reserve = HELD_COPIES * sum(each.nbytes for each in trained)
    reserve += int(GPU_HEADROOM * devices.total_memory(device))
    try:
        _held = torch.empty(reserve, dtype=torch.uint8, device=device)
        batch = next(iter(with_indices(without_workers(loader), [list(range(size))])))
        with torch.enable_grad():
            returned = bare_training_step(trainer, batch)
            loss = returned["loss"] if isinstance(returned, Mapping) else returned
            if loss is None:
                raise TrainingError(f"{NAME}: training_step returned no loss for the first {size} samples.")
            torch.autograd.grad(loss, trained, allow_unused=True)  # unlike `backward`, unseen by DDP
    except Exception as error:
        if is_out_of_memory(error):
            return False
        error.add_note(f"{NAME} was trying a batch of {size}, which it does before on_train_start.")
        raise
    return True


@contextmanager
def _without_side_effects(trainer: Trainer, loader: DataLoader[Any]) -> Iterator[None]:
    with undone(trainer, with_parameters=True), rng.preserved(loader):
        for child in trainer.lightning_module.modules():
            if isinstance(child, LightningModule):
                vars(child)["log"] = lambda *_, **__: None  # until it is undone
        yield
