"""The private attributes that torch and Lightning put on the user's objects."""

import operator
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule
from torch import Tensor, nn
from torchmetrics import Metric

BUFFERS = "_buffers"
MEMBER_TABLES = ("_modules", "_parameters", BUFFERS)
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
TENSOR_HOOKS = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
# Those that play no part in a training step.
BOOKKEEPING = {*vars(nn.Module()), "_metric_attributes"} - {"training", *HOOK_TABLES, *MEMBER_TABLES}
# Those that are not the user's own state.
FRAMEWORK_ATTRIBUTES = {*vars(LightningModule()), *vars(LightningDataModule()), "_hparams", "_hparams_initial"}
HYPERPARAMETERS = "_hparams"
# How the names begin that transformers, FSDP and DeepSpeed put on any module.
PUT_ON_MODULES: tuple[str, ...] = ("_is_hf_", "_hf_", "_output_capturing_", "_fsdp", "_is_fsdp", "__composable", "ds_")
PUT_ON_MODULES += ("pre_bwd_fn", "post_bwd_fn", "applied_pre_backward", "_z3_", "_external_params")
METRIC_CACHES = {"_computed", "_forward_cache", "_cache", "_defaults", "_reductions", "update", "compute"}


def unsaved_members(module: nn.Module, in_checkpoint: bool) -> dict[str, Any]:
    """Its submodules, and those of its own tensors that a checkpoint lacks."""
    if not in_checkpoint:
        return {**module._modules, **module._parameters, **module._buffers}
    unsaved = module._non_persistent_buffers_set
    return {**module._modules, **{name: each for name, each in module._buffers.items() if name in unsaved}}


def saved_in(model: nn.Module) -> set[int]:
    """The ids of its submodules, and of the tensors that its `state_dict` holds."""
    found = {*map(id, model.parameters())}
    for module in model.modules():
        unsaved = module._non_persistent_buffers_set
        found |= {id(module), *(id(each) for name, each in module._buffers.items() if name not in unsaved)}
    return found


def saved_otherwise(module: nn.Module, in_checkpoint: bool) -> list[str]:
    """The weights that pruning or a norm computes in each call, and the sums of a Metric, which `results` saves."""
    derived = [name.rpartition("_")[0] for name, _ in module._parameters.items() if name.endswith(("_orig", "_g"))]
    return [*derived, *module._defaults, "_update_count"] if in_checkpoint and isinstance(module, Metric) else derived


def hooks_on(owner: nn.Module | Tensor) -> list[Any]:
    tables = TENSOR_HOOKS(owner) if isinstance(owner, Tensor) else [getattr(owner, name) for name in HOOK_TABLES]
    return [hook for table in filter(None, tables) for hook in table.values()]


def table_with(module: nn.Module, name: str, value: Any) -> dict[str, Any]:
    """Where an attribute of a module belongs."""
    tables: list[Any] = [module._modules, module._parameters, module._buffers]
    known = next((table for table in tables if dict.__contains__(table, name)), vars(module))
    return module._modules if isinstance(value, nn.Module) and name not in known else known


def version_of(tensor: Tensor) -> int | None:
    """A number that grows whenever the tensor is changed in place."""
    return None if nn.parameter.is_lazy(tensor) or tensor.is_inference() else tensor._version


def unwrapped(model: Any) -> Any:
    """The module inside what `torch.compile` has returned."""
    return getattr(model, "_orig_mod", model)


def forget_trainer(given: Any) -> None:
    """Drop what a module or data module keeps from an earlier command, none of which holds in another process."""
    given.trainer = None
    if isinstance(given, LightningModule):
        given._metric_attributes = None


def logged_hyperparameters(trainer: Any) -> dict[str, Any] | None:
    """What Lightning would hand to each logger's `log_hyperparams`."""
    owners = [each for each in (trainer.datamodule, trainer.lightning_module) if each is not None]
    owners = [each for each in owners if each._log_hyperparams]
    merged = {name: value for each in owners for name, value in each.hparams_initial.items() if name != "_class_path"}
    return merged if owners else None
