"""The guard's work, done on the device without a host sync."""

import math

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from pl_train.compat.torch import foreach_copy, foreach_norm
from pl_train.features.guard import gradients

MAX_UNREAD = 100


class DeviceGuard:
    """Has a fused optimizer skip a bad step by itself, and keeps the outcomes on the device until they are read."""

    def __init__(self, buffers: list[tuple[nn.Module, str]], trainer: Trainer) -> None:
        self._names = [(child, name) for child, name in buffers if getattr(child, name).numel()]
        self._device, self._is_shared = trainer.strategy.root_device, trainer.world_size > 1
        self._unread: list[tuple[int, Tensor]] = []
        self._left_out, self._is_left_out = torch.zeros((), device=self._device), False
        self._sizes: list[int] = []
        self._backup = torch.empty(0)

    @staticmethod
    def applies(trainer: Trainer, buffers: list[tuple[nn.Module, str]]) -> bool:
        """Not under the fp16 scaler, which sets `found_inf` itself, nor where more forward passes may follow a step."""
        return (
            trainer.lightning_module.automatic_optimization
            and getattr(trainer.precision_plugin, "scaler", None) is None
            and all(group.get("fused") for optimizer in trainer.optimizers for group in optimizer.param_groups)
            and all(getattr(child, name).is_contiguous() for child, name in buffers)
        )

    def leave_out(self, is_left_out: bool) -> None:
        """Set whether the coming updates are skipped in any case."""
        if is_left_out != self._is_left_out:
            self._left_out.fill_(is_left_out)
            self._is_left_out = is_left_out

    @torch.no_grad()
    def check(self, optimizer: Optimizer, loss: Tensor | None, norm: Tensor) -> Tensor:
        """Return whether the step is bad, its norm and its loss.

        This uses only device work and static memory, so a graph can replay it.
        """
        loss = torch.zeros((), device=self._device) if loss is None else loss.to(self._device)
        watched = [*(each for each in gradients.of(optimizer) if each.numel()), loss]
        largest = torch.nn.utils.get_total_norm(watched, math.inf).to(self._device)
        is_bad = (~largest.isfinite()).float()
        if self._is_shared:
            dist.all_reduce(is_bad, dist.ReduceOp.MAX)
        optimizer.found_inf = torch.maximum(is_bad, self._left_out)  # type: ignore[attr-defined]
        if self._names:
            self._restore_buffers(is_bad.bool())
        return torch.stack([is_bad, norm, loss])

    def record(self, step: int, outcome: Tensor) -> None:
        self._unread.append((step, outcome))

    def _buffers(self) -> list[Tensor]:
        return [getattr(child, name) for child, name in self._names]

    @torch.no_grad()
    def back_up(self) -> None:
        buffers = self._buffers()
        if buffers and self._sizes == [each.numel() for each in buffers]:  # in the memory that a graph knows
            self._backup.copy_(torch.cat([each.flatten() for each in buffers]))
        elif buffers:
            self._sizes = [each.numel() for each in buffers]
            self._backup = torch.cat([each.flatten() for each in buffers])
            self._owners = torch.repeat_interleave(torch.tensor(self._sizes)).to(self._device)

    def _restore_buffers(self, is_bad: Tensor) -> None:
        """Restore the spoiled buffers, in a few kernels however many there are."""
        buffers = self._buffers()
        if [each.numel() for each in buffers] != self._sizes:
            self.back_up()
        is_spoiled = is_bad & ~torch.stack(foreach_norm(buffers, math.inf)).isfinite()
        now = torch.cat([each.flatten() for each in buffers])
        self._backup.copy_(torch.where(is_spoiled[self._owners], self._backup, now))
        pieces = self._backup.split(self._sizes)
        foreach_copy(buffers, [piece.view_as(each) for piece, each in zip(pieces, buffers, strict=True)])

    @property
    def is_overdue(self) -> bool:
        return len(self._unread) >= MAX_UNREAD

    def read(self) -> list[tuple[int, bool, float, float]]:
        """Return each step since the last call, with its outcome. This is a host sync."""
        unread, self._unread = self._unread, []
        rows = torch.stack([outcome for _, outcome in unread]).tolist() if unread else []
        return [(step, bool(bad), norm, loss) for (step, _), (bad, norm, loss) in zip(unread, rows, strict=True)]
