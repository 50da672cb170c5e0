"""Undoes what a skipped step's forward pass has done to the buffers, such as BatchNorm's statistics."""

import torch
from torch import Tensor, nn

from pl_train.compat.torch import foreach_mul, persistent_buffers

LARGEST_GUARDED_BUFFER = 1 << 16  # running statistics are small; masks and tables are large, and do not change
Place = tuple[nn.Module, str]


class Backups:
    """The small buffers after the latest step, for those that a NaN spoils."""

    def __init__(self) -> None:
        self.places: list[Place] = []
        self._copies: list[Tensor] = []

    def find_in(self, module: nn.Module) -> None:
        self.places = [
            (child, name)
            for child in module.modules()
            for name, buffer in child.named_buffers(recurse=False)
            if not nn.parameter.is_lazy(buffer)
            and buffer.is_floating_point()
            and buffer.numel() <= LARGEST_GUARDED_BUFFER
            and buffer.isfinite().all()
        ]

    @torch.no_grad()
    def back_up(self) -> None:
        if self.places:  # copies them all in one call
            self._copies = list(foreach_mul([getattr(child, name) for child, name in self.places], 1))

    def restore_spoiled(self) -> None:
        for (child, name), copy in zip(self.places, self._copies, strict=True):
            if not getattr(child, name).isfinite().all():
                setattr(child, name, copy)


class Snapshot:
    """All of `state_dict`'s buffers as a step finds them, for a step that must change nothing."""

    def __init__(self) -> None:
        self._step: int | None = None
        self._copies: dict[Place, Tensor] = {}

    def take(self, module: nn.Module, step: int) -> None:
        if step != self._step:  # else it is accumulating
            found = {(child, name): each for child in module.modules() for name, each in persistent_buffers(child)}
            self._copies = {place: each.detach().clone() for place, each in found.items() if type(each) is Tensor}
            self._step = step

    @torch.no_grad()
    def restore(self) -> None:
        for (child, name), copy in self._copies.items():
            if (buffer := getattr(child, name, None)) is not None and buffer.shape == copy.shape:
                buffer.copy_(copy)
