"""The order in which gradients reach DDP, which decides how three or more ranks sum them."""

from collections.abc import Collection
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from pl_train.compat.torch import rebuild_buckets
from pl_train.feature import Context, Feature


class GradientOrder(Feature):
    """Gives a resumed DDP the buckets that the uninterrupted one has."""

    saves = {"gradient_order": "The order of the parameters in DDP's buckets."}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._saved: list[str] = context.saved.get("gradient_order", [])
        self._order: list[str] = []
        self._handles: dict[str, RemovableHandle] = {}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.follow_new_reducer(trainer, {each for each in pl_module.parameters() if each.requires_grad})

    def follow_new_reducer(self, trainer: Trainer, reduced: Collection[nn.Parameter]) -> None:
        """Give it the saved order if that is of these parameters. Otherwise record that of the next backward pass."""
        while self._handles:
            self._handles.popitem()[1].remove()
        ddp, module = trainer.strategy.model, trainer.lightning_module
        is_reordered = isinstance(ddp, DistributedDataParallel) and not (ddp.find_unused_parameters or ddp.static_graph)
        if not is_reordered or has_sparse(module):
            self._saved = []
            return
        named = {name: each for name, each in module.named_parameters() if each in reduced}
        self._order = []
        if sorted(self._saved) == sorted(named):
            rebuild_buckets(ddp, [named[name] for name in self._saved])  # type: ignore[arg-type]
            self._order, self._saved = self._saved, []
            return
        for name, each in named.items():
            self._handles[name] = each.register_post_accumulate_grad_hook(lambda _, name=name: self._record(name))

    def _record(self, name: str) -> None:
        self._order.append(name)
        self._handles.pop(name).remove()
        self._saved = []

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        return {"gradient_order": self._order or self._saved}

    def why_inexact(self, trainer: Trainer) -> str | None:
        if self.ranks.size > 2 and has_sparse(trainer.lightning_module):
            return "with sparse gradients, three or more ranks add up the first step in another order"
        return None


def has_sparse(module: LightningModule) -> bool:
    return any(getattr(child, "sparse", False) is True for child in module.modules())
