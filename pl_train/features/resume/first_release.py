"""Reads the module's lists and numbers as the first release saved them."""

import copy
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import LightningModule

from pl_train.errors import abbreviate


def restore_attributes(module: LightningModule, collected: dict[str, Any], numbers: dict[str, str]) -> list[str]:
    """Restore the `collected` lists and dicts. Return the reason for a warning, if anything else has changed."""
    for name, each in collected.items():
        if each:
            value = move_data_to_device(copy.deepcopy(each["value"]), module.device if each["is_on_device"] else "cpu")
            if isinstance(value, dict) and isinstance(vars(module).get(name), dict):
                vars(module)[name].update(value)  # it may be a defaultdict
            else:
                setattr(module, name, value)
    lost = [name for name, each in collected.items() if not each]
    submodules = dict(module.named_modules())
    for name, text in numbers.items():
        owner, _, attribute = name.rpartition(".")
        value = getattr(submodules.get(owner), attribute, None)
        lost += [name] * (text != repr(value.tolist() if isinstance(value, torch.Tensor) else value))
    names = abbreviate(f"self.{name}" for name in lost)
    return [f"training changed {names}, which this older checkpoint does not hold"] if lost else []
