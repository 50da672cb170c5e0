"""What can be told before a step is run."""

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import DoublePrecision, HalfPrecision, MixedPrecision, Precision
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.strategies import SingleDeviceStrategy, Strategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.optim import Optimizer

from pl_train.internals.hooks import users_callbacks
from pl_train.internals.stepping import hooked_part, optimizer_hooks
from pl_train.speed.watching.snapshot import Snapshot

# Either could run a second backward pass, for which the activations are gone.
BETWEEN_THE_PASSES = ("on_before_backward", "backward")
AROUND_THE_UPDATE = (
    *("on_before_zero_grad", "optimizer_zero_grad", "on_after_backward", "on_before_optimizer_step"),
    *("configure_gradient_clipping", "clip_gradients", "optimizer_step"),
)


def to_any_graph(trainer: Trainer, snapshot: Snapshot) -> str | None:
    plugin, strategy = type(trainer.precision_plugin), type(trainer.strategy)
    if plugin not in (Precision, MixedPrecision, HalfPrecision, DoublePrecision):
        return f"{plugin.__name__} runs inside the step"
    if strategy.training_step is not Strategy.training_step:
        return f"{strategy.__name__} runs inside the step"
    if not isinstance(trainer.profiler, PassThroughProfiler):  # type: ignore[attr-defined]
        return "a profiler is running"
    if torch.is_anomaly_enabled():
        return "anomalies are being detected"
    if part := hooked_part(trainer.lightning_module):
        return f"{part} has a hook"
    for path, each in snapshot.found:
        if isinstance(each, Tensor) and each.grad_fn:  # it keeps nodes of autograd alive, on another stream
            return f"`{path}` is attached to autograd"
    return _first_hook(trainer, BETWEEN_THE_PASSES)


def to_a_graphed_update(trainer: Trainer, optimizer: Optimizer) -> str | None:
    """These hold for the whole run, or else are unlikely to end."""
    if trainer.world_size > 1:
        return "the ranks exchange gradients"
    if type(trainer.strategy) is not SingleDeviceStrategy:
        return f"the strategy is {type(trainer.strategy).__name__}"
    if getattr(trainer.precision_plugin, "scaler", None):
        return "the fp16 scaler decides on each step"
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    if not is_adam or not all(group["fused"] for group in optimizer.param_groups):
        return f"{type(optimizer).__name__} is not torch's fused Adam or AdamW"
    return "the optimizer has a hook" if any(optimizer_hooks(optimizer)) else _first_hook(trainer, AROUND_THE_UPDATE)


def to_a_whole_step(trainer: Trainer, optimizer: Optimizer) -> str | None:
    """A graph of the whole step starts from no gradients, and so must the step itself."""
    if trainer.accumulate_grad_batches > 1:
        return "gradients are accumulated"
    cleared = {each for group in optimizer.param_groups for each in group["params"]}
    for name, parameter in trainer.lightning_module.named_parameters():
        if parameter.requires_grad and parameter not in cleared:
            return f"the optimizer leaves out {name}"
    return None


def _first_hook(trainer: Trainer, names: tuple[str, ...]) -> str | None:
    owners = [(trainer.lightning_module, LightningModule), *((each, Callback) for each in users_callbacks(trainer))]
    for owner, parent in owners:
        for name in names:
            if hasattr(parent, name) and is_overridden(name, owner, parent):
                return f"{type(owner).__name__}.{name} runs inside the step"
    return None
