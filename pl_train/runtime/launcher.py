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

import torch

from pl_train.errors import ConfigError, Stopped, TrainingError
from pl_train.runtime.layout import find_layout, threads_per_rank
from pl_train.runtime.processes import GRACE_SECONDS, Supervisor, can_fork
from pl_train.runtime.rank_group import RankGroup

LOST_PEER = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited|Failed to recv")


@contextmanager
def local_ranks(ranks: RankGroup, work: Callable[[int], None], mentions: str) -> Iterator[None]:
    """Run `work(local_rank)` in the other ranks for the length of the block, and raise the first failure of any.

    Classes that `mentions` names as `__main__.X`, as a notebook's are, are sent along.
    """
    layout, main, is_over = ranks.layout, vars(sys.modules["__main__"]), threading.Event()
    definitions = {name: main[name] for name in re.findall(r"__main__\.(\w+)", mentions) if name in main}
    # CUDA and OpenMP's thread pool do not survive a fork.
    fork = layout.is_cpu and not torch.cuda.is_initialized() and threads_per_rank(layout) == 1 and can_fork()
    with Supervisor(are_ranks=True) as supervisor:
        for local_rank in range(1, layout.per_node):
            supervisor.start(f"Rank {layout.rank + local_rank}", partial(_run, work, local_rank), fork, definitions)
        ranks.check_alive = supervisor.check
        watcher = threading.Thread(target=_exit_if_stuck, args=(supervisor, is_over), daemon=True)
        watcher.start()
        try:
            yield
            while None in supervisor.statuses().values():
                time.sleep(0.01)
            supervisor.check()
        except Exception as error:
            if LOST_PEER.search(str(error)):
                time.sleep(0.5)  # for the dead rank's status to arrive
            if not isinstance(error, ConfigError | TrainingError):
                supervisor.check()
            raise
        finally:
            is_over.set()
            watcher.join()


def _run(work: Callable[[int], None], local_rank: int) -> None:
    try:
        work(local_rank)
    except Exception as error:
        if not isinstance(error, ConfigError | TrainingError) and LOST_PEER.search(str(error)):
            os._exit(1)  # the rank that died first has the error to report
        raise


def _exit_if_stuck(supervisor: Supervisor, is_over: threading.Event) -> None:
    """End the process after another rank has failed, as one that waits on the GPU never returns to Python."""
    while not any(supervisor.statuses().values()):
        if is_over.wait(0.2):
            return
    if not is_over.wait(GRACE_SECONDS):
        try:
            supervisor.check()
        except Stopped:
            return  # this rank is stopping too
        except Exception as error:
            os.write(2, f"{error}\n".encode())
        supervisor.send(signal.SIGKILL)
        os._exit(1)


def refuse_launcher(command: str) -> None:
    """Refuse to run under torchrun or srun, each of whose processes would do the whole job."""
    layout = find_layout({"accelerator": "cpu", "devices": "auto", "num_nodes": 1})
    if layout.size > 1:
        raise ConfigError(f"{command} starts its own processes, so run it once, without {layout.launcher}.")
