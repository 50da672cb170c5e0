"""Measures an optimizer's gradients."""

import math
import re
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from pl_train.compat.results import logged_in_training
from pl_train.compat.torch import foreach_norm

_OWN_NORM = re.compile(r"(.*[/_.])?grad_norm")


def of(optimizer: Optimizer) -> list[Tensor]:
    return [grad for group in optimizer.param_groups for each in group["params"] if (grad := each.grad) is not None]


def drop(optimizer: Optimizer) -> None:
    """An optimizer leaves a parameter without a gradient, and its state, alone."""
    for parameter in (each for group in optimizer.param_groups for each in group["params"]):
        parameter.grad = None


def norms(gradients: list[Tensor]) -> list[Tensor]:
    """The 2-norm of each, in 32 bits at least."""
    if gradients and all(type(each) is Tensor and not each.is_sparse for each in gradients):
        sizes = {each.dtype.itemsize for each in gradients}
        return list(foreach_norm(gradients, 2, torch.float32 if min(sizes) < 4 and max(sizes) <= 4 else None))
    found: list[Any] = [torch.linalg.vector_norm(_dense(each)) for each in gradients]
    return [each.full_tensor() if hasattr(each, "full_tensor") else each for each in found]  # of a DTensor


def norm(trainer: Trainer, optimizer: Optimizer, is_scaled: bool, as_tensor: bool = False) -> Tensor | float:
    """The 2-norm of them all, without a host sync. `is_scaled` takes the fp16 scaler's factor out."""
    device, parts, group = trainer.strategy.root_device, norms(of(optimizer)), shard_group(trainer)
    scaler = getattr(trainer.precision_plugin, "scaler", None) if is_scaled else None
    if device.type == "cpu" and not (scaler or group or as_tensor):
        return math.hypot(*map(Tensor.item, parts))
    total = torch.stack([each.to(device) for each in parts]).norm() if parts else torch.zeros((), device=device)
    if group:
        dist.all_reduce(total := total.square(), group=group)
        total = total.sqrt()
    return total / scaler.scale(torch.ones_like(total)) if scaler else total


def shard_group(trainer: Trainer) -> Any:
    """The ranks that FSDP has split the gradients over, if it has."""
    attributes = vars(trainer.strategy.model)
    is_sharded = "sharding_strategy" in attributes and attributes["sharding_strategy"].name != "NO_SHARD"
    return attributes["process_group"] if is_sharded else None


def read(*values: Tensor | float) -> list[float]:
    """Return them as numbers, with one host sync at most."""
    waiting = [each for each in values if isinstance(each, Tensor) and not each.is_cpu]
    copies = iter(torch.stack([each.to(waiting[0].device) for each in waiting]).tolist() if waiting else ())
    return [next(copies) if isinstance(each, Tensor) and not each.is_cpu else float(each) for each in values]


def are_finite(optimizer: Optimizer) -> bool:
    """The 2-norm can overflow where no element has."""
    dense = [_dense(each) for each in of(optimizer) if each.numel()]
    return not dense or math.isfinite(torch.nn.utils.get_total_norm(dense, math.inf))


def _dense(gradient: Tensor) -> Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def is_logged_by_module(trainer: Trainer) -> bool:
    return any(map(_OWN_NORM.fullmatch, logged_in_training(trainer)))
