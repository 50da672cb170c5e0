"""How Lightning unpacks and steps optimizers."""

from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.plugins.precision.amp import _optimizer_handles_unscaling
from lightning.pytorch.core.optimizer import _configure_optimizers
from torch.optim import Optimizer


def unpack_optimizers(returned: Any) -> tuple[list[Any], list[dict[str, Any]]]:
    """The optimizers and the scheduler dicts in any of the shapes that `configure_optimizers` may return."""
    optimizers, schedulers, monitor = _configure_optimizers(returned)
    defaults = {"monitor": monitor} if monitor else {}
    configs = [dict(each) if isinstance(each, dict) else {"scheduler": each, **defaults} for each in schedulers]
    return optimizers, configs


def unscales_itself(optimizer: Optimizer) -> bool:
    """Whether the fp16 scaler leaves the gradients scaled until this optimizer's step, as for a fused one."""
    return _optimizer_handles_unscaling(optimizer)


def run_closure(plugin: Any, module: pl.LightningModule, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
    """Run the forward and backward passes, and then the hooks that precede an update."""
    return plugin._wrap_closure(module, optimizer, closure)
