"""Starts this node's other ranks. The calling process stays the first, so a notebook keeps its model and its output."""

import gc
import multiprocessing
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from pl_train.distributed.ranks import Layout, threads_per_rank
from pl_train.errors import ConfigError, Stopped, TrainingError

GRACE_SECONDS = 10.0
BOOTSTRAP = """
import pickle, signal, sys
signal.signal(signal.SIGINT, signal.SIG_DFL)
sys.path[:], definitions, job = pickle.load(sys.stdin.buffer)
vars(sys.modules["__main__"]).update(pickle.loads(definitions))
pickle.loads(job)()
"""
LOST_PEER = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited|Failed to recv")


class Ranks:
    """`work` is called with its local rank in each new process."""

    def __init__(self, layout: Layout, work: Callable[[int], Any], mentions: str) -> None:
        """Classes that `mentions` names as `__main__.X`, as those of a notebook are, are sent along."""
        self.layout, self.work, self.mentions = layout, work, mentions
        self._processes: list[Any] = []
        self._is_over = threading.Event()

    @contextmanager
    def running(self) -> Iterator[None]:
        with tempfile.TemporaryDirectory(prefix="pl-train-") as folder:
            self._first_failure = Path(folder) / "failure"
            watcher = threading.Thread(target=self._watch, daemon=True)
            try:
                self._start()
                watcher.start()
                yield
                while None in self._statuses():
                    time.sleep(0.01)
                self.check_alive()
            except Exception as error:
                if LOST_PEER.search(str(error)):
                    time.sleep(0.5)  # for the dead rank's status to arrive
                if not isinstance(error, ConfigError | TrainingError):
                    self.check_alive()
                raise
            finally:
                self._end()
                if watcher.is_alive():
                    watcher.join()

    def _start(self) -> None:
        local_ranks, layout = range(1, self.layout.per_node), self.layout
        jobs = [_Job(self.work, local_rank, os.getpid(), self._first_failure) for local_rank in local_ranks]
        sys.stdout.flush()
        # A fork saves each rank seconds of imports, but CUDA and OpenMP's pool of threads do not survive one.
        is_alone = threads_per_rank(layout) == 1 and threading.active_count() == 1
        if layout.is_cpu and not torch.cuda.is_initialized() and is_alone and sys.platform == "linux":
            self._fork(jobs)
            return
        main = vars(sys.modules["__main__"])
        try:
            definitions = cloudpickle.dumps(
                {name: main[name] for name in re.findall(r"__main__\.(\w+)", self.mentions) if name in main}
            )
            payloads = [pickle.dumps((sys.path, definitions, cloudpickle.dumps(job))) for job in jobs]
        except (pickle.PicklingError, TypeError) as error:
            raise ConfigError(f"The model or the data cannot be sent to the other ranks: {error}.") from None
        for payload in payloads:
            process = subprocess.Popen([sys.executable, "-c", BOOTSTRAP], stdin=subprocess.PIPE)
            self._processes.append(process)
            assert process.stdin
            with process.stdin:
                process.stdin.write(payload)

    def _fork(self, jobs: list["_Job"]) -> None:
        # A fork that collected an earlier command's process group would wait for threads that it does not have.
        was_frozen = gc.get_freeze_count() > 0
        gc.freeze()
        try:
            for job in jobs:
                self._processes.append(multiprocessing.get_context("fork").Process(target=job))
                self._processes[-1].start()
        finally:
            if not was_frozen:
                gc.unfreeze()

    def _statuses(self) -> list[int | None]:
        return [each.poll() if isinstance(each, subprocess.Popen) else each.exitcode for each in self._processes]

    def check_alive(self) -> None:
        """Raise what the first rank to fail has raised."""
        first = self.layout.rank + 1
        ended = {first + n: status for n, status in enumerate(self._statuses()) if status}
        killed = {rank: status for rank, status in ended.items() if status < 0}
        if not killed and self._first_failure.exists():
            raise pickle.loads(self._first_failure.read_bytes()) from None
        for rank, status in (killed or ended).items():
            if -status in (signal.SIGINT, signal.SIGTERM):
                raise Stopped(-status) from None
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            hint = " The system may have run out of memory." if status == -signal.SIGKILL else ""
            raise TrainingError(f"Rank {rank} {how}.{hint}") from None

    def _watch(self) -> None:
        """A rank that waits on the GPU for a dead one never comes back to Python."""
        while not any(self._statuses()):
            if self._is_over.wait(0.2):
                return
        if not self._is_over.wait(GRACE_SECONDS):
            try:
                self.check_alive()
            except Stopped:
                return  # this rank is stopping too
            except Exception as error:
                os.write(2, f"{error}\n".encode())
            self._end()
            os._exit(1)

    def _end(self) -> None:
        self._is_over.set()
        for process in self._processes:
            process.kill()
            process.wait() if isinstance(process, subprocess.Popen) else process.join()


class _Job:
    def __init__(self, work: Callable[[int], Any], local_rank: int, parent: int, first_failure: Path) -> None:
        self.work, self.local_rank, self.parent, self.first_failure = work, local_rank, parent, first_failure

    def __call__(self) -> None:
        threading.Thread(target=self._end_with_parent, daemon=True).start()
        try:
            self.work(self.local_rank)
        except BaseException as error:
            if isinstance(error, Stopped | ConfigError | TrainingError):
                self.report(error)
            elif not LOST_PEER.search(str(error)):
                self.report(TrainingError(f"Local rank {self.local_rank} failed:\n{traceback.format_exc().rstrip()}"))
            os._exit(1)
        # An ordinary exit, which flushes the user's files, unless one of their threads holds it up.
        last_resort = threading.Timer(GRACE_SECONDS, os._exit, [0])
        last_resort.daemon = True
        last_resort.start()

    def report(self, error: BaseException) -> None:
        with suppress(OSError):  # only the first counts
            own = self.first_failure.with_name(str(self.local_rank))
            own.write_bytes(pickle.dumps(error))
            self.first_failure.hardlink_to(own)

    def _end_with_parent(self) -> None:
        while os.getppid() == self.parent:
            time.sleep(0.1)
        os._exit(1)
