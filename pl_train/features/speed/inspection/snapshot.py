"""Records all that a step's Python can reach, so that a change is seen before a stale graph is replayed."""

import gc
import logging
import operator
import site
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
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
from pl_train.runtime.walk import CONTAINERS, GENERATOR_TYPES, Node, walk

MAX_OBJECTS = 300_000
MAX_ITEMS = 10_000  # of a longer container only the length is watched
PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic)
METRICS = (Metric, MetricCollection)
CLOSED = (Trainer, Hooks, Logger, logging.Logger, DataLoader, *METRICS, *GENERATOR_TYPES, Iterator, np.ndarray)
NOT_OF_A_MODULE = {*BOOKKEEPING, "training_step", "backward"}  # as attributes, these are our wrappers
NOT_OF_A_CLASS = {"__annotations__", "__slotnames__"}  # Python adds them when they are first asked for
PL_TRAIN = f"{Path(__file__).parents[3]}/"
LIBRARIES = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages(), PL_TRAIN, "<frozen")
_IS_TRAINED = operator.attrgetter("requires_grad")

Members = list[tuple[str, Any]]
Place = tuple[str, int]  # a path, and how often it has come before: two modules may have like-named globals


def is_library(file: str) -> bool:
    return file.startswith(LIBRARIES)


class Snapshot:
    """The walk from `roots`, which here also follows slots, closures, and the user's classes and globals."""

    def __init__(self, roots: dict[str, Any], device: torch.device) -> None:
        self._roots, self._device = roots, device
        self._package = type(roots["self"]).__module__.partition(".")[0]  # the user's, even if it is installed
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
        for node in filter(_is_watched, walk(self._roots, _is_entered, self._references, MAX_ITEMS)):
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

    def _references(self, node: Node) -> Members:
        """Return what an object leads to beside its attributes and items. Have `_quick_look` cover all of them."""
        name, value = node.name, node.value
        if isinstance(value, FunctionType):
            return self._of_function(value)
        if isinstance(value, type):
            own = [each for each in value.__mro__ if self._is_users(sys.modules.get(each.__module__))]
            self._views += [vars(each).values() for each in own]
            named = [(cls, key, each) for cls in own for key, each in vars(cls).items() if key not in NOT_OF_A_CLASS]
            return [(f"{cls.__name__}.{key}", each) for cls, key, each in named]
        members: Members = []
        if type(value).__dictoffset__:
            self._views.append(vars(value).values())
            if isinstance(value, Dataset):
                return []
            if isinstance(value, dict):
                members += [(f"{name}.{key}", each) for key, each in vars(value).items()]
        if hasattr(type(value), "__slots__") or isinstance(value, CellType | MethodType | partial | property):
            self._holders.append(value)
            members += [(name, each) for each in gc.get_referents(value)]
        elif isinstance(value, staticmethod | classmethod):
            members.append((name, value.__func__))
        return [*members, (f"type({name})", type(value))] if id(type(value)) not in self._places else members

    def _of_function(self, function: FunctionType) -> Members:
        wrapped = vars(function).get("__wrapped__")
        members: Members = [(function.__name__, wrapped)] if wrapped else []
        if not self._is_users(function.__globals__):
            return members
        members += zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        members.append((f"the defaults of {function.__name__}", (function.__defaults__, function.__kwdefaults__)))
        names, spaces = [*_names(function.__code__)], [function.__globals__]
        for space in spaces:  # a global may be one of the user's own modules, which the function then reads from
            if id(space) not in self._namespaces:
                self._namespaces.add(id(space))
                self._views.append(space.values())
            named = [(name, space[name]) for name in names if name in space]
            members += named
            inner = [vars(each) for _, each in named if isinstance(each, ModuleType) and self._is_users(each)]
            spaces += [each for each in inner if not any(each is known for known in spaces)]
        return members

    def _is_users(self, module: ModuleType | dict[str, Any] | None) -> bool:
        space = vars(module) if isinstance(module, ModuleType) else module or {}
        name, file = space.get("__name__", ""), space.get("__file__")
        return name.partition(".")[0] in (self._package, "__main__") or bool(file and not is_library(file))


def _is_watched(node: Node) -> bool:
    if isinstance(node.owner, nn.Module):
        return node.attribute not in NOT_OF_A_MODULE
    # A dataset's settings, and not its samples.
    return not (isinstance(node.owner, Dataset) and node.path) or isinstance(node.value, (Tensor, *PLAIN))


def _is_entered(node: Node) -> bool:
    return _is_watched(node) and not isinstance(node.value, (Tensor, ModuleType, *PLAIN, *CLOSED))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _names(each)


def _is_dense(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided and not value.is_nested


def _numbers(tensors: list[Tensor], parameters: list[Tensor]) -> list[int]:
    memory = [*map(Tensor.data_ptr, tensors), *map(Tensor.numel, tensors)]
    return [*memory, *map(_IS_TRAINED, parameters), *map(any, map(TENSOR_HOOKS, parameters))]


def _content(array: Any) -> bytes:
    if isinstance(array, Tensor):
        array = array.detach().reshape(-1).contiguous().view(torch.uint8).numpy()
    return array.tobytes()
