"""Tells the attributes that may be the user's state from those that torch, Lightning or pl-train keep."""

from functools import partial
from types import FunctionType, MethodType
from typing import Any
from weakref import WeakSet

from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.callbacks import SpikeDetection
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler
from torchmetrics import Metric, MetricCollection

from pl_train.compat import attributes as private
from pl_train.runtime.members import FIELDS, assigned_in, attributes_of, is_users, once_per_type, users_classes
from pl_train.runtime.walk import CONTAINERS, Node, is_open, is_part, walk

FRAMEWORKS = ("torch.", "lightning.", "deepspeed.", "bitsandbytes.", "pl_train.features", "pl_train.compat")
SAVE_THEMSELVES = (Callback, Optimizer, LRScheduler, DataLoader)
_held_by_trainer: WeakSet[Optimizer | LRScheduler] = WeakSet()
LOADING = (Dataset, Sampler, DataLoader, CombinedLoader)
NOT_STATE = private.FRAMEWORK_ATTRIBUTES - {private.HYPERPARAMETERS}


def note_optimizers(trainer: Trainer) -> None:
    """Learn which optimizers and schedulers the checkpoint holds. Any other is plain state."""
    kinds = (Optimizer, LRScheduler)
    held = {"": [*trainer.optimizers, *(each.scheduler for each in trainer.lr_scheduler_configs)]}
    nodes = walk(held, lambda node: isinstance(node.value, (*kinds, list)) or hasattr(node.value, "param_groups"))
    _held_by_trainer.update(node.value for node in nodes if isinstance(node.value, kinds))


def _is_stepped_by_hand(owner: Any) -> bool:
    is_one = isinstance(owner, Optimizer | LRScheduler) and not isinstance(owner, LightningOptimizer)
    return is_one and owner not in _held_by_trainer


def users_hooks(model: nn.Module) -> dict[str, int]:
    """How many of the user's functions each submodule and each parameter has as hooks."""
    owners = [*model.named_modules(prefix="self"), *model.named_parameters(prefix="self")]
    counts = {name: sum(map(_is_users_hook, private.hooks_on(each))) for name, each in owners}
    return {name: count for name, count in counts.items() if count}


def _is_users_hook(hook: Any) -> bool:
    while isinstance(hook, partial | MethodType):
        hook = hook.func if isinstance(hook, partial) else hook.__func__
    return is_users(hook if isinstance(hook, FunctionType) else type(hook))


def own_attributes(owner: Any, in_checkpoint: bool) -> dict[str, Any]:
    """Its attributes that are plain state. Those of a module include its submodules and its unsaved tensors."""
    kind: type = type(owner)
    if (
        kind in CONTAINERS
        or kind in FIELDS
        or not is_open(kind)
        or (isinstance(owner, DataLoader) and is_foreign(owner))
    ):
        return {}
    found = {name: each for name, each in attributes_of(owner).items() if not _is_frameworks(owner, name, each)}
    if isinstance(owner, nn.Module):
        found |= private.unsaved_members(owner, in_checkpoint)
        for name in private.saved_otherwise(owner, in_checkpoint):
            found.pop(name, None)
    return found


def may_lead_to_state(node: Node) -> bool:
    if isinstance(node.owner, Metric) and not isinstance(node.value, nn.Module):
        return False  # so sums are copied: a MetricCollection shares them, but must not before its first update
    # Lightning's wrappers hold the user's sampler in a private attribute.
    is_skipped = node.attribute and not isinstance(node.owner, LOADING)
    return not node.is_global and not (is_skipped and _is_frameworks(node.owner, str(node.attribute), node.value))


def is_entered(node: Node) -> bool:
    return may_lead_to_state(node) and is_part(node)


def is_foreign(owner: Any) -> bool:
    """Whether a library defines the whole object, so that the user cannot help what it keeps."""
    if isinstance(owner, type | FunctionType):
        return not is_users(owner)
    is_plain = type(owner).__module__ in ("builtins", "types", "argparse", "collections")
    return not (is_plain or users_classes(type(owner)) or _is_stepped_by_hand(owner))


def is_foreign_private(owner: Any, name: Any) -> bool:
    """Whether this is a private attribute of a library's object that may stand for something outside Python."""
    return str(name).startswith("_") and is_foreign(owner) and not isinstance(owner, (nn.Module, *LOADING))


def _is_frameworks(owner: Any, name: str, value: Any) -> bool:
    kind: type = type(owner)
    if isinstance(owner, nn.Module | LightningDataModule):
        if name in NOT_STATE or name.startswith(private.PUT_ON_MODULES) or isinstance(owner, MetricCollection):
            return True
        if isinstance(owner, Metric):
            return name in private.METRIC_CACHES
    if callable(value) and (_has_method(kind, name) or (isinstance(owner, Callback) and name in ("log", "log_dict"))):
        function = value.__func__ if type(value) is MethodType else value
        if function is getattr(kind, name, None):  # a patch was undone by assignment, as DDP does with `forward`
            return True
        return not (type(function) is FunctionType and is_users(function))  # else it is a framework's wrapper
    if name == private.HYPERPARAMETERS:
        return isinstance(value, dict) and not value  # Lightning makes an empty one at the first read
    if isinstance(owner, SpikeDetection) or _is_stepped_by_hand(owner):  # the first's `state_dict` is incomplete
        return False
    return (name.startswith("_") or isinstance(owner, SAVE_THEMSELVES)) and name in _set_by_frameworks(kind)


def _has_method(kind: type, name: str) -> bool:
    return any(type(vars(each).get(name)) is FunctionType for each in kind.__mro__)


@once_per_type
def _set_by_frameworks(kind: type) -> frozenset[str]:
    members = vars(kind).values() if str(kind.__module__).startswith(FRAMEWORKS) else ()
    functions = [each.fset if isinstance(each, property) else getattr(each, "__wrapped__", each) for each in members]
    return frozenset().union(*map(assigned_in, functions), *map(_set_by_frameworks, kind.__bases__))
