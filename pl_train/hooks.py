"""The callback hooks that Lightning lacks. `compat/` calls them from Lightning's loops."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, TypeVar

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.optim import Optimizer

# What a run does next: fetch a batch, validate, or begin an epoch.
Position = Literal["batch", "validation", "epoch"]
Step = TypeVar("Step", bound=Callable[..., Any])
TOKEN_COUNTER = "pl_train_count_tokens"
LEAVE_WEIGHTS_ALONE = (Checkpoint, EarlyStopping, ProgressBar)

FREQUENT_HOOKS = (
    *("on_train_batch_start", "on_before_zero_grad", "on_before_backward", "on_after_backward"),
    *("on_before_optimizer_step", "on_train_batch_end", "on_validation_batch_start", "on_validation_batch_end"),
    *("on_train_epoch_start", "on_train_epoch_end", "on_validation_start", "on_validation_end"),
    *("on_validation_epoch_start", "on_validation_epoch_end", "on_test_batch_start", "on_test_batch_end"),
)


@dataclass(frozen=True, slots=True)
class SafePoint:
    """A point between batches that all ranks reach together, where a run may save or stop."""

    position: Position | None  # None where a run cannot resume, as in the middle of gradient accumulation
    ends_epoch: bool = False
    ends_run: bool = False


@dataclass(frozen=True, slots=True)
class UnevenBatch:
    """An evaluation batch of a step for which some rank has none left."""

    batch: Any
    is_filler: bool  # whether this is such a rank, and `batch` a repeat


class Hooks(Callback):
    """A callback of ours. Of the hooks below, only those that a subclass overrides are called."""

    def on_model_ready(self, trainer: Trainer) -> None:
        """Called after `configure_model`, before a checkpoint is loaded and before the strategy wraps the model."""

    def edit_optimizers(self, module: LightningModule, optimizers: list[Optimizer], schedulers: list[Any]) -> None:
        """Change the new optimizers in place, so that their schedulers stay attached."""

    def on_save_weights(self, trainer: Trainer, state_dict: dict[str, Any]) -> None:
        """Called for a weights-only checkpoint, for which Lightning calls no callback's `on_save_checkpoint`."""

    def on_checkpoint_read(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        """Called before anything is restored from `checkpoint`, which may be edited."""

    def on_weights_loaded(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        """Called when the module has loaded `state_dict`, as its own `on_load_checkpoint` has left that."""

    def on_checkpoint_loaded(self, trainer: Trainer) -> None:
        """Called after the load hooks of the module, the data module and the callbacks."""

    def after_start_hooks(self, trainer: Trainer) -> None:
        """Called after every `on_train_start`, the module's too, and likewise after every `on_train_epoch_start`."""

    def making_loaders(self, trainer: Trainer, is_training: bool) -> AbstractContextManager[None]:
        """A context around the user's `train_dataloader` or `val_dataloader` in `fit`."""

    def on_training_loader_sharded(self, trainer: Trainer, given: Any, sharded: Any) -> None:
        """Called when Lightning has copied one of the user's training loaders with a `DistributedSampler`."""

    def choose_loader(self, loader: Any) -> Any:
        """Return the loader to use in place of one of the user's, in any stage."""

    def choose_evaluation_loaders(self, trainer: Trainer, loaders: list[Any]) -> list[Any]:
        """Return the loaders to validate or test with, before they are sharded."""

    def shard_loaders(self, trainer: Trainer, loaders: list[Any]) -> list[Any]:
        """Return this rank's shards of the loaders, outside training. This replaces Lightning's padding samplers."""

    def wrap_loaders(self, trainer: Trainer, loaders: list[Any], is_training: bool) -> list[Any]:
        """Return what `fit` iterates in place of `loaders`. `trainer.train_dataloader` stays the user's."""

    def align_loaders(self, trainer: Trainer, loaders: list[Any]) -> list[Iterable[Any]]:
        """Wrap validation and test loaders so that all ranks run equally many batches, some an `UnevenBatch`."""

    def evaluating(self, trainer: Trainer) -> AbstractContextManager[None]:
        """A context around a whole validation or test, entered before its loaders start."""

    def run_uneven_step(self, trainer: Trainer, step: Callable[[], None], is_filler: bool) -> bool:
        """Call `step`, which evaluates an `UnevenBatch`, or skip it. Return whether it was called."""

    def on_batch_evaluated(self, trainer: Trainer) -> None:
        """Called after each validation or test step, also on a rank that has skipped it."""

    def on_loader_evaluated(self, trainer: Trainer) -> None:
        """Called after a validation or test loader's last batch, before its logged values are reduced."""

    def on_loss(self, loss: Tensor) -> None:
        """Called before each backward pass, with the unscaled loss."""

    def weigh_loss(self, loss: Tensor) -> Tensor:
        """Return the loss to call backward on."""

    def gradient_factor(self, trainer: Trainer) -> Tensor | None:
        """Return what to multiply a step's summed gradients by, before they are clipped."""

    def before_clipping(self, trainer: Trainer, optimizer: Optimizer) -> None:
        """Called when an update's gradients are complete, before `on_before_optimizer_step` and clipping."""

    def on_gradients_ready(self, trainer: Trainer, optimizer: Optimizer) -> None:
        """Called after the module's own hooks and clipping, just before the optimizer's update."""

    def allows_update(self, trainer: Trainer, has_finite_gradients: bool, norm: float) -> bool:
        """Asked in each step by a strategy that hides the gradients, as ZeRO does. False skips the update."""

    def on_gradient_shards(self, shards: dict[Tensor, Tensor]) -> None:
        """Called by such a strategy with this rank's part of some parameters' gradients, after clipping."""

    def allows_plateau_step(self, trainer: Trainer, interval: str) -> bool:
        """Asked before Lightning steps the plateau schedulers of this interval."""

    def avoids_host_sync(self, trainer: Trainer) -> bool:
        """Whether other features should put off reading values from the device."""

    def own_loggers(self, trainer: Trainer) -> list[Logger]:
        """Return loggers that get each row with the `extra_metrics`. They need not be in `trainer.loggers`."""

    def extra_metrics(self, trainer: Trainer) -> dict[str, float]:
        """Return values to add to the row of training metrics that is being logged."""

    def on_row(self, trainer: Trainer, metrics: dict[str, Any]) -> None:
        """Called when a row of `self.log`'s values and the `extra_metrics` has been logged, and so read."""

    def on_safe_point(self, trainer: Trainer, point: SafePoint) -> None:
        """Called after each batch, before a validation, and after each epoch."""

    def on_training_ending(self, trainer: Trainer) -> None:
        """Called after the last safe point, before any `on_train_end`."""

    def on_training_ended(self, trainer: Trainer) -> None:
        """Called after every `on_train_end`, the module's too."""

    def on_resume(self, trainer: Trainer) -> None:
        """Called after `on_train_start` when training resumes at a safe point."""

    def why_inexact(self, trainer: Trainer) -> str | None:
        """Asked on a resume. Return a reason, if there is one, why it may not be bit-exact."""


for _name in FREQUENT_HOOKS:
    setattr(Hooks, _name, None)  # Lightning skips a hook that is not callable, at no cost


def hooks(trainer: Any, name: str) -> list[Any]:
    """The bound methods `name` of our callbacks that override it."""
    callbacks = trainer.callbacks
    return [getattr(callbacks[n], name) for n in _overriding(tuple(map(type, callbacks)), name)]


@lru_cache(256)
def _overriding(kinds: tuple[type, ...], name: str) -> list[int]:
    ours = ((n, kind) for n, kind in enumerate(kinds) if issubclass(kind, Hooks))
    return [n for n, kind in ours if getattr(kind, name) is not getattr(Hooks, name)]


def mean_over(count_tokens: Callable[[Any], Tensor]) -> Callable[[Step], Step]:
    """Mark a `training_step` whose loss is a mean over `count_tokens(batch)` terms."""

    def mark(step: Step) -> Step:
        setattr(step, TOKEN_COUNTER, count_tokens)
        return step

    return mark


def user_callbacks(trainer: Any, kind: Any = object) -> list[Any]:
    return [each for each in trainer.callbacks if isinstance(each, kind) and not isinstance(each, Hooks)]


def user_hook(trainer: Trainer, *names: str, ignoring: tuple[type, ...] = ()) -> str | None:
    """The first of these hooks that the module or one of the user's callbacks overrides, as "Class.hook"."""
    owners = [(trainer.lightning_module, LightningModule), *((each, Callback) for each in user_callbacks(trainer))]
    for owner, parent in owners:
        for name in names:
            if hasattr(parent, name) and not isinstance(owner, ignoring) and is_overridden(name, owner, parent):
                return f"{type(owner).__name__}.{name}"
    return None
