"""The callback hooks that Lightning lacks."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.optim import Optimizer

# What a run does next: fetch a batch, validate, or begin an epoch.
Position = Literal["batch", "validation", "epoch"]
Feature = TypeVar("Feature", bound="Hooks")

PER_STEP_HOOKS = (
    *("on_train_batch_start", "on_before_zero_grad", "on_before_backward", "on_after_backward"),
    *("on_before_optimizer_step", "on_train_batch_end", "on_validation_batch_start", "on_validation_batch_end"),
)


@dataclass(frozen=True, slots=True)
class Rest:
    """A moment between two pieces of training's work, which all ranks reach together."""

    position: Position | None  # None where a run cannot be picked up, as in the middle of an accumulation
    ends_epoch: bool = False
    ends_run: bool = False


@dataclass(frozen=True, slots=True)
class Filler:
    """An evaluation batch that is run only to keep in step with the other ranks."""

    batch: Any


class Hooks(Callback):
    def on_model_ready(self, trainer: Trainer) -> None:
        """After `configure_model`; before a checkpoint is loaded and before the strategy takes the model."""

    def edit_optimizers(self, module: LightningModule, optimizers: list[Optimizer], schedulers: list[Any]) -> None:
        """Change the new optimizers in place, so that whatever holds one, such as a scheduler, stays attached."""

    def on_checkpoint_read(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        """Before anything has been restored from `checkpoint`, which may be changed."""

    def making_loaders(self, trainer: Trainer, is_training: bool) -> AbstractContextManager[None]:
        """Held while the user's `train_dataloader` or `val_dataloader` is called in `fit`."""
        return nullcontext()

    def choose_loader(self, loader: Any) -> Any:
        """What stands for one of the user's loaders from here on, in any stage."""
        return loader

    def shards_loaders(self, trainer: Trainer) -> bool:
        """Whether `shard_loaders` takes the place of Lightning's padding samplers, outside training."""
        return False

    def shard_loaders(self, trainer: Trainer, loaders: list[Any]) -> list[Any]:
        return loaders

    def wrap_loaders(self, trainer: Trainer, loaders: list[Any], is_training: bool) -> list[Any]:
        """What `fit` iterates in place of `loaders`. `trainer.train_dataloader` stays the user's."""
        return loaders

    def align_loaders(self, trainer: Trainer, loaders: list[Any]) -> list[Iterable[Any]]:
        """The outermost wrappers of the shards in validation and test. They may yield a `Filler`."""
        return loaders

    def evaluating(self, trainer: Trainer) -> AbstractContextManager[None]:
        """Held during a whole validation or test, from before its loaders start."""
        return nullcontext()

    def running_filler(self, trainer: Trainer) -> AbstractContextManager[None]:
        return nullcontext()

    def on_loader_evaluated(self, trainer: Trainer) -> None:
        """After a validation or test loader's last batch, before its logged values are reduced."""

    def on_loss(self, loss: Tensor) -> None:
        """Before each backward pass, and before the loss is scaled."""

    def on_gradients_ready(self, trainer: Trainer, optimizer: Optimizer) -> None:
        """After the module's own hooks and clipping: the last moment before the optimizer's update."""

    def extra_metrics(self, trainer: Trainer) -> dict[str, float]:
        """Values for the row of training metrics that is being logged."""
        return {}

    def on_rest(self, trainer: Trainer, rest: Rest) -> None:
        pass

    def on_training_ended(self, trainer: Trainer) -> None:
        """After every `on_train_end`, the module's too."""

    def on_reentry(self, trainer: Trainer) -> None:
        """After `on_train_start`, when the trainer was told to `resume_at` a position."""


for _name in PER_STEP_HOOKS:
    setattr(Hooks, _name, None)  # Lightning passes over a hook that is not callable, at no cost


def hooks(trainer: Trainer, name: str) -> list[Any]:
    """The bound methods `name` of the callbacks that override it."""
    default = getattr(Hooks, name)
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return [getattr(each, name) for each in callbacks if getattr(type(each), name, default) is not default]


def feature(trainer: Trainer, kind: type[Feature]) -> Feature:
    return next(each for each in trainer.callbacks if isinstance(each, kind))  # type: ignore[attr-defined]


def users_callbacks(trainer: Trainer) -> list[Callback]:
    return [each for each in trainer.callbacks if not isinstance(each, Hooks)]  # type: ignore[attr-defined]


def users_hook(trainer: Trainer, *names: str) -> str | None:
    """The first of these hooks that the module or one of the user's callbacks overrides, with its class."""
    owners = [(trainer.lightning_module, LightningModule), *((each, Callback) for each in users_callbacks(trainer))]
    for owner, parent in owners:
        for name in names:
            if hasattr(parent, name) and is_overridden(name, owner, parent):
                return f"{type(owner).__name__}.{name}"
    return None
