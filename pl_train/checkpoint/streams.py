"""The random generators that a piece of a program may draw from, read and set as plain data."""

import random
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from torch.utils.data import DataLoader, Dataset, IterableDataset

State = dict[str, Any]

MAX_DEPTH = 6
MAX_ITEMS = 64  # a longer list holds samples, not the parts of a loader
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
OPAQUE = (type, types.ModuleType, types.FunctionType, torch.Tensor, Trainer, LightningModule, LightningDataModule)


def attributes(root: Any, into_datasets: bool = True) -> Iterator[tuple[str, Any, str]]:
    """The path, owner and name of each attribute of `root` and of the objects that it is made of."""
    seen = set()

    def walk(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any, str]]:
        if id(value) in seen or depth > MAX_DEPTH or (depth and isinstance(value, OPAQUE + GENERATORS)):
            return
        seen.add(id(value))
        if isinstance(value, list | tuple | dict):
            if len(value) <= MAX_ITEMS:
                for index, item in enumerate(value.values() if isinstance(value, dict) else value):
                    yield from walk(item, f"{path}.{index}", depth + 1)
        elif into_datasets or not isinstance(value, Dataset) or isinstance(value, IterableDataset):
            for name, item in list(getattr(value, "__dict__", {}).items()):
                if not (isinstance(value, DataLoader) and name.startswith("_")):
                    yield f"{path}.{name}", value, name
                    yield from walk(item, f"{path}.{name}", depth + 1)

    return walk(root, "", 0)


def counts_epochs(name: str) -> bool:
    """Such an attribute is set from outside, by `set_epoch`, and read as a seed."""
    return name.lower().strip("_") in ("epoch", "current_epoch", "cur_epoch", "epoch_idx")


class Streams:
    """Python's, NumPy's and torch's global generators, and those that `roots` hold, with their epoch counters."""

    def __init__(self, *roots: Any) -> None:
        self._slots = {
            f"{index}{path}": (owner, name)
            for index, root in enumerate(roots)
            for path, owner, name in attributes(root)
            # What is None now may be a generator later.
            if isinstance(vars(owner)[name], (*GENERATORS, type(None))) or counts_epochs(name)
        }
        self.counters = {path for path, (_, name) in self._slots.items() if counts_epochs(name)}

    def get(self) -> State:
        state = {
            "python": random.getstate(),
            "numpy": read_state(np.random),
            "torch": read_state(torch.default_generator),
        }
        for path, (owner, name) in self._slots.items():
            value = vars(owner).get(name)
            if isinstance(value, GENERATORS):
                state[path] = read_state(value)
            elif type(value) is int and path in self.counters:
                state[path] = value
        return state

    def set(self, state: State) -> None:
        """Set the streams that `state` names, and leave the others."""
        for path, saved in state.items():
            if path == "python":
                random.setstate(saved)
            elif path in ("numpy", "torch"):
                _write(np.random if path == "numpy" else torch.default_generator, saved)
            elif path in self._slots:
                owner, name = self._slots[path]
                if isinstance(saved, int):
                    vars(owner)[name] = saved
                else:
                    vars(owner)[name] = _write(vars(owner).get(name) or _blank(saved), saved)


def changed(before: State, after: State) -> list[str]:
    return [path for path, value in after.items() if before.get(path) != value]


def read_state(generator: Any) -> Any:
    if isinstance(generator, random.SystemRandom):
        return ()
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    is_modern = isinstance(generator, np.random.Generator)
    return _listed(generator.bit_generator.state if is_modern else generator.get_state(legacy=False)) | {
        "modern": is_modern
    }


def _write(generator: Any, saved: Any) -> Any:
    if isinstance(saved, bytes):
        generator.set_state(torch.frombuffer(bytearray(saved), dtype=torch.uint8))
    elif isinstance(saved, Sequence):
        if saved:
            generator.setstate(saved)
    elif saved["modern"]:
        generator.bit_generator.state = saved
    else:
        generator.set_state(saved)
    return generator


def _blank(saved: Any) -> Any:
    if isinstance(saved, bytes):
        return torch.Generator()
    if isinstance(saved, Sequence):
        return random.Random() if saved else random.SystemRandom()
    kind = next(kind for kind in np.random.BitGenerator.__subclasses__() if kind.__name__ == saved["bit_generator"])
    return (np.random.Generator if saved["modern"] else np.random.RandomState)(kind())


def _listed(state: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _listed(value) if isinstance(value, dict) else value.tolist() if isinstance(value, np.ndarray) else value
        for name, value in state.items()
    }


def device_state(device: torch.device) -> bytes | None:
    if device.type == "cpu":
        return None
    return torch.get_device_module(device).get_rng_state(device).numpy().tobytes()


def set_device_state(device: torch.device, saved: bytes | None) -> None:
    if saved is not None and len(saved) == len(device_state(device) or b""):
        torch.get_device_module(device).set_rng_state(torch.frombuffer(bytearray(saved), dtype=torch.uint8), device)
