"""The reasons against capturing a step that are known before it runs. Each function returns one, or None."""

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import DoublePrecision, HalfPrecision, MixedPrecision, Precision
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.strategies import SingleDeviceStrategy, Strategy
from torch.optim import Optimizer

from pl_train.compat.torch import has_old_node, optimizer_hooks
from pl_train.features.speed.inspection.inspector import hook_in_passes
from pl_train.hooks import user_hook

AROUND_THE_UPDATE = (
    *("on_before_zero_grad", "optimizer_zero_grad", "on_after_backward", "on_before_optimizer_step"),
    *("configure_gradient_clipping", "clip_gradients", "optimizer_step"),
)


def for_any_graph(trainer: Trainer) -> str | None:
    plugin, strategy = type(trainer.precision_plugin), type(trainer.strategy)
    if plugin not in (Precision, MixedPrecision, HalfPrecision, DoublePrecision):
        return f"{plugin.__name__} runs inside the step"
    if strategy.training_step is not Strategy.training_step:
        return f"{strategy.__name__} runs inside the step"
    if not isinstance(trainer.profiler, PassThroughProfiler):  # type: ignore[attr-defined]
        return "a profiler is running"
    if torch.is_anomaly_enabled():
        return "anomalies are being detected"
    return hook_in_passes(trainer)


def for_update(trainer: Trainer, optimizer: Optimizer) -> str | None:
    """Why the optimizer must stay out of a graph, whatever the step does."""
    if trainer.world_size > 1:
        return "the ranks exchange gradients"
    if type(trainer.strategy) is not SingleDeviceStrategy:
        return f"the strategy is {type(trainer.strategy).__name__}"
    if getattr(trainer.precision_plugin, "scaler", None):
        return "the fp16 scaler decides on each step"
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    if not is_adam or not all(group["fused"] for group in optimizer.param_groups):
        return f"{type(optimizer).__name__} is not torch's fused Adam or AdamW"
    if hook := user_hook(trainer, *AROUND_THE_UPDATE):
        return f"{hook} runs inside the step"
    return "the optimizer has a hook" if any(optimizer_hooks(optimizer)) else None


def for_whole_step(trainer: Trainer, optimizer: Optimizer) -> str | None:
    """A graph of the whole step starts with no gradients and no autograd nodes, and so must the step itself."""
    if trainer.accumulate_grad_batches > 1:
        return "gradients are accumulated"
    cleared = {each for group in optimizer.param_groups for each in group["params"]}
    for name, parameter in trainer.lightning_module.named_parameters():
        if parameter.requires_grad and parameter not in cleared:
            return f"the optimizer leaves out {name}"
        if parameter.requires_grad and has_old_node(parameter):
            return "a tensor of an earlier step is kept undetached, as a metric does with the loss that it is given"
    return None
