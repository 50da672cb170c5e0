"""Watches the user's objects, lists what has changed in them, and makes the same changes in another process."""

import math
import operator
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from pl_train.compat.attributes import saved_in, unsaved_members, version_of
from pl_train.features.resume.plain import ownership
from pl_train.features.resume.plain.codes import (
    ARRAYS,
    ITEMS,
    LEAF_SIZE,
    MUTABLE,
    NOTHING,
    VALUES,
    Code,
    Codec,
    Member,
    UnsavableError,
    holds,
    is_dense,
    is_lost,
)
from pl_train.runtime.members import ABSENT, attributes_of, items_of
from pl_train.runtime.walk import CONTAINERS, SCALARS, Node, holds_parts, is_member_table, unused_name, walk

Key = tuple[str, Member]  # an object's name, and one of its members
Changes = dict[Key, Code]
LAYER = "|"  # between the hook that has made an object and the rest of its name


class Limits(NamedTuple):
    """A longer container is watched for its length and its order, and a larger array by a sample of its elements."""

    objects: int = 100_000  # the nearest
    items: int = 1000  # of one container, when it is first seen
    all_items: int = 100_000
    elements: int = 1_000_000  # of one array
    all_elements: int = 4_000_000
    saved: int = 4_000_000  # numbers, in all changes together
    sampled: int = 4096  # of a larger array: as many from its start, and as many from all over it


PER_BATCH = Limits(objects=500, items=64, all_items=1000, elements=1000, all_elements=10_000, saved=20_000, sampled=0)


@dataclass
class Watched:
    """An object with a name, which it keeps wherever it is moved."""

    value: Any
    owner: str  # the nearest object that is no container or array: itself, or one that holds it
    is_large: bool = False
    is_saved: bool = False  # whether it is one of the model's submodules or tensors
    is_weight: bool = False  # whether it is a parameter or a buffer
    is_in_dataset: bool = False  # where a container that grows is a cache
    first: dict[Member, Code] = field(default_factory=dict)
    first_seen: list[Any] | None = None  # `_referents`, if the first codes depend on nothing else
    first_items: list[Any] | None = None  # of a large list or deque


class Tracker:
    """Finds changes by comparing with the members that each object had when it was first seen."""

    def __init__(self, is_secret: Callable[[str], bool], limits: Limits, model: nn.Module | None = None) -> None:
        """Weights are watched only if there is a `model`, and then those that its `state_dict` lacks."""
        self.limits, self._model = limits, model
        self.watched: dict[str, Watched] = {}
        self._reached_from: list[int] | None = None  # the roots' ids, if all that is watched was reached from them
        self._codec = Codec(is_secret, getattr(model, "device", torch.get_default_device()), self._find)

    def watch(self, roots: Mapping[str, Any], layer: str = "", as_made: bool = True, besides: Any = None) -> None:
        """Name the objects that are new. Unless they are taken `as_made`, all that they hold counts as changed."""
        new: list[Watched] = []
        names, saved = self._codec.names, saved_in(self._model) if self._model else None
        items, elements = self.limits.all_items, self.limits.all_elements
        for node in self._walk(roots, besides):
            value = node.value
            if id(value) in names or not self._is_named(node):
                continue
            if len(new) == self.limits.objects:
                break
            label = "…" if self._codec.is_secret(node.name) else node.name
            name = names[id(value)] = unused_name(f"{layer}{LAYER}{label}", self.watched)
            holder = names.get(id(node.owner)) if isinstance(value, (*MUTABLE, *ARRAYS)) else None
            each = self.watched[name] = Watched(value, self.watched[holder].owner if holder else name)
            parent = self.watched.get(names.get(id(node.owner), ""))
            each.is_in_dataset = isinstance(value, Dataset) or bool(parent and parent.is_in_dataset)
            each.is_weight = isinstance(node.owner, nn.Module) and node.attribute is None and isinstance(value, Tensor)
            each.is_saved = id(value) in saved if saved else each.is_weight or isinstance(value, nn.Module)
            # Each worker would set what the main process has put there for all.
            each.is_saved |= self.limits is PER_BATCH and type(value) is Tensor and value.is_cpu and value.is_shared()
            if isinstance(value, CONTAINERS):
                each.is_large = len(value) > min(self.limits.items, items)
                items -= 0 if each.is_large else len(value)
                is_ordered = isinstance(value, list | deque) and len(value) <= min(self.limits.elements, elements)
                if each.is_large and is_ordered:
                    each.first_items, elements = list(value), elements - len(value)
            elif isinstance(value, ARRAYS) and not each.is_saved:
                is_readable = isinstance(value, np.ndarray) or is_dense(value)
                each.is_large = not is_readable or math.prod(value.shape) > min(self.limits.elements, elements)
                elements -= 0 if each.is_large else math.prod(value.shape)
            new.append(each)
        for each in new:
            self._reached_from = None
            if each.is_large and isinstance(each.value, ARRAYS):
                each.first = (
                    {ITEMS: _mark(each, self.limits.sampled)} if as_made or not isinstance(each.value, Tensor) else {}
                )
            elif as_made or each.is_large:
                each.first = {member: code for member, code, _ in self._codes(each)}
                if not each.is_large and not holds(("", *each.first.values()), "new", "tensor", "array", "lost"):
                    each.first_seen = _referents(each)

    def _walk(self, roots: Mapping[str, Any], besides: Any = None) -> Iterator[Node]:
        def enters(node: Node) -> bool:
            known = self.watched.get(self._codec.names.get(id(node.value), ""))
            is_past_total = known and known.is_large and type(node.value) in CONTAINERS and not holds_parts(node.value)
            return not is_past_total and node.value is not besides and ownership.is_entered(node)

        return walk(roots, enters, self.limits.items)

    def _is_named(self, node: Node) -> bool:
        value = node.value
        if type(value) in SCALARS or isinstance(node.owner, set | frozenset) or is_member_table(node):
            return False
        is_short = isinstance(value, tuple | frozenset) and len(value) <= self.limits.items
        return not (is_short or isinstance(value, VALUES)) and ownership.may_lead_to_state(node)

    def take_as_first(self, besides: Changes) -> None:
        """From now on, compare with the present members, apart from those that are as in `besides`."""
        for (name, member), code in self.changes().items():
            if code != besides.get((name, member), ...):
                each = self.watched[name]
                each.first_seen = None
                each.first.pop(member) if code == NOTHING else each.first.update({member: code})

    def forget(self, layer: str) -> None:
        self._drop([name for name in self.watched if name.startswith(f"{layer}{LAYER}")])

    def reachable_changes(self, roots: Mapping[str, Any], before: Changes, saved_elsewhere: Collection[int]) -> Changes:
        """Return the `changes`, and forget the objects that have been dropped since they were `before`."""
        root_ids = list(map(id, roots.values()))
        if root_ids == self._reached_from:
            now = self.changes(saved_elsewhere)
            codes = ((self.code_of(key, before), self.code_of(key, now)) for key in before.keys() | now.keys())
            if not any(old != new and holds(("", old, new), "known", "lost", "order") for old, new in codes):
                return now
        self._forget_unreachable(roots)
        self._reached_from = root_ids
        return self.changes(saved_elsewhere)

    def _forget_unreachable(self, roots: Mapping[str, Any]) -> None:
        reached = {id(node.value) for node in self._walk(roots)}
        for each in self.watched.values():  # the walk does not enter a container that has grown past the limit
            if id(each.value) in reached and isinstance(each.value, MUTABLE) and not each.is_large:
                reached.update(map(id, dict.values(each.value) if isinstance(each.value, dict) else each.value))
        self._drop([name for name, each in self.watched.items() if id(each.value) not in reached])

    def _drop(self, names: list[str]) -> None:
        for name in names:
            del self._codec.names[id(self.watched.pop(name).value)]

    def changes(self, saved_elsewhere: Collection[int] = ()) -> Changes:
        """The members that differ from the first, but for tensors at the addresses that are `saved_elsewhere`."""
        codec = self._codec
        codec.shared = {}
        codec.met.clear()
        found = self._changes(saved_elsewhere)
        codec.shared = {key: n for n, key in enumerate(key for key, count in codec.met.items() if count > 1)}
        return self._changes(saved_elsewhere) if codec.shared else found

    def _changes(self, saved_elsewhere: Collection[int]) -> Changes:
        found: Changes = {}
        room = float(self.limits.saved)
        for name, each in self.watched.items():
            if isinstance(each.value, Tensor) and is_dense(each.value) and each.value.data_ptr() in saved_elsewhere:
                continue
            if each.first_seen is not None and _are_same(each.first_seen, _referents(each)):
                continue
            left = dict(each.first)
            for member, code, size in self._codes(each):
                if code != left.pop(member, NOTHING):
                    found[name, member] = code if size <= room else ("lost", "too much", None)
                    room -= size * (size <= room)
            found |= {(name, member): NOTHING for member in left}
        return found

    def _codes(self, watched: Watched) -> Iterator[tuple[Member, Code, float]]:
        """Each member with its code and its size."""
        value, codec = watched.value, self._codec
        if isinstance(value, ARRAYS):
            if watched.is_large and watched.first.get(ITEMS) == _mark(watched, self.limits.sampled):
                yield ITEMS, watched.first[ITEMS], 0
            elif not watched.is_saved:
                yield ITEMS, *self._encoded(codec.encode_array, value)
            return
        try:
            codec.room = self.limits.saved
            most = self.limits.items if watched.is_in_dataset else codec.room / (2 * LEAF_SIZE)
            if watched.is_large or (isinstance(value, MUTABLE) and len(value) > most):
                raise UnsavableError
            members = codec.members(value, watched.is_saved)
        except UnsavableError:
            members = {**ownership.own_attributes(value, watched.is_saved)}
            yield from ((member, code, 0) for member, code in watched.first.items() if member[0] == "item")
            order = _order(value, watched.first_items) if watched.first_items else None
            # A full deque keeps its length as it takes new items.
            has_moved = (
                isinstance(value, deque) and watched.first_items and not _are_same([*value], watched.first_items)
            )
            code = ("order", order) if order else ("lost", "deque", None) if has_moved else _lost(value)
            yield ITEMS, code, len(value) if order else 0
        for member, each in members.items():
            yield member, *self._encoded(codec.encode, each)

    def _encoded(self, encode: Callable[[Any], Code], value: Any) -> tuple[Code, float]:
        self._codec.room = self.limits.saved
        try:
            return encode(value), self.limits.saved - self._codec.room
        except UnsavableError:
            return _lost(value), 0

    def code_of(self, key: Key, changes: Changes) -> Code:
        """The code that a member has, given the present `changes`."""
        watched = self.watched.get(key[0])
        return changes.get(key, watched.first.get(key[1], NOTHING) if watched else NOTHING)

    def first_checksum(self, key: Key) -> int | None:
        """Of a member's first code, which another process has too, unless its config or its data differ."""
        watched = self.watched[key[0]]
        # An array may be made empty, and the order of keys may be that of a set.
        is_arbitrary = key[1] == ITEMS and isinstance(watched.value, (*ARRAYS, dict))
        return None if is_arbitrary else checksum(watched.first.get(key[1], NOTHING))

    def blanks(self, changes: Changes) -> dict[str, Code]:
        """How to make the objects that hooks have made, should they not do so again."""
        found: dict[str, Code] = {}
        self._codec.room = math.inf
        for name, each in self.watched.items():
            if not each.first and not name.startswith(LAYER):
                with suppress(UnsavableError):
                    is_array = isinstance(each.value, ARRAYS) and (name, ITEMS) in changes
                    found[name] = changes[name, ITEMS] if is_array else self._codec.blank(each.value)
        return found

    def make_missing(self, blanks: dict[str, Code]) -> None:
        for name in blanks.keys() - self.watched.keys():
            with suppress(UnsavableError):
                made = self._codec.decode(blanks[name])
                self.watched[name], self._codec.names[id(made)] = Watched(made, name), name

    def _find(self, name: str) -> Any:
        if name not in self.watched:
            raise UnsavableError
        return self.watched[name].value

    def values_for(self, changes: Changes) -> tuple[dict[Key, Any], list[Key]]:
        """Return the values that `changes` stand for, and the keys that have none in this process."""
        values, lost, self._codec.decoded = {}, [], {}
        for key, code in changes.items():
            try:
                owner, values[key] = self._find(key[0]), self._decode(key, code)
                if key[1][0] == "item":
                    self._codec.decode(key[1][1])
                if not _fits(owner, key[1], values[key]):
                    raise UnsavableError
            except UnsavableError:
                values.pop(key, None)
                lost.append(key)
        return values, lost

    def _decode(self, key: Key, code: Code) -> Any:
        watched = self.watched[key[0]]
        if key[1] == ITEMS and (items := watched.first_items):
            order = np.frombuffer(code[1], np.int32) if code[0] == "order" else None
            if order is not None and order.max() < len(items):
                return [items[n] for n in order.tolist()]
            if code == watched.first[ITEMS]:
                return items
        return self._codec.decode(code)

    def owners(self, keys: Collection[Key]) -> set[str]:
        return {self.watched[name].owner for name, _ in keys if name in self.watched}

    def without_owners(self, values: dict[Key, Any], lost: Collection[Key]) -> dict[Key, Any]:
        """Leave whole objects alone, as a flag may say that a file is open."""
        hidden = [key for key in values if ownership.is_foreign_private(self.watched[key[0]].value, key[1])]
        owners = self.owners([*lost, *hidden])
        return {key: each for key, each in values.items() if self.watched[key[0]].owner not in owners}

    def assign(self, values: dict[Key, Any]) -> None:
        for name, member in sorted(values, key=lambda key: key[1] == ITEMS):  # a dict's order comes last
            self._codec.assign(self.watched[name].value, member, values[name, member])

    def value_of(self, key: Key) -> Any:
        owner = self.watched[key[0]].value
        if isinstance(owner, ARRAYS):
            return owner.detach().clone() if isinstance(owner, Tensor) else owner.copy()
        self._codec.room = math.inf
        members: Any = ownership.own_attributes(owner, False) if isinstance(key[1], str) else self._codec.members(owner)
        return members.get(key[1], ABSENT)

    def unsavable_objects(self, changes: Changes) -> dict[Key, tuple[Any, ...]]:
        """What each member that cannot be saved holds now, besides large containers and arrays."""
        owners = {key: self.watched[key[0]].value for key, code in changes.items() if is_lost(code)}
        small = [key for key, each in owners.items() if not isinstance(each, MUTABLE) or len(each) <= self.limits.items]
        return {key: self._objects_at(key) for key in small if not isinstance(owners[key], ARRAYS)}

    def still_holds(self, key: Key, objects: tuple[Any, ...]) -> bool:
        return _are_same([*objects], [*self._objects_at(key)])

    def _objects_at(self, key: Key) -> tuple[Any, ...]:
        if isinstance(key[1], str):
            return (self.value_of(key),)
        items = items_of(self.watched[key[0]].value)
        return tuple(
            each for name, each in items if key[1] == ITEMS or self._encoded(self._codec.encode, name)[0] == key[1][1]
        )

    def users_names(self, keys: Collection[Key]) -> list[str]:
        """The names of those `keys` that are not a library's own."""
        return names_of(
            [key if key[0] in self.watched else (key[0], ITEMS) for key in keys if not self._is_foreign(key)]
        )

    def short_names(self, keys: Collection[Key]) -> list[str]:
        """Like `names_of`, but a library's object stands for its private attributes."""
        is_private = {key: self._is_foreign(key) and str(key[1]).startswith("_") for key in keys}
        return names_of([(key[0], ITEMS) if is_private[key] else key for key in keys])

    def _is_foreign(self, key: Key) -> bool:
        owner = self.watched.get(self.watched[key[0]].owner) if key[0] in self.watched else None
        return owner is not None and ownership.is_foreign(owner.value)


def names_of(keys: Collection[Key]) -> list[str]:
    """As the user would write them. Of a container it is the container's name."""
    names = (f"{name}.{member}" if isinstance(member, str) else name for name, member in keys)
    return list(dict.fromkeys(name.partition(LAYER)[2] for name in names))


def checksum(code: Code) -> int:
    return zlib.crc32(repr(code).encode())


def _referents(watched: Watched) -> list[Any]:
    value = watched.value
    attributes = {} if type(value) in CONTAINERS or isinstance(value, ARRAYS) else attributes_of(value)
    if isinstance(value, nn.Module):
        attributes |= unsaved_members(value, watched.is_saved)
    if isinstance(value, dict):
        return [*attributes.values(), *(each for item in items_of(value) for each in item)]
    return [*attributes, *attributes.values(), *(value if isinstance(value, MUTABLE) else ())]


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _order(items: Any, first: list[Any]) -> bytes | None:
    """Where each item of a list stood at first, if the list has changed and holds nothing new."""
    if _are_same(items, first) or len(items) > len(first):
        return None
    places = {id(each): n for n, each in enumerate(first)}
    order = np.array([places.get(id(each), -1) for each in items], np.int32)
    return order.tobytes() if len(order) and order.min() >= 0 else None


def _mark(large: Watched, sampled: int) -> Code:
    """What changes with a large array, as far as that can be seen at little cost."""
    array = large.value
    if not isinstance(array, Tensor):
        return "lost", "ndarray", None if isinstance(array, np.memmap) else _sample_checksum(array, sampled)
    if large.is_weight:  # DDP writes to every buffer
        return _lost(array)
    # The version misses writes through `data`.
    return "lost", "version", (version_of(array), _sample_checksum(array, sampled) if is_dense(array) else None)


def _sample_checksum(array: Any, count: int) -> int | None:
    if not (count and (size := math.prod(array.shape))):
        return None
    # A prime step, which is in step with no row length.
    places = np.concatenate([np.arange(count), np.arange(count) * 2_147_483_647]) % size
    if isinstance(array, Tensor):
        taken = array.detach().take(torch.from_numpy(places).to(array.device))
        return zlib.crc32(taken.cpu().view(torch.uint8).numpy().tobytes())
    return zlib.crc32(np.asarray(array).flat[places].tobytes())


def _fits(owner: Any, member: Member, value: Any) -> bool:
    if isinstance(owner, np.ndarray):
        return isinstance(value, np.ndarray) and owner.shape == value.shape and owner.flags.writeable
    if isinstance(owner, Tensor):
        return isinstance(value, Tensor) and (0 not in owner.stride() or not owner.numel())
    return isinstance(member, str) or isinstance(owner, MUTABLE if member == ITEMS else dict)


def _lost(value: Any) -> Code:
    """All that is kept of a value that cannot be saved: enough to tell whether a hook has made the same again."""
    if isinstance(value, Tensor) and is_dense(value):
        return "lost", "Tensor", repr(value.detach().sum(dtype=torch.promote_types(value.dtype, torch.float32)).item())
    return "lost", type(value).__name__, len(value) if isinstance(value, CONTAINERS) else None
