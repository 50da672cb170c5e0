"""A resume checks itself: the steps that it repeats after a kill must give what they gave before."""

import zlib
from collections import deque
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from pl_train.compat.loop_state import current_step
from pl_train.errors import Stopped
from pl_train.feature import Context, Feature
from pl_train.features.resume.step_record import LOSS, Entry, StepRecord, is_measurement
from pl_train.hooks import hooks
from pl_train.runtime import devices, files
from pl_train.runtime.checkpoint_io import entries
from pl_train.runtime.console import print_block

MAX_UNREAD = 1000  # batches whose losses wait on a GPU, if no row is logged that they could be read with


class Reproduction(Feature):
    """Records each batch's loss and the logged values after a save, and compares a resume's with them.

    Only the first rank does, as a difference on another reaches its loss through the next step's gradients.
    """

    before = {"RunRecord": "it writes the verdict to summary.json when the run is stopped"}
    saves = {"repeated": "The verdict on the steps that a resume has repeated, as in summary.json."}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._record = StepRecord(context.start.run_dir.unsaved_steps)
        self._verdict: dict[str, Any] | None = context.saved_by_this_run.get("repeated")
        self._repeat: _Repeat | None = None
        self._header: dict[str, Any] | None = None  # of a record that is due to begin
        self._recorded_until = -1  # a batch. What is repeated is not written again, so a second kill keeps the original
        self._is_on = self._is_manual = self._is_on_gpu = False
        self._step = 0
        self._losses: list[Tensor] = []  # of this batch, in manual optimization
        self._unread: list[tuple[int, int, int, list[Tensor]]] = []  # batch, step, accumulation and losses

    def is_enabled(self) -> bool:
        return self.ranks.rank == 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_manual, self._is_on_gpu = not pl_module.automatic_optimization, is_on_gpu(trainer)
        self.context.cleanup.callback(self._record.close)
        if not self.context.saved_by_this_run.get("position") or self.context.start.aside:
            files.remove(self.context.start.run_dir.unsaved_steps)

    def on_resume(self, trainer: Trainer) -> None:
        if not self.context.saved_by_this_run:
            return
        now = self._follow(trainer, self.context.saved["position"], self.context.start.changes)
        was, recorded = self._record.read(now["after"])
        if not any(each.name == LOSS for each in recorded):
            return
        repeat = self._repeat = _Repeat(recorded, _why_it_may_differ(trainer))
        if changed := [name for name in now if was.get(name) != now[name]]:
            self._conclude(*repeat.not_compared(f"{changed[0]} has changed"))
        elif not any(each.value for each in recorded if each.name == LOSS):
            self._conclude(*repeat.not_compared("they have no loss"))
        else:
            self._recorded_until = recorded[-1].batch

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        if position := entries(checkpoint).get("position"):
            self._read_losses()
            self._follow(trainer, position, {})
        return {"repeated": self._verdict} if self._verdict else {}

    def _follow(self, trainer: Trainer, position: str, changes: dict[str, Any]) -> dict[str, Any]:
        """Begin a new record with the next value."""
        device, guard = trainer.strategy.root_device, self.context.config.settings.guard
        self._is_on = True
        self._header = {
            "after": [trainer.global_step, trainer.fit_loop.total_batch_idx, position],
            "the config": zlib.crc32(repr(changes).encode()),
            "the number of ranks": self.ranks.size,
            "the device": devices.name_of(device),
            "the number of CPU threads": None if self._is_on_gpu else torch.get_num_threads(),
            "the strategy": type(trainer.strategy).__name__,
            "the run's length": [trainer.max_epochs, trainer.max_steps],  # which a schedule may depend on
            "torch's version": str(torch.__version__),
            "guard.skip_spikes": guard.skip_spikes or None,
            "guard.skip_steps": list(map(list, guard.skip_steps)) or None,
        }
        return self._header

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._step, self._losses = current_step(trainer), []

    def on_loss(self, loss: Tensor) -> None:
        if self._is_manual:
            self._losses.append(loss.detach().sum())

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        if not self._is_on:
            return
        # The outputs serve where `on_loss` cannot: a CUDA graph's replay does not call it.
        losses = self._losses[:]
        if not losses and isinstance(outputs, dict) and isinstance(loss := outputs.get("loss"), Tensor):
            losses.append(loss.detach().sum() if loss.ndim or loss.requires_grad else loss)
        self._unread.append((trainer.fit_loop.total_batch_idx, self._step, trainer.accumulate_grad_batches, losses))
        if not self._is_on_gpu or len(self._unread) >= MAX_UNREAD:
            self._read_losses()

    def _read_losses(self) -> None:
        unread, self._unread = self._unread, []
        if self._is_on_gpu and (tensors := [loss for *_, losses in unread for loss in losses]):
            copies = iter(torch.stack([each.to(tensors[0].device) for each in tensors]).cpu())
            unread = [(*place, [next(copies) for _ in losses]) for *place, losses in unread]  # type: ignore[misc]
        for batch, step, accumulation, losses in unread:
            self._take(batch, step, LOSS, ", ".join([repr(loss.item() * accumulation) for loss in losses]))

    def on_row(self, trainer: Trainer, metrics: dict[str, Any]) -> None:
        if not self._is_on:
            return
        self._read_losses()
        batch, step = trainer.fit_loop.total_batch_idx, self._step
        for name, value in metrics.items():
            is_number = isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)
            if is_number and name != LOSS and not is_measurement(name):
                self._take(batch, step, name, repr(float(value)))

    def _take(self, batch: int, step: int, name: str, value: str) -> None:
        if self._header:
            self._record.begin(self._header, self._repeat.left() if self._repeat else [])
            self._header, self._recorded_until = None, self._recorded_until if self._repeat else -1
        if self._repeat and (verdict := self._repeat.compare(Entry(batch, step, name, value))):
            self._conclude(*verdict)
            if verdict[0] != "reproduced":
                self._record.close()  # what follows is no continuation of what it holds
        if batch > self._recorded_until:
            self._record.add(batch, step, name, value)

    def _conclude(self, verdict: str, steps: list[int], message: str) -> None:
        self._repeat = None
        print_block({"repeated": message})
        # Once a run has left the uninterrupted one's path, later resumes do not bring it back.
        if not self._verdict or self._verdict["verdict"] != "differs":
            self._verdict = {"verdict": verdict, "steps": steps, "message": message.replace("\n", " ")}

    def on_training_ending(self, trainer: Trainer) -> None:
        self._read_losses()
        self._is_on = False
        if self._repeat and self._repeat.steps:
            self._conclude(*self._repeat.so_far())

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, Stopped):
            self.on_training_ending(trainer)

    def summary(self) -> dict[str, Any]:
        return {"repeated": self._verdict}

    def finish(self, trainer: Trainer, result: Any) -> Any:
        self._record.close()
        files.remove(self.context.start.run_dir.unsaved_steps)
        return result


Verdict = tuple[str, list[int], str]  # its word in summary.json, the first and the last step, and the message


class _Repeat:
    """Compares values, as they come, with the recorded ones. The loss decides, as a logged value may be a clock's."""

    def __init__(self, recorded: list[Entry], excuse: str | None) -> None:
        self._expected: dict[tuple[int, str], deque[Entry]] = {}
        for each in recorded:
            self._expected.setdefault((each.batch, each.name), deque()).append(each)
        steps = [each.step for each in recorded if each.name == LOSS]
        self._all_steps, self._last_batch, self._excuse = [steps[0], steps[-1]], recorded[-1].batch, excuse
        self.steps: list[int] = []  # the first and the last whose loss has been compared
        self._logged_difference = ""

    def left(self) -> list[Entry]:
        return sorted((each for queue in self._expected.values() for each in queue), key=lambda each: each.batch)

    def compare(self, now: Entry) -> Verdict | None:
        """Return the verdict, once there is one."""
        if queue := self._expected.get((now.batch, now.name)):
            was = queue.popleft()
            if not queue:
                del self._expected[now.batch, now.name]
            if now.name == LOSS:
                self.steps = [(self.steps or [now.step])[0], now.step]
            if now.value != was.value:
                if self._excuse:
                    return self.not_compared(self._excuse)
                values = f"is {now.value or 'absent'}, and was {was.value or 'absent'}"
                if now.name == LOSS:
                    message = f"step {now.step:,} is the first that differs: its loss {values}.\n"
                    advice = "This resume is not bit-exact. `pl-train check` looks for the cause."
                    return "differs", self.steps, message + advice
                self._logged_difference = self._logged_difference or f"at step {now.step:,} {now.name} {values}"
        return self.so_far() if not self._expected or now.batch > self._last_batch else None

    def so_far(self) -> Verdict:
        if not self.steps:
            return self.not_compared("the batches are counted differently")
        if not self._logged_difference:
            return "reproduced", self.steps, f"{_span(self.steps)} reproduced exactly"
        message = f"the loss of {_span(self.steps)} reproduced, but {self._logged_difference}.\n"
        return (
            "logs differ",
            self.steps,
            f"{message}Unless that measures time or memory, this resume may not be bit-exact.",
        )

    def not_compared(self, reason: str) -> Verdict:
        return "not compared", self._all_steps, f"{_span(self._all_steps)} cannot be compared, because {reason}"


def _span(steps: list[int]) -> str:
    return f"step {steps[0]:,}" if steps[0] == steps[1] else f"steps {steps[0]:,} to {steps[1]:,}"


def is_on_gpu(trainer: Trainer) -> bool:
    return trainer.strategy.root_device.type != "cpu"


def nondeterminism(trainer: Trainer) -> str | None:
    """Why the same step may give another result in another process."""
    if is_on_gpu(trainer):
        if not torch.are_deterministic_algorithms_enabled() or torch.is_deterministic_algorithms_warn_only_enabled():
            return "GPU kernels are not deterministic unless trainer.deterministic is true"
        if torch.backends.cudnn.benchmark:
            return "with trainer.benchmark, cuDNN may choose other kernels in each process"
    return None


def _why_it_may_differ(trainer: Trainer) -> str | None:
    """A reason why a difference would be no sign of lost state."""
    reasons = (hook(trainer) for hook in hooks(trainer, "why_inexact"))
    return nondeterminism(trainer) or next(filter(None, reasons), None)
