"""Skips a step whose loss or gradient is not finite."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from pl_train.checkpoint.storage import KEY, ours
from pl_train.distributed.team import Team
from pl_train.errors import ConfigError, TrainingError
from pl_train.internals.hooks import Hooks, Rest
from pl_train.speed.verdicts import DeviceVerdicts

LARGEST_GUARDED_BUFFER = 1 << 16  # running statistics are small; masks and tables are large, and do not change
REPORTED_ONE_BY_ONE = 20


@dataclass
class GuardSettings:
    """A step whose loss or gradient is not finite is skipped on all ranks.

    Args:
        max_skipped_in_a_row: This many skipped steps in a row end the run.
    """

    max_skipped_in_a_row: int = 10

    def __post_init__(self) -> None:
        if self.max_skipped_in_a_row < 1:
            raise ConfigError("guard.max_skipped_in_a_row must be at least 1.")


class Guard(Hooks):
    def __init__(self, settings: GuardSettings, team: Team) -> None:
        self.settings, self.team = settings, team
        self.skipped = self._in_a_row = 0
        self._loss: Tensor | None = None
        self._verdicts: list[bool] = []  # of this batch's optimizer steps
        self._buffers: list[tuple[nn.Module, str]] = []
        self._backups: list[Tensor] = []
        self.may_defer = False  # `speed` sets it, where reading a verdict would make the host wait
        self._deferred: DeviceVerdicts | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if hasattr(trainer.precision_plugin, "allow_step"):  # ZeRO, whose gradients only its engine sees
            trainer.precision_plugin.allow_step = self._allows
        self._buffers = [
            (child, name)
            for child in pl_module.modules()
            for name, buffer in child.named_buffers(recurse=False)
            if not nn.parameter.is_lazy(buffer)
            and buffer.is_floating_point()
            and buffer.numel() <= LARGEST_GUARDED_BUFFER
            and buffer.isfinite().all()
        ]
        if self.may_defer and DeviceVerdicts.suit(trainer, self._buffers):
            self._deferred = DeviceVerdicts(self._buffers, trainer)
        self._back_up()

    def on_reentry(self, trainer: Trainer) -> None:
        self._back_up()

    def on_loss(self, loss: Tensor) -> None:
        loss = loss.detach() if loss.ndim == 0 else loss.detach().sum()
        self._loss = loss if self._loss is None else self._loss + loss

    def on_gradients_ready(self, trainer: Trainer, optimizer: Optimizer) -> None:
        if hasattr(trainer.precision_plugin, "allow_step"):
            return
        parameters = [each for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
        gradients: list[Any] = [each.grad for each in parameters]
        if self._deferred:
            self.note_verdict(trainer, self._deferred.judge(optimizer, gradients, self._loss))
            self._loss = None
            return
        if finite := _is_plainly_finite(gradients, self._loss):
            self._loss = None
        else:
            finite = _are_finite(gradients)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        # The fp16 scaler skips an overflow itself and lowers its scale. Once that is below 1, it is not the cause.
        is_left_to_scaler = scaler is not None and not finite
        if not self._allows(finite or (scaler is not None and scaler.get_scale() > 1)) and not is_left_to_scaler:
            for parameter in parameters:
                parameter.grad = None  # an optimizer leaves such a parameter, and its state, alone

    def note_verdict(self, trainer: Trainer, is_bad: Tensor) -> None:
        assert self._deferred
        self._deferred.note(trainer.global_step + 1, is_bad)

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """For a step that is not really taken, and may be broken off."""
        try:
            yield
        finally:
            self._loss = None

    def _allows(self, has_finite_gradients: bool) -> bool:
        is_good = has_finite_gradients and (self._loss is None or math.isfinite(self._loss))
        self._loss = None
        is_good = not self.team.largest(not is_good)[0]
        self._verdicts.append(is_good)
        return is_good

    def on_rest(self, trainer: Trainer, rest: Rest) -> None:
        if self._deferred and (rest.ends_epoch or self._deferred.is_overdue):
            self._catch_up()
        verdicts, self._verdicts = self._verdicts, []
        if not all(verdicts):
            for (child, name), backup in zip(self._buffers, self._backups, strict=True):
                if not getattr(child, name).isfinite().all():  # the forward pass has spoiled BatchNorm's statistics
                    setattr(child, name, backup)
            self._count_skip(trainer.global_step)
        elif verdicts:
            self._in_a_row = 0
        if verdicts and self._buffers:
            self._back_up()

    @torch.no_grad()
    def _back_up(self) -> None:
        if self._deferred:
            self._deferred.back_up()
        elif self._buffers:  # copies them all in one call
            self._backups = list(torch._foreach_mul([getattr(child, name) for child, name in self._buffers], 1))

    def _catch_up(self) -> None:
        for step, was_skipped in self._deferred.read() if self._deferred else ():
            if was_skipped:
                self._count_skip(step)
            else:
                self._in_a_row = 0

    def _count_skip(self, step: int) -> None:
        self.skipped += 1
        self._in_a_row += 1
        if self._in_a_row >= self.settings.max_skipped_in_a_row:
            raise TrainingError(
                f"The loss or a gradient was not finite in {self._in_a_row} steps in a row, up to step {step}. "
                "They were skipped, and the last good checkpoint is intact.\n"
                "Look at the data and the learning rate; trainer.detect_anomaly finds the operation, and "
                "guard.max_skipped_in_a_row sets this limit."
            )
        if self.skipped <= REPORTED_ONE_BY_ONE or self.skipped % 100 == 0:
            print(f"Skipped step {step}: its loss or a gradient is not finite ({self.skipped} so far).")

    def extra_metrics(self, trainer: Trainer) -> dict[str, float]:
        self._catch_up()
        skipped = self.skipped + (not all(self._verdicts))
        return {"skipped_steps": skipped} if skipped else {}

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._catch_up()
        checkpoint.setdefault(KEY, {})["guard"] = {"skipped": self.skipped, "in_a_row": self._in_a_row}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if saved := ours(checkpoint).get("guard"):
            self.skipped, self._in_a_row = saved["skipped"], saved["in_a_row"]


def _is_plainly_finite(gradients: list[Tensor], loss: Tensor | None) -> bool:
    """The usual case, with one wait for the device. False only means that it takes a closer look."""
    if loss is None or not gradients or any(each.is_sparse or type(each) is not Tensor for each in gradients):
        return False
    if loss.is_cpu:
        return math.isfinite(sum(map(Tensor.item, torch._foreach_norm(gradients)), loss.item()))
    return math.isfinite(torch.nn.utils.get_total_norm(gradients).to(loss.device) + loss)


def _are_finite(gradients: list[Tensor]) -> bool:
    dense = [each.coalesce().values() if each.is_sparse else each for each in gradients if each.numel()]
    # The 2-norm is the fast one, but it can overflow where no element has.
    return not dense or any(math.isfinite(torch.nn.utils.get_total_norm(dense, order)) for order in (2, math.inf))
