"""Notes all that a step's Python can reach, so that a change is seen before a graph is replayed that predates it."""

import gc
import logging
import operator
import site
import sys
import sysconfig
from collections import Counter, deque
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

from pl_train.checkpoint.streams import GENERATORS
from pl_train.internals.hooks import Hooks
from pl_train.internals.stepping import BOOKKEEPING, MEMBER_TABLES, TENSOR_HOOKS
from pl_train.speed.watching import Unsafe

LONGEST_WATCHED = 10_000  # of a longer collection only the length is watched, and of a larger array the identity
MOST_WATCHED = 300_000
PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic)
METRICS = (Metric, MetricCollection)
CLOSED = (Trainer, Hooks, Logger, logging.Logger, DataLoader, *METRICS, *GENERATORS, Iterator, np.ndarray)
NOT_OF_A_MODULE = {*BOOKKEEPING, "training_step", "backward"}  # as attributes, these are stand-ins of ours
NOT_OF_A_CLASS = {"__annotations__", "__slotnames__"}  # Python adds them when they are first asked for
LIBRARIES = (
    *(sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()),
    *(str(Path(__file__).parents[2]) + "/", "<frozen"),
)
_IS_TRAINED = operator.attrgetter("requires_grad")

Members = list[tuple[str, Any]]
Place = tuple[str, int]  # a path, and how often it has come before: two modules may have like-named globals


def is_library(file: str) -> bool:
    return file.startswith(LIBRARIES)


class Snapshot:
    """Follows attributes and items, and in the user's own code also class attributes, closures and globals."""

    def __init__(self, roots: dict[str, Any], device: torch.device) -> None:
        self._roots, self._device = roots, device
        self._package = type(roots["self"]).__module__.partition(".")[0]  # the user's, even if it is installed
        self._take()

    def change(self) -> str | None:
        """The path of something that has changed since the last call."""
        objects, figures = self._glance()
        if figures == self._figures and all(map(operator.is_, objects, self._objects)):
            return None
        # An equal value in an old one's place, such as a new empty list, is no change.
        before, _alive = self._marks, self.found
        self._take()
        return next((at[0] for at in self._marks | before if before.get(at, ...) != self._marks.get(at, ...)), None)

    @property
    def metrics(self) -> list[Metric | MetricCollection]:
        """Their insides are not watched: validation resets them, and a replayed step still feeds them."""
        parts = [part for _, each in self.found if isinstance(each, METRICS) for part in each.modules()]
        return [each for each in parts if isinstance(each, METRICS)]

    def _glance(self) -> tuple[list[Any], list[Any]]:
        """This comes before every step, so all its loops run in C."""
        objects = [*chain.from_iterable(self._views), *gc.get_referents(*self._holders)]
        figures = [len(objects), *map(len, self._collections), *map(_content, self._on_host)]
        return objects, figures + _figures(self._tensors, self._parameters)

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
        self._spaces: set[int] = set()  # of globals
        self._uses: Counter[str] = Counter()
        for root in self._roots.items():  # one by one, so that a parameter is named as the module's
            queue = deque([root])
            while queue:
                queue += self._visit(*queue.popleft())
        self._objects, self._figures = self._glance()

    def _visit(self, path: str, value: Any) -> Members:
        if len(self._marks) == MOST_WATCHED:
            raise Unsafe(f"the module holds too many objects to watch, such as `{path}`")
        place = path, self._uses[path]
        self._uses[path] += 1
        self._marks[place] = self._places.get(id(value)) or self._mark(value)
        if isinstance(value, PLAIN) or id(value) in self._places:
            return []
        self._places[id(value)] = place
        self.found.append((path, value))
        return self._members(path, value)

    def _mark(self, value: Any) -> Any:
        """What stands for `value` in a comparison, apart from its members."""
        if isinstance(value, PLAIN):
            return type(value), value
        if isinstance(value, dict):
            return len(value) if len(value) > LONGEST_WATCHED else [*map(self._mark, value)]
        if isinstance(value, list | tuple | deque | set | frozenset):
            return type(value), len(value)
        if isinstance(value, MethodType):
            return id(value.__func__)
        tensors = [value] if _is_dense(value) else []
        return id(value), _figures(tensors, tensors), _content(value) if self._is_on_host(value) else None

    def _is_on_host(self, value: Any) -> bool:
        """A graph reads the device's tensors anew, but these only when it is captured."""
        if isinstance(value, np.ndarray):
            return value.size <= LONGEST_WATCHED
        return _is_dense(value) and value.is_cpu and value.device != self._device and value.numel() <= LONGEST_WATCHED

    def _members(self, path: str, value: Any) -> Members:
        """Also has `_glance` look at the places that hold them."""
        if self._is_on_host(value):
            self._on_host.append(value)
        if _is_dense(value):
            self._tensors.append(value)
            self._parameters += [value] if isinstance(value, nn.Parameter) else []
        if isinstance(value, (Tensor, ModuleType, *CLOSED)):
            return []
        if isinstance(value, Dataset) and type(value).__dictoffset__:  # its settings, and not its samples
            return [each for each in self._attributes(path, vars(value)) if isinstance(each[1], (Tensor, *PLAIN))]
        if isinstance(value, FunctionType):
            return self._of_function(value)
        if isinstance(value, type):
            own = [each for each in value.__mro__ if self._is_users(sys.modules.get(each.__module__))]
            return [member for each in own for member in self._attributes(each.__name__, vars(each))]
        members = self._items(path, value)
        if hasattr(type(value), "__slots__") or isinstance(value, CellType | MethodType | partial | property):
            self._holders.append(value)
            members += [(path, each) for each in gc.get_referents(value)]
        elif isinstance(value, staticmethod | classmethod):
            members.append((path, value.__func__))
        if type(value).__dictoffset__:
            members += self._attributes(path, vars(value), isinstance(value, nn.Module))
        return [*members, (f"type({path})", type(value))] if id(type(value)) not in self._places else members

    def _items(self, path: str, value: Any) -> Members:
        if not isinstance(value, dict | list | tuple | deque | set | frozenset):
            return []
        self._collections.append(value)
        if len(value) > LONGEST_WATCHED:
            return []
        if not isinstance(value, dict):
            self._views.append(value)
            return [(f"{path}[{at}]", each) for at, each in enumerate([*value])]
        if value:
            self._views += dict.keys(value), dict.values(value)
        items = enumerate([*dict.items(value)])
        return [(f"{path}[{key if isinstance(key, PLAIN) else at!r}]", each) for at, (key, each) in items]

    def _attributes(self, path: str, attributes: Any, of_module: bool = False) -> Members:
        self._views.append(attributes.values())
        members: Members = []
        for name, each in [*attributes.items()]:
            if of_module and name in MEMBER_TABLES:
                members += self._attributes(path, each)
            elif name not in (NOT_OF_A_MODULE if of_module else NOT_OF_A_CLASS):
                members.append((f"{path}.{name}", each))
        return members

    def _of_function(self, function: FunctionType) -> Members:
        wrapped = vars(function).get("__wrapped__")
        members: Members = [(function.__name__, wrapped)] if wrapped else []
        if not self._is_users(function.__globals__):
            return members
        members += zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        members.append((f"the defaults of {function.__name__}", (function.__defaults__, function.__kwdefaults__)))
        names, spaces = [*_names(function.__code__)], [function.__globals__]
        for space in spaces:  # a global may be one of the user's own modules, which the function then reads from
            if id(space) not in self._spaces:
                self._spaces.add(id(space))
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


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _names(each)


def _is_dense(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided and not value.is_nested


def _figures(tensors: list[Tensor], parameters: list[Tensor]) -> list[int]:
    memory = [*map(Tensor.data_ptr, tensors), *map(Tensor.numel, tensors)]
    return [*memory, *map(_IS_TRAINED, parameters), *map(any, map(TENSOR_HOOKS, parameters))]


def _content(array: Any) -> bytes:
    if isinstance(array, Tensor):
        array = array.detach().reshape(-1).contiguous().view(torch.uint8).numpy()
    return array.tobytes()
