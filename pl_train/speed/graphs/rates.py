"""A graph keeps a Python number as it was at the capture, so the learning rates go in as tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


class Rates:
    """Every update uses them, replayed or not, so that the weights do not depend on which steps were replayed.

    Schedulers, loggers and checkpoints go on seeing the numbers.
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
