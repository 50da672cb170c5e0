"""A graph reads static memory and freezes Python numbers, so its batch and learning rates are static tensors."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from pl_train.features.speed.inspection import NeedsPython
from pl_train.features.speed.inspection.signature import signature_of


class StaticBatch:
    """A copy of a batch, into whose tensors each later batch is loaded."""

    def __init__(self, batch: Any, device: torch.device) -> None:
        tensors: list[Tensor] = []
        signature_of(batch, tensors)
        for each in tensors:
            if each.device != device or each.requires_grad:
                raise NeedsPython("a tensor in the batch takes a gradient, or is not on the GPU")
            if any(size > 1 and not stride for size, stride in zip(each.shape, each.stride(), strict=True)):
                raise NeedsPython("a tensor in the batch is an expanded view")
        # With the same strides, since those choose the kernels.
        copies = {id(each): each.new_empty_strided(each.shape, each.stride()).copy_(each) for each in tensors}
        self.batch = copy.deepcopy(batch, copies)
        self._tensors = [copies[id(each)] for each in tensors]

    def load(self, tensors: list[Tensor]) -> None:
        for fixed, each in zip(self._tensors, tensors, strict=True):
            fixed.copy_(each)


class Rates:
    """The learning rates as tensors. Every update uses them, so the weights do not depend on which were replayed.

    Schedulers, loggers and checkpoints still see the numbers.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tensors: list[Tensor] = []

    def load(self, optimizer: Optimizer) -> None:
        while len(self._tensors) < len(optimizer.param_groups):
            self._tensors.append(torch.zeros((), dtype=torch.float32, device=self._device))
        for group, tensor in zip(optimizer.param_groups, self._tensors, strict=False):
            tensor.fill_(group["lr"])

    @contextmanager
    def used_by(self, optimizer: Optimizer, **more: Any) -> Iterator[None]:
        groups = optimizer.param_groups
        before = [{name: group[name] for name in ("lr", *more)} for group in groups]
        for group, tensor in zip(groups, self._tensors, strict=False):
            group.update(lr=tensor, **more)
        try:
            yield
        finally:
            for group, values in zip(groups, before, strict=True):
                group.update(values)
