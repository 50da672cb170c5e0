"""`guard`: Skip steps with NaN, inf or a spike, or by their numbers."""

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from pl_train.compat.loop_state import current_step
from pl_train.compat.optimizers import unscales_itself
from pl_train.errors import ConfigError
from pl_train.feature import Config, Context, Feature, Section, Start
from pl_train.features.guard import gradients
from pl_train.features.guard.buffers import Backups, Snapshot
from pl_train.features.guard.on_device import DeviceGuard
from pl_train.features.guard.tally import Step, Tally, Update, Verdict
from pl_train.hooks import SafePoint, hooks, user_hook
from pl_train.runtime.checkpoint_io import entries, own_setting, peek, step_of

MAY_EDIT_GRADIENTS = ("on_before_optimizer_step", "configure_gradient_clipping", "clip_gradients")


@dataclass
class Settings(Section):
    """Skip, on all ranks, a step whose loss or gradient is NaN or inf, and others if asked to.

    Args:
        max_skipped_in_a_row: End the run after this many skipped steps in a row.
        skip_spikes: Also skip a step whose gradient norm is over 10 times the upper quartile of the last 100.
        skip_steps: A list of `[first, stop]`: the steps from first up to, not including, stop run and update nothing.
    """

    max_skipped_in_a_row: int = 10
    skip_spikes: bool = False
    skip_steps: list[tuple[int, int]] = field(default_factory=list)

    free_on_resume, in_dry_run = ("*",), {"skip_steps": []}

    def __post_init__(self) -> None:
        if self.max_skipped_in_a_row < 1:
            raise ConfigError("guard.max_skipped_in_a_row must be at least 1.")
        for first, stop in self.skip_steps:
            if not 0 <= first < stop:
                raise ConfigError(
                    f"guard.skip_steps has [{first}, {stop}], but takes [first, stop] with 0 <= first < stop. "
                    "Step 7 alone is [[7, 8]]."
                )

    def leaves_out(self, step: int) -> bool:
        return any(first <= step < stop for first, stop in self.skip_steps)

    def check_start(self, config: Config, command: str, start: Start) -> None:
        if command != "fit" or not (self.skip_steps and start.ckpt_path):
            return
        checkpoint = peek(start.ckpt_path, config.settings.trusted)
        before = sorted((own_setting(checkpoint, "guard") or {}).get("skip_steps", ()))
        for step, stop in sorted(self.skip_steps):
            for first, end in before:
                step = end if first <= step < end else step
            if step < min(stop, step_of(checkpoint)):
                problem = (
                    f"guard.skip_steps has step {step:,}, which has been trained already. To go on without it, "
                    f"add `--ckpt_path step:{step}` and set a new run.dir."
                )
                if start.is_finished:
                    raise ConfigError(problem)
                start.messages.append(problem)
                return


class Guard(Feature):
    """Measures each update's gradient norm, drops the gradients of a step that is skipped, and restores its buffers."""

    before = {"Checkpointer": "spoiled buffers are restored before a save"}
    saves = {
        "guard": "The numbers of steps `skipped`, in all and `in_a_row`, and of `spikes`; each optimizer's latest "
        "`norms`; the `recent` steps; the `first_skipped` step and the `largest_spike`."
    }

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.tally = Tally(self.settings.max_skipped_in_a_row, context.first_step, self._how_to_explain)
        self.norm: Tensor | float = 0.0  # of the update that is under way, before clipping
        self._sees_gradients = not context.config.settings.zero  # ZeRO's engine calls `allows_update` instead
        self._is_training = self._may_be_edited = False  # a tuner's steps come before the run's
        self._loss: Tensor | None = None
        self._step, self._updates = 0, list[Update]()  # of this batch
        self._after_backward: dict[Optimizer, Tensor | float] = {}
        self._backups, self._snapshot = Backups(), Snapshot()
        self._on_device: DeviceGuard | None = None
        self._captured: list[Tensor] | None = None
        self._logs_norm = True

    def _how_to_explain(self, step: int) -> str:
        context = self.context
        return f"{context.command_for('explain')} --step {step}" if context.command_line else f"run.explain({step})"

    def describe(self) -> dict[str, str]:
        spans = [f"{first:,}" + f" to {stop - 1:,}" * (stop - first > 1) for first, stop in self.settings.skip_steps]
        parts = ["skips spikes"] * self.settings.skip_spikes + [f"leaves out step {', '.join(spans)}"] * bool(spans)
        return {"guard": "; ".join(parts)} if parts else {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_manual = not pl_module.automatic_optimization
        self._is_training, self._updates = True, []
        self._may_be_edited = is_manual or bool(user_hook(trainer, *MAY_EDIT_GRADIENTS))
        self._backups.find_in(pl_module)
        avoids_sync = any(hook(trainer) for hook in hooks(trainer, "avoids_host_sync"))
        if avoids_sync and not self.settings.skip_spikes and DeviceGuard.applies(trainer, self._backups.places):
            self._on_device = DeviceGuard(self._backups.places, trainer)
        if is_manual:
            self.on_after_backward = self._measure_all  # type: ignore[method-assign]
        if self.settings.skip_spikes or self.settings.skip_steps:
            self.on_train_batch_start = self._before_batch  # type: ignore[assignment, method-assign]
            self.on_train_batch_end = self._after_batch  # type: ignore[assignment, method-assign]
        self._back_up()

    def on_resume(self, trainer: Trainer) -> None:
        self._back_up()

    def _before_batch(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        is_left_out = self.settings.leaves_out(step := current_step(trainer))
        if self._on_device:
            self._on_device.leave_out(is_left_out)
        if is_left_out or self.settings.skip_spikes:
            self._snapshot.take(pl_module, step)

    def changes_nothing(self, trainer: Trainer) -> bool:
        """Whether the batch that has just run belongs to a step that is left out, or skipped as a spike."""
        is_spike = any(each.verdict == "spike" for each in self._updates)
        return is_spike or self.settings.leaves_out(current_step(trainer))

    def _after_batch(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self.changes_nothing(trainer):
            if not pl_module.automatic_optimization:  # it may be accumulating them for a later step
                for optimizer in trainer.optimizers:
                    gradients.drop(optimizer)
            self._snapshot.restore()
            self._back_up()

    def on_loss(self, loss: Tensor) -> None:
        loss = loss.detach() if loss.ndim == 0 else loss.detach().sum()
        self._loss = loss if self._loss is None else self._loss + loss

    def _measure_all(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """In manual optimization the module may clip in any way before it steps."""
        self._after_backward = {each: gradients.norm(trainer, each, is_scaled=True) for each in trainer.optimizers}

    def before_clipping(self, trainer: Trainer, optimizer: Optimizer) -> None:
        if self._sees_gradients:
            if (norm := self._after_backward.pop(optimizer, None)) is None:
                norm = gradients.norm(trainer, optimizer, unscales_itself(optimizer), as_tensor=bool(self._on_device))
            self.norm = norm

    def on_gradients_ready(self, trainer: Trainer, optimizer: Optimizer) -> None:
        if not self._sees_gradients:
            return
        if self._on_device:
            assert isinstance(self.norm, Tensor)
            outcome, self._loss = self._on_device.check(optimizer, self._loss, self.norm), None
            self.count_on_device(trainer, outcome) if self._captured is None else self._captured.append(outcome)
            return
        is_edited = self._may_be_edited or not self._is_training
        edited = gradients.norm(trainer, optimizer, is_scaled=False) if is_edited else self.norm
        norm, edited, loss = gradients.read(self.norm, edited, 0.0 if self._loss is None else self._loss)
        is_finite = math.isfinite(edited) or gradients.are_finite(optimizer)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        # The fp16 scaler skips an overflow itself and lowers its scale. Once that is below 1, it is not the cause.
        is_good = is_finite or (scaler is not None and scaler.get_scale() > 1)
        allowed = self._decide(trainer, optimizer, is_good, norm if is_finite else math.nan, loss)
        if not allowed and (scaler is None or is_finite):
            if scaler is not None and unscales_itself(optimizer) and gradients.of(optimizer):
                scaler.unscale_(optimizer)  # it must have seen some gradients
            gradients.drop(optimizer)

    def allows_update(self, trainer: Trainer, has_finite_gradients: bool, norm: float) -> bool:
        loss = 0.0 if self._loss is None else float(self._loss)
        return self._decide(trainer, trainer.optimizers[0], has_finite_gradients, norm, loss)

    def _decide(self, trainer: Trainer, optimizer: Optimizer, is_finite: bool, norm: float, loss: float) -> bool:
        self._loss, self._step, is_bad = None, current_step(trainer), not (is_finite and math.isfinite(loss))
        if self.ranks.size > 1:  # as integers, the bits of positive floats keep their order, and NaN is the highest
            is_bad, bits = self.ranks.all_reduce_max(is_bad, *struct.unpack("q", struct.pack("d", abs(norm))))  # type: ignore[assignment]
            (norm,) = struct.unpack("d", struct.pack("q", bits))
        if not self._is_training:
            return not is_bad
        optimizers = trainer.optimizers
        index = optimizers.index(optimizer) if optimizer in optimizers else 0
        self._updates.append(update := self._judge(self._step, index, is_bad, norm, loss))
        return update.verdict == "made"

    def _judge(self, step: int, optimizer: int, is_bad: bool, norm: float, loss: float) -> Update:
        verdict: Verdict = "not finite" if is_bad else "made"
        if self.settings.skip_steps and self.settings.leaves_out(step):
            verdict = "left out"
        elif self.settings.skip_spikes and not is_bad and self.tally.is_spike(optimizer, norm):
            verdict = "spike"
        return Update(optimizer, norm, loss, verdict)

    def count_on_device(self, trainer: Trainer, outcome: Tensor) -> None:
        assert self._on_device
        self._step = current_step(trainer)
        self._on_device.record(self._step, outcome)

    @contextmanager
    def capturing(self) -> Iterator[list[Tensor]]:
        """Yield the outcomes of a step that is captured, not run. Each replay must pass them to `count_on_device`."""
        self._captured = []
        try:
            yield self._captured
        finally:
            self._loss = self._captured = None

    def on_safe_point(self, trainer: Trainer, point: SafePoint) -> None:
        if self._on_device and (point.ends_epoch or self._on_device.is_overdue):
            self.catch_up()
        self._after_backward = {}
        if updates := self._updates:
            self._updates = []
            if any(each.verdict != "made" for each in updates):
                self._backups.name_lost()
                if self._backups.places:
                    self._backups.restore_spoiled()
            if self._backups.places:
                self._back_up()
            self.tally.count(self._step, updates)

    def _back_up(self) -> None:
        (self._on_device or self._backups).back_up()

    def catch_up(self) -> Tally:
        """Count the steps whose outcome is still on the device. This is a host sync."""
        for step, is_bad, norm, loss in self._on_device.read() if self._on_device else ():
            self.tally.count(step, [self._judge(step, 0, is_bad, norm, loss)])
        return self.tally

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._logs_norm = True

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._logs_norm = False  # the epoch's row is of no single step

    def extra_metrics(self, trainer: Trainer) -> dict[str, float]:
        tally = self.catch_up()
        latest = Step.of(self._step, self._updates) if self._updates else tally.recent[-1] if tally.recent else None
        skipped = tally.skipped + bool(self._updates and latest and latest.is_skipped)
        metrics: dict[str, float] = {"skipped_steps": skipped} if skipped else {}
        is_due = self._logs_norm and latest and latest.number == current_step(trainer)
        if latest and is_due and not gradients.is_logged_by_module(trainer):
            metrics["grad_norm"] = latest.norm
        return metrics

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        return {"guard": self.catch_up().state()}

    def on_checkpoint_read(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit" and (saved := entries(checkpoint).get("guard")):
            self.tally.restore(saved, is_own=bool(self.context.saved_by_this_run))

    def summary(self) -> dict[str, Any]:
        tally = self.tally
        return {
            "skipped_steps": tally.skipped,
            "first_skipped_step": tally.first_skipped,
            "largest_spike": tally.largest_spike,
        }

    def describe_result(self) -> dict[str, str]:
        why = "whose loss or gradient was not finite" + ", or spiked" * self.settings.skip_spikes
        return {"skipped": f"{self.tally.skipped} steps {why}"} if self.tally.skipped else {}
