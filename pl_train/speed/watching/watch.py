"""Watches a real step for anything that compiling or a replay would leave out."""

import cProfile
import logging
import random
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torchmetrics import Metric

from pl_train.checkpoint.streams import GENERATORS, read_state
from pl_train.internals.fast import replaced
from pl_train.internals.hooks import users_hook
from pl_train.internals.stepping import Step, collectives_so_far, hooked_part, version_of
from pl_train.speed.watching import Unsafe
from pl_train.speed.watching.forms import form_of
from pl_train.speed.watching.snapshot import Snapshot, is_library

# What the trainer answers alike in every training step.
CONSTANT = {"world_size", "global_rank", "local_rank", "node_rank", "num_nodes", "num_devices", "is_global_zero"}
CONSTANT |= {"training", "validating", "testing", "predicting", "evaluating", "sanity_checking", "precision"}
# Functions as the profiler names them. Libraries read the clock and their own files for reasons of their own.
WHOEVER_CALLS = {
    r"\.urandom>": "draws from the system's generator",
    r"(_state|seed)' of 'torch\._C\.Generator": "saves or sets torch's random state, as recomputing activations does",
    r"_cuda_synchronize|'(synchronize|query|elapsed_time)' of 'torch\._C\.": "waits for the GPU",
    r"_cuda_(memoryStats|emptyCache|resetPeak)|cudaMemGetInfo": "asks about the GPU's memory",
    r"'pin_memory'": "copies from the CPU",
}
IF_THE_USER_CALLS = {
    r"method (time\.|now>|utcnow>)": "reads the clock",
    r"builtins\.print>": "prints",
    r"io\.open>|'write' of|Path\w*\.(open|read_|write_)": "uses a file",
}
FUNCTIONS = {
    torch.autograd.backward.__code__: "calls `backward` itself",
    Tensor.register_hook.__code__: "puts a hook on a tensor",
    logging.Logger.handle.__code__: "writes a log message",
}
_GRADIENT: Any = Tensor.grad


def hook_in_passes(trainer: Trainer) -> str | None:
    if part := hooked_part(trainer.lightning_module):
        return f"{part} has a hook"
    # Either of these could run a second backward pass, for which the activations are gone.
    hook = users_hook(trainer, "on_before_backward", "backward")
    return hook and f"{hook} runs inside the step"


class Watch:
    def __init__(self, module: LightningModule) -> None:
        self.findings: list[str] = []
        self.has_fed_metric = False
        self._module, self._profile = module, cProfile.Profile()
        self._is_looking, self._collectives = False, 0

    def run(self, step: Step) -> dict[str, Any]:
        """With the same result as ever."""
        module = self._module
        training_step, backward = module.training_step, module.backward
        self.findings += filter(None, [hook_in_passes(module.trainer)])

        def watched_step(batch: Any, *more: Any) -> Any:
            with self._inside(self._any_pass(), self._forward_pass(batch)):
                return training_step(batch, *more)

        def watched_backward(*args: Any, **kwargs: Any) -> None:
            with self._inside(self._any_pass()):  # for the Python of an autograd Function
                backward(*args, **kwargs)

        with replaced(module, "backward", watched_backward):
            return step.run_with(watched_step)

    @contextmanager
    def _inside(self, *contexts: AbstractContextManager[None]) -> Iterator[None]:
        """A context that cannot be entered is a finding, and the step goes on without it."""
        with ExitStack() as stack:
            with self._noting_unsafe():
                for each in contexts:
                    stack.enter_context(each)
            with replaced(self, "_is_looking", True):
                yield

    @contextmanager
    def _noting_unsafe(self) -> Iterator[None]:
        try:
            yield
        except Unsafe as reason:
            self.findings.append(str(reason))

    def _note(self, deeds: list[str]) -> None:
        self.findings += [f"the step {each}" for each in deeds]

    @contextmanager
    def _any_pass(self) -> Iterator[None]:
        module = self._module
        self._snapshot = snapshot = Snapshot({"self": module}, module.device)
        drawn = [(name, each, read_state(each)) for name, each in _generators(snapshot, module.device)]
        with replaced(type(module.trainer), "__getattribute__", self._trainer_reader()):
            yield
        self._note([f"draws from {name}" for name, each, before in drawn if read_state(each) != before])
        with self._noting_unsafe():
            self._note([f"changes `{path}`"] if (path := snapshot.change()) else [])

    @contextmanager
    def _forward_pass(self, batch: Any) -> Iterator[None]:
        if sys.getprofile() or (sys.version_info >= (3, 12) and sys.monitoring.get_tool(sys.monitoring.PROFILER_ID)):
            raise Unsafe("a profiler is running")  # and Python has room for only one
        metrics = [each for each in self._snapshot.metrics if isinstance(each, Metric)]
        updates = [each.update_count for each in metrics]
        self._collectives, batch_before = collectives_so_far(), _state_of(batch)
        with (
            replaced(nn.Parameter, "grad", property(self._read_gradient, _GRADIENT.__set__)),
            replaced(LightningModule, "log", self._unwatched(LightningModule.log)),
            self._profile,
        ):
            yield
        self.has_fed_metric = updates != [each.update_count for each in metrics]
        self._note(self._calls(holds_iterator=any(isinstance(each, Iterator) for _, each in self._snapshot.found)))
        self._note(["talks to other ranks"] if collectives_so_far() != self._collectives else [])
        with self._noting_unsafe():
            self._note(["changes its batch"] if _state_of(batch) != batch_before else [])

    def _unwatched(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For `self.log`, which is called again after each replay."""

        def call(*args: Any, **kwargs: Any) -> Any:
            self._collectives -= collectives_so_far()
            with replaced(self, "_is_looking", False):
                returned = function(*args, **kwargs)
            self._collectives += collectives_so_far()
            return returned

        return call

    def _trainer_reader(self) -> Callable[[Any, str], Any]:
        def read(trainer: Any, name: str) -> Any:
            if self._is_looking and name not in CONSTANT and not name.startswith("__"):
                self._note([f"reads the trainer's `{name}`"])
            with replaced(self, "_is_looking", False):  # a property reads others
                return object.__getattribute__(trainer, name)

        return read

    def _read_gradient(self, parameter: Tensor) -> Tensor | None:
        self._note(["reads a gradient of the step before"])
        return _GRADIENT.__get__(parameter)

    def _calls(self, holds_iterator: bool) -> list[str]:
        by_user = IF_THE_USER_CALLS | ({r"builtins\.next>": "moves an iterator on"} if holds_iterator else {})
        found = []
        for entry in self._profile.getstats():
            if isinstance(entry.code, str):
                found += [what for name, what in WHOEVER_CALLS.items() if re.search(name, entry.code)]
            elif entry.code in FUNCTIONS:
                found.append(FUNCTIONS[entry.code])
            elif not is_library(entry.code.co_filename):
                called = "\n".join(str(getattr(each.code, "co_qualname", each.code)) for each in entry.calls or ())
                found += [what for name, what in by_user.items() if re.search(name, called)]
        return found


def _generators(snapshot: Snapshot, device: torch.device) -> list[tuple[str, Any]]:
    """All but the device's own, which a replay moves on as the step would."""
    found: list[tuple[str, Any]] = [("Python's generator", random), ("NumPy's generator", np.random)]
    found += [] if device.type == "cpu" else [("torch's CPU generator", torch.default_generator)]
    return found + [(f"`{path}`", each) for path, each in snapshot.found if isinstance(each, GENERATORS)]


def _state_of(batch: Any) -> Any:
    tensors: list[Tensor] = []
    return form_of(batch, tensors), [(id(each), version_of(each)) for each in tensors]
