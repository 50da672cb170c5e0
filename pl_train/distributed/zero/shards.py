"""The parts of each parameter that a rank holds, and the way between parts and whole tensors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Parameter

from pl_train.errors import TrainingError

T = TypeVar("T")


@dataclass
class Shard:
    """Elements `start` to `stop` of a flattened parameter. The ranks' shards follow each other in rank order."""

    param: Parameter
    shape: torch.Size
    start: int
    # A view of DeepSpeed's memory, in 32 bits where the parameter is trained. Flat, unless it is the whole parameter.
    values: Tensor

    def __post_init__(self) -> None:
        if self.is_whole:
            self.values = self.values.view(self.shape)

    @property
    def stop(self) -> int:
        return self.start + self.values.numel()

    @property
    def is_whole(self) -> bool:
        return self.values.numel() == self.shape.numel()

    def cut(self, whole: Tensor) -> Tensor:
        """This shard's part of a tensor that has the parameter's shape."""
        return whole.reshape(-1)[self.start : self.stop].view(self.values.shape)


class Ranks:
    """Moves objects between the ranks through main memory, so that saving needs no room on a GPU."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._group = None if self.size == 1 or dist.get_backend() == "gloo" else dist.new_group(backend="gloo")

    def collect(self, value: T, everywhere: bool = False) -> list[T]:
        """Every rank's `value`. Unless `everywhere`, only rank 0 gets them, and the others get an empty list."""
        if self.size == 1:
            return [value]
        if not dist.is_initialized():
            raise TrainingError("The other ranks have ended, and their shards with them. Use the run's last.ckpt.")
        values: list[Any] = [None] * self.size if everywhere or self.rank == 0 else []
        if everywhere:
            dist.all_gather_object(values, value, group=self._group)
        else:
            dist.gather_object(value, values or None, group=self._group)
        return values

    def assemble(self, shard: Shard, everywhere: bool = False) -> Tensor:
        """The whole parameter on the CPU; an empty tensor on the ranks that do not get it."""
        parts = self.collect(to_cpu(shard.values), everywhere)
        return join(parts, shard.shape) if parts else torch.empty(0)


def to_cpu(tensor: Tensor) -> Tensor:
    # Always a copy: pickling a view would take along the whole flat buffer behind it.
    return tensor.detach().to("cpu", copy=True)


def join(parts: Sequence[Tensor], shape: torch.Size) -> Tensor:
    return torch.cat([part.reshape(-1) for part in parts]).view(shape)


@contextmanager
def standing_in(tensors: dict[Parameter, Tensor]) -> Iterator[None]:
    """Give parameters other data for a while, so that a module's own `state_dict` code and hooks see whole weights."""
    before = {param: param.data for param in tensors}
    try:
        for param, tensor in tensors.items():
            param.data = tensor
        yield
    finally:
        for param, tensor in before.items():
            param.data = tensor
