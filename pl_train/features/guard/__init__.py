"""`guard`: How many steps with NaN or inf may be skipped in a row."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from pl_train.compat.torch import foreach_mul, foreach_norm
from pl_train.errors import ConfigError, TrainingError
from pl_train.feature import Context, Feature, Section
from pl_train.features.guard.on_device import DeviceGuard
from pl_train.hooks import SafePoint, hooks
from pl_train.runtime.checkpoint_io import entries

LARGEST_GUARDED_BUFFER = 1 << 16  # running statistics are small; masks and tables are large, and do not change
REPORTED_ONE_BY_ONE = 20


@dataclass
class Settings(Section):
    """Skip, on all ranks, a step whose loss or gradient is NaN or inf.

    Args:
        max_skipped_in_a_row: End the run after this many skipped steps in a row.
    """

    max_skipped_in_a_row: int = 10

    free_on_resume = ("*",)

    def __post_init__(self) -> None:
        if self.max_skipped_in_a_row < 1:
            raise ConfigError("guard.max_skipped_in_a_row must be at least 1.")


class Guard(Feature):
    """Skips a step whose loss or gradient is not finite, and restores the buffers that its forward pass spoiled."""

    before = {"Checkpointer": "spoiled buffers are restored before a save"}
    saves = {"guard": "The numbers of steps `skipped`, in all and `in_a_row`."}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._skipped = self._in_a_row = 0
        self._sees_gradients = not context.config.settings.zero  # ZeRO's engine calls `allows_update` instead
        self._loss: Tensor | None = None
        self._were_finite: list[bool] = []  # for each of this batch's optimizer steps
        self._buffers: list[tuple[nn.Module, str]] = []
        self._backups: list[Tensor] = []
        self._on_device: DeviceGuard | None = None
        self._captured: list[Tensor] | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._buffers = [
            (child, name)
            for child in pl_module.modules()
            for name, buffer in child.named_buffers(recurse=False)
            if not nn.parameter.is_lazy(buffer)
            and buffer.is_floating_point()
            and buffer.numel() <= LARGEST_GUARDED_BUFFER
            and buffer.isfinite().all()
        ]
        avoids_sync = any(hook(trainer) for hook in hooks(trainer, "avoids_host_sync"))
        if avoids_sync and DeviceGuard.applies(trainer, self._buffers):
            self._on_device = DeviceGuard(self._buffers, trainer)
        self._back_up()

    def on_resume(self, trainer: Trainer) -> None:
        self._back_up()

    def on_loss(self, loss: Tensor) -> None:
        loss = loss.detach() if loss.ndim == 0 else loss.detach().sum()
        self._loss = loss if self._loss is None else self._loss + loss

    def on_gradients_ready(self, trainer: Trainer, optimizer: Optimizer) -> None:
        if not self._sees_gradients:
            return
        parameters = [each for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
        gradients: list[Any] = [each.grad for each in parameters]
        if self._on_device:
            is_bad, self._loss = self._on_device.check(optimizer, gradients, self._loss), None
            if self._captured is None:
                self.count_on_device(trainer, is_bad)
            else:
                self._captured.append(is_bad)
            return
        if finite := _is_surely_finite(gradients, self._loss):
            self._loss = None
        else:
            finite = _are_finite(gradients)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        # The fp16 scaler skips an overflow itself and lowers its scale. Once that is below 1, it is not the cause.
        is_left_to_scaler = scaler is not None and not finite
        if not self.allows_update(finite or (scaler is not None and scaler.get_scale() > 1)) and not is_left_to_scaler:
            for parameter in parameters:
                parameter.grad = None  # an optimizer leaves such a parameter, and its state, alone

    def count_on_device(self, trainer: Trainer, is_bad: Tensor) -> None:
        assert self._on_device
        self._on_device.record(trainer.global_step + 1, is_bad)

    @contextmanager
    def capturing(self) -> Iterator[list[Tensor]]:
        """Yield the flags of a step that is captured, not run. Each replay must pass them to `count_on_device`."""
        self._captured = []
        try:
            yield self._captured
        finally:
            self._loss = self._captured = None

    def allows_update(self, has_finite_gradients: bool) -> bool:
        is_good = has_finite_gradients and (self._loss is None or math.isfinite(self._loss))
        self._loss = None
        is_good = not self.ranks.any(not is_good)
        self._were_finite.append(is_good)
        return is_good

    def on_safe_point(self, trainer: Trainer, point: SafePoint) -> None:
        if self._on_device and (point.ends_epoch or self._on_device.is_overdue):
            self._read_device_flags()
        were_finite, self._were_finite = self._were_finite, []
        if not all(were_finite):
            for (child, name), backup in zip(self._buffers, self._backups, strict=True):
                if not getattr(child, name).isfinite().all():  # the forward pass has spoiled BatchNorm's statistics
                    setattr(child, name, backup)
            self._count_skip(trainer.global_step)
        elif were_finite:
            self._in_a_row = 0
        if were_finite and self._buffers:
            self._back_up()

    @torch.no_grad()
    def _back_up(self) -> None:
        if self._on_device:
            self._on_device.back_up()
        elif self._buffers:  # copies them all in one call
            self._backups = list(foreach_mul([getattr(child, name) for child, name in self._buffers], 1))

    def _read_device_flags(self) -> None:
        for step, was_skipped in self._on_device.read() if self._on_device else ():
            if was_skipped:
                self._count_skip(step)
            else:
                self._in_a_row = 0

    def _count_skip(self, step: int) -> None:
        self._skipped += 1
        self._in_a_row += 1
        if self._in_a_row >= self.settings.max_skipped_in_a_row:
            raise TrainingError(
                f"The loss or a gradient was not finite in {self._in_a_row} steps in a row, up to step {step}. "
                "They were skipped, and the last good checkpoint is intact.\n"
                "Look at the data and the learning rate; trainer.detect_anomaly finds the operation, and "
                "guard.max_skipped_in_a_row sets this limit."
            )
        if self._skipped <= REPORTED_ONE_BY_ONE or self._skipped % 100 == 0:
            print(f"Skipped step {step}: its loss or a gradient is not finite ({self._skipped} so far).")

    def extra_metrics(self, trainer: Trainer) -> dict[str, float]:
        self._read_device_flags()
        skipped = self._skipped + (not all(self._were_finite))
        return {"skipped_steps": skipped} if skipped else {}

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        self._read_device_flags()
        return {"guard": {"skipped": self._skipped, "in_a_row": self._in_a_row}}

    def on_checkpoint_read(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        if saved := entries(checkpoint).get("guard"):
            self._skipped, self._in_a_row = saved["skipped"], saved["in_a_row"]

    def summary(self) -> dict[str, Any]:
        return {"skipped_steps": self._skipped}

    def describe_result(self) -> dict[str, str]:
        return {"skipped": f"{self._skipped} steps whose loss or gradient was not finite"} if self._skipped else {}


def _is_surely_finite(gradients: list[Tensor], loss: Tensor | None) -> bool:
    """Check the usual case with one host sync. False only means that `_are_finite` must decide."""
    if loss is None or not gradients or any(each.is_sparse or type(each) is not Tensor for each in gradients):
        return False
    if loss.is_cpu:
        return math.isfinite(sum(map(Tensor.item, foreach_norm(gradients)), loss.item()))
    return math.isfinite(torch.nn.utils.get_total_norm(gradients).to(loss.device) + loss)


def _are_finite(gradients: list[Tensor]) -> bool:
    dense = [each.coalesce().values() if each.is_sparse else each for each in gradients if each.numel()]
    # The 2-norm is the fast one, but it can overflow where no element has.
    return not dense or any(math.isfinite(torch.nn.utils.get_total_norm(dense, order)) for order in (2, math.inf))
