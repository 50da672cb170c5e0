"""The private parts of `multiprocessing`: its fork server, and how it ends a child."""

import threading
import weakref
from contextlib import AbstractContextManager
from functools import partial
from multiprocessing import forkserver
from typing import Any

from pl_train.compat.patching import replaced

_SERVER = forkserver.ForkServer()


def terminate_by(process: Any, number: int) -> None:
    """Have `process.terminate()`, and the interpreter's exit, send this signal, if the process has started."""
    if popen := process._popen:
        popen.terminate = partial(type(popen)._send_signal, weakref.proxy(popen), number)


def end_threads() -> None:
    """Shut executors down, as the interpreter's exit does. A fork would first wait for their processes, forever."""
    threading._shutdown()  # type: ignore[attr-defined]


def own_forkserver() -> AbstractContextManager[Any]:
    """Use a second fork server, beside the one that the user's code has."""
    _SERVER.set_forkserver_preload(forkserver._forkserver._preload_modules)  # type: ignore[attr-defined]
    return replaced(forkserver, "connect_to_new_process", _SERVER.connect_to_new_process)
