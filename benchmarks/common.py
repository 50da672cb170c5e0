"""What the benchmarks share: each run is a fork of a process that has imported Lightning once."""

import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

import torch
from lightning.pytorch.cli import LightningCLI

import pl_train.run  # noqa: F401
from pl_train.cli import main

sys.path.insert(0, str(Path(__file__).parent))


def fork(function: Callable[[], object], cwd: Path) -> int:
    """Start `function`, silenced, as the leader of a new process group, and return its id."""
    sys.stdout.flush()
    pid = os.fork()
    if pid:
        os.setpgid(pid, pid)
        return pid
    status = 1
    try:
        os.chdir(cwd)
        log = os.open("output.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        sys.argv[1:] = []
        torch.set_num_threads(1)
        result = function()
        status = result if isinstance(result, int) else 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)


def wait(pid: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def ours(*arguments: str) -> Callable[[], int]:
    return lambda: main(arguments)


def stock(*arguments: str) -> Callable[[], LightningCLI]:
    return lambda: LightningCLI(args=list(arguments), save_config_callback=None)


def memory(field: str) -> float:
    """VmRSS or its peak, VmHWM, in MB. Linux only."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024 / 1e6


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")
