"""Records all that a step's Python can reach, so that a change is seen before a stale graph is replayed."""

import gc
import logging
import operator
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Metric, MetricCollection

from pl_train.compat.attributes import BOOKKEEPING, TENSOR_HOOKS
from pl_train.features.speed.inspection import NeedsPython
from pl_train.hooks import Hooks
from pl_train.runtime.members import FIELDS, globals_of, is_users, table_of
from pl_train.runtime.walk import CONTAINERS, GENERATOR_TYPES, Node, walk

MAX_OBJECTS = 300_000
MAX_ITEMS = 10_000  # of a longer container only the length is watched
PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic)
METRICS = (Metric, MetricCollection)
CLOSED = (Trainer, Hooks, Logger, logging.Logger, DataLoader, *METRICS, *GENERATOR_TYPES, Iterator, np.ndarray)
NOT_OF_A_MODULE = {*BOOKKEEPING, "training_step", "backward"}  # as attributes, these are our wrappers
_IS_TRAINED = operator.attrgetter("requires_grad")

Members = list[tuple[str, Any]]
Place = tuple[str, int]  # a path, and how often it has come before: two modules may have like-named globals


class Snapshot:
    """The walk from `roots`, with a quick way to tell whether it would still find the same."""

    def __init__(self, roots: dict[str, Any], device: torch.device) -> None:
        self._roots, self._device = roots, device
        self._take()

    def change(self) -> str | None:
        """Return the name of something that has changed since the last call."""
        objects, numbers = self._quick_look()
        if numbers == self._numbers and all(map(operator.is_, objects, self._objects)):
            return None
        # An equal value in an old one's place, such as a new empty list, is no change.
        before, _alive = self._marks, self.found
        self._take()
        return next((at[0] for at in self._marks | before if before.get(at, ...) != self._marks.get(at, ...)), None)

    @property
    def metrics(self) -> list[Metric | MetricCollection]:
        """The metrics that were found. Their state is not compared: validation resets it, and replays still feed it."""
        parts = [part for _, each in self.found if isinstance(each, METRICS) for part in each.modules()]
        return [each for each in parts if isinstance(each, METRICS)]

    def _quick_look(self) -> tuple[list[Any], list[Any]]:
        """List the identities and sizes of all that is watched. This runs before every step, so its loops run in C."""
        objects = [*chain.from_iterable(self._views), *gc.get_referents(*self._holders)]
        numbers = [len(objects), *map(len, self._collections), *map(_content, self._on_host)]
        return objects, numbers + _numbers(self._tensors, self._parameters)

    def _take(self) -> None:
        self.found: Members = []  # each object, by its shortest path
        self._marks: dict[Place, Any] = {}
        self._views: list[Any] = []
        self._collections: list[Any] = []
        self._holders: list[Any] = []
        self._tensors: list[Tensor] = []
        self._parameters: list[Tensor] = []
        self._on_host: list[Any] = []
        self._places: dict[int, Place] = {}  # of `found`, by id
        self._namespaces: set[int] = set()  # of globals
        uses: Counter[str] = Counter()
        for node in filter(_is_watched, walk(self._roots, self._enter, MAX_ITEMS)):
            if len(self._marks) == MAX_OBJECTS:
                raise NeedsPython(f"the module holds too many objects to watch, such as `{node.name}`")
            place, value = (node.name, uses[node.name]), node.value
            uses[node.name] += 1
            self._marks[place] = self._places.get(id(value)) or self._mark(value)
            if not isinstance(value, PLAIN) and id(value) not in self._places:
                self._places[id(value)] = place
                self.found.append((node.name, value))
                self._watch(value)
        self._objects, self._numbers = self._quick_look()

    def _mark(self, value: Any) -> Any:
        """What stands for `value` in a comparison, apart from its members."""
        if isinstance(value, PLAIN):
            return type(value), value
        if isinstance(value, dict):
            return len(value) if len(value) > MAX_ITEMS else [*map(self._mark, value)]
        if isinstance(value, CONTAINERS):
            return type(value), len(value)
        if isinstance(value, MethodType):
            return id(value.__func__)
        tensors = [value] if _is_dense(value) else []
        return id(value), _numbers(tensors, tensors), _content(value) if self._is_on_host(value) else None

    def _is_on_host(self, value: Any) -> bool:
        """Whether `value` is a small host array. A graph reads the device's tensors anew, but these only at capture."""
        if isinstance(value, np.ndarray):
            return value.size <= MAX_ITEMS
        return _is_dense(value) and value.is_cpu and value.device != self._device and value.numel() <= MAX_ITEMS

    def _watch(self, value: Any) -> None:
        """Have `_quick_look` cover a tensor's memory or a container's items."""
        if self._is_on_host(value):
            self._on_host.append(value)
        if _is_dense(value):
            self._tensors.append(value)
            self._parameters += [value] if isinstance(value, nn.Parameter) else []
        if isinstance(value, CONTAINERS):
            self._collections.append(value)
            if 0 < len(value) <= MAX_ITEMS:
                self._views += [dict.keys(value), dict.values(value)] if isinstance(value, dict) else [value]

    def _enter(self, node: Node) -> bool:
        """Return whether the walk enters an object. If so, have `_quick_look` cover all that it leads to."""
        value = node.value
        if not _is_watched(node) or isinstance(value, (Tensor, ModuleType, *PLAIN, *CLOSED)):
            return False
        if type(value).__module__.startswith("pl_train.features"):  # a wrapper of ours, which leads to the whole run
            return False
        if isinstance(value, type):
            self._views += [vars(value).values()] if is_users(value) else []
        elif isinstance(value, FunctionType):
            self._watch_function(value)
        else:
            self._views += [table_of(value).values()] if type(value).__dictoffset__ else []
            if hasattr(type(value), "__slots__") or type(value) in FIELDS:
                self._holders.append(value)
        return True

    def _watch_function(self, function: FunctionType) -> None:
        if is_users(function):
            self._holders += function.__closure__ or ()
            for space in (function.__globals__, *(space for space, _ in globals_of(function))):
                if id(space) not in self._namespaces:
                    self._namespaces.add(id(space))
                    self._views.append(space.values())


def _is_watched(node: Node) -> bool:
    if isinstance(node.owner, nn.Module):
        return node.attribute not in NOT_OF_A_MODULE
    # A dataset's settings, and not its samples.
    return not isinstance(node.owner, Dataset) or isinstance(node.value, (Tensor, *PLAIN))


def _is_dense(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided and not value.is_nested


def _numbers(tensors: list[Tensor], parameters: list[Tensor]) -> list[int]:
    memory = [*map(Tensor.data_ptr, tensors), *map(Tensor.numel, tensors)]
    return [*memory, *map(_IS_TRAINED, parameters), *map(any, map(TENSOR_HOOKS, parameters))]


def _content(array: Any) -> bytes:
    if isinstance(array, Tensor):
        array = array.detach().reshape(-1).contiguous().view(torch.uint8).numpy()
    return array.tobytes()
