"""Starts this node's other ranks. The calling process stays the first, so a notebook keeps its model and its output."""

import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from pl_train.errors import ConfigError, Stopped, TrainingError
from pl_train.runtime import devices
from pl_train.runtime.layout import find_layout, threads_per_rank
from pl_train.runtime.processes import GRACE_SECONDS, Supervisor, can_fork
from pl_train.runtime.rank_group import RankGroup

RELEASE_SECONDS = 2.0
SECONDS_FOR_STATUS = 5.0  # of a rank that has died, to reach the one that started it
LOST_PEER = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited|Failed to recv")


@contextmanager
def local_ranks(ranks: RankGroup, work: Callable[[int], None], mentions: str | None) -> Iterator[None]:
    """Run `work(local_rank)` in the other ranks for the length of the block, and raise the first failure of any.

    Classes that `mentions` names as `__main__.X`, as a notebook's are, are sent along. With None, each rank is a new
    interpreter, in which a script can define them again.
    """
    layout, main, is_over = ranks.layout, vars(sys.modules["__main__"]), threading.Event()
    definitions = {name: main[name] for name in re.findall(r"__main__\.(\w+)", mentions or "") if name in main}
    # CUDA and OpenMP's thread pool do not survive a fork.
    fork = layout.is_cpu and not devices.in_use() and threads_per_rank(layout) == 1 and can_fork()
    fork &= mentions is not None
    with Supervisor(are_ranks=True) as supervisor:
        for local_rank in range(1, layout.per_node):
            supervisor.start(f"Rank {layout.rank + local_rank}", partial(_run, work, local_rank), fork, definitions)
        ranks.check_alive = supervisor.check
        watcher = threading.Thread(target=_exit_if_stuck, args=(supervisor, ranks, is_over), daemon=True)
        watcher.start()
        try:
            yield
            while None in supervisor.statuses().values():
                time.sleep(0.01)
            supervisor.check()
        except Exception as error:
            if not isinstance(error, ConfigError | TrainingError):
                supervisor.check()
            raise
        finally:
            is_over.set()
            watcher.join()


def cause_of(error: BaseException, ranks: RankGroup, stop_signal: int) -> BaseException:
    """The failure of another rank, or the watchdog's, which this rank may have seen only as a lost peer.

    After a `stop_signal` it may be no failure: a rank that has not begun to train stops at once.
    """
    if ranks.size == 1 or not LOST_PEER.search(str(error)):
        return ranks.failure or error
    has_started_all = not (ranks.layout.launcher or ranks.layout.rank or ranks.layout.nodes > 1)
    deadline = time.monotonic() + (SECONDS_FOR_STATUS if has_started_all and not stop_signal else 0.5)
    while not ranks.failure and time.monotonic() < deadline:
        time.sleep(0.02)
    return ranks.failure or (Stopped(stop_signal) if stop_signal and isinstance(error, RuntimeError) else error)


def _run(work: Callable[[int], None], local_rank: int) -> None:
    try:
        work(local_rank)
    except Exception as error:
        if not isinstance(error, ConfigError | TrainingError) and LOST_PEER.search(str(error)):
            os._exit(1)  # the rank that died first has the error to report
        raise


def _exit_if_stuck(supervisor: Supervisor, ranks: RankGroup, is_over: threading.Event) -> None:
    """After another rank has failed, have this one raise that error. If it never returns to Python, end the process."""
    while not any(supervisor.statuses().values()):
        if is_over.wait(0.2):
            return
    try:
        supervisor.check()
    except Stopped:  # this rank is stopping too, but may first have to finish a step that needs the other
        if not is_over.wait(GRACE_SECONDS):
            threading.Thread(target=ranks.release_waiting, daemon=True).start()
        return
    except Exception as error:
        failure = ranks.failure = ranks.failure or error
    if is_over.wait(RELEASE_SECONDS):
        return
    supervisor.send(signal.SIGKILL)
    threading.Thread(target=ranks.release_waiting, daemon=True).start()  # which may itself be stuck
    if not is_over.wait(GRACE_SECONDS):
        ranks.report_failure(failure)
        if "ipykernel" not in sys.modules:  # a notebook's variables are worth more than its exit
            os._exit(1)


def refuse_launcher(command: str) -> None:
    """Refuse to run under torchrun or srun, each of whose processes would do the whole job."""
    layout = find_layout({"accelerator": "cpu", "devices": "auto", "num_nodes": 1})
    if layout.size > 1:
        raise ConfigError(f"{command} starts its own processes, so run it once, without {layout.launcher}.")
