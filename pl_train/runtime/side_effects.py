"""Undoes what a step or a pass that is no part of the user's run does to their objects."""

import array
import bisect
import itertools
import operator
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler

from pl_train.compat.attributes import BUFFERS
from pl_train.runtime import rng
from pl_train.runtime.members import ABSENT, attributes_of, fill, is_internal, is_users, items_of, set_attribute
from pl_train.runtime.walk import CONTAINERS, SCALARS, Node, is_member_table, is_open, is_part, roots_of, walk

MAX_ITEMS = 10_000  # the items of a longer container are restored, but not what they hold in turn
MAX_SHALLOW_ITEMS = 200_000  # a still longer one only gets the same items back
MAX_BYTES = 1 << 28  # of all arrays that are copied, the smallest first. Weights that were asked for come on top
MUTABLE = (dict, list, set, deque)
BYTES = (bytearray, array.array)
DATA = (Dataset, DataLoader, Sampler, Optimizer)  # which keep their state


class Backup:
    """Remembers what the roots' objects, containers, arrays and globals hold, to put it back in place.

    `unsaved` lists what it cannot put back, and that a step may yet change: large arrays, open files, datasets.
    """

    def __init__(self, roots: Mapping[str, Any], with_parameters: bool = False) -> None:
        found = list(walk(roots, _is_entered, MAX_ITEMS))
        nodes = [node for node in found if _is_state(node)]
        self.values = _distinct(node.value for node in nodes)
        shallow = _distinct([*self.values, *(item for each in self.values for item in _unwalked_items(each))])
        self._globals = [(*node.place, node.value) for node in nodes if node.is_global and node.place]
        self._objects = [(each, _own_attributes(each)) for each in shallow if _has_attributes(each)]
        self._containers = [(each, _contents(each)) for each in shallow if isinstance(each, MUTABLE)]
        arrays = [each for each in self.values if _is_writable(each)]
        copied = smallest([each for each in arrays if not isinstance(each, nn.Parameter | np.memmap)], MAX_BYTES)
        if with_parameters:
            members = {id(node.value) for node in nodes if isinstance(node.owner, nn.Module)}
            weights = [each for each in arrays if isinstance(each, nn.Parameter) or id(each) in members]
            copied = _distinct([*copied, *(each for each in weights if isinstance(each, Tensor))])
        self._arrays = [(each, _copy(each)) for each in copied]
        lacking = {id(each) for each in self.values if _is_closed(each)} - set(map(id, copied))
        unsaved = (node for node in reversed(found) if id(node.value) in lacking or isinstance(node.value, Dataset))
        self.unsaved = [*{id(node.value): node for node in unsaved}.values()][::-1]

    def restore(self) -> None:
        for container, before in self._containers:
            now = _contents(container)
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                is_dict = isinstance(container, dict)
                fill(container, [*zip(before[::2], before[1::2], strict=True)] if is_dict else items_of(before))
        for owner, attributes in self._objects:
            current = _own_attributes(owner)
            for name in attributes | current:
                if attributes.get(name, ABSENT) is not current.get(name, ABSENT):
                    set_attribute(owner, name, attributes.get(name, ABSENT))
        for space, name, value in self._globals:
            space[name] = value
        for each, copy in self._arrays:
            _write(each, copy)


@contextmanager
def undone(trainer: Trainer, with_parameters: bool = False) -> Iterator[None]:
    """Undo what the block changes in the module, the data module and the user's callbacks, and what it draws."""
    roots = roots_of(trainer)
    backup = Backup(roots, with_parameters)
    with rng.preserved(*roots.values(), devices=[trainer.strategy.root_device]):
        try:
            yield
        finally:
            backup.restore()


def smallest(arrays: list[Any], max_bytes: int) -> list[Any]:
    """As many of `arrays` as fit in `max_bytes`."""
    arrays = sorted(arrays, key=_size)
    return arrays[: bisect.bisect(list(itertools.accumulate(map(_size, arrays))), max_bytes)]


def _size(value: Any) -> int:
    return (memoryview(value) if isinstance(value, BYTES) else value).nbytes


def _distinct(values: Iterable[Any]) -> list[Any]:
    return [*{id(each): each for each in values if type(each) not in SCALARS}.values()]


def _unwalked_items(value: Any) -> list[Any]:
    if not isinstance(value, CONTAINERS) or not MAX_ITEMS < len(value) <= MAX_SHALLOW_ITEMS:
        return []
    return [each for _, each in items_of(value) if not isinstance(each, DATA)]


def _is_state(node: Node) -> bool:
    if is_member_table(node):
        return node.attribute == BUFFERS
    return not isinstance(node.value, DATA) and not (node.attribute and is_internal(node.owner, node.attribute))


def _is_entered(node: Node) -> bool:
    return _is_state(node) and is_part(node)


def _has_attributes(value: Any) -> bool:
    if isinstance(value, type | FunctionType):
        return is_users(value)
    return type(value) not in CONTAINERS and is_open(type(value))


def _own_attributes(owner: Any) -> dict[str, Any]:
    return {name: each for name, each in attributes_of(owner).items() if not is_internal(owner, name)}


def _contents(container: Any) -> list[Any]:
    return [each for item in items_of(container) for each in item] if isinstance(container, dict) else list(container)


def _is_writable(value: Any) -> bool:
    """Whether it is an array that can be copied, and written back."""
    if isinstance(value, np.ndarray):
        return value.flags.writeable
    if not isinstance(value, Tensor):
        return isinstance(value, BYTES)
    if nn.parameter.is_lazy(value) or value.layout != torch.strided or value.is_meta or value.is_nested:
        return False
    if isinstance(value, nn.Parameter):
        return True
    # A subclass that dispatches for itself may be sharded or quantized, and FSDP frees the storage of its views.
    is_plain = type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_plain and bool(value.untyped_storage().nbytes() or not value.numel())


def _is_closed(value: Any) -> bool:
    """Whether it may have state that the walk does not see, apart from the weights."""
    if isinstance(value, Tensor | np.ndarray):
        return _is_writable(value) and not isinstance(value, nn.Parameter)
    return not is_open(type(value))


def _copy(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    return value.copy() if isinstance(value, np.ndarray) else value[:]


def _write(value: Any, copy: Any) -> None:
    if isinstance(value, BYTES):
        value[:] = copy
    elif isinstance(value, np.ndarray):
        value[...] = copy
    elif value.shape != copy.shape:
        value.data = copy.to(value.device)
    elif not _is_expanded(value) and not torch.equal(value.cpu(), copy):
        with torch.inference_mode(value.is_inference()):
            value.data.copy_(copy)


def _is_expanded(tensor: Tensor) -> bool:
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
