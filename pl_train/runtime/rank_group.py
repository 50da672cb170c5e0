"""The ranks of one command: their rendezvous, their process group, and small collectives on the CPU."""

import itertools
import os
import pickle
import socket
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from functools import cache
from types import FrameType
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from pl_train.compat.torch import abort_process_groups
from pl_train.errors import ConfigError, TrainingError
from pl_train.runtime.layout import Layout
from pl_train.runtime.network import choose_interface
from pl_train.runtime.whereabouts import describe_stack, frame_outside, mismatch, module_of

T = TypeVar("T")
MOST_VALUES = 8  # in an `all_reduce_max`
LAST_ACTION_SECONDS = 60.0
_commands = itertools.count()  # under a launcher, each process goes through the same commands


def _open_store(layout: Layout, **options: Any) -> dist.Store:
    return dist.TCPStore(layout.address, layout.port, timeout=layout.timeout, wait_for_workers=False, **options)


@cache
def _launcher_store(address: str, port: int, is_server: bool, timeout: timedelta) -> dist.Store:
    """One store for the life of the process, or a rank that is early for the next command finds it closing."""
    return _open_store(
        Layout(None, address=address, port=port, timeout=timeout), is_master=is_server, multi_tenant=True
    )


class RankGroup:
    """All ranks, as one of them sees them. With one rank, each collective returns at once."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.check_alive: Callable[[], None] = lambda: None  # raises if a rank that this process started has died
        self.position: Callable[[], str] = str  # how far this rank is in the run
        self.report_failure: Callable[[Exception], Any] = str  # for a thread that is about to end the process
        self.failure: Exception | None = None  # what another thread has ended the run for
        self._group: Any = None
        self._store: dist.Store = dist.HashStore()
        self._prefix = f"pl_train/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/"
        if layout.size > 1 and layout.port:
            is_server = layout.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
            self._store = _launcher_store(layout.address, layout.port, is_server, layout.timeout)
            self._prefix += f"{next(_commands)}/"
        elif layout.size > 1:
            listener = socket.create_server((layout.address, 0))
            self.layout = replace(layout, port=listener.getsockname()[1])
            self._store = _open_store(self.layout, is_master=True, master_listen_fd=listener.detach())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_store", "check_alive")}

    def become(self, local_rank: int) -> None:
        """Take another local rank's place, in a process that this node's first rank has started."""
        self.layout = replace(self.layout, local_rank=local_rank)
        self.check_alive = lambda: None
        self._inherited = vars(self).get("_store")  # closing a forked copy would wait for threads that are not here
        self._store = _open_store(self.layout, is_master=False)

    @property
    def rank(self) -> int:
        return self.layout.rank

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def group_name(self) -> str:
        return self._group.group_name

    def store(self, name: str) -> dist.Store:
        """A part of the store that all ranks share, which needs no collective."""
        return dist.PrefixStore(f"{self._prefix}{name}", self._store)

    def place(self, frame: FrameType) -> str:
        """Where this rank is, in the run and in the code."""
        return f"{self.position()}{describe_stack(frame)}"

    def set_environment(self) -> None:
        """Set torchrun's variables, which Lightning, DeepSpeed and users' code read."""
        layout = self.layout
        place: dict[str, Any] = {"RANK": self.rank, "LOCAL_RANK": layout.local_rank, "WORLD_SIZE": self.size}
        place |= {"NODE_RANK": layout.node_rank, "GROUP_RANK": layout.node_rank, "LOCAL_WORLD_SIZE": layout.per_node}
        if self.size > 1:
            place |= {"MASTER_ADDR": layout.address, "MASTER_PORT": layout.port}
        # A single process gets none that it did not have, but those that it has must be right.
        os.environ.update({name: str(value) for name, value in place.items() if self.size > 1 or name in os.environ})

    def decide(self, decision: Callable[[], T]) -> T:
        """Call `decision` on rank 0, and return its result or raise its refusal on every rank that is running yet."""
        key = f"{self._prefix}decision"
        if self.rank == 0:
            outcome: Any
            try:
                outcome = decision()
            except ConfigError as error:
                outcome = error
            self._store.set(key, pickle.dumps(outcome))  # type: ignore[arg-type]
        else:
            self._wait_for([key])
            outcome = pickle.loads(self._store.get(key))
        starters = self.size if self.layout.launcher else self.layout.nodes
        self._rendezvous("decided", self.rank if self.layout.launcher else self.layout.node_rank, starters)
        if isinstance(outcome, ConfigError):
            raise outcome
        return outcome

    def first_before_exit(self, action: Callable[[], None]) -> None:
        """Call `action` on rank 0. The others wait a while, as a launcher may kill all ranks once one has exited."""
        key, deadline = f"{self._prefix}last action", time.monotonic() + LAST_ACTION_SECONDS
        if self.rank == 0:
            action()
            self._store.set(key, "")
            time.sleep(0.3 * bool(self.layout.launcher))  # the store ends with this process
        with suppress(RuntimeError):
            while self.layout.launcher and not self._store.check([key]) and time.monotonic() < deadline:
                time.sleep(0.05)

    def _rendezvous(self, name: str, index: int, count: int) -> None:
        self._store.set(f"{self._prefix}{name}/{index}", "")
        if index == 0:
            self._wait_for([f"{self._prefix}{name}/{each}" for each in range(count)])
            self._store.set(f"{self._prefix}{name}", "")
        elif name != "decided":  # rank 0, and its store, may be gone right after a refusal
            self._wait_for([f"{self._prefix}{name}"])

    def _wait_for(self, keys: list[str]) -> None:
        """Poll the store, so that a signal or a dead rank is noticed meanwhile."""
        deadline = time.monotonic() + self.layout.timeout.total_seconds()
        while not self._store.check(keys):
            self.check_alive()
            if time.monotonic() > deadline:
                raise TrainingError(f"Not all {self.size} ranks arrived within distributed.timeout_minutes.")
            time.sleep(0.01)

    @contextmanager
    def process_group(self, backend: str, device: torch.device, timeout: timedelta | None) -> Iterator[None]:
        """Create the default process group, which Lightning then finds in place."""
        self.layout = replace(self.layout, timeout=(timeout := timeout or self.layout.timeout))
        is_ours, excepthook = not dist.is_initialized(), sys.excepthook
        if is_ours:
            self._rendezvous("built", self.rank, self.size)
            choose_interface(self.layout, self.store("network"))
            device_id = device if device.type == "cuda" else None
            dist.init_process_group(
                backend, None, timeout, self.size, self.rank, self.store("group"), device_id=device_id
            )
        # Our own collectives have a gloo group, so that they never wait for a GPU, nor meet one of DDP's or the user's.
        self._group = dist.new_group(backend="gloo", timeout=timeout)
        try:
            yield
            self.barrier()
        finally:
            self._group, sys.excepthook = None, excepthook
            if is_ours and dist.is_initialized():
                would_wait = sys.exception() and "nccl" in dist.get_backend()  # for ranks that may have died
                abort_process_groups() if would_wait else dist.destroy_process_group()

    def release_waiting(self) -> None:
        """From another thread, end a wait on the GPU. Unlike gloo, NCCL does not notice that a rank has died."""
        if dist.is_initialized() and "nccl" in dist.get_backend():
            abort_process_groups()

    def barrier(self) -> None:
        self.all_reduce_max(0)

    def any(self, holds: bool) -> bool:
        return bool(self.all_reduce_max(holds)[0])

    def agree(self, value: Any) -> bool:
        """Whether all ranks have the same `repr(value)`. This is cheaper than gathering it."""
        digest = zlib.crc32(repr(value).encode())
        return sum(self.all_reduce_max(digest, -digest)) == 0

    def differing(self, values: dict[str, Any]) -> list[str]:
        """The keys for which two ranks have different values."""
        if self.agree(values):
            return []
        reports = self.all_gather(values)
        keys = dict.fromkeys(key for report in reports for key in report)
        return [key for key in keys if len({report.get(key) for report in reports}) > 1]

    def all_reduce_max(self, *values: int) -> list[int]:
        """Return the largest of each value over the ranks, which must all call this from the same function."""
        if self.size == 1:
            return list(values)
        assert len(values) <= MOST_VALUES
        # With one size for all, calls from different functions meet and are told apart. Else gloo would abort.
        caller = frame_outside(__name__)
        tag = zlib.crc32(f"{module_of(caller)}:{caller.f_code.co_name}".encode())
        with torch.inference_mode(False):
            padded = [tag, -tag, *values, *[0] * (MOST_VALUES - len(values))]
            tensor = torch.tensor(padded, dtype=torch.int64, device="cpu")
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group)
        highest, minus_lowest, *largest = tensor.tolist()
        if highest != -minus_lowest:
            raise mismatch(self._all_gather(self.place(caller)))
        return largest[: len(values)]

    def broadcast(self, value: T) -> T:
        """Return rank 0's value."""
        self.barrier()
        values = [value if self.rank == 0 else None]
        if self.size > 1:
            with torch.inference_mode(False):
                dist.broadcast_object_list(values, 0, self._group)
        return cast(T, values[0])

    def all_gather(self, value: T) -> list[T]:
        self.barrier()  # which finds a rank that is elsewhere
        return self._all_gather(value)

    def _all_gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            with torch.inference_mode(False):
                dist.all_gather_object(values, value, self._group)
        return values

    def gather(self, value: T) -> list[T]:
        """Return every rank's value on rank 0, and an empty list on the others."""
        self.barrier()
        values = [value] * self.size if self.rank == 0 else []
        if self.size > 1:
            dist.gather_object(value, values or None, 0, self._group)
        return values
