"""Reads and sets what one object holds, without running its code, and tells the user's code from a library's."""

import dis
import site
import sys
import sysconfig
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, TypeVar

from lightning.pytorch import LightningDataModule, LightningModule
from torch import nn
from torchmetrics import Metric, MetricCollection

from pl_train.compat.attributes import MEMBER_TABLES, PUT_ON_MODULES

T = TypeVar("T")
ABSENT: Any = object()
PL_TRAIN = f"{Path(__file__).parents[1]}/"
LIBRARIES = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages(), PL_TRAIN, "<frozen")
# Types that hold their members in C.
FIELDS: dict[type, tuple[str, ...]] = {
    MethodType: ("__self__", "__func__"),
    BuiltinMethodType: ("__self__",),
    partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
DEFAULTS = ("__defaults__", "__kwdefaults__")


def once_per_type(function: Callable[[type], T]) -> Callable[[type], T]:
    return lru_cache(4096)(function)


def is_library(file: str) -> bool:
    return file.startswith(LIBRARIES)


def is_users(code: type | FunctionType | ModuleType) -> bool:
    """Whether a class, a function or a Python module is of the user's project, even one that is installed."""
    if isinstance(code, type):
        module = sys.modules.get(code.__module__)
        return module is None or is_users(module)
    space = vars(code) if isinstance(code, ModuleType) else code.__globals__
    return _is_project(str(space.get("__name__")).partition(".")[0], space.get("__file__"))


@cache
def _is_project(package: str, file: str | None) -> bool:
    if package == "__main__" or (file and not is_library(file)):
        return True
    classes: list[type] = [LightningModule, LightningDataModule]
    for each in classes:
        classes += each.__subclasses__()
    return package in {each.__module__.partition(".")[0] for each in classes} - {"lightning", "pl_train"}


@once_per_type
def users_classes(kind: type) -> tuple[type, ...]:
    return tuple(filter(is_users, kind.__mro__))


def is_internal(owner: Any, name: str) -> bool:
    """Whether an attribute is a library's record of how it runs a module, which only that library may set."""
    if not isinstance(owner, nn.Module) or name in MEMBER_TABLES:
        return False
    if name == "forward" or name.startswith(PUT_ON_MODULES):  # DDP redirects `forward` in each step
        return True
    return name.startswith("_") and not users_classes(type(owner)) and not isinstance(owner, Metric | MetricCollection)


@once_per_type
def _slots(kind: type) -> dict[str, Any]:
    slotted = [each for each in kind.__mro__ if "__slots__" in vars(each)]
    slots = {name: each for cls in slotted for name, each in vars(cls).items() if type(each) is MemberDescriptorType}
    return slots | {name: vars(cls)[name] for cls in kind.__mro__ for name in FIELDS.get(cls, ())}


def table_of(value: Any) -> dict[str, Any]:
    """The `__dict__` of an instance, or an empty dict."""
    table = object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else None
    return table if isinstance(table, dict) else {}


def attributes_of(value: Any) -> dict[str, Any]:
    """Its attributes and slots. Those of a function are also its defaults and the variables of its closure."""
    kind = type(value)
    if issubclass(kind, type):
        own = vars(value).items() if is_users(value) else ()
        return {name: each for name, each in own if type(each) is FunctionType or not name.startswith(("__", "_abc"))}
    if kind is FunctionType:
        return _of_function(value)
    found = dict(table_of(value))
    if issubclass(kind, dict):  # the attributes of an EasyDict are its items again
        found = {name: each for name, each in found.items() if not dict.__contains__(value, name)}
    for name, slot in _slots(kind).items():
        with suppress(AttributeError):
            found[name] = slot.__get__(value)
    return found


def _of_function(function: FunctionType) -> dict[str, Any]:
    if not is_users(function):
        return {name: each for name, each in vars(function).items() if name == "__wrapped__"}
    found = vars(function) | {name: each for name in DEFAULTS if (each := getattr(function, name))}
    for name, cell in _cells(function).items():
        with suppress(ValueError):  # not yet assigned
            found[name] = cell.cell_contents
    return found


def _cells(function: FunctionType) -> dict[str, Any]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def set_attribute(owner: Any, name: str, value: Any) -> None:
    """Set one of `attributes_of(owner)`, past any `__setattr__`. ABSENT deletes it."""
    if type(owner) in FIELDS:
        return  # these cannot be bound anew
    if type(owner) is FunctionType and name in _cells(owner):
        owner, name = _cells(owner)[name], "cell_contents"
    if isinstance(owner, type | FunctionType | CellType):
        delattr(owner, name) if value is ABSENT else setattr(owner, name, value)
    elif slot := _slots(type(owner)).get(name):
        slot.__delete__(owner) if value is ABSENT else slot.__set__(owner, value)
    else:
        set_item(table_of(owner), name, value)


def set_item(table: dict[str, Any], name: str, value: Any) -> None:
    if value is ABSENT:
        table.pop(name, None)
    else:
        table[name] = value


def items_of(container: Any) -> list[tuple[Any, Any]]:
    if not isinstance(container, dict):
        return list(enumerate(container))
    # Past a subclass's own `items`, which may load or compute its values.
    return list((OrderedDict if isinstance(container, OrderedDict) else dict).items(container))


def fill(container: Any, items: list[tuple[Any, Any]]) -> None:
    """Give a dict, a list, a deque or a set these `items_of` in place of its own."""
    if isinstance(container, dict):
        base: Any = OrderedDict if isinstance(container, OrderedDict) else dict
        base.clear(container)
        for key, each in items:
            base.__setitem__(container, key, each)
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)([each for _, each in items])


def globals_of(function: FunctionType) -> Iterator[tuple[dict[str, Any], str]]:
    """Each global that a function of the user's names, with its namespace. It may be of another of their files."""
    spaces = [function.__globals__] if is_users(function) else []
    for space in spaces:
        for name in filter(space.__contains__, names_in(function.__code__)):
            yield space, name
            each = space[name]
            if isinstance(each, ModuleType) and is_users(each) and not any(vars(each) is known for known in spaces):
                spaces.append(vars(each))


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _with_inner(each)


def names_in(code: CodeType) -> list[str]:
    """The globals and the attributes that it uses."""
    return list(dict.fromkeys(name for each in _with_inner(code) for name in each.co_names))


def assigned_in(function: Any) -> set[str]:
    """The attributes that it assigns to, of whatever object."""
    codes = _with_inner(function.__code__) if isinstance(function, FunctionType) else ()
    return {each.argval for code in codes for each in dis.get_instructions(code) if each.opname == "STORE_ATTR"}
