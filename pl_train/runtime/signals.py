"""Turns SIGINT, SIGTERM and SLURM's warning into a request to stop after the step, and requeues the job."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from pl_train.errors import Stopped
from pl_train.runtime.yaml_files import as_list


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old if old is not None else signal.SIG_DFL)


class StopRequest:
    """A signal handler. While it `defers`, it only records the first signal's `number`; otherwise it stops at once."""

    def __init__(self, give_up: Callable[[], None] | None) -> None:
        """A second Ctrl-C calls `give_up`."""
        self.number = 0
        self.defers = False
        self._give_up = give_up
        self._process = os.getpid()

    def __call__(self, number: int, frame: Any) -> None:
        if os.getpid() != self._process:
            # A fork has inherited this. A loader's worker is needed until the step is done, but a Pool must end.
            if number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            return
        is_second = bool(self.number) and number == signal.SIGINT
        self.number = self.number or number
        if is_second and self._give_up:
            self._give_up()
        if is_second or not self.defers:
            raise Stopped(number)
        if number == signal.SIGINT and sys.stderr.isatty() and os.environ.get("RANK", "0") == "0":
            os.write(2, b"\nSaving after this step. Press Ctrl-C again to quit at once.\n")


class SignalProofWorkerInit:
    """A `worker_init_fn` that lets the worker outlive the SIGTERM that a scheduler sends to the whole job."""

    def __init__(self, inner: Callable[[int], None] | None) -> None:
        self.inner = inner

    def __call__(self, worker: int) -> None:
        if hasattr(signal, "sigtimedwait"):
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            threading.Thread(target=_end_with, args=[os.getppid()], daemon=True).start()
        if self.inner:
            self.inner(worker)


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        received = signal.sigtimedwait([signal.SIGTERM], 0.5)
        if received and received.si_pid == parent:
            break
    os._exit(0)


def slurm_warning(plugins: Any) -> tuple[int, bool]:
    """Return its signal, and whether to requeue on it. A SLURMEnvironment in `trainer.plugins` can change both."""
    for plugin in as_list(plugins):
        if isinstance(plugin, dict) and plugin["class_path"].endswith("SLURMEnvironment"):
            arguments = plugin.get("init_args", {})
            return signal.Signals[arguments.get("requeue_signal") or "SIGUSR1"], arguments.get("auto_requeue", True)
    return signal.SIGUSR1, True


def requeue_slurm_job() -> None:
    job = os.environ.get("SLURM_JOB_ID")
    if job and shutil.which("scontrol"):
        result = subprocess.run(["scontrol", "requeue", job], capture_output=True, text=True, check=False)
        print(f"Could not requeue job {job}: {result.stderr.strip()}" if result.returncode else f"Requeued job {job}.")
