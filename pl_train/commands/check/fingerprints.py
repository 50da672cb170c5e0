"""Short checksums of all that a training step may depend on, to compare two processes by."""

import itertools
import sys
import zlib
from types import FunctionType
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from torchmetrics import Metric, MetricCollection

from pl_train.compat.attributes import FRAMEWORK_ATTRIBUTES
from pl_train.hooks import user_callbacks
from pl_train.runtime.members import is_internal
from pl_train.runtime.rng import Generators, device_state, read_state
from pl_train.runtime.walk import CONTAINERS, GENERATOR_TYPES, SCALARS, Node, is_part, walk

MAX_VALUES, MAX_ITEMS = 50_000, 1024  # in one checksum, and of one container
METRICS, NOT_STATE = (Metric, MetricCollection), FRAMEWORK_ATTRIBUTES - {"training"}
MAX_ELEMENTS = 1 << 20  # a larger array is summed where it is, not copied


def state(trainer: Trainer) -> dict[str, int]:
    """Return a checksum of each piece of state, by the name that the user knows it under."""
    module, data, rng = trainer.lightning_module, trainer.datamodule, Generators().get()  # type: ignore[attr-defined]
    found: dict[str, Any] = {
        "Python's RNG state": repr(rng["python"]),
        "NumPy's RNG state": repr(rng["numpy"]),
        "torch's RNG state": (rng["torch"], device_state(trainer.strategy.root_device)),
        "the learning rate": [group.get("lr") for each in trainer.optimizers for group in each.param_groups],
    }
    owners = {name: each for name, each in module.named_modules(prefix="self") if not isinstance(each, METRICS)}
    for prefix, child in owners.items():
        found |= {f"{prefix}.{name}": buffer for name, buffer in child.named_buffers(recurse=False)}
    callbacks = [each for each in user_callbacks(trainer) if not type(each).__module__.startswith("lightning")]
    owners |= {type(each).__name__: each for each in (data, *callbacks) if each is not None}
    for prefix, owner in owners.items():
        own = [name for name in vars(owner) if name not in NOT_STATE and not is_internal(owner, name)]
        found |= {f"{prefix}.{name}": vars(owner)[name] for name in own}
    for source in {type(owner).__module__ for owner in (module, data) if owner is not None}:
        for name, value in vars(sys.modules[source]).items():
            if isinstance(value, (int, float, list, dict, torch.Tensor, *GENERATOR_TYPES)) and name[:2] != "__":
                found[f"the global {source}.{name}"] = value
    return {name: of(value) for name, value in found.items()}


def of(value: Any) -> int:
    nodes = itertools.islice(walk({"": value}, _enters, MAX_ITEMS), MAX_VALUES)
    return zlib.crc32(b"\0".join(_contents(node.value) for node in nodes))


def _enters(node: Node) -> bool:
    is_apart = isinstance(
        node.value, type | FunctionType | torch.nn.Module | LightningDataModule | Optimizer | DataLoader
    )
    return is_part(node) and not is_apart


def _contents(value: Any) -> bytes:
    if isinstance(value, bool | int | float | str | bytes | np.generic | itertools.count | None):
        return repr(value).encode()
    if isinstance(value, torch.Tensor):
        return _tensor(value)
    if isinstance(value, np.ndarray):
        return b"" if value.dtype.hasobject else value.flat[:MAX_ELEMENTS].tobytes()
    if isinstance(value, GENERATOR_TYPES):
        return repr(read_state(value)).encode()
    if not isinstance(value, CONTAINERS):
        return b""
    # The walk does not enter a long container.
    items = () if isinstance(value, set | frozenset) else dict.values(value) if isinstance(value, dict) else value
    return repr([len(value), *(each for each in itertools.islice(items, MAX_ITEMS) if type(each) in SCALARS)]).encode()


def _tensor(tensor: torch.Tensor) -> bytes:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.layout != torch.strided or tensor.is_nested:
        return b""
    tensor = getattr(tensor, "to_local", tensor.detach)().detach().as_subclass(torch.Tensor)
    if tensor.numel() > MAX_ELEMENTS and tensor.is_floating_point():
        tensor = tensor.sum(-1)
    return tensor.cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
