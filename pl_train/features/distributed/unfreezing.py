"""Has DDP average the gradients of parameters that start to train after it has wrapped the module."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pl_train.compat.ddp import can_rebuild_reducer, expect_backward, rebuild_reducer, shared_parameters
from pl_train.compat.patching import replaced
from pl_train.feature import Context, Feature
from pl_train.features.distributed.gradient_order import GradientOrder


class Unfreezing(Feature):
    """Rebuilds DDP's reducer when an optimizer has a trainable parameter that it lacks.

    It looks just before each backward pass, as any hook, or the step itself, may unfreeze a parameter.
    """

    saves = {"reduced": "The parameters that DDP averages, if it finds unused ones and some were unfrozen."}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.reduced: set[nn.Parameter] = set()
        self._outside: list[nn.Parameter] = []  # the optimizers' other parameters
        self._groups: list[tuple[int, int]] = []  # from which `_outside` was made
        self._has_grown = False

    def is_enabled(self) -> bool:
        return self.ranks.size > 1

    def after_trainer(self, trainer: Trainer) -> None:
        if not isinstance(strategy := trainer.strategy, DDPStrategy):
            return
        wrap = strategy.configure_ddp

        def wrap_and_note() -> None:  # here, as `configure_optimizers` comes next and may unfreeze
            self.reduced = {each for each in trainer.lightning_module.parameters() if each.requires_grad}
            self._groups = []
            wrap()

        self.context.cleanup.enter_context(replaced(strategy, "configure_ddp", wrap_and_note))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        saved = set(self.context.saved.get("reduced", ()))
        if saved and (ddp := _changeable_ddp(trainer)) and ddp.find_unused_parameters:
            self._rebuild(ddp, self.reduced | {each for name, each in pl_module.named_parameters() if name in saved})

    def on_loss(self, loss: Tensor) -> None:
        trainer: Any = self.context.trainer
        lists = [group["params"] for optimizer in trainer.optimizers for group in optimizer.param_groups]
        if (groups := [(id(each), len(each)) for each in lists]) != self._groups:
            ddp, self._groups = _changeable_ddp(trainer), groups
            others = set(shared_parameters(ddp).values()) - self.reduced if ddp else set()
            self._outside = [each for parameters in lists for each in parameters if each in others]
        if unfrozen := {each for each in self._outside if each.requires_grad}:
            ddp = trainer.strategy.model
            # Unless it looks for unused parameters, DDP would wait for the gradients of those that are now frozen.
            kept = {each for each in self.reduced if each.requires_grad or ddp.find_unused_parameters}
            self._rebuild(ddp, kept | unfrozen)
            self.find(GradientOrder).follow_new_reducer(trainer, self.reduced)
            expect_backward(ddp, loss)

    def _rebuild(self, ddp: DistributedDataParallel, parameters: set[nn.Parameter]) -> None:
        rebuild_reducer(ddp, parameters)
        self.reduced, self._groups, self._has_grown = parameters, [], True

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        # Otherwise they are the trainable ones, which the first step of a resume finds.
        if not (self._has_grown and getattr(trainer.strategy.model, "find_unused_parameters", False)):
            return {}
        return {"reduced": [name for name, each in trainer.lightning_module.named_parameters() if each in self.reduced]}


def _changeable_ddp(trainer: Trainer) -> DistributedDataParallel | None:
    ddp = trainer.strategy.model
    return ddp if isinstance(ddp, DistributedDataParallel) and can_rebuild_reducer(ddp) else None
