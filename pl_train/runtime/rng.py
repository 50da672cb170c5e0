"""The one way to save and restore RNG state, as plain data."""

import random
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from pl_train.runtime.walk import GENERATOR_TYPES, Node, follow, walk

State = dict[str, Any]
GLOBAL_GENERATORS = {"python": random, "numpy": np.random, "torch": torch.default_generator}
# The Mersenne Twister's words are kept as bytes, as pickling them one by one would take most of a small save.
_PYTHON_WORDS, _NUMPY_WORDS = struct.Struct("<625I"), np.dtype("<u4")
_CPU_STATE_BYTES = len(torch.get_rng_state())
# `from random import choice` leads a walk to one of these.
_GLOBAL_IDS = {id(getattr(each, "__self__", each)) for each in (random.random, np.random.rand, torch.default_generator)}


def counts_epochs(name: str) -> bool:
    """Whether an attribute is an epoch counter, which `set_epoch` sets and a sampler uses as a seed."""
    return name.lower().strip("_") in ("epoch", "current_epoch", "cur_epoch", "epoch_idx")


def _slot(node: Node) -> tuple[dict[Any, Any], Any] | None:
    """Where to read the generator or the epoch counter at `node`, if it is one."""
    if isinstance(node.value, GENERATOR_TYPES) and id(node.value) not in _GLOBAL_IDS:
        return node.place or ({"": node.value}, "")
    # What is None now may be a generator later.
    is_due = node.attribute and (node.value is None or counts_epochs(node.attribute))
    return node.place if is_due or (node.is_global and node.value is None) else None


class Generators:
    """Python's, NumPy's and torch's global generators, and those that the roots lead to, with their epoch counters."""

    def __init__(self, *roots: Any, **named: Any) -> None:
        self._roots = {str(index): root for index, root in enumerate(roots)} | named
        nodes = [(node, slot) for node in walk(self._roots, skips_empty=True) if (slot := _slot(node))]
        self._slots = {node.path: slot for node, slot in nodes}
        self.counters = {node.path for node, _ in nodes if counts_epochs(node.attribute or "")}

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
                write_state(GLOBAL_GENERATORS[path], saved)
            # A checkpoint may name it by another of its routes.
            elif slot := self._slots.get(path) or ((node := follow(self._roots, path)) and _slot(node)):
                attributes, name = slot
                attributes[name] = saved if isinstance(saved, int) else write_state(attributes.get(name), saved)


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


def derived_seed(*parts: Any) -> int:
    return zlib.crc32(repr(parts).encode())


def forked(state: State, seed: int) -> State:
    """Another state of the same generators, which depends on both arguments. So those that were equal stay equal."""
    return {path: _forked(saved, derived_seed(saved, seed)) for path, saved in state.items()}


def _forked(saved: Any, seed: int) -> Any:
    if isinstance(saved, int) or not saved:  # an epoch counter, or SystemRandom
        return saved
    if isinstance(saved, bytes):
        return read_state(torch.Generator().manual_seed(seed)) if len(saved) == _CPU_STATE_BYTES else saved
    if isinstance(saved, Sequence):
        return read_state(random.Random(seed))
    return read_state(_numpy_generator(saved, seed))


def fork_device(device: torch.device, seed: int) -> None:
    if state := device_state(device):
        set_device_state(device, read_state(torch.Generator(device).manual_seed(derived_seed(state, seed))))


def changed(before: State, after: State) -> list[str]:
    return [path for path, value in after.items() if before.get(path) != value]


def read_state(generator: Any) -> Any:
    if isinstance(generator, random.SystemRandom):
        return ()
    if generator is random or isinstance(generator, random.Random):
        version, words, gaussian = generator.getstate()
        return version, _PYTHON_WORDS.pack(*words), gaussian
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    is_modern = isinstance(generator, np.random.Generator)
    state = generator.bit_generator.state if is_modern else generator.get_state(legacy=False)
    return _without_arrays(state) | {"modern": is_modern}


def write_state(generator: Any, saved: Any) -> Any:
    """Set the state of `generator`, or of a new one if that is None, and return it."""
    generator = _blank(saved) if generator is None else generator
    if isinstance(saved, bytes):
        generator.set_state(torch.frombuffer(bytearray(saved), dtype=torch.uint8))
    elif isinstance(saved, Sequence):
        if saved:
            version, words, gaussian = saved
            generator.setstate((version, _PYTHON_WORDS.unpack(words) if isinstance(words, bytes) else words, gaussian))
    elif saved["modern"]:
        generator.bit_generator.state = _with_arrays(saved)
    else:
        generator.set_state(_with_arrays(saved))
    return generator


def _blank(saved: Any) -> Any:
    if isinstance(saved, bytes):
        return torch.Generator("cpu" if len(saved) == _CPU_STATE_BYTES else torch.accelerator.current_accelerator())
    if isinstance(saved, Sequence):
        return random.Random() if saved else random.SystemRandom()
    return _numpy_generator(saved, None)


def _numpy_generator(saved: Any, seed: int | None) -> Any:
    kinds = np.random.BitGenerator.__subclasses__()
    kind = next(kind for kind in kinds if kind.__name__ == saved["bit_generator"])
    return (np.random.Generator if saved["modern"] else np.random.RandomState)(kind(seed))


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _without_arrays(value) for name, value in state.items()}
    if isinstance(state, np.ndarray):
        return state.tobytes() if state.dtype == _NUMPY_WORDS else state.tolist()
    return state


def _with_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _with_arrays(value) for name, value in state.items()}
    return np.frombuffer(state, _NUMPY_WORDS) if isinstance(state, bytes) else state


def device_state(device: torch.device) -> bytes | None:
    if device.type == "cpu":
        return None
    return torch.get_device_module(device).get_rng_state(device).numpy().tobytes()


def set_device_state(device: torch.device, saved: bytes | None) -> None:
    if saved is not None and len(saved) == len(device_state(device) or b""):
        torch.get_device_module(device).set_rng_state(torch.frombuffer(bytearray(saved), dtype=torch.uint8), device)
