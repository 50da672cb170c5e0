"""Short checksums of all that a training step may depend on, to compare two processes by."""

import collections
import itertools
import random
import sys
import zlib
from functools import cache
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from torchmetrics import Metric, MetricCollection

from pl_train.checkpoint.streams import GENERATORS, OPAQUE, device_state

MAX_DEPTH, MAX_ITEMS = 4, 64
MAX_ELEMENTS = 1 << 20  # a larger array is summed where it is, not copied


def state(trainer: Trainer) -> dict[str, int]:
    """By the names that the user knows them under."""
    module, data = trainer.lightning_module, trainer.datamodule  # type: ignore[attr-defined]
    found: dict[str, Any] = {
        "Python's random stream": random.getstate(),
        "NumPy's random stream": np.random.get_state(),
        "torch's random stream": (torch.default_generator, device_state(trainer.strategy.root_device)),
        "the learning rate": [group.get("lr") for each in trainer.optimizers for group in each.param_groups],
    }
    for prefix, child in module.named_modules(prefix="self"):
        if not isinstance(child, Metric | MetricCollection):
            found |= _attributes(prefix, child)
            found |= {f"{prefix}.{name}": buffer for name, buffer in child.named_buffers(recurse=False)}
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    for owner in (
        data,
        *(each for each in callbacks if not type(each).__module__.startswith(("pl_train", "lightning"))),
    ):
        found |= _attributes(type(owner).__name__, owner)
    for source in {type(owner).__module__ for owner in (module, data) if owner is not None}:
        for name, value in vars(sys.modules[source]).items():
            if isinstance(value, (int, float, list, dict, torch.Tensor, *GENERATORS)) and not name.startswith("__"):
                found[f"the global {source}.{name}"] = value
    return {name: of(value) for name, value in found.items()}


def _attributes(prefix: str, owner: Any) -> dict[str, Any]:
    return {
        f"{prefix}.{name}": each for name, each in getattr(owner, "__dict__", {}).items() if name not in _inherited()
    }


@cache
def _inherited() -> set[str]:
    return {*vars(LightningModule()), *vars(LightningDataModule()), "_hparams", "_hparams_initial"} - {"training"}


def of(value: Any, depth: int = 0) -> int:
    return zlib.crc32(_contents(value, depth))


def _contents(value: Any, depth: int) -> bytes:
    if isinstance(value, bool | int | float | str | bytes | np.generic | None):
        return repr(value).encode()
    if isinstance(value, torch.Tensor):
        return _tensor(value)
    if isinstance(value, np.ndarray):
        return b"" if value.dtype.hasobject else value.flat[:MAX_ELEMENTS].tobytes()
    if isinstance(value, torch.Generator):
        return _tensor(value.get_state())
    if isinstance(value, random.Random):
        return b"" if isinstance(value, random.SystemRandom) else repr(value.getstate()).encode()
    if isinstance(value, np.random.Generator | np.random.RandomState):
        held = value.bit_generator.state if isinstance(value, np.random.Generator) else value.get_state()
        return _contents(held, 0)
    if depth >= MAX_DEPTH or isinstance(value, (*OPAQUE, torch.nn.Module, Optimizer, DataLoader)):
        return b""
    if isinstance(value, set | frozenset):
        return repr(len(value)).encode()
    if not isinstance(value, list | tuple | dict | collections.deque):
        value = dict(getattr(value, "__dict__", {}))
    items = value.values() if isinstance(value, dict) else value
    # The numbers of a long list are cheap to take in full, and a generator's state is one.
    limit = 1024 if all(isinstance(each, int | float) for each in itertools.islice(items, 8)) else MAX_ITEMS
    return repr([len(value), *(of(item, depth + 1) for item in itertools.islice(items, limit))]).encode()


def _tensor(tensor: torch.Tensor) -> bytes:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.layout != torch.strided or tensor.is_nested:
        return b""
    tensor = getattr(tensor, "to_local", tensor.detach)().detach().as_subclass(torch.Tensor)
    if tensor.numel() > MAX_ELEMENTS and tensor.is_floating_point():
        tensor = tensor.sum(-1)
    return tensor.cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
