"""The state that a module keeps in plain attributes, which its `state_dict` lacks."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import LightningModule

from pl_train.compat.attributes import FRAMEWORK_ATTRIBUTES
from pl_train.runtime.walk import SCALARS, walk

MAX_COLLECTED = 4_000_000  # numbers, on each rank
LEAF_SIZE = 20  # what a Python object costs, in numbers
LIBRARIES = ("torch.", "torchmetrics.", "transformers.", "bitsandbytes.")


def scalars(module: LightningModule) -> dict[str, str]:
    """The numbers and small tensors of the module and its submodules, as text. They are compared, not restored."""
    found = {}
    for prefix, child in module.named_modules():
        for name, value in () if type(child).__module__.startswith(LIBRARIES) else vars(child).items():
            is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta
            if (is_dense and value.numel() <= 16) or (isinstance(value, int | float) and name != "training"):
                found[f"{prefix}.{name}".lstrip(".")] = repr(value.tolist() if is_dense else value)
    return found


def filled_collections(module: LightningModule) -> list[str]:
    """The names of the module's lists and dicts that hold anything."""
    own = {name: value for name, value in vars(module).items() if name not in FRAMEWORK_ATTRIBUTES}
    return [name for name, value in own.items() if isinstance(value, list | dict) and any(True for _ in _leaves(value))]


def collected(module: LightningModule, given: set[str]) -> dict[str, Any]:
    """Copy the lists and dicts that the steps have filled, as Lightning advises for a step's outputs.

    Those in `given` were filled before training. One that is too large, or holds more than plain data, is None.
    """
    saved: dict[str, Any] = {}
    room = MAX_COLLECTED
    for name in filled_collections(module):
        if name not in given:
            leaves = list(itertools.islice(_leaves(vars(module)[name]), room // LEAF_SIZE + 1))
            tensors = [leaf for leaf in leaves if type(leaf) is torch.Tensor]
            size = len(leaves) * LEAF_SIZE + sum(tensor.numel() for tensor in tensors)
            is_plain = all(type(leaf) in (torch.Tensor, *SCALARS) for leaf in leaves)
            saved[name] = None
            if is_plain and size <= room:
                room -= size
                is_on_device = any(not tensor.is_cpu for tensor in tensors)
                saved[name] = {"value": _copied(vars(module)[name]), "is_on_device": is_on_device}
    return saved


def restore_collected(module: LightningModule, saved: dict[str, Any]) -> list[str]:
    """Restore what `collected` has copied, and return the names of those that it could not."""
    for name, each in saved.items():
        if each:
            value = move_data_to_device(_copied(each["value"]), module.device if each["is_on_device"] else "cpu")
            if isinstance(value, dict) and isinstance(vars(module).get(name), dict):
                vars(module)[name].update(value)  # it may be a defaultdict
            else:
                setattr(module, name, value)
    return [name for name, each in saved.items() if not each]


def _leaves(collection: Any) -> Iterator[Any]:
    """Yield what nested lists and dicts hold. A dict with keys other than text and integers counts as a leaf."""

    def is_nested(value: Any) -> bool:
        is_plain_dict = isinstance(value, dict) and all(type(key) in (str, int) for key in value)
        return is_plain_dict or type(value) in (list, tuple)

    nodes = walk({"": collection}, lambda node: is_nested(node.value), max_items=math.inf)
    return (node.value for node in nodes if not is_nested(node.value))


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_copied, value))
    return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else value
