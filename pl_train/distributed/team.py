"""The ranks of one command: how they meet, and the small things that they agree on."""

import itertools
import os
import pickle
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from pl_train.distributed.ranks import Layout
from pl_train.errors import ConfigError, TrainingError
from pl_train.internals.trainer import abort_process_groups

T = TypeVar("T")
_meetings = itertools.count()  # under a launcher, each process goes through the same commands


@cache
def _launcher_store(address: str, port: int, is_server: bool, timeout: timedelta) -> dist.Store:
    """Kept for the life of the process, or a rank that is early for the next command would find it closing."""
    return dist.TCPStore(address, port, is_master=is_server, timeout=timeout, wait_for_workers=False, multi_tenant=True)


class Team:
    def __init__(self, layout: Layout, timeout: timedelta) -> None:
        self.layout, self.timeout = layout, timeout
        self.in_step = False  # whether all ranks run equally many evaluation batches
        self.check_alive: Callable[[], None] = lambda: None
        self._group: Any = None
        self._store: dist.Store = dist.HashStore()
        self._prefix = f"pl_train/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/"
        if layout.size > 1 and layout.port:
            is_server = layout.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
            self._store = _launcher_store(layout.address, layout.port, is_server, timeout)
            self._prefix += f"{next(_meetings)}/"
        elif layout.size > 1:
            listener = socket.create_server((layout.address, 0))
            self.layout = replace(layout, port=listener.getsockname()[1])
            self._store = dist.TCPStore(
                layout.address,
                self.layout.port,
                is_master=True,
                timeout=timeout,
                wait_for_workers=False,
                master_listen_fd=listener.detach(),
            )
        if layout.nodes == 1 and layout.size > 1 and sys.platform == "linux":
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_store", "check_alive")}

    def become(self, local_rank: int) -> None:
        """In a process that this node's first rank has started."""
        self.layout = replace(self.layout, local_rank=local_rank)
        self.check_alive = lambda: None
        self._inherited = vars(self).get("_store")  # closing a forked copy would wait for threads that are not here
        self._store = dist.TCPStore(self.layout.address, self.layout.port, is_master=False, timeout=self.timeout)

    @property
    def rank(self) -> int:
        return self.layout.rank

    @property
    def size(self) -> int:
        return self.layout.size

    def announce(self) -> None:
        """Sets torchrun's variables, which DeepSpeed and users' own code read."""
        layout = self.layout
        if self.size > 1:
            place = {"RANK": self.rank, "LOCAL_RANK": layout.local_rank, "NODE_RANK": layout.node_rank}
            place |= {"WORLD_SIZE": self.size, "LOCAL_WORLD_SIZE": layout.per_node, "MASTER_PORT": layout.port}
            os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR=layout.address)

    def decide(self, decision: Callable[[], T]) -> T:
        """What `decision` returns or refuses on rank 0, on every rank that a launcher has started."""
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
        self._meet("decided", self.rank if self.layout.launcher else self.layout.node_rank, starters)
        if isinstance(outcome, ConfigError):
            raise outcome
        return outcome

    def _meet(self, name: str, index: int, count: int) -> None:
        self._store.set(f"{self._prefix}{name}/{index}", "")
        if index == 0:
            self._wait_for([f"{self._prefix}{name}/{each}" for each in range(count)])
            self._store.set(f"{self._prefix}{name}", "")
        elif name != "decided":  # rank 0, and its store, may be gone right after a refusal
            self._wait_for([f"{self._prefix}{name}"])

    def _wait_for(self, keys: list[str]) -> None:
        """By polling, so that a signal or a dead rank is noticed meanwhile."""
        deadline = time.monotonic() + self.timeout.total_seconds()
        while not self._store.check(keys):
            self.check_alive()
            if time.monotonic() > deadline:
                raise TrainingError(f"Not all {self.size} ranks arrived within distributed.timeout_minutes.")
            time.sleep(0.01)

    @contextmanager
    def process_group(self, backend: str, device: torch.device) -> Iterator[None]:
        """The default group, which Lightning then finds in place."""
        is_ours, excepthook = not dist.is_initialized(), sys.excepthook
        if is_ours:
            self._meet("built", self.rank, self.size)
            store = dist.PrefixStore(f"{self._prefix}group", self._store)
            device_id = device if device.type == "cuda" else None
            dist.init_process_group(backend, None, self.timeout, self.size, self.rank, store, device_id=device_id)
        # Agreements go over the CPU, so that they never wait for a GPU.
        self._group = None if dist.get_backend() == "gloo" else dist.new_group(backend="gloo", timeout=self.timeout)
        try:
            yield
            self.largest(0)
        finally:
            self._group, sys.excepthook = None, excepthook
            if is_ours and dist.is_initialized():
                self._leave(has_failed=sys.exc_info()[0] is not None)

    def _leave(self, has_failed: bool) -> None:
        if has_failed and dist.get_backend() == "nccl":
            abort_process_groups()  # destroying it would wait for the others
        else:
            dist.destroy_process_group()

    def largest(self, *values: int) -> list[int]:
        if self.size == 1:
            return list(values)
        with torch.inference_mode(False):
            tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group)
        return tensor.tolist()

    def all_gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            with torch.inference_mode(False):
                dist.all_gather_object(values, value, self._group)
        return values

    def gather(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and nothing of use elsewhere."""
        values = [value] * self.size
        if self.size > 1:
            dist.gather_object(value, values if self.rank == 0 else None, 0, self._group)
        return values
