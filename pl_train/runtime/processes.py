"""The one process supervisor: it starts ranks and isolated runs, reports how they ended, and leaves none behind."""

import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import cloudpickle

from pl_train.compat.children import end_threads
from pl_train.errors import ConfigError, Stopped, TrainingError
from pl_train.runtime.secrets import traceback_of
from pl_train.runtime.signals import StopRequest, handling

T = TypeVar("T")
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
GRACE_SECONDS = 10.0
PARENT_WATCHER = "pl-train parent watcher"
BOOTSTRAP = """
import pickle, signal, sys
signal.signal(signal.SIGINT, signal.SIG_DFL)
sys.path[:], definitions, task = pickle.load(sys.stdin.buffer)
import pl_train  # before the user's code, which may import pytorch_lightning
vars(sys.modules["__main__"]).update(pickle.loads(definitions))
pickle.loads(task)()
"""


class Crashed(TrainingError):
    """A child process raised an exception that pl-train does not explain. The message holds its traceback."""


def can_fork() -> bool:
    """Whether this process has no thread that a fork would miss. A fork saves seconds of imports."""
    return sys.platform == "linux" and sum(each.name != PARENT_WATCHER for each in threading.enumerate()) == 1


class Supervisor:
    """Child processes, as a context that kills those that still run at its end.

    Children that `are_ranks` have others waiting for them, so they exit at once when they or their parent fail.
    Any other child gets SIGTERM when its parent dies, so that it saves first.
    """

    def __init__(self, are_ranks: bool) -> None:
        self._are_ranks = are_ranks
        self._children: dict[str, Any] = {}
        self._folder = tempfile.TemporaryDirectory(prefix="pl-train-")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.send(signal.SIGKILL)
        self.wait()
        self._folder.cleanup()

    def start(self, name: str, function: Callable[[], Any], fork: bool, main: dict[str, Any] | None = None) -> None:
        """Call `function` in a fork, or else in a new interpreter whose `__main__` gets the definitions in `main`."""
        task = partial(_serve, function, Path(self._folder.name) / name, os.getpid(), self._are_ranks)
        sys.stdout.flush()
        if fork:
            # A fork that collected an earlier command's process group would wait for threads that it does not have.
            was_frozen = gc.get_freeze_count() > 0
            gc.freeze()
            child: Any = multiprocessing.get_context("fork").Process(target=task)
            child.start()
            self._children[name] = child
            if not was_frozen:
                gc.unfreeze()
            return
        try:
            payload = pickle.dumps((sys.path, cloudpickle.dumps(main or {}), cloudpickle.dumps(task)))
        except (pickle.PicklingError, TypeError) as error:
            where = "the other ranks" if self._are_ranks else "another process"
            raise ConfigError(f"The model or the data cannot be sent to {where}: {error}.") from None
        child = self._children[name] = subprocess.Popen([sys.executable, "-c", BOOTSTRAP], stdin=subprocess.PIPE)
        with child.stdin:
            child.stdin.write(payload)

    def statuses(self) -> dict[str, int | None]:
        children = self._children.items()
        return {name: each.poll() if isinstance(each, subprocess.Popen) else each.exitcode for name, each in children}

    def send(self, number: int) -> None:
        for name, status in self.statuses().items():
            if status is None:
                with suppress(ProcessLookupError):
                    os.kill(self._children[name].pid, number)

    def wait(self) -> None:
        for child in self._children.values():
            child.wait() if isinstance(child, subprocess.Popen) else child.join()

    def check(self) -> None:
        """Raise what the first child to fail has raised, or say how it died."""
        failed = {name: status for name, status in self.statuses().items() if status}
        killed = {name: status for name, status in failed.items() if status < 0}
        if not killed and (first := Path(self._folder.name) / "first failure").exists():
            raise pickle.loads(first.read_bytes()) from None
        for name, status in (killed or failed).items():
            if -status in SIGNALS:
                raise Stopped(-status) from None
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            hint = " The system may have run out of memory." if status == -signal.SIGKILL else ""
            raise TrainingError(f"{name} {how}.{hint}") from None

    def result(self, name: str) -> Any:
        self.check()
        if not (outcome := Path(self._folder.name) / name).exists():
            raise TrainingError(f"{name} exited with status 0 before it had finished.")
        return pickle.loads(outcome.read_bytes())


def _serve(function: Callable[[], Any], outcome: Path, parent: int, is_rank: bool) -> None:
    orphaned = signal.SIGKILL if is_rank else signal.SIGTERM
    threading.Thread(target=_watch_parent, args=(parent, orphaned), name=PARENT_WATCHER, daemon=True).start()
    try:
        outcome.write_bytes(pickle.dumps(function()))
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt):
            error = Stopped(signal.SIGINT)
        elif not isinstance(error, ConfigError | TrainingError | Stopped):
            error = Crashed(f"{outcome.name} failed:\n{traceback_of(error).rstrip()}")
        with suppress(OSError):  # only the first counts
            outcome.write_bytes(pickle.dumps(error))
            outcome.with_name("first failure").hardlink_to(outcome)
        (os._exit if is_rank else sys.exit)(1)
    else:
        if is_rank:  # an ordinary exit, which flushes the user's files, unless one of their threads holds it up
            last_resort = threading.Timer(GRACE_SECONDS, os._exit, [0])
            last_resort.daemon = True
            last_resort.start()
    finally:
        end_threads()


def _watch_parent(parent: int, number: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.1)
    os.kill(os.getpid(), number)


def run_in_subprocess(
    function: Callable[..., T], *arguments: Any, fork: bool = True, main: dict[str, Any] | None = None
) -> T:
    """Call `function` in a process of its own, so that a crash, a leak or a global of the user's ends with it.

    A signal is passed on, and raises `Stopped` once the process has ended. CUDA and OpenMP do not survive a `fork`,
    so for one the caller must not have computed with torch, nor run the user's code.
    """
    received: list[int] = []
    parent, name = os.getpid(), "The process"

    def pass_on(number: int, frame: Any) -> None:
        if os.getpid() != parent:
            raise Stopped(number)  # in the fork, until it has a handler of its own
        received.append(number)
        # Ctrl-C has reached the child already, and would count as the second one, which quits without saving.
        if len(received) == 1 or number != signal.SIGINT:
            supervisor.send(signal.SIGTERM if number == signal.SIGINT else number)

    with Supervisor(are_ranks=False) as supervisor:
        with handling(SIGNALS, pass_on):
            supervisor.start(
                name, partial(_call_and_tidy_up, function, *arguments), fork and sys.platform == "linux", main
            )
            if received:
                supervisor.send(signal.SIGTERM)
            supervisor.wait()
        if received:
            raise Stopped(received[0], is_from_outside=True)
        return supervisor.result(name)


def _call_and_tidy_up(function: Callable[..., T], *arguments: Any) -> T:
    try:
        with StopRequest(None).handling(SIGNALS):
            return function(*arguments)
    finally:
        for number in SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        exit_code = int(isinstance(sys.exception(), Exception))
        if "wandb" in sys.modules:  # a WandbLogger of the user's relies on atexit, which a fork skips
            with suppress(Exception):
                sys.modules["wandb"].teardown(exit_code=exit_code)
