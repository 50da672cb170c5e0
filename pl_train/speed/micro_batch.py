"""`distributed.auto_micro_batch`: trains with the largest batch that fits, and accumulates the rest."""

import copy
import gc
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader

from pl_train.checkpoint.storage import KEY
from pl_train.checkpoint.streams import Streams, device_state, set_device_state
from pl_train.distributed.team import Team
from pl_train.errors import ConfigError, TrainingError
from pl_train.internals.fast import bare_training_step
from pl_train.internals.hooks import Hooks
from pl_train.internals.reentry import changed_loader, is_indexed, with_indices, without_workers

NAME = "distributed.auto_micro_batch"
HELD_COPIES = 3  # of the trained weights: the gradients gathered so far, and Adam's two moments
CONTAINERS = (list, dict, set, deque, defaultdict, OrderedDict, Counter)
GPU_HEADROOM = 0.05  # for fragmentation


def shards_model(trainer: Trainer) -> bool:
    return not isinstance(trainer.strategy, SingleDeviceStrategy | DDPStrategy)


class MicroBatch(Hooks):
    """It changes the loader's batch size. The accumulation then follows from the global batch size, as ever."""

    def __init__(self, total: int, saved: int | None, has_zero: bool, team: Team, facts: dict[str, str]) -> None:
        self.total, self.has_zero, self.team, self.facts = total, has_zero, team, facts
        self.share = total // team.size
        self.size = saved if saved and self.share % saved == 0 else None
        if self.size:
            facts["micro-batch"] = f"{self.size}, as before the resume"
        self._trainer: Trainer | None = None  # while the training loader is made
        self._loaders = 0

    def on_model_ready(self, trainer: Trainer) -> None:
        module = trainer.lightning_module
        refusals = {
            f"{self.team.size} ranks do not divide distributed.global_batch_size": self.total % self.team.size,
            "it needs the whole model on each rank, without zero or FSDP": self.has_zero or shards_model(trainer),
            "a module that steps by hand must accumulate by itself": not module.automatic_optimization,
            "lazy layers would be built by the trial": any(map(nn.parameter.is_lazy, module.parameters())),
        }
        for reason, applies in refusals.items():
            if applies:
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
            raise ConfigError(f"{NAME} needs one training DataLoader, with a batch_size and a map-style data set.")
        self.size = self.size or self._find(self._trainer, loader)
        batches = BatchSampler(loader.batch_sampler.sampler, self.size, loader.batch_sampler.drop_last)
        return changed_loader(loader, batch_size=self.size, batch_sampler=batches)

    def _find(self, trainer: Trainer, loader: DataLoader[Any]) -> int:
        module, device = trainer.lightning_module, trainer.strategy.root_device
        if self.team.size > 1 and any(isinstance(child, nn.SyncBatchNorm) for child in module.modules()):
            raise ConfigError(f"{NAME} cannot apply: with SyncBatchNorm, a rank that is out of memory hangs the rest.")
        samples = -self.team.largest(-len(loader.sampler))[0]  # type: ignore[arg-type]
        sizes = [size for size in range(min(self.share, samples), 0, -1) if self.share % size == 0]
        for size in sizes:
            with _leaving_no_trace(trainer, loader):
                fits = _fits(trainer, loader, size)
            gc.collect()
            if device.type == "cuda":
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats(device)
            if not self.team.largest(not fits)[0]:
                self.facts["micro-batch"] = f"{size}, the largest that fits, in place of the loader's batch size"
                self.facts["micro-batch"] += " (never run on a GPU by pl-train's tests)" * (device.type == "cuda")
                return size
        raise TrainingError(
            f"{NAME}: not even one sample fits in memory. These keys would help: trainer.precision: bf16-mixed; "
            "activation_checkpointing; params.freeze."
        )

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint.setdefault(KEY, {})["micro_batch"] = self.size


def _fits(trainer: Trainer, loader: DataLoader[Any], size: int) -> bool:
    device = trainer.strategy.root_device
    trained = [each for each in trainer.lightning_module.parameters() if each.requires_grad]
    reserve = HELD_COPIES * sum(each.nbytes for each in trained)
    if device.type == "cuda":
        reserve += int(GPU_HEADROOM * torch.cuda.get_device_properties(device).total_memory)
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
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            return False
        error.add_note(f"{NAME} was trying a batch of {size}, which it does before on_train_start.")
        raise
    return True


@contextmanager
def _leaving_no_trace(trainer: Trainer, loader: DataLoader[Any]) -> Iterator[None]:
    """Puts back the random streams, and each module's tensors and attributes, which include a Metric's sums."""
    module, device = trainer.lightning_module, trainer.strategy.root_device
    streams = Streams(module, trainer.datamodule, loader)  # type: ignore[attr-defined]
    drawn, drawn_on_device = streams.get(), device_state(device)
    attributes = [(vars(child), dict(vars(child))) for child in module.modules()]
    values = [value for _, before in attributes for value in before.values()]
    containers = [(value, copy.copy(value)) for value in values if type(value) in CONTAINERS]
    tensors = [*module.parameters(), *module.buffers(), *(value for value in values if isinstance(value, Tensor))]
    dense = [tensor for tensor in tensors if tensor.layout == torch.strided and not tensor.is_meta]
    copies = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in dense]
    for child in module.modules():
        if isinstance(child, LightningModule):
            vars(child)["log"] = lambda *_, **__: None
    try:
        yield
    finally:
        for container, before in [*attributes, *containers]:
            container.clear()
            (container.extend if isinstance(container, list | deque) else container.update)(before)
        for tensor, before in copies:
            if not torch.equal(tensor.cpu(), before):  # some cannot be written to, such as an expanded one
                tensor.data.copy_(before)
        streams.set(drawn)
        set_device_state(device, drawn_on_device)
