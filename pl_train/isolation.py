"""Lets a command change the process's global state, and puts it back."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from lightning.pytorch.utilities.seed import isolate_rng

from pl_train.internals.trainer import set_rank
from pl_train.tracking.terminal import without_chatter


@contextmanager
def isolated() -> Iterator[None]:
    """Inside, the working directory is importable."""
    with ExitStack() as undo:
        undo.callback(_set_environment, dict(os.environ))
        undo.callback(sys.path.__setitem__, slice(None), list(sys.path))
        undo.callback(set_rank, set_rank(0))
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        undo.callback(_set_matmul_precision, _matmul_precision())
        undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        undo.callback(_set_deterministic, torch.are_deterministic_algorithms_enabled(), warn_only)
        # Reading CUDA's generators would start CUDA on every GPU, in every rank.
        undo.enter_context(isolate_rng(include_cuda=False))
        if torch.cuda.is_initialized():
            undo.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state(), torch.cuda.current_device())
        undo.enter_context(without_chatter())
        sys.path.insert(0, str(Path.cwd()))
        importlib.invalidate_caches()
        yield


def _set_environment(values: dict[str, str]) -> None:
    for name in os.environ.keys() - values.keys():
        del os.environ[name]
    os.environ.update(values)


def _set_deterministic(mode: bool, warn_only: bool) -> None:
    if (mode, warn_only) != (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    ):
        torch.use_deterministic_algorithms(mode, warn_only=warn_only)


def _matmul_precision() -> str | None:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:
        return None  # set for each backend, which this older call refuses to sum up


def _set_matmul_precision(precision: str | None) -> None:
    if precision and precision != _matmul_precision():
        torch.set_float32_matmul_precision(precision)
