"""What a module keeps in plain attributes, which its checkpoint lacks."""

from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import LightningModule

MAX_COLLECTED = 4_000_000  # numbers, on each rank
LIBRARIES = ("torch.", "torchmetrics.", "transformers.", "bitsandbytes.")
LIGHTNINGS_OWN = {*vars(LightningModule()), "_hparams", "_hparams_initial"}


def scalars(module: LightningModule) -> dict[str, str]:
    """Numbers and small tensors of the module and its children, as text. They are compared, and not restored."""
    found = {}
    for prefix, child in module.named_modules():
        if type(child).__module__.startswith(LIBRARIES):
            continue
        for name, value in vars(child).items():
            is_small = isinstance(value, torch.Tensor) and value.numel() <= 16 and not value.is_meta
            if (isinstance(value, int | float) and name != "training") or is_small:
                found[f"{prefix}.{name}".lstrip(".")] = repr(value.tolist() if is_small else value)
    return found


def filled_collections(module: LightningModule) -> dict[str, list[Any]]:
    """The leaves of each list and dict of the module that holds any."""
    own = {name: value for name, value in vars(module).items() if name not in LIGHTNINGS_OWN}
    return {
        name: leaves for name, value in own.items() if isinstance(value, list | dict) and (leaves := _leaves(value))
    }


def collected(module: LightningModule, given: set[str]) -> dict[str, Any]:
    """The lists and dicts that the steps have filled, as Lightning advises for a step's outputs.

    Those in `given` were filled before training. One that is too large, or holds more than plain data, stands as None.
    """
    saved: dict[str, Any] = {}
    room = MAX_COLLECTED
    for name, leaves in filled_collections(module).items():
        if name not in given:
            tensors = [leaf for leaf in leaves if type(leaf) is torch.Tensor]
            size = len(leaves) * 20 + sum(tensor.numel() for tensor in tensors)
            is_plain = all(type(leaf) in (torch.Tensor, int, float, bool, str, type(None)) for leaf in leaves)
            saved[name] = None
            if is_plain and size <= room:
                room -= size
                is_on_device = any(not tensor.is_cpu for tensor in tensors)
                saved[name] = {"value": _copied(vars(module)[name]), "is_on_device": is_on_device}
    return saved


def restore_collected(module: LightningModule, saved: dict[str, Any]) -> list[str]:
    """Returns the names of those that were not saved."""
    for name, each in saved.items():
        if each:
            value = move_data_to_device(_copied(each["value"]), module.device if each["is_on_device"] else "cpu")
            if isinstance(value, dict) and isinstance(vars(module).get(name), dict):
                vars(module)[name].update(value)  # it may be a defaultdict
            else:
                setattr(module, name, value)
    return [name for name, each in saved.items() if not each]


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, dict):
        odd_keys = [key for key in value if type(key) not in (str, int)]
        return [*(object() for _ in odd_keys), *_leaves(list(value.values()))]
    return [leaf for item in value for leaf in _leaves(item)] if type(value) in (list, tuple) else [value]


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_copied, value))
    return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else value
