"""Learning-rate schedules that step with the optimizer and find the run's length themselves."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from pl_train.errors import ConfigError

_trainer: ContextVar[Trainer | None] = ContextVar("trainer", default=None)


@contextmanager
def scheduling_for(trainer: Trainer) -> Iterator[None]:
    """Have schedules that are made in this block take their length from `trainer`."""
    token = _trainer.set(trainer)
    try:
        yield
    finally:
        _trainer.reset(token)


def _run_length() -> int:
    trainer = _trainer.get()
    steps = trainer.estimated_stepping_batches if trainer else -1
    if not 0 <= steps < math.inf:
        raise ConfigError("The schedule cannot tell how long the run is. Set trainer.max_steps, or its total_steps.")
    return int(steps)


class Warmup(LRScheduler):
    """A linear rise to each group's learning rate, followed by a subclass's decay."""

    def __init__(self, optimizer: Optimizer, warmup_steps: int, min_lr: float, total_steps: int | None) -> None:
        peak = max(float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups)
        if warmup_steps < 0:
            raise ConfigError(f"warmup_steps cannot be negative, and is {warmup_steps}.")
        if not 0 <= min_lr <= peak:
            raise ConfigError(f"min_lr is {min_lr}, but must be between 0 and the learning rate, {peak}.")
        self.warmup_steps = warmup_steps
        self.total_steps = _run_length() if total_steps is None else total_steps
        # A fraction of the peak rather than a rate, so that groups keep their ratios to the end.
        self.floor = min_lr / peak if peak else 0.0
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        step = self.last_epoch
        factor = (step + 1) / self.warmup_steps if step < self.warmup_steps else self._decay(step)
        return [base * factor for base in self.base_lrs]

    def _decay(self, step: int) -> float:
        progress = min(1.0, (step - self.warmup_steps) / max(1, self.total_steps - self.warmup_steps))
        return self.floor + (1 - self.floor) * self._shape(progress)

    def _shape(self, progress: float) -> float:
        return 1 - progress


class WarmupLinear(Warmup):
    """Linear warm-up, then a straight line down to `min_lr` at the end of the run.

    Args:
        warmup_steps: Optimizer steps until the full learning rate.
        min_lr: Where the optimizer's rate ends. Groups with other rates keep their ratio to it.
        total_steps: The schedule's length. By default, the run's.
    """

    def __init__(
        self, optimizer: Optimizer, warmup_steps: int = 0, min_lr: float = 0.0, total_steps: int | None = None
    ) -> None:
        super().__init__(optimizer, warmup_steps, min_lr, total_steps)


class WarmupCosine(WarmupLinear):
    """Linear warm-up, then half a cosine down to `min_lr` at the end of the run."""

    def _shape(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


class WarmupStep(Warmup):
    """Linear warm-up, then the rate is multiplied by `gamma` at each milestone.

    Args:
        warmup_steps: Optimizer steps until the full learning rate.
        milestones: Optimizer steps, or fractions of the run's length when below 1.
        gamma: The factor at each milestone.
        min_lr: The optimizer's rate falls no lower. Groups with other rates keep their ratio to it.
        total_steps: The length that fractions refer to. By default, the run's.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_steps: int = 0,
        milestones: Sequence[float] = (0.5, 0.75),
        gamma: float = 0.1,
        min_lr: float = 0.0,
        total_steps: int | None = None,
    ) -> None:
        if total_steps is None:
            total_steps = _run_length() if any(at < 1 for at in milestones) else 0
        self.milestones = [round(at * total_steps if at < 1 else at) for at in milestones]
        self.gamma = gamma
        super().__init__(optimizer, warmup_steps, min_lr, total_steps)

    def _decay(self, step: int) -> float:
        return max(self.floor, self.gamma ** sum(step >= at for at in self.milestones))
