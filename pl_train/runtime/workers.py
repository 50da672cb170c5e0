"""Lets a DataLoader's workers outlive a signal to the whole job, so that the run can finish its step and save.

A worker starts with those signals blocked, as a new interpreter takes seconds to reach `worker_init_fn`. There it gets
handlers that do nothing, which unlike a mask do not pass on to the programs that a dataset runs.
"""

import copy
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import context, resource_tracker
from typing import Any

from pl_train.compat.children import own_forkserver, terminate_by

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
END = signal.SIGVTALRM  # in place of SIGTERM, from the loader's own process


def protect_workers(loader: Any) -> None:
    method = _start_method(loader.multiprocessing_context or multiprocessing)
    if method in WORKERS and not isinstance(loader.worker_init_fn, _WorkerInit):
        ours: Any = copy.copy(multiprocessing.get_context(method))
        ours.Process = WORKERS[method]
        loader.worker_init_fn, loader.multiprocessing_context = _WorkerInit(loader.worker_init_fn), ours
        protect_resource_tracker(method)


def protect_resource_tracker(method: str | None = None) -> None:
    """Start the process that `spawn` and `forkserver` need. By itself it survives only SIGINT and SIGTERM."""
    if (method or _start_method(multiprocessing)) != "fork":
        with _signals_blocked():
            resource_tracker.ensure_running()


def _start_method(given: Any) -> str:
    return given.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


@contextmanager
def _signals_blocked() -> Iterator[None]:
    """A process that is started in this block inherits the mask."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [*STOP_SIGNALS, END])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class _Worker(multiprocessing.process.BaseProcess):
    """Starts with the signals blocked."""

    def start(self) -> None:
        with _signals_blocked(), own_forkserver():  # or the user's Pool would inherit the mask, and never end
            try:
                super().start()
            finally:  # a signal may stop the command right here
                terminate_by(self, END)


class _Forked(_Worker, context.ForkProcess):
    """For `fork`."""


class _Spawned(_Worker, context.SpawnProcess):
    """For `spawn`."""


class _Served(_Worker, context.ForkServerProcess):
    """For `forkserver`."""


WORKERS = {"fork": _Forked, "spawn": _Spawned, "forkserver": _Served}


class _WorkerInit:
    """A `worker_init_fn` that sets the worker's handlers."""

    def __init__(self, inner: Callable[[int], None] | None) -> None:
        self.inner = inner

    def __call__(self, worker: int) -> None:
        if isinstance(multiprocessing.current_process(), _Worker):  # a copy of the loader may have another context
            for wait in (lambda: signal.sigwait([END]), _wait_until_orphaned):
                threading.Thread(target=_exit_after, args=[wait], daemon=True).start()
            for number in STOP_SIGNALS:
                signal.signal(number, lambda *_: None)
                signal.siginterrupt(number, False)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        if self.inner:
            self.inner(worker)


def _wait_until_orphaned() -> None:
    owner, parent = multiprocessing.parent_process(), os.getppid()  # which differ under a fork server
    while owner and owner.is_alive() and os.getppid() == parent:
        time.sleep(0.5)


def _exit_after(wait: Callable[[], Any]) -> None:
    wait()
    os._exit(0)  # torch reports a worker that ends in any other way
