"""Writes values as codes, which can be compared with `==` and which a checkpoint loads without running anything.

A code is None, a number, a string, or a tuple that begins with its kind.
"""

import datetime
import operator
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from enum import Enum
from pathlib import Path
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import AttributeDict
from torch import Tensor, nn

from pl_train.compat.attributes import table_with
from pl_train.features.resume.plain.ownership import LOADING, own_attributes
from pl_train.runtime import rng
from pl_train.runtime.members import ABSENT, fill, is_users, items_of, set_attribute, set_item
from pl_train.runtime.walk import GENERATOR_TYPES, MAX_PARTS

Code = Any
Member = Any  # an attribute's name, ("item", a key's code), or ITEMS
ITEMS = ("items",)  # what a sequence, a set or an array holds, or the order of a dict's keys
NOTHING = ("absent",)
LEAF_SIZE = 20  # what a Python object costs, in numbers
MAX_DEPTH = 30
MUTABLE = (dict, list, deque, set)
ARRAYS = (Tensor, np.ndarray)
# The only types, besides the user's own, that a checkpoint can have made.
KNOWN = (
    *(dict, list, set, deque, OrderedDict, defaultdict, Counter, SimpleNamespace, AttributeDict),
    *(int, float, tuple, torch.Size),
)
VALUES = (Path, Enum, np.generic, torch.dtype, torch.device, datetime.date)  # besides scalars and tuples
TIMES = {each.__name__: each for each in (datetime.datetime, datetime.date)}


class UnsavableError(Exception):
    """A value has no code, or a code has no value in this process."""


class Codec:
    """Encodes known objects by their names, and all else by value."""

    def __init__(self, is_secret: Callable[[str], bool], device: torch.device, find: Callable[[str], Any]) -> None:
        self.names: dict[int, str] = {}
        self.met: Counter[int] = Counter()  # how often each object has been encoded by value
        self.shared: dict[int, int] = {}  # a number for each that several members hold
        self.decoded: dict[int, Any] = {}  # by that number
        self.room = 0.0  # how many more numbers may be encoded
        self.is_secret, self._device, self._find = is_secret, device, find

    def members(self, owner: Any, in_checkpoint: bool = False) -> dict[Member, Any]:
        found: dict[Member, Any] = dict(own_attributes(owner, in_checkpoint))
        if isinstance(owner, dict):
            items = items_of(owner)
            found |= {("item", self.encode(key)): each for key, each in items}
            found[ITEMS] = tuple(key for key, _ in items)
        elif isinstance(owner, MUTABLE):
            found[ITEMS] = frozenset(owner) if isinstance(owner, set) else tuple(owner)
        return found

    def assign(self, owner: Any, member: Member, value: Any) -> None:
        if isinstance(member, str) and isinstance(owner, nn.Module):
            set_item(table_with(owner, member, value), member, value)
        elif isinstance(member, str):
            set_attribute(owner, member, value)
        elif isinstance(owner, np.ndarray):
            owner[...] = value
        elif isinstance(owner, Tensor):
            with torch.inference_mode(owner.is_inference()), torch.no_grad():
                owner.copy_(value) if owner.shape == value.shape else setattr(owner, "data", value.to(owner.device))
        elif member != ITEMS:
            base: Any = OrderedDict if isinstance(owner, OrderedDict) else dict
            key = self.decode(member[1])
            base.pop(owner, key, None) if value is ABSENT else base.__setitem__(owner, key, value)
        elif isinstance(owner, dict):
            items = dict(items_of(owner))
            fill(owner, items_of({key: items[key] for key in value if key in items} | items))
        else:
            fill(owner, items_of(value))

    def encode(self, value: Any, depth: int = 0) -> Code:
        kind = type(value)
        self._spend(LEAF_SIZE if depth < MAX_DEPTH else float("inf"))
        if kind is int:  # which may be the id of a parameter, as a key
            return ("id", self.names[value]) if value in self.names else value
        if value is None or kind in (bool, float):
            return value if value == value else ("nan",)
        if id(value) in self.names:
            return "known", self.names[id(value)]
        if kind in (str, bytes) or isinstance(value, Path):
            text = value.decode("latin-1") if kind is bytes else str(value)
            self._spend(float("inf") if self.is_secret(text) else len(text) / 4)
            return text if kind is str else ("bytes" if kind is bytes else "path", text)
        if isinstance(value, Enum):
            return "enum", _address(kind), self.encode(value.value, depth + 1)
        if kind is tuple and len(value) > MAX_PARTS and {*map(type, value)} == {int}:  # indices, at C's speed
            self._spend(len(value) * LEAF_SIZE)
            return "tuple", None, *value
        if isinstance(value, tuple | frozenset):
            items = [self.encode(each, depth + 1) for each in value]
            if isinstance(value, frozenset):
                return "set", *sorted(items, key=repr)
            return "tuple", None if kind is tuple else _allowed_address(kind), *items
        if isinstance(value, (*ARRAYS, np.generic)):
            return self.encode_array(value)
        if kind is MethodType and type(value.__func__) is FunctionType:
            return "method", _allowed_address(value.__func__), self.encode(value.__self__, depth + 1)
        if isinstance(value, type | FunctionType):
            return "global", _allowed_address(value)
        if kind in TIMES.values():
            return "time", kind.__name__, value.isoformat()
        if isinstance(value, torch.dtype):
            return "dtype", str(value).removeprefix("torch.")
        if isinstance(value, torch.device):
            return "device", value.type == "cpu"
        blank = self.blank(value)
        self.met[id(value)] += 1
        code = "new", blank, *((member, self.encode(each, depth + 1)) for member, each in self.members(value).items())
        return ("shared", self.shared[id(value)], code) if id(value) in self.shared else code

    def encode_array(self, array: Any) -> Code:
        if isinstance(array, Tensor):
            if not is_dense(array):
                raise UnsavableError
            self._spend(array.numel())
            flat = array.detach().cpu().resolve_conj().clone(memory_format=torch.contiguous_format).view(-1)
            data = flat.view(torch.uint8).numpy().tobytes() if flat.numel() else None
            return "tensor", self.encode(array.dtype), tuple(array.shape), data, array.is_cpu, array.requires_grad
        if array.dtype.hasobject or array.dtype.names or isinstance(array, np.ma.MaskedArray):
            raise UnsavableError
        self._spend(array.size)
        return "array", array.dtype.str, array.shape, array.tobytes() or None, isinstance(array, np.generic)

    def blank(self, value: Any) -> Code:
        """The code of an object like `value` that has no members yet."""
        kind = type(value)
        if isinstance(value, GENERATOR_TYPES):
            return "generator", rng.read_state(value)
        is_python = all(each in (*KNOWN, object) or is_users(each) or _is_marker(each) for each in kind.__mro__)
        if not is_python or isinstance(value, (*LOADING, int, float, tuple)):
            raise UnsavableError
        option: Any = value.maxlen if isinstance(value, deque) else None
        if isinstance(value, defaultdict):
            option = value.default_factory
        return "blank", _allowed_address(kind), self.encode(option)

    def decode(self, code: Code) -> Any:
        match code:
            case ("absent",):
                return ABSENT
            case ("nan",):
                return float("nan")
            case ("known" | "id" as kind, name):
                return self._find(name) if kind == "known" else id(self._find(name))
            case ("bytes" | "path" as kind, text):
                return Path(text) if kind == "path" else text.encode("latin-1")
            case ("enum", address, value) if isinstance(enum := _resolve(address), type(Enum)):
                return enum(self.decode(value))
            case ("set", *items):
                return frozenset(map(self.decode, items))
            case ("tuple", address, *items):
                made: Any = _resolve_allowed(address) if address else tuple
                values = [*map(self.decode, items)]
                return torch.Size(values) if made is torch.Size else tuple.__new__(made, values)
            case ("tensor", dtype, shape, data, is_cpu, requires_grad):
                flat = torch.frombuffer(bytearray(data), dtype=torch.uint8) if data else None
                tensor = torch.empty(0, dtype=self.decode(dtype)) if flat is None else flat.view(self.decode(dtype))
                return tensor.view(shape).to("cpu" if is_cpu else self._device, copy=True).requires_grad_(requires_grad)
            case ("array", dtype, shape, data, is_scalar):
                array = np.frombuffer(data or b"", dtype).reshape(shape).copy()
                return array[()] if is_scalar else array
            case ("method", address, owner):
                return MethodType(_resolve_allowed(address), self.decode(owner))
            case ("global", address):
                return _resolve_allowed(address)
            case ("time", name, text):
                return TIMES[name].fromisoformat(text)
            case ("dtype", name) if isinstance(dtype := getattr(torch, name), torch.dtype):
                return dtype
            case ("device", is_cpu):
                return torch.device("cpu") if is_cpu else self._device
            case ("shared", number, inner):
                if number not in self.decoded:
                    self.decoded[number] = self.decode(inner)
                return self.decoded[number]
            case ("generator", state):
                return rng.write_state(None, state)
            case ("blank", address, option):
                return _blank(_resolve_allowed(address), self.decode(option))
            case ("new", blank, *members):
                made = self.decode(blank)
                for member, each in members:
                    self.assign(made, member, self.decode(each))
                return made
            case tuple():
                raise UnsavableError
        return code

    def _spend(self, numbers: float) -> None:
        if numbers > self.room:
            raise UnsavableError
        self.room -= numbers


def is_dense(tensor: Tensor) -> bool:
    is_odd = tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.layout != torch.strided
    return type(tensor) in (Tensor, nn.Parameter) and not is_odd


def is_lost(code: Code) -> bool:
    """Whether `code` only says that there was a value."""
    return isinstance(code, tuple) and code[0] == "lost"


def is_text(code: Code) -> bool:
    return isinstance(code, str) or (isinstance(code, tuple) and code[0] in ("bytes", "path"))


def holds(code: Code, *kinds: str) -> bool:
    """Whether it is, or contains, a code of one of these kinds."""
    parts = (each for each in code if type(each) is tuple) if type(code) is tuple else None
    return parts is not None and (any(each in kinds for each in code[:1]) or any(holds(each, *kinds) for each in parts))


def texts_in(code: Code) -> Iterator[str]:
    """The strings and paths that it holds, apart from a dict's keys."""
    match code:
        case str(text) | ("bytes" | "path", text):
            yield text
        case ("set", *items) | ("tuple" | "shared", _, *items):
            for each in items:
                yield from texts_in(each)
        case ("new", _, *members):
            is_dict = any(member[0] == "item" for member, _ in members)
            for member, each in members:
                yield from () if is_dict and member == ITEMS else texts_in(each)


def _is_marker(kind: type) -> bool:
    return kind.__module__ in ("abc", "typing", "collections.abc")


def _blank(kind: Any, option: Any) -> Any:
    base = next(each for each in kind.__mro__ if each in (*KNOWN, object))
    made = base.__new__(kind)
    if base is deque:
        deque.__init__(made, maxlen=option)
    elif base is defaultdict:
        made.default_factory = option
    return made


def _address(named: Any) -> str:
    return f"{named.__module__}:{named.__qualname__}"


def _allowed_address(named: Any) -> str:
    if _resolve_allowed(_address(named)) is not named:
        raise UnsavableError
    return _address(named)


def _resolve(address: str) -> Any:
    """Look it up in the modules that are loaded. Nothing is imported."""
    module, _, name = address.partition(":")
    try:
        return operator.attrgetter(name)(sys.modules[module])
    except (AttributeError, KeyError):
        raise UnsavableError from None


def _resolve_allowed(address: str) -> Any:
    found = _resolve(address)
    if not (isinstance(found, type | FunctionType) and (found in KNOWN or is_users(found))):
        raise UnsavableError
    return found
