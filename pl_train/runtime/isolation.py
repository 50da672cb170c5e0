"""Lets a command change the process's global state, and restores it afterwards."""

import importlib
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from pl_train.compat import old_package
from pl_train.compat.strategies import set_rank
from pl_train.runtime import devices, rng, saved_source

# What the start-up summary says better, what no longer holds here, and advertisements.
NEEDLESS_MESSAGES = re.compile(
    r"(\[rank: \d+\])?\W*(Tip:|[GTH]PU available|LOCAL_RANK|Seed set|Using .* Mixed Precision|Restor(ing|ed) .*states"
    r"|Loaded model weights|Trainer\.fit` stopped|Trainer\(\w+=.*was configured|Loading `train_dataloader`"
    r"|Your model can run with static|You are using a CUDA device"
    r"|Trainer will use only|Trainer already configured with model summary)"
)
NEEDLESS_WARNINGS = (
    r".*is smaller than the logging interval",
    r".*Checkpoint directory .* exists and is not empty",
    r".*`tensorboardX` has been removed",
    r".*LeafSpec",
    r"(?s).*Unable to serialize instance",
    r".*AMP with fp16 is not supported on CPU",
    r".*The `srun` command is available",
    r".*args parameter is intended to run from within Python",
    r".*Be aware that when using `ckpt_path`.*callbacks: \[\"ModelCheckpoint\{'monitor': None[^\"]*\"\]",
    r".*across ranks is zero, but local rank",
    r".*configured with multiple `ModelCheckpoint`",
    r".*`max_epochs` was not set",
    r".*is multi-threaded, use of fork",
    r".*Failed to load CPU gemm_4bit",
)
FEW_WORKERS = r".*does not have many workers"  # needless only where we have chosen their number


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


def _matmul_precision() -> str | None:
    with suppress(RuntimeError):  # if the precision is set for each backend, this older call cannot report it
        return torch.get_float32_matmul_precision()
    return None


# Each setting's getter and setter.
SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (lambda: list(sys.argv), lambda value: setattr(sys, "argv", list(value))),
    (lambda: sys.modules["__main__"], lambda value: sys.modules.update(__main__=value)),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (lambda: torch.backends.cudnn.benchmark, lambda value: setattr(torch.backends.cudnn, "benchmark", value)),
    (
        lambda: (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
        lambda value: torch.use_deterministic_algorithms(value[0], warn_only=value[1]),
    ),
    (_matmul_precision, lambda value: torch.set_float32_matmul_precision(value) if value else None),
]
_EFFECTS: dict[Hashable, list[Callable[[], None]]] = {}


@contextmanager
def isolated() -> Iterator[None]:
    """Restore global state after the block, in which the working directory is importable and libraries are quiet."""
    with ExitStack() as undo:
        undo.callback(_set_environment, dict(os.environ))
        undo.callback(sys.path.__setitem__, slice(None), list(sys.path))
        undo.callback(set_rank, set_rank(0))
        undo.callback(_set, _settings())
        undo.callback(saved_source.use, saved_source.current())
        undo.enter_context(rng.preserved(devices=devices.in_use()))
        undo.enter_context(quiet_libraries())
        undo.enter_context(old_package.aliased())
        sys.path.insert(0, str(Path.cwd()))
        importlib.invalidate_caches()
        yield


@contextmanager
def lasting(key: Hashable) -> Iterator[None]:
    """Repeat what earlier blocks of this `key` did to the global state, which `isolated` has undone since.

    This is for code that runs once in a process, such as an import that sets the seed or the matmul precision.
    """
    effects, generators = _EFFECTS.setdefault(key, []), rng.Generators()
    for effect in effects:
        effect()
    mappings: list[Any] = [(os.environ.copy, os.environ.update), (_settings, _set), (generators.get, generators.set)]
    mappings_before = [read() for read, _ in mappings]
    lists_before: list[Any] = [list(sys.path), list(warnings.filters)]
    yield
    for (read, write), before in zip(mappings, mappings_before, strict=True):
        if changed := {name: value for name, value in read().items() if before.get(name) != value}:
            effects.append(partial(write, changed))
    for owner, name, old in zip((sys, warnings), ("path", "filters"), lists_before, strict=True):
        if added := [each for each in getattr(owner, name) if each not in old]:
            effects.append(partial(_prepend, owner, name, added))


def _prepend(owner: Any, name: str, items: list[Any]) -> None:
    getattr(owner, name)[:0] = items


def _settings() -> dict[int, Any]:
    return {number: read() for number, (read, _) in enumerate(SETTINGS)}


def _set(values: dict[int, Any]) -> None:
    for number, value in values.items():
        read, write = SETTINGS[number]
        if read() != value:
            write(value)


def _set_environment(values: dict[str, str]) -> None:
    for name in os.environ.keys() - values.keys():
        del os.environ[name]
    os.environ.update(values)
