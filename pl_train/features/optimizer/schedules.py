"""Learning-rate schedules that step with the optimizer and find the run's length themselves."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, SequentialLR

from pl_train.compat.torch import inner_schedulers, last_rates, milestones_of
from pl_train.errors import ConfigError
from pl_train.runtime.run_length import planned_steps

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
    if (steps := planned_steps(trainer) if trainer else None) is None:
        raise ConfigError("The schedule cannot tell how long the run is. Set trainer.max_steps, or its total_steps.")
    return steps


def follows_run(scheduler: Any) -> bool:
    """Whether it is, or holds, one of our schedules that has taken the run's length."""
    if isinstance(scheduler, Warmup):
        return scheduler.follows_run
    return any(map(follows_run, inner_schedulers(scheduler)))


def end_schedules_at(scheduler: Any, total_steps: int) -> None:
    """Correct the length of our schedules in `scheduler`. One in a SequentialLR counts from its milestone."""
    if isinstance(scheduler, Warmup):
        scheduler.end_at(total_steps)
    for n, inner in enumerate(inner_schedulers(scheduler)):
        first = milestones_of(scheduler)[n - 1] if n and isinstance(scheduler, SequentialLR) else 0
        end_schedules_at(inner, total_steps - first)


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
        self.follows_run = total_steps is None
        # A fraction of the peak rather than a rate, so that groups keep their ratios to the end.
        self.floor = min_lr / peak if peak else 0.0
        super().__init__(optimizer)

    def state_dict(self) -> dict[str, Any]:
        return {name: each for name, each in super().state_dict().items() if name not in ("follows_run", "_given")}

    def end_at(self, total_steps: int) -> None:
        """Correct the length, unless it was given."""
        if self.follows_run:
            self.total_steps = total_steps

    def adopt_rates(self) -> None:
        """Carry on from each rate that something else has set since the last step, as a fine-tuning callback does."""
        self._adopt_groups(self.last_epoch)
        for n, (group, ours) in enumerate(zip(self.optimizer.param_groups, last_rates(vars(self)), strict=False)):
            rate = group["lr"]
            is_other = not isinstance(rate, Tensor) and not math.isclose(rate, ours, rel_tol=1e-6)
            if is_other and (factor := self._factor(self.last_epoch)):
                self.base_lrs[n] = group["initial_lr"] = rate / factor

    def _adopt_groups(self, step: int) -> None:
        """Take the rate of a group that has been added for its rate at `step`."""
        if len(groups := self.optimizer.param_groups) != len(self.base_lrs):
            self.base_lrs = [each.setdefault("initial_lr", each["lr"] / (self._factor(step) or 1)) for each in groups]

    def get_lr(self) -> list[float | Tensor]:
        self._adopt_groups(self.last_epoch - 1)
        return [base * self._factor(self.last_epoch) for base in self.base_lrs]

    def _factor(self, step: int) -> float:
        return (step + 1) / self.warmup_steps if step < self.warmup_steps else self._decay(step)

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
        if not all(map(math.isfinite, (*milestones, gamma))):
            raise ConfigError(f"milestones and gamma must be finite, and are {list(milestones)} and {gamma}.")
        if total_steps is None and not any(at < 1 for at in milestones):
            total_steps = 0
        self._given = milestones
        self._place_milestones(_run_length() if total_steps is None else total_steps)
        self.gamma = gamma
        super().__init__(optimizer, warmup_steps, min_lr, total_steps)

    def end_at(self, total_steps: int) -> None:
        super().end_at(total_steps)
        self._place_milestones(self.total_steps)

    def _place_milestones(self, total_steps: int) -> None:
        self.milestones = [round(at * total_steps if at < 1 else at) for at in self._given]

    def _decay(self, step: int) -> float:
        return max(self.floor, self.gamma ** sum(step >= at for at in self.milestones))
