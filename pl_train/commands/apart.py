"""Runs a function in a process of its own, so that a crash, a leak or a global of the user's ends with it."""

import ctypes
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from pl_train.checkpoint.signals import handling
from pl_train.errors import ConfigError, Stopped, TrainingError

T = TypeVar("T")
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
PR_SET_PDEATHSIG = 1


class Crashed(TrainingError):
    """An exception that pl-train does not explain. The message is its traceback."""


def apart(function: Callable[..., T], *arguments: Any) -> T:
    """What `function` returns or raises. A signal is passed on, and raises `Stopped` once the process has ended.

    A fork saves seconds of imports. CUDA and OpenMP do not survive one, so the caller must not compute with torch,
    nor import the user's code.
    """
    import_module("pl_train.run")
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    received: list[int] = []
    parent = os.getpid()

    def pass_on(number: int, frame: Any) -> None:
        if os.getpid() != parent:
            raise Stopped(number)  # in the fork, wherever it has no handler of its own
        received.append(number)
        # Ctrl-C has reached the child already, and would count as the second one, which gives up without saving.
        if len(received) == 1 and process.pid:
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGTERM if number == signal.SIGINT else number)

    with tempfile.TemporaryDirectory(prefix="pl-train-") as folder:
        answer = Path(folder) / "answer"
        process = context.Process(target=_serve, args=(function, arguments, answer))
        with handling(SIGNALS, pass_on):
            process.start()
            if received:
                process.terminate()
            process.join()
        if received:
            raise Stopped(received[0])
        if not answer.exists():
            raise _death(process.exitcode)
        outcome = pickle.loads(answer.read_bytes())
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


def _death(status: int) -> BaseException:
    if -status in SIGNALS:
        return Stopped(-status)
    how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
    hint = " The system may have run out of memory." if status == -signal.SIGKILL else ""
    return TrainingError(f"The process {how}.{hint}")


def _serve(function: Callable[..., Any], arguments: tuple[Any, ...], answer: Path) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)  # save and stop, should the parent be killed
    outcome: Any
    try:
        outcome = function(*arguments)
    except (ConfigError, TrainingError, Stopped) as error:
        outcome = error
    except KeyboardInterrupt:
        outcome = Stopped(signal.SIGINT)
    except Exception:
        outcome = Crashed(traceback.format_exc().rstrip())
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if "wandb" in sys.modules:  # a WandbLogger of the user's counts on atexit, which a fork skips
        with suppress(Exception):
            sys.modules["wandb"].teardown(exit_code=int(isinstance(outcome, Exception)))
    answer.write_bytes(pickle.dumps(outcome))


def refuse_launcher(command: str) -> None:
    """Each of a launcher's processes would do the whole job."""
    from pl_train.distributed.ranks import find_layout

    layout = find_layout({"accelerator": "cpu", "devices": "auto", "num_nodes": 1})
    if layout.size > 1:
        raise ConfigError(f"{command} starts its own processes, so run it once, without {layout.launcher}.")
