"""How many optimizer steps a run takes."""

import math

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler


def accumulation_scheduler(trainer: Trainer) -> GradientAccumulationScheduler | None:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return next((each for each in callbacks if isinstance(each, GradientAccumulationScheduler)), None)


def accumulation_in(trainer: Trainer, epoch: int) -> int:
    scheduler = accumulation_scheduler(trainer)
    return scheduler.get_accumulate_grad_batches(epoch) if scheduler else trainer.accumulate_grad_batches


def planned_steps(trainer: Trainer) -> int | None:
    """Lightning's estimate, which does not know of a GradientAccumulationScheduler. None if there is no limit."""
    steps, epochs = trainer.estimated_stepping_batches, trainer.max_epochs or -1
    if accumulation_scheduler(trainer) and epochs > 0 and trainer.num_training_batches < math.inf:
        steps = sum(math.ceil(trainer.num_training_batches / accumulation_in(trainer, each)) for each in range(epochs))
        steps = min(steps, trainer.max_steps) if trainer.max_steps >= 0 else steps
    return int(steps) if 0 <= steps < math.inf else None


def planned_epochs(trainer: Trainer) -> int | None:
    steps = planned_steps(trainer)
    if trainer.max_steps < 0 or steps is None or not 0 < trainer.num_training_batches < math.inf:
        return trainer.max_epochs if trainer.max_epochs and trainer.max_epochs > 0 else None
    return math.ceil(steps / math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches))


def fraction_done(trainer: Trainer, steps: int, batches: int) -> float:
    """How far the run is, by its nearest limit, after that many optimizer steps and batches."""
    by_steps = steps / trainer.max_steps if trainer.max_steps > 0 else 0.0
    epochs = trainer.max_epochs or -1
    return max(by_steps, batches / (epochs * trainer.num_training_batches) if epochs > 0 else 0.0)
