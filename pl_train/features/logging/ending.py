"""Says why training has ended."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer

from pl_train.feature import Feature
from pl_train.hooks import user_callbacks


class Ending(Feature):
    """Names the limit or the callback that has ended training."""

    _reason: str | None = None

    def on_training_ending(self, trainer: Trainer) -> None:
        self._reason = _reason(trainer)

    def summary(self) -> dict[str, Any]:
        return {"ended": self._reason}

    def describe_result(self) -> dict[str, str]:
        return {"ended": self._reason} if self._reason else {}


def _reason(trainer: Trainer) -> str:
    if 0 <= trainer.max_steps <= trainer.global_step:
        return f"at trainer.max_steps, {trainer.max_steps:,}"
    if trainer.max_epochs is not None and 0 <= trainer.max_epochs <= trainer.current_epoch and trainer.is_last_batch:
        return f"at trainer.max_epochs, {trainer.max_epochs:,}"
    if not trainer.should_stop:
        return f"at trainer.max_epochs, {trainer.max_epochs:,}" if trainer.num_training_batches else "for lack of data"
    for stopper in trainer.early_stopping_callbacks:
        if message := stopper.stopping_reason_message:
            return f"by early stopping: {message.removesuffix(' Signaling Trainer to stop.')}"
    timers = user_callbacks(trainer, Timer)
    if any((left := each.time_remaining()) is not None and left <= 0 for each in timers):
        return "at trainer.max_time"
    return "early, as your code has set trainer.should_stop"
