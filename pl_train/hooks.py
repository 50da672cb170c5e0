"""The callback hooks that Lightning lacks. `compat/` calls them from Lightning's loops."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.optim import Optimizer

# What a run does next: fetch a batch, validate, or begin an epoch.
Position = Literal["batch", "validation", "epoch"]

PER_STEP_HOOKS = (
    *("on_train_batch_start", "on_before_zero_grad", "on_before_backward", "on_after_backward"),
    *("on_before_optimizer_step", "on_train_batch_end", "on_validation_batch_start", "on_validation_batch_end"),
)


@dataclass(frozen=True, slots=True)
class SafePoint:
    """A point between batches that all ranks reach together, where a run may save or stop."""

    position: Position | None  # None where a run cannot resume, as in the middle of gradient accumulation
    ends_epoch: bool = False
    ends_run: bool = False


@dataclass(frozen=True, slots=True)
class FillerBatch:
    """An evaluation batch that a rank runs only to stay in lockstep with the others."""

    batch: Any


class Hooks(Callback):
    """A callback of ours. Of the hooks below, only those that a subclass overrides are called."""

    def on_model_ready(self, trainer: Trainer) -> None:
        """Called after `configure_model`, before a checkpoint is loaded and before the strategy wraps the model."""

    def edit_optimizers(self, module: LightningModule, optimizers: list[Optimizer], schedulers: list[Any]) -> None:
        """Change the new optimizers in place, so that their schedulers stay attached."""

    def on_checkpoint_read(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        """Called before anything is restored from `checkpoint`, which may be edited."""

    def making_loaders(self, trainer: Trainer, is_training: bool) -> AbstractContextManager[None]:
        """A context around the user's `train_dataloader` or `val_dataloader` in `fit`."""

    def choose_loader(self, loader: Any) -> Any:
        """Return the loader to use in place of one of the user's, in any stage."""

    def shard_loaders(self, trainer: Trainer, loaders: list[Any]) -> list[Any]:
        """Return this rank's shards of the loaders, outside training. This replaces Lightning's padding samplers."""

    def wrap_loaders(self, trainer: Trainer, loaders: list[Any], is_training: bool) -> list[Any]:
        """Return what `fit` iterates in place of `loaders`. `trainer.train_dataloader` stays the user's."""

    def align_loaders(self, trainer: Trainer, loaders: list[Any]) -> list[Iterable[Any]]:
        """Wrap validation and test loaders so that all ranks run equally many batches, some a `FillerBatch`."""

    def evaluating(self, trainer: Trainer) -> AbstractContextManager[None]:
        """A context around a whole validation or test, entered before its loaders start."""

    def running_filler(self, trainer: Trainer) -> AbstractContextManager[None]:
        """A context around the step on a `FillerBatch`."""

    def on_loader_evaluated(self, trainer: Trainer) -> None:
        """Called after a validation or test loader's last batch, before its logged values are reduced."""

    def on_loss(self, loss: Tensor) -> None:
        """Called before each backward pass, with the unscaled loss."""

    def on_gradients_ready(self, trainer: Trainer, optimizer: Optimizer) -> None:
        """Called after the module's own hooks and clipping, just before the optimizer's update."""

    def allows_update(self, has_finite_gradients: bool) -> bool:
        """Asked in each step by a strategy that hides the gradients, as ZeRO does. False skips the update."""

    def avoids_host_sync(self, trainer: Trainer) -> bool:
        """Whether other features should put off reading values from the device."""

    def extra_metrics(self, trainer: Trainer) -> dict[str, float]:
        """Return values to add to the row of training metrics that is being logged."""

    def on_safe_point(self, trainer: Trainer, point: SafePoint) -> None:
        """Called after each batch, before a validation, and after each epoch."""

    def on_training_ended(self, trainer: Trainer) -> None:
        """Called after every `on_train_end`, the module's too."""

    def on_resume(self, trainer: Trainer) -> None:
        """Called after `on_train_start` when training resumes at a safe point."""


for _name in PER_STEP_HOOKS:
    setattr(Hooks, _name, None)  # Lightning skips a hook that is not callable, at no cost


def hooks(trainer: Any, name: str) -> list[Any]:
    """The bound methods `name` of our callbacks that override it."""
    own = (each for each in trainer.callbacks if isinstance(each, Hooks))
    return [getattr(each, name) for each in own if getattr(type(each), name) is not getattr(Hooks, name)]


def user_callbacks(trainer: Any) -> list[Callback]:
    return [each for each in trainer.callbacks if not isinstance(each, Hooks)]


def user_hook(trainer: Trainer, *names: str) -> str | None:
    """The first of these hooks that the module or one of the user's callbacks overrides, as "Class.hook"."""
    owners = [(trainer.lightning_module, LightningModule), *((each, Callback) for each in user_callbacks(trainer))]
    for owner, parent in owners:
        for name in names:
            if hasattr(parent, name) and is_overridden(name, owner, parent):
                return f"{type(owner).__name__}.{name}"
    return None
