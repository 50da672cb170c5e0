"""Importing Lightning takes seconds, so commands run in forks of this process, which has imported it once."""

import os

os.environ.update(OMP_NUM_THREADS="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or asking for a GPU starts CUDA, which a fork cannot inherit

import contextlib
import gc
import itertools
import shutil
import signal
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from helpers import remarks

import pl_train
from pl_train.cli import main

DEADLINE_SECONDS = 600
MODELS = Path(__file__).with_name("models")


@dataclass
class Result:
    status: int
    out: str  # stdout and stderr together

    def ok(self):
        assert self.status == 0, self.out
        return self

    def quiet(self):
        """Exit status 0, and no output but the summaries and the progress."""
        assert remarks(self.ok().out) == [], self.out
        return self

    def killed(self):
        """The run got as far as its KILL. Otherwise, the test that resumes it would prove nothing."""
        assert self.status == -signal.SIGKILL, self.out
        return self

    def refused(self, *words):
        """Exit status 2, a dozen lines at most, no traceback, and each of `words`."""
        assert self.status == 2, self.out
        assert "Traceback" not in self.out and len(self.out.splitlines()) <= 12, self.out
        for word in words:
            assert word in self.out, self.out
        return self


class Process:
    """`function` in a child that leads its own process group, as a shell's job does."""

    def __init__(self, function, cwd, env, output):
        self.output = output
        output.touch()
        sys.stdout.flush()
        self.pid = os.fork()
        if self.pid == 0:
            self._child(function, cwd, env)
        with contextlib.suppress(PermissionError, ProcessLookupError):
            os.setpgid(self.pid, self.pid)
        self.status = None

    def _child(self, function, cwd, env):
        status = 1
        try:
            os.setpgid(0, 0)
            os.chdir(cwd)
            os.environ.update({name: str(value) for name, value in env.items()})
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(os.open(self.output, os.O_WRONLY | os.O_APPEND), 1)
            os.dup2(1, 2)
            sys.stdin, sys.argv = open(0, closefd=False), ["pl-train"]  # noqa: SIM115
            sys.stdout, sys.stderr = (open(fd, "w", buffering=1, closefd=False) for fd in (1, 2))  # noqa: SIM115
            if "toy" in sys.modules:
                sys.modules.pop("toy")._visits.clear()  # of tests that ran it in the parent
            _show_warnings()
            signal.signal(signal.SIGINT, signal.default_int_handler)
            status = function() or 0
        except SystemExit as exit:
            status = exit.code or 0
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            os._exit(status)

    def poll(self):
        if self.status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self.status = os.waitstatus_to_exitcode(status) if pid else None
        return self.status

    def until(self, condition):
        deadline = time.monotonic() + DEADLINE_SECONDS
        while not condition():
            assert self.poll() is None or condition(), self.output.read_text()
            assert time.monotonic() < deadline, f"still running:\n{self.output.read_text()}"
            time.sleep(0.01)

    def wait(self):
        self.until(lambda: self.poll() is not None)
        return Result(self.status, self.output.read_text())


def _show_warnings():
    """pytest records them, where a user would see them."""
    import warnings

    warnings.resetwarnings()
    for category in (DeprecationWarning, PendingDeprecationWarning, ResourceWarning, ImportWarning):
        warnings.simplefilter("ignore", category)
    warnings._showwarnmsg_impl = lambda message: sys.stderr.write(warnings._formatwarnmsg(message))


class Cli:
    """`cli("fit", "--config", "config.yaml")` runs the real entry point in `cwd`, which holds tests/toy.py."""

    def __init__(self, cwd, outputs):
        self.cwd, self._outputs, self._numbers, self._started = cwd, outputs, itertools.count(), []
        shutil.copy(Path(__file__).with_name("toy.py"), cwd)

    def add(self, module):
        """Copy tests/models/`module`.py into `cwd`, where a user's own code would be."""
        shutil.copy(MODELS / f"{module}.py", self.cwd)

    def fork(self, function, cwd=None, env=None):
        self._started.append(
            Process(function, cwd or self.cwd, env or {}, self._outputs / f"{next(self._numbers)}.txt")
        )
        return self._started[-1]

    def start(self, *arguments, **options):
        return self.fork(lambda: main([str(argument) for argument in arguments]), **options)

    def __call__(self, *arguments, **options):
        return self.start(*arguments, **options).wait()

    def close(self):
        for process in self._started:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                os.waitpid(process.pid, 0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def warm(tmp_path_factory):
    """Does once what every command would otherwise do in its fork."""
    pl_train.Run({"optimizer": "AdamW"})
    torch.save(torch.optim.AdamW([torch.zeros(1)]).state_dict(), path := tmp_path_factory.mktemp("warm") / "warm.pt")
    torch.load(path, mmap=True)
    gc.freeze()


@pytest.fixture
def cli(tmp_path, tmp_path_factory):
    with contextlib.closing(Cli(tmp_path, tmp_path_factory.mktemp("output"))) as runner:
        yield runner


@pytest.fixture(scope="module")
def shared_cli(tmp_path_factory):
    """For a run that several tests of a module read."""
    with contextlib.closing(Cli(tmp_path_factory.mktemp("shared"), tmp_path_factory.mktemp("output"))) as runner:
        yield runner
