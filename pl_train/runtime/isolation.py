"""Lets a command change the process's global state, and restores it afterwards."""

import importlib
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch

from pl_train.compat.trainer import set_rank
from pl_train.runtime import rng

# What the start-up summary says better, what no longer holds here, and advertisements.
NEEDLESS_MESSAGES = re.compile(
    r"\W*(Tip:|[GTH]PU available|LOCAL_RANK|Seed set|Using .* Mixed Precision|Restor(ing|ed) .*states"
    r"|Loaded model weights|Trainer\.fit` stopped|Trainer\(\w+=.*was configured|Loading `train_dataloader`"
    r"|Your model can run with static|You are using a CUDA device"
    r"|Trainer will use only|Trainer already configured with model summary)"
)
NEEDLESS_WARNINGS = (
    r".*does not have many workers",
    r".*is smaller than the logging interval",
    r".*exists and is not empty",
    r".*LeafSpec",
    r"(?s).*Unable to serialize instance",
    r".*module\(s\) in eval mode",
    r".*lr_scheduler\.step\(\)` before `optimizer\.step",
    r".*AMP with fp16 is not supported on CPU",
    r".*The `srun` command is available",
    r".*args parameter is intended to run from within Python",
    r".*Be aware that when using `ckpt_path`",
    r".*across ranks is zero",
    r".*configured with multiple `ModelCheckpoint`",
    r".*`max_epochs` was not set",
    r".*is multi-threaded, use of fork",
    r".*Failed to load CPU gemm_4bit",
)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    handler = _ToCurrentStderr()
    with warnings.catch_warnings(), ExitStack() as stack:
        for message in NEEDLESS_WARNINGS:
            warnings.filterwarnings("ignore", message)
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="lightning|jsonargparse")
        warnings.filterwarnings("ignore", r"(?s).*(JsonargparseDeprecationWarning|will be removed in v5)")
        for name in ("lightning.pytorch", "lightning.fabric", "lightning", "bitsandbytes"):
            logger = logging.getLogger(name)
            stack.callback(vars(logger).update, handlers=logger.handlers, propagate=logger.propagate)
            logger.handlers, logger.propagate = [handler], False
        yield


class _ToCurrentStderr(logging.Handler):
    """Prints to whatever `sys.stderr` is at the time, so that the console captures it."""

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if not NEEDLESS_MESSAGES.match(text) and "gemm_4bit" not in text:
            print(text, file=sys.stderr)


@contextmanager
def isolated() -> Iterator[None]:
    """Restore global state after the block, in which the working directory is importable and libraries are quiet."""
    with ExitStack() as undo:
        undo.callback(_set_environment, dict(os.environ))
        undo.callback(sys.path.__setitem__, slice(None), list(sys.path))
        undo.callback(set_rank, set_rank(0))
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        undo.callback(_restore_numerics, *_numerics())
        # Reading a GPU's generator would start CUDA on it.
        in_use = [torch.device("cuda", torch.cuda.current_device())] if torch.cuda.is_initialized() else []
        undo.enter_context(rng.preserved(devices=in_use))
        undo.enter_context(quiet_libraries())
        sys.path.insert(0, str(Path.cwd()))
        importlib.invalidate_caches()
        yield


def _set_environment(values: dict[str, str]) -> None:
    for name in os.environ.keys() - values.keys():
        del os.environ[name]
    os.environ.update(values)


def _numerics() -> tuple[tuple[bool, bool], str | None]:
    mode = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    with suppress(RuntimeError):  # if the precision is set for each backend, this older call cannot report it
        return mode, torch.get_float32_matmul_precision()
    return mode, None


def _restore_numerics(mode: tuple[bool, bool], precision: str | None) -> None:
    mode_now, precision_now = _numerics()
    if mode != mode_now:
        torch.use_deterministic_algorithms(mode[0], warn_only=mode[1])
    if precision and precision != precision_now:
        torch.set_float32_matmul_precision(precision)
