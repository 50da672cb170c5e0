"""Turns SIGINT, SIGTERM, SIGHUP and SLURM's warning into a request to stop after the step, and requeues the job."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from pl_train.compat.patching import replaced
from pl_train.errors import Stopped
from pl_train.runtime.yaml_files import as_list

Handler = Callable[[int, Any], None]
_handlers: list[Handler] = []  # those of the open `handling` blocks
_forking = threading.local()


@contextmanager
def handling(numbers: Iterable[int], handler: Handler) -> Iterator[None]:
    """Call `handler` on these signals. A fork inherits it, but not for SIGTERM, by which a Pool ends its processes."""
    is_main = threading.current_thread() is threading.main_thread()
    # `nohup` ignores SIGHUP so that the run goes on.
    numbers = [each for each in numbers if each != signal.SIGHUP or signal.getsignal(each) is not signal.SIG_IGN]
    _handlers.append(handler)
    before = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old if old is not None else signal.SIG_DFL)
        _handlers.remove(handler)


def _before_fork() -> None:
    """Hold SIGTERM back. Python drops a signal that reaches a handler in the middle of a fork."""
    is_blocked = signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, [])
    _forking.holds = not is_blocked and signal.getsignal(signal.SIGTERM) in _handlers
    if _forking.holds:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _after_fork() -> None:
    if vars(_forking).pop("holds", False):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _after_fork_in_child() -> None:
    if signal.getsignal(signal.SIGTERM) in _handlers:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)


class StopRequest:
    """A signal handler. While it `defers`, it only records the first signal's `number`; otherwise it stops at once."""

    def __init__(self, give_up: Callable[[], None] | None) -> None:
        """A second Ctrl-C calls `give_up`."""
        self.number = 0
        self.defers = False
        self._give_up = give_up
        self._process = os.getpid()

    @contextmanager
    def handling(self, numbers: Iterable[int]) -> Iterator[None]:
        """Python discards an exception in a finalizer or a fork's hooks, so a signal that meets one is sent again."""
        others = sys.unraisablehook

        def send_again(unraisable: Any) -> None:
            if isinstance(stopped := unraisable.exc_value, Stopped):
                self.number = 0  # so that it is no second Ctrl-C
                threading.Timer(0.05, os.kill, [os.getpid(), stopped.signal_number]).start()
            else:
                others(unraisable)

        with handling(numbers, self), replaced(sys, "unraisablehook", send_again):
            yield

    def __call__(self, number: int, frame: Any) -> None:
        if os.getpid() != self._process:  # a fork, such as a loader's worker, is needed until the step is done
            return
        is_second = bool(self.number) and number == signal.SIGINT
        self.number = self.number or number
        if is_second and self._give_up:
            self._give_up()
        if is_second or not self.defers:
            raise Stopped(number)
        if number == signal.SIGINT and sys.stderr.isatty() and os.environ.get("RANK", "0") == "0":
            os.write(2, b"\nSaving after this step. Press Ctrl-C again to quit at once.\n")


def slurm_warning(plugins: Any) -> tuple[int, bool]:
    """Return its signal, and whether to requeue on it. A SLURMEnvironment in `trainer.plugins` can change both."""
    for plugin in as_list(plugins):
        if isinstance(plugin, dict) and plugin["class_path"].endswith("SLURMEnvironment"):
            arguments = plugin.get("init_args", {})
            return signal.Signals[arguments.get("requeue_signal") or "SIGUSR1"], arguments.get("auto_requeue", True)
    return signal.SIGUSR1, True


def requeue_slurm_job() -> None:
    job = os.environ.get("SLURM_JOB_ID")
    if "SLURM_ARRAY_TASK_ID" in os.environ:  # one task's job id is also that of the whole array
        job = "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format_map(os.environ)
    if job and shutil.which("scontrol"):
        result = subprocess.run(["scontrol", "requeue", job], capture_output=True, text=True, check=False)
        print(f"Could not requeue job {job}: {result.stderr.strip()}" if result.returncode else f"Requeued job {job}.")
