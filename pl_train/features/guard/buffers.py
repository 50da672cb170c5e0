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
        self._too_large: dict[str, Place] = {}

    def find_in(self, module: nn.Module) -> None:
        self.places, self._too_large = [], {}
        for path, child in module.named_modules():
            for name, buffer in child.named_buffers(recurse=False):
                if nn.parameter.is_lazy(buffer) or not buffer.is_floating_point():
                    continue
                if buffer.numel() <= LARGEST_GUARDED_BUFFER:
                    self.places += [(child, name)] if buffer.isfinite().all() else []
                elif type(buffer) is Tensor and buffer.layout == torch.strided and not buffer.isnan().any():
                    self._too_large[f"{path}.{name}".lstrip(".")] = child, name

    def name_lost(self) -> None:
        """Say, once, which of the buffers that have no backup hold a NaN."""
        buffers = {path: getattr(child, name, None) for path, (child, name) in self._too_large.items()}
        for path in [path for path, each in buffers.items() if each is not None and each.isnan().any()]:
            del self._too_large[path]
            print(
                f"The buffer {path} now holds NaN. The guard restores none of over {LARGEST_GUARDED_BUFFER:,} values."
            )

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
