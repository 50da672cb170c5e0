"""Notices what a filler batch does that a `Backup` cannot undo."""

import inspect
import io
import operator
import os
import sys
import zlib
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import FrameType, GeneratorType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from pl_train.compat.interception import before_collectives
from pl_train.compat.patching import replaced
from pl_train.runtime.checkpoint_io import checksum
from pl_train.runtime.members import attributes_of, is_users
from pl_train.runtime.side_effects import Backup, smallest
from pl_train.runtime.walk import CONTAINERS, SCALARS

MAX_CHECKED_BYTES = 1 << 30  # of the arrays that were too large to copy
SENDS_NOTHING = ("barrier", "monitored_barrier", "recv", "recv_any_source")
OURS = ("pl_train.compat.", "pl_train.runtime.")
# The collectives of these Python modules move weights, or logged values that are discarded.
HARMLESS_SENDERS = (
    *(*OURS, "torch.distributed.fsdp", "torch.distributed.tensor"),
    *("deepspeed.runtime", "lightning.pytorch.trainer.connectors"),
)
# These write caches and logs.
HARMLESS_WRITERS = (*OURS, "importlib", "logging", "torch._dynamo", "torch._inductor", "triton")

_write_listeners: list[Callable[[FrameType | None], None]] = []


@contextmanager
def lasting_effects(backup: Backup) -> Iterator[list[str]]:
    """Yield a list that holds, after the block, a clause for each such effect."""
    effects: list[str] = []

    def note(effect: str, frame: FrameType | None, harmless: tuple[str, ...]) -> None:
        if place := _users_line(frame, harmless):
            effects.append(f"{place} {effect}")

    def on_collective(name: str, frame: FrameType) -> None:
        if name not in SENDS_NOTHING:
            note("sends its data to the other ranks", frame, HARMLESS_SENDERS)

    values = [node.value for node in backup.unsaved]
    checked = set(map(id, smallest([each for each in values if _is_array(each)], MAX_CHECKED_BYTES)))
    nodes = [node for node in backup.unsaved if id(node.value) in checked or not _is_array(node.value)]
    before = [_reading(node.value) for node in nodes]
    with (
        before_collectives(on_collective),
        _before_writes(lambda frame: note("writes a file", frame, HARMLESS_WRITERS)),
    ):
        yield effects
    effects += [
        f"it changes {node.name}" for node, was in zip(nodes, before, strict=True) if _reading(node.value) != was
    ]


def _users_line(frame: FrameType | None, harmless: tuple[str, ...]) -> str | None:
    """The line of the user's code that has led to `frame`, unless it went through a harmless module."""
    while frame and not (name := str(frame.f_globals.get("__name__"))).startswith(harmless):
        if name in sys.modules and is_users(sys.modules[name]):
            return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
        frame = frame.f_back
    return None


@contextmanager
def _before_writes(listener: Callable[[FrameType | None], None]) -> Iterator[None]:
    stock_save = torch.save

    def save(value: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(f, io.BytesIO):  # torch opens a path in C++, which Python does not audit
            listener(inspect.currentframe())
        stock_save(value, f, *args, **kwargs)

    _audit_opens()
    _write_listeners.append(listener)
    try:
        with replaced(torch, "save", save):
            yield
    finally:
        _write_listeners.remove(listener)


@cache  # an audit hook cannot be removed
def _audit_opens() -> None:
    def audit(event: str, args: tuple[Any, ...]) -> None:
        if _write_listeners and event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR) and args[0] != os.devnull:
            for listener in _write_listeners:
                listener(inspect.currentframe())

    sys.addaudithook(audit)


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | torch.Tensor)


def _reading(value: Any) -> Any:
    """Something that is quick to read, and changes when `value` is written to or advanced."""
    if isinstance(value, torch.Tensor):
        return checksum(value)
    if isinstance(value, np.ndarray):
        return zlib.crc32(value.ravel().view(np.uint8).data) if not value.dtype.hasobject else None
    if isinstance(value, Dataset):
        return _outline(attributes_of(value))
    if isinstance(value, GeneratorType):
        return value.gi_frame and (value.gi_frame.f_lasti, _outline(value.gi_frame.f_locals))
    for name in ("tell", "qsize"):
        with suppress(Exception):
            return getattr(value, name)()
    with suppress(Exception):
        if isinstance(value, Iterator):
            return repr(value), operator.length_hint(value)
        return len(value) if isinstance(value, Sized) else getattr(value, "total_changes", None)  # of sqlite3
    return None


def _outline(variables: Any) -> list[Any]:
    plain = [each for each in variables.values() if type(each) in SCALARS or isinstance(each, CONTAINERS)]
    return [len(each) if isinstance(each, Sized) else repr(each) for each in plain]
