"""Imports take seconds, so commands run in forks of this process, which has done them once."""

import os

os.environ.update(OMP_NUM_THREADS="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_OFFLINE="1")
# No test can reach a real S3: those that want one name their own server.
os.environ.update(AWS_ENDPOINT_URL="http://127.0.0.1:1", AWS_EC2_METADATA_DISABLED="true", AWS_MAX_ATTEMPTS="1")
os.environ.update(AWS_ACCESS_KEY_ID="made-up-key", AWS_SECRET_ACCESS_KEY="made-up-secret", AWS_REGION="us-east-1")
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or asking for a GPU starts CUDA, which a fork cannot inherit

import contextlib
import gc
import importlib
import itertools
import logging
import shutil
import signal
import sys
import threading
import time
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import gpu_paths
import pytest
import torch
from helpers import remarks

import pl_train
from pl_train.cli import main
from pl_train.runtime import inputs

DEADLINE_SECONDS = int(os.environ.get("TEST_DEADLINE_SECONDS", 600))
MODELS = Path(__file__).with_name("models")
# What commands would otherwise import in every fork.
PRELOADED = ["wandb", "s3fs", "sklearn.datasets", "transformers.models.gpt2.modeling_gpt2"]
PRELOADED += ["torch.distributed.algorithms.ddp_comm_hooks"]
# With a CUDA build of torch these call the driver, even without a GPU, and a fork can then no longer use CUDA.
PRELOADED_WITHOUT_CUDA = ["peft", "deepspeed", "torch._inductor.compile_fx", "torch.export._trace"]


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
            os.fsync = os.fstat  # tests kill processes, not the machine, so they need not wait for the disk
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
    """pytest records warnings, and libraries' loggers hold on to pytest's streams, where a user would see both."""
    for logger in logging.root.manager.loggerDict.values():
        for handler in getattr(logger, "handlers", ()):
            if type(handler) is logging.StreamHandler:
                handler.stream = sys.stderr
    warnings.resetwarnings()
    for category in (DeprecationWarning, PendingDeprecationWarning, ResourceWarning, ImportWarning):
        warnings.simplefilter("ignore", category)
    warnings._showwarnmsg_impl = lambda message: sys.stderr.write(warnings._formatwarnmsg(message))


class Cli:
    """`cli("fit", "--config", "config.yaml")` runs the real entry point in `cwd`, which holds tests/toy.py."""

    def __init__(self, cwd, outputs, forks_ranks=False):
        # Or each run would keep a copy of the tests, and of the models that earlier ones have imported.
        inputs.NOT_THE_USERS += tuple({name.partition(".")[0] for name in inputs.own_modules() if name != "toy"})
        self.forks_ranks = forks_ranks or sys.platform != "linux"
        self.cwd, self._outputs, self._numbers, self._started = cwd, outputs, itertools.count(), []
        shutil.copy(Path(__file__).with_name("toy.py"), cwd)

    def add(self, module):
        """Copy tests/models/`module`.py into `cwd`, where a user's own code would be."""
        shutil.copy(MODELS / f"{module}.py", self.cwd)

    def fork(self, function, cwd=None, env=None):
        def command():
            if not self.forks_ranks:
                gpu_paths.install()
            return function()

        env = {"XDG_CACHE_HOME": self._outputs / "cache"} | (env or {})
        self._started.append(Process(command, cwd or self.cwd, env, self._outputs / f"{next(self._numbers)}.txt"))
        return self._started[-1]

    def start(self, *arguments, **options):
        return self.fork(lambda: main([str(argument) for argument in arguments]), **options)

    def __call__(self, *arguments, **options):
        return self.start(*arguments, **options).wait()

    def cold(self, *arguments, **options):
        """The same in a new interpreter, which takes seconds. For tests of what happens as a library is imported."""
        command = [sys.executable, "-m", "pl_train", *map(str, arguments)]
        return self.fork(lambda: os.execv(sys.executable, command), **options).wait()

    def close(self):
        for process in self._started:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                os.waitpid(process.pid, 0)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Send the tests that share a module's fixtures to one worker, so that these are built once.

    xdist hands out such groups before single tests, so the long ones do not come last.
    """
    for item in items:
        if any(each[-1].scope == "module" for each in item._fixtureinfo.name2fixturedefs.values()):
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}.{item.path.stem}"))


def pytest_configure(config):
    if config.option.markexpr != "gpu":  # a fit in this process would start CUDA, which no fork could then use
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU, and `-m gpu`")


@pytest.fixture(scope="session", autouse=True)
def warm(tmp_path_factory):
    """Does once what every command would otherwise do in its fork. It comes first, so every test starts alike."""
    threads = threading.active_count()
    with mock.patch.dict(os.environ, DS_ACCELERATOR="cpu"), warnings.catch_warnings(action="ignore"):
        if not torch.backends.cuda.is_built():
            sys.modules["kernels"] = None  # or bitsandbytes asks the Hugging Face hub for one
            importlib.import_module("bitsandbytes")
            del sys.modules["kernels"]
            for name in PRELOADED_WITHOUT_CUDA:
                importlib.import_module(name)
        for name in PRELOADED:
            with contextlib.suppress(ModuleNotFoundError):  # the GPU tests need few of them
                importlib.import_module(name)
    assert threading.active_count() == threads, "An import has started a thread, so forking is no longer safe."
    # Each test has an empty cache, where a new interpreter would list the fonts again, and say so if that is slow.
    if "matplotlib" in sys.modules:
        os.environ["MPLCONFIGDIR"] = sys.modules["matplotlib"].get_cachedir()
    pl_train.Run({"optimizer": "AdamW"})
    torch.save(torch.optim.AdamW([torch.zeros(1)]).state_dict(), path := tmp_path_factory.mktemp("warm") / "warm.pt")
    torch.load(path, mmap=True)
    if (child := os.fork()) == 0:
        os._exit(torch.cuda._is_in_bad_fork())
    assert os.waitpid(child, 0)[1] == 0, "An import has called the CUDA driver, so forks cannot use a GPU."
    gc.freeze()


@pytest.fixture
def cli(request, tmp_path, tmp_path_factory):
    forks_ranks = bool(request.node.get_closest_marker("forked_ranks"))
    with contextlib.closing(Cli(tmp_path, tmp_path_factory.mktemp("output"), forks_ranks)) as runner:
        yield runner


@pytest.fixture(scope="module")
def shared_cli(tmp_path_factory):
    """For a run that several tests of a module read."""
    with contextlib.closing(Cli(tmp_path_factory.mktemp("shared"), tmp_path_factory.mktemp("output"))) as runner:
        yield runner
