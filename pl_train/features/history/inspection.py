"""Watches the one step that `explain` is about."""

import io
import math
import pickle
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import cloudpickle
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import Subset, default_collate

from pl_train.compat.loop_state import current_step, next_step
from pl_train.compat.patching import replaced
from pl_train.compat.torch import has_compiled_parts
from pl_train.errors import first_line
from pl_train.feature import Context, Feature
from pl_train.features.guard import Guard, gradients
from pl_train.features.history.first_nan import FirstNan, tensors_in
from pl_train.features.resume.indexed import IndexedLoader
from pl_train.hooks import SafePoint

OUTLIER_RATIO = 10


class StepInspection(Feature):
    """Notes the step's batches, gradients and first NaN on each rank, and has rank 0 write them to a file."""

    before = {"Replay": "it stops the run"}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._loaders: list[IndexedLoader | None] = []
        self._samples: list[dict[str, Any] | None] = []  # for each loader, of the batch that has just been fetched
        self._batches: list[dict[str, Any]] = []
        # By optimizer: the parameters, their gradients' norms, and the norm of all before any scaling or clipping.
        self._norms: dict[Optimizer, tuple[list[Tensor], list[Tensor], Tensor | float | None]] = {}
        self._shards: dict[Tensor, float] = {}
        self._watching = ExitStack()
        self._first_nan: FirstNan | None = None
        self._is_on = False

    def is_enabled(self) -> bool:
        return bool(self.context.replay and self.context.replay.inspects)

    def before_trainer(self, arguments: dict[str, Any]) -> None:
        assert self.context.replay
        self._job = self.context.replay
        self.context.cleanup.enter_context(self._watching)
        if self._job.is_eager:
            self.context.cleanup.enter_context(torch.compiler.set_stance("force_eager"))

    def wrap_loaders(self, trainer: Trainer, loaders: list[Any], is_training: bool) -> list[Any]:
        if is_training:
            self._loaders = [each if isinstance(each, IndexedLoader) else None for each in loaders]
            for loader in filter(None, self._loaders):
                loader.note_indices()
        return loaders

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        plugin = trainer.precision_plugin  # the first to get a batch, as the loader has yielded it
        self.context.cleanup.enter_context(replaced(plugin, "convert_input", partial(self._see, plugin.convert_input)))

    def _see(self, convert: Any, batch: Any) -> Any:
        trainer = self.context.trainer
        if trainer and trainer.training and current_step(trainer) == self._job.step and not self._samples:
            self._samples = [_samples_of(loader, batch) for loader in self._loaders]
        return convert(batch)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if current_step(trainer) != self._job.step:
            return
        # Hooks would change what is compiled, and so the step's result.
        is_eager = self._job.is_eager or not (self.context.config.settings.speed or has_compiled_parts(pl_module))
        if is_eager and not self._is_on:
            self._first_nan = FirstNan(pl_module)
            self._watching.enter_context(self._first_nan.watching())
        place = {"epoch": trainer.current_epoch, "batch_idx": batch_idx}
        self._batches.append(place | {"samples": self._samples, "pickled": _pickled(batch)})
        self._is_on = True

    def on_loss(self, loss: Tensor) -> None:
        if self._is_on and self._first_nan:
            self._first_nan.on_loss(loss)

    def before_clipping(self, trainer: Trainer, optimizer: Optimizer) -> None:
        if self._is_on and not self.context.config.settings.zero:
            self._measure(optimizer, self.find(Guard).norm)

    def _measure(self, optimizer: Optimizer, total: Tensor | float | None) -> None:
        parameters = [each for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
        self._norms[optimizer] = parameters, gradients.norms(gradients.of(optimizer)), total

    def on_gradient_shards(self, shards: dict[Tensor, Tensor]) -> None:
        if self._is_on:
            self._shards |= zip(shards, map(float, gradients.norms(list(shards.values()))), strict=True)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._samples = []
        if self._is_on and not self._norms and self.context.config.settings.speed and not self._shards:
            with suppress(StopIteration):  # a CUDA graph's replay calls no hook, but leaves the gradients
                self._measure(next(each for each in trainer.optimizers if gradients.of(each)), None)

    def on_safe_point(self, trainer: Trainer, point: SafePoint) -> None:
        if not self._is_on or next_step(trainer, point.position) <= self._job.step:
            return
        self._is_on = False
        self._watching.close()
        recent = [each._asdict() for each in self.find(Guard).catch_up().recent]
        step = recent.pop() if recent and recent[-1]["number"] == self._job.step else None
        norms = self._by_parameter(trainer, step["norm"] if step else math.nan)
        found = {"batches": self._batches, "step": step, "first_nan": self._first_nan and self._first_nan.finding}
        ranks = self.ranks.gather(found)
        if self.ranks.rank == 0:
            report = {"ranks": ranks, "recent": recent, "gradients": norms, "was_traced": bool(self._first_nan)}
            self._job.report.write_bytes(pickle.dumps(report))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Report on this rank alone, if it is the first whose step raises."""
        if self._is_on and isinstance(exception, Exception):
            first_nan = self._first_nan and self._first_nan.forward_finding
            ranks: list[Any] = [{"batches": [], "step": None, "first_nan": None}] * self.ranks.size
            ranks[self.ranks.rank] = {"batches": self._batches, "step": None, "first_nan": first_nan}
            error = f"{type(exception).__name__}: {first_line(exception):.300}"
            report = {"ranks": ranks, "recent": [], "gradients": {}, "was_traced": True, "error": error}
            with suppress(FileExistsError), self._job.report.open("xb") as file:
                pickle.dump(report, file)

    def _by_parameter(self, trainer: Trainer, norm_of_step: float) -> dict[str, float]:
        """Each parameter's share of its optimizer's gradient norm. Scaling and clipping by norm leave that the same."""
        names: dict[Tensor, str] = {
            each: name.replace("_fsdp_wrapped_module.", "")
            for name, each in trainer.lightning_module.named_parameters()
        }
        groups = [
            (dict(zip(each, map(float, norms), strict=True)), total) for each, norms, total in self._norms.values()
        ]
        is_zero, found = bool(self.context.config.settings.zero), dict[str, float]()
        for norms, total in [(self._shards, None)] if is_zero else groups:
            parts = [{names.get(each, "(not in the module)"): norm for each, norm in norms.items()}]
            parts = self.ranks.all_gather(parts[0]) if is_zero or gradients.shard_group(trainer) else parts
            joined = {name: math.hypot(*(each.get(name, 0) for each in parts)) for part in parts for name in part}
            measured, wanted = math.hypot(*joined.values()), norm_of_step if total is None else float(total)
            factor = wanted / measured if 0 < measured < math.inf and math.isfinite(wanted) else 1
            found |= {name: norm * factor for name, norm in joined.items()}
        return found


def _samples_of(loader: IndexedLoader | None, batch: Any) -> dict[str, Any] | None:
    part, indices = loader.indices_in(batch) if loader else (None, None)
    if loader is None or indices is None:
        return None
    indices, dataset = indices if isinstance(indices, list) else [indices], loader.source.dataset
    whole = indices
    while isinstance(dataset, Subset) and all(type(each) is int for each in whole):
        whole, dataset = [int(dataset.indices[each]) for each in whole], dataset.dataset
    found = {"indices": indices, "whole": None if whole is indices else whole, "odd": _odd_samples(part, len(indices))}
    return found | {"is_in_order": loader.source.collate_fn is default_collate}  # another may sort the samples


def _odd_samples(batch: Any, size: int) -> dict[int, str]:
    """By their place in the batch, the samples whose floats are not finite, or far larger than the others'."""
    found = {}
    for tensor in tensors_in(batch):
        if tensor.is_floating_point() and tensor.layout == torch.strided and not tensor.is_nested and tensor.numel():
            if tensor.shape[:1] != (size,):
                continue
            largest = tensor.detach().cpu().double().abs().reshape(size, -1).amax(1)
            usual = largest[largest.isfinite()].median().item()
            for place, value in enumerate(largest.tolist()):
                if not math.isfinite(value) and not math.isnan(usual):
                    found[place] = "has NaN" if math.isnan(value) else "has inf"
                elif value > OUTLIER_RATIO * usual > 0:
                    found.setdefault(place, f"has values up to {value:.3g}, where {usual:.3g} is usual")
    return found


def _pickled(batch: Any) -> bytes | None:
    """At once, as the step may change it."""
    with suppress(pickle.PicklingError, TypeError, RuntimeError):
        copied = apply_to_collection(batch, Tensor, lambda each: each.detach().to("cpu", copy=True), allow_frozen=True)
        torch.save(copied, file := io.BytesIO(), pickle_module=cloudpickle)
        return file.getvalue()
    return None
