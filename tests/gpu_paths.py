"""Has CPU ranks take the paths that GPU ranks take: new interpreters, and evaluation in inference mode.

A new interpreter would import for seconds. So it is played by a fork of a process that was itself forked before the
command began. It knows nothing of the command, and gets it as a real one does: pickled, on its standard input.
"""

import ctypes
import multiprocessing
import os
import subprocess
import sys
import threading
import time
import traceback
import types
from multiprocessing import reduction

from lightning.pytorch.loops import utilities

from pl_train.runtime import launcher, processes

PR_SET_CHILD_SUBREAPER = 36


def install():
    owner, (ours, theirs) = os.getpid(), multiprocessing.Pipe()
    utilities.dist = types.SimpleNamespace(get_backend=lambda: "nccl")  # so that evaluation is in inference mode
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # so the ranks become this process's children
    if os.fork() == 0:
        ours.close()
        _serve(theirs)
    theirs.close()

    class Interpreter:
        def __init__(self, command, stdin):
            read, write = os.pipe()
            ours.send((command[-1], dict(os.environ), os.getcwd()))  # noqa: PTH109
            reduction.send_handle(ours, read, None)
            os.close(read)
            self.pid, self.stdin = ours.recv(), os.fdopen(write, "wb")
            self._status, self._lock = None, threading.Lock()

        def poll(self):
            with self._lock:
                if self._status is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
                    self._status = os.waitstatus_to_exitcode(ended[1])
            return self._status

        def wait(self):
            while self.poll() is None:
                time.sleep(0.01)

    # A process that the command has forked, as for a dry run, cannot be the parent of such ranks.
    launcher.can_fork = lambda: os.getpid() != owner and processes.can_fork()
    processes.subprocess = types.SimpleNamespace(Popen=Interpreter, PIPE=subprocess.PIPE)
    os.register_at_fork(after_in_child=lambda: (ours.close(), setattr(processes, "subprocess", subprocess)))


def _serve(connection):
    try:
        while True:
            request, stdin = connection.recv(), reduction.recv_handle(connection)
            read, write = os.pipe()
            if (between := os.fork()) == 0:
                if rank := os.fork():
                    os.write(write, str(rank).encode())
                    os._exit(0)
                connection.close()
                _interpret(*request, stdin)
            os.waitpid(between, 0)
            connection.send(int(os.read(read, 16)))
            for each in (read, write, stdin):
                os.close(each)
    finally:
        os._exit(0)


def _interpret(program, environment, folder, stdin):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    sys.stdin, sys.modules["__main__"] = os.fdopen(stdin), types.ModuleType("__main__")
    try:
        exec(program, vars(sys.modules["__main__"]))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    sys.stdout.flush()
    os._exit(0)
