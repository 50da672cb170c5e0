"""Makes the gradient of a ready-made language model that of the mean over all of a step's tokens."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from pl_train.feature import Feature
from pl_train.hooks import TOKEN_COUNTER


class TokenMean(Feature):
    """Weighs each batch's loss by its tokens, and divides the summed gradient by those of all batches and ranks.

    The total is known only at the step's end, so until then the weights are relative to its first batches. With equal
    batches every factor is exactly 1.
    """

    _weight: Tensor | None = None  # changed in place, as a CUDA graph may hold it
    _counts: list[Tensor]

    def is_enabled(self) -> bool:
        return _counter_of(self.context.model) is not None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._counts, self._count = [], _counter_of(pl_module)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, *_: Any) -> None:
        if not self._count or (self._weight is None and trainer.accumulate_grad_batches == trainer.world_size == 1):
            return
        count = self._count(batch).float()
        if not self._counts:
            self._unit = trainer.strategy.reduce(count.clone(), reduce_op="mean")
        self._counts.append(count)
        self._weight = torch.ones_like(count) if self._weight is None else self._weight
        torch.div(count, self._unit, out=self._weight)

    def weigh_loss(self, loss: Tensor) -> Tensor:
        return loss if self._weight is None else loss * self._weight

    def gradient_factor(self, trainer: Trainer) -> Tensor | None:
        counts, self._counts = self._counts, []
        if not counts or trainer.accumulate_grad_batches == 1:
            return None
        total = trainer.strategy.reduce(torch.stack(counts).sum(), reduce_op="mean")
        return self._unit * trainer.accumulate_grad_batches / total


def _counter_of(module: Any) -> Any:
    """That of the module's `training_step`, or of the one that it extends by calling `super().training_step`."""
    for step in filter(None, (vars(cls).get("training_step") for cls in type(module).__mro__)):
        names = getattr(getattr(step, "__code__", None), "co_names", ())
        if hasattr(step, TOKEN_COUNTER) or not {"super", "training_step"} <= {*names}:
            return getattr(step, TOKEN_COUNTER, None)
    return None
