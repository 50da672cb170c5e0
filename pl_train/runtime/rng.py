"""The one way to save and restore RNG state, as plain data."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from pl_train.runtime.walk import GENERATOR_TYPES, Node, follow, walk

State = dict[str, Any]
GLOBAL_GENERATORS = {"python": random, "numpy": np.random, "torch": torch.default_generator}


def counts_epochs(name: str) -> bool:
    """Whether an attribute is an epoch counter, which `set_epoch` sets and a sampler uses as a seed."""
    return name.lower().strip("_") in ("epoch", "current_epoch", "cur_epoch", "epoch_idx")


def _is_slot(node: Node) -> bool:
    # What is None now may be a generator later.
    may_be_generator = node.value is None or isinstance(node.value, GENERATOR_TYPES)
    return node.attribute is not None and (may_be_generator or counts_epochs(node.attribute))


class Generators:
    """Python's, NumPy's and torch's global generators, and those that `roots` hold, with their epoch counters."""

    def __init__(self, *roots: Any) -> None:
        self._roots = roots
        self._slots = {
            f"{index}{node.path}": (vars(node.owner), str(node.attribute))
            for index, root in enumerate(roots)
            for node in filter(_is_slot, walk({"": root}))
        }
        self.counters = {path for path, (_, name) in self._slots.items() if counts_epochs(name)}

    def get(self) -> State:
        state = {name: read_state(generator) for name, generator in GLOBAL_GENERATORS.items()}
        for path, (attributes, name) in self._slots.items():
            value = attributes.get(name)
            if isinstance(value, GENERATOR_TYPES):
                state[path] = read_state(value)
            elif type(value) is int and path in self.counters:
                state[path] = value
        return state

    def set(self, state: State) -> None:
        """Set the generators that `state` names, and leave the others."""
        for path, saved in state.items():
            if path in GLOBAL_GENERATORS:
                _write(GLOBAL_GENERATORS[path], saved)
            elif slot := self._slots.get(path) or self._follow(path):
                attributes, name = slot
                is_counter = isinstance(saved, int)
                attributes[name] = saved if is_counter else _write(attributes.get(name) or _blank(saved), saved)

    def _follow(self, path: str) -> tuple[dict[str, Any], str] | None:
        """Find a generator that a checkpoint names by another of its routes."""
        index, dot, rest = path.partition(".")
        node = follow(self._roots[int(index)], dot + rest) if int(index) < len(self._roots) else None
        return (vars(node.owner), str(node.attribute)) if node and _is_slot(node) else None


@contextmanager
def preserved(*roots: Any, devices: Sequence[torch.device] = ()) -> Iterator[None]:
    """Undo the block's draws from the global generators, from those of `roots` and from those of `devices`."""
    generators = Generators(*roots)
    state, on_devices = generators.get(), {device: device_state(device) for device in devices}
    try:
        yield
    finally:
        generators.set(state)
        for device, saved in on_devices.items():
            set_device_state(device, saved)


@contextmanager
def seeded(seed: int, devices: Sequence[torch.device] = ()) -> Iterator[None]:
    """Run the block with the global generators and those of `devices` seeded, and then restore them."""
    accelerators = [device for device in devices if device.type not in ("cpu", "meta")]
    with preserved(devices=accelerators):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        for device in accelerators:
            set_device_state(device, read_state(torch.Generator(device).manual_seed(seed)))
        yield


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
    state = generator.bit_generator.state if is_modern else generator.get_state(legacy=False)
    return _without_arrays(state) | {"modern": is_modern}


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


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _without_arrays(value) for name, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def device_state(device: torch.device) -> bytes | None:
    if device.type == "cpu":
        return None
    return torch.get_device_module(device).get_rng_state(device).numpy().tobytes()


def set_device_state(device: torch.device, saved: bytes | None) -> None:
    if saved is not None and len(saved) == len(device_state(device) or b""):
        torch.get_device_module(device).set_rng_state(torch.frombuffer(bytearray(saved), dtype=torch.uint8), device)
