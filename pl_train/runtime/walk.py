"""The one walk over the user's objects: attributes, slots, containers, methods, partials, closures and globals."""

import sys
from argparse import Namespace
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from random import Random
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from pl_train.compat.attributes import MEMBER_TABLES
from pl_train.hooks import Hooks, user_callbacks
from pl_train.runtime.members import FIELDS, attributes_of, globals_of, items_of, once_per_type, table_of, users_classes

MAX_PARTS = 64  # a longer container holds samples, unless it begins with one of PARTS
MAX_NODES = 500_000  # from one root. The nearest come first
SCALARS = frozenset([type(None), bool, int, float, str, bytes])
CONTAINERS = (dict, list, tuple, deque, set, frozenset)
GENERATOR_TYPES = (Random, np.random.Generator, np.random.RandomState, torch.Generator)
PARTS = (nn.Module, Dataset, Sampler, DataLoader, *GENERATOR_TYPES)
CLOSED = (ModuleType, Tensor, np.ndarray, Enum, Trainer, Logger, Hooks, *GENERATOR_TYPES)
OPEN = (
    *(type, FunctionType, *FIELDS, *CONTAINERS, SimpleNamespace, Namespace, UserDict, UserList),
    *(*PARTS, Optimizer, LRScheduler, CombinedLoader, LightningDataModule, Callback),
)
# Apart from OPEN, their objects lead to connections, threads and caches, and to nothing that decides a result.
INFRASTRUCTURE = {*sys.stdlib_module_names, "lightning", "torch", "deepspeed", "wandb", "tqdm", "rich", "pl_train"}
INFRASTRUCTURE |= {"boto3", "botocore", "fsspec", "s3fs", "requests", "matplotlib", "pandas", "omegaconf"}


class Node(NamedTuple):
    """A value, and where the walk found it."""

    value: Any
    name: str  # as the user would write it: self.blocks.0.options['rates'][0]
    path: str = ""  # as checkpoints store it, with positions in place of keys
    owner: Any = None  # the object or container that holds it
    attribute: str | None = None  # its name in `attributes_of(owner)`, if it is there
    place: tuple[dict[Any, Any], Any] | None = None  # the dict that holds it, if one does, and its key
    is_global: bool = False


def roots_of(trainer: Any) -> dict[str, Any]:
    """The module, the data module and the user's callbacks, by the names that messages and checkpoints give them."""
    roots = {"self": trainer.lightning_module, "datamodule": trainer.datamodule}
    for callback in user_callbacks(trainer):
        roots[unused_name(type(callback).__name__, roots)] = callback
    return roots


def unused_name(name: str, used: Mapping[str, Any]) -> str:
    return name if name not in used else next(f"{name}#{n}" for n in range(2, sys.maxsize) if f"{name}#{n}" not in used)


def is_part(node: Node) -> bool:
    """Whether `node` may hold state of the root. This is the usual limit of a walk."""
    # A set's order, and so its items' paths, differ between processes. Most empty dicts are torch's hook tables.
    if isinstance(node.owner, set | frozenset) or (isinstance(node.value, dict) and not dict.__len__(node.value)):
        return bool(table_of(node.value)) and not isinstance(node.owner, set | frozenset)
    return is_open(type(node.value))


@once_per_type
def is_open(kind: type) -> bool:
    if issubclass(kind, CLOSED):
        return False
    is_ours = kind.__module__.startswith(("pl_train.data", "pl_train.tasks"))
    return issubclass(kind, OPEN) or is_ours or str(kind.__module__).partition(".")[0] not in INFRASTRUCTURE


def walk(
    roots: Mapping[str, Any],
    enters: Callable[[Node], bool] = is_part,
    max_items: float = MAX_PARTS,
    skips_empty: bool = False,
) -> Iterator[Node]:
    """Yield each root and what it holds, breadth first. An object is entered once, but yielded wherever it is held.

    `enters` is asked after a node has been yielded. A container of more than `max_items` samples yields none.
    One that `skips_empty` leaves out attributes that are empty dicts, such as torch's hook tables, and is faster.
    """
    entered: dict[int, Any] = {}  # which also keeps the ids in use
    for name, root in roots.items():
        queue: deque[Iterable[Node]] = deque([[Node(root, name, name)]])
        left = MAX_NODES
        while queue and left > 0:
            for node in queue.popleft():
                left -= 1
                yield node
                if type(node.value) in SCALARS or id(node.value) in entered or is_member_table(node):
                    continue
                if enters(node):
                    entered[id(node.value)] = node.value
                    queue.append(_members(node, max_items, skips_empty))


def follow(roots: Mapping[str, Any], path: str) -> Node | None:
    """Return the node at `path`, even if a walk would reach its owner by another route first."""
    name = path.partition(".")[0]
    node = Node(roots[name], name, name) if name in roots else None
    while node and node.path != path:
        node = next((each for each in _members(node, MAX_PARTS) if f"{path}.".startswith(f"{each.path}.")), None)
    return node


def is_member_table(node: Node) -> bool:
    return node.attribute in MEMBER_TABLES and isinstance(node.owner, nn.Module) and isinstance(node.value, dict)


def holds_parts(container: Any) -> bool:
    first = next(iter(dict.values(container) if isinstance(container, dict) else container), None)
    return isinstance(first, PARTS) or callable(first)


def _members(node: Node, max_items: float, skips_empty: bool = False) -> Iterator[Node]:
    value, name, path = node.value, node.name, node.path
    if isinstance(value, CONTAINERS) and (len(value) <= max_items or holds_parts(value)):
        for n, (key, item) in enumerate(items_of(value)):
            label, place = key if type(key) in SCALARS else n, (value, key) if type(value) is dict else None
            yield Node(item, f"{name}[{label!r}]", f"{path}.{n}", value, None, place)
    table = table_of(value)
    for attribute, item in attributes_of(value).items():
        if skips_empty and type(item) in (dict, OrderedDict) and not item:
            continue
        place = (table, attribute) if attribute in table else None
        # A method or a partial goes by the name of the attribute that holds it.
        label = name if attribute in ("__func__", "__wrapped__") else f"{name}.{attribute}"
        member = Node(item, label, f"{path}.{attribute}", value, attribute, place)
        if is_member_table(member):  # its items count as the module's own
            for n, (key, each) in enumerate(items_of(item)):
                yield Node(each, f"{name}.{key}", f"{member.path}.{n}", value)
        if not (isinstance(value, DataLoader) and attribute.startswith("_")):
            yield member
    if type(value) is FunctionType:
        for space, key in globals_of(value):
            yield Node(space[key], key, f"{path}.{key}", value, None, (space, key), is_global=True)
    for cls in users_classes(value if isinstance(value, type) else type(value)):
        yield Node(cls, cls.__name__, f"{path}.<{cls.__name__}>", value)
