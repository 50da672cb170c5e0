"""What torch knows of this rank's collectives. Another thread can read it while the rank waits in one."""

import ctypes
import math
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.distributed import distributed_c10d

# The flight recorders of gloo and of NCCL. A build may lack either.
RECORDERS = ("_dump_fr_trace", "_dump_nccl_trace")
EQUAL_SIZES = ("all_reduce", "all_gather", "broadcast")  # collectives to which each rank must bring as many bytes
SET_TERMINATE = "_ZSt13set_terminatePFvvE"  # std::set_terminate
Handler = ctypes.CFUNCTYPE(None)


class Collective(NamedTuple):
    """One call of a collective."""

    kind: str
    size: int | None  # in bytes, if all ranks must have the same
    is_finished: bool


def current_frame(thread: int) -> FrameType:
    return sys._current_frames()[thread]


def collective_counts() -> dict[str, int]:
    """How many collectives this rank has started, by process group. gloo counts `send` and `recv` too."""
    groups: list[Any] = list(distributed_c10d._world.pg_map)
    return {group.group_name: group._get_sequence_number_for_group() for group in groups}


def _records(with_entries: bool) -> list[dict[str, Any]]:
    dumps = filter(None, (getattr(torch._C._distributed_c10d, name, None) for name in RECORDERS))
    return [pickle.loads(dump(with_entries, False)) for dump in dumps]


def collective_progress() -> list[Any]:
    """Changes whenever a collective starts or finishes. It is far quicker to read than `latest_collectives`."""
    return [each.get("pg_status") for each in _records(False)]


def latest_collectives(limit: int) -> dict[tuple[str, int], Collective]:
    """This rank's latest collectives, by process group and number."""
    entries = [each for record in _records(True) for each in record.get("entries", [])[-limit:]]
    return {
        (each["process_group"][0], each["collective_seq_id"]): _collective(each)
        for each in entries
        if not each["is_p2p"]
    }


def _collective(entry: dict[str, Any]) -> Collective:
    kind = entry["profiling_name"].partition(":")[2]
    inputs = zip(entry["input_sizes"], entry["input_dtypes"], strict=True)
    size = sum(math.prod(shape) * _item_size(dtype) for shape, dtype in inputs) if kind in EQUAL_SIZES else None
    return Collective(kind, size, entry["retired"])


def _item_size(cpp_name: str) -> int:
    return getattr(getattr(torch, cpp_name.lower(), None), "itemsize", 1)


@contextmanager
def before_abort(listener: Callable[[], None]) -> Iterator[None]:
    """Call `listener` in a thread whose uncaught C++ exception is about to abort the process.

    That is how gloo reacts to a message of the wrong size. The other threads run on until `listener` returns.
    """
    try:
        set_terminate = ctypes.CDLL(torch._C.__file__)[SET_TERMINATE]
    except (OSError, AttributeError):
        yield
        return
    set_terminate.argtypes, set_terminate.restype, process = [Handler], Handler, os.getpid()

    def terminate() -> None:
        try:
            if os.getpid() == process:  # not in a loader's worker
                listener()
        finally:
            previous()

    handler = Handler(terminate)
    previous = set_terminate(handler)
    try:
        yield
    finally:
        set_terminate(previous)
