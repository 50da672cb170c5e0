"""The one walk over the user's objects: their attributes, submodules and containers."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from random import Random
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader

from pl_train.compat.attributes import MEMBER_TABLES, SUBMODULES

MAX_DEPTH = 6  # submodules do not count
MAX_PARTS = 64  # a longer container holds samples, not the parts of a loader or a model
SCALARS = (type(None), bool, int, float, str)
CONTAINERS = (dict, list, tuple, deque, set, frozenset)
GENERATOR_TYPES = (Random, np.random.Generator, np.random.RandomState, torch.Generator)
OPAQUE = (type, ModuleType, FunctionType, Tensor, Trainer, LightningModule, LightningDataModule, *GENERATOR_TYPES)


class Node(NamedTuple):
    """A value, and where the walk found it."""

    value: Any
    name: str  # as the user would write it: self.blocks.0.options['rates'][0]
    path: str = ""  # as checkpoints store it, with positions in place of keys
    owner: Any = None  # the object or container that holds it
    attribute: str | None = None  # its name in `vars(owner)`, if it is there
    depth: int = 0
    is_submodule: bool = False


def is_part(node: Node) -> bool:
    """Whether `node` may hold state of the root. This is the usual limit of a walk."""
    # A set's order, and so its items' paths, differ between processes. Most empty dicts are torch's hook tables.
    if isinstance(node.owner, set | frozenset) or (isinstance(node.value, dict) and not dict.__len__(node.value)):
        return False
    return node.owner is None or node.is_submodule or (node.depth <= MAX_DEPTH and not isinstance(node.value, OPAQUE))


def walk(
    roots: Mapping[str, Any],
    enters: Callable[[Node], bool] = is_part,
    references: Callable[[Node], Iterable[tuple[str, Any]]] = lambda node: (),
    max_items: float = MAX_PARTS,
) -> Iterator[Node]:
    """Yield each root and what it holds, breadth first. An object is entered once, but yielded wherever it is held.

    `references` is called on entering a node, and names more values that it leads to. The items of a container that
    is longer than `max_items` are left out.
    """
    entered: dict[int, Any] = {}  # which also keeps the ids in use
    for name, root in roots.items():
        queue: deque[Iterable[Node]] = deque([[Node(root, name)]])
        while queue:
            for node in queue.popleft():
                yield node
                if type(node.value) in SCALARS or id(node.value) in entered or _is_member_table(node):
                    continue
                if enters(node):
                    entered[id(node.value)] = node.value
                    more = [Node(each, name, owner=node.value, depth=node.depth + 1) for name, each in references(node)]
                    queue += _members(node, max_items), more


def follow(root: Any, path: str) -> Node | None:
    """Return the node at `path`, even if a walk would reach its owner by another route first."""
    node: Node | None = Node(root, "")
    while node and node.path != path:
        node = next((each for each in _members(node, MAX_PARTS) if f"{path}.".startswith(f"{each.path}.")), None)
    return node


def _is_member_table(node: Node) -> bool:
    return node.attribute in MEMBER_TABLES and isinstance(node.owner, nn.Module) and isinstance(node.value, dict)


def _members(node: Node, max_items: float) -> Iterator[Node]:
    value, name, path, depth = node.value, node.name, node.path, node.depth + 1
    if isinstance(value, CONTAINERS) and len(value) <= max_items:
        for n, (key, item) in enumerate(_items(value)):
            label = key if isinstance(key, str | int | float) else n
            yield Node(item, f"{name}[{label!r}]", f"{path}.{n}", value, None, depth)
    # The attributes of a dict, such as an EasyDict, are usually its items again.
    if isinstance(value, type | MethodType | dict) or (isinstance(value, FunctionType) and node.owner is not None):
        return
    for attribute, item in list(getattr(value, "__dict__", {}).items()):
        member = Node(item, f"{name}.{attribute}", f"{path}.{attribute}", value, attribute, depth)
        if _is_member_table(member):  # its items count as the module's own
            is_submodule = attribute == SUBMODULES
            for n, (key, each) in enumerate(_items(item)):
                yield Node(each, f"{name}.{key}", f"{member.path}.{n}", value, None, depth - is_submodule, is_submodule)
        if not (isinstance(value, DataLoader) and attribute.startswith("_")):
            yield member


def _items(container: Any) -> list[tuple[Any, Any]]:
    if not isinstance(container, dict):
        return list(enumerate(container))
    # Past a subclass's own `items`, which may load or compute its values.
    return list((OrderedDict if isinstance(container, OrderedDict) else dict).items(container))


class Backup:
    """Remembers what some attributes are bound to and what some containers and tensors hold, to put it back."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        nodes = list(nodes)
        values = {id(node.value): node.value for node in nodes}.values()
        self._attributes = [node for node in nodes if node.attribute]
        self._containers = [(each, _items(each)) for each in values if isinstance(each, dict | list | set | deque)]
        tensors = [each for each in values if isinstance(each, Tensor) and each.layout == torch.strided]
        self._tensors = [(each, each.detach().to("cpu", copy=True)) for each in tensors if not each.is_meta]

    def restore(self) -> None:
        for container, before in self._containers:
            if [(key, id(each)) for key, each in _items(container)] != [(key, id(each)) for key, each in before]:
                container.clear()
                items = dict(before) if isinstance(container, dict) else [each for _, each in before]
                (container.extend if isinstance(container, list | deque) else container.update)(items)
        for node in self._attributes:
            vars(node.owner)[str(node.attribute)] = node.value
        for tensor, copy in self._tensors:
            if tensor.shape != copy.shape:
                tensor.data = copy.to(tensor.device)
            elif 0 not in tensor.stride() and not torch.equal(tensor.cpu(), copy):  # an expanded one cannot be written
                tensor.data.copy_(copy)
