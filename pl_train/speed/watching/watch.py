"""Watches a real call of `training_step` for anything that a replay would leave out."""

import cProfile
import logging
import random
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import Metric

from pl_train.checkpoint.streams import GENERATORS, read_state
from pl_train.internals.fast import replaced
from pl_train.internals.stepping import collectives_so_far, version_of
from pl_train.speed.watching import Unsafe
from pl_train.speed.watching.forms import form_of
from pl_train.speed.watching.snapshot import Snapshot, is_library

# What the trainer answers alike in every training step.
CONSTANT = {"world_size", "global_rank", "local_rank", "node_rank", "num_nodes", "num_devices", "is_global_zero"}
CONSTANT |= {"training", "validating", "testing", "predicting", "evaluating", "sanity_checking", "precision"}
# Built-in functions, as the profiler names them.
WHOEVER_CALLS = {
    r"\.urandom>": "draws from the system's generator",
    r"(_state|seed)' of 'torch\._C\.Generator": "saves or sets torch's random state, as recomputing activations does",
    r"_cuda_synchronize": "waits for the GPU",
    r"'pin_memory'": "copies from the CPU",
}
IF_THE_USER_CALLS = {
    r"method (time\.|now>|utcnow>)": "reads the clock",
    r"builtins\.print>": "prints",
    r"io\.open>|'write' of": "uses a file",
}
FUNCTIONS = {
    torch.autograd.backward.__code__: "calls `backward` itself",
    logging.Logger.handle.__code__: "writes a log message",
}
_GRADIENT: Any = Tensor.grad


class Watch:
    """Stands in for `training_step`, with the same result as ever."""

    def __init__(self, module: LightningModule, training_step: Callable[..., Any]) -> None:
        self.findings: list[str] = []
        self.has_fed_metric = False
        self._module, self._training_step = module, training_step
        self._profile, self._is_looking, self._collectives = cProfile.Profile(), False, 0

    def __call__(self, batch: Any, *more: Any) -> Any:
        with ExitStack() as looking:
            with self._noting_unsafe():
                looking.enter_context(self._looking(batch))
            return self._training_step(batch, *more)

    @contextmanager
    def _noting_unsafe(self) -> Iterator[None]:
        try:
            yield
        except Unsafe as reason:
            self.findings.append(str(reason))

    @contextmanager
    def _looking(self, batch: Any) -> Iterator[None]:
        module = self._module
        if sys.getprofile() or (sys.version_info >= (3, 12) and sys.monitoring.get_tool(sys.monitoring.PROFILER_ID)):
            raise Unsafe("a profiler is running")  # and Python has room for only one
        snapshot = Snapshot({"self": module}, module.device)
        drawn = [(name, each, read_state(each)) for name, each in _generators(snapshot, module.device)]
        metrics = [each for each in snapshot.metrics if isinstance(each, Metric)]
        updates = [each.update_count for each in metrics]
        self._collectives, batch_before = collectives_so_far(), _state_of(batch)
        with (
            replaced(type(module.trainer), "__getattribute__", self._trainer_reader()),
            replaced(nn.Parameter, "grad", property(self._read_gradient, _GRADIENT.__set__)),
            replaced(LightningModule, "log", self._unwatched(LightningModule.log)),
            replaced(self, "_is_looking", True),
            self._profile,
        ):
            yield
        self.has_fed_metric = updates != [each.update_count for each in metrics]
        found = self._calls(holds_iterator=any(isinstance(each, Iterator) for _, each in snapshot.found))
        found += [f"draws from {name}" for name, each, before in drawn if read_state(each) != before]
        found += ["talks to other ranks"] if collectives_so_far() != self._collectives else []
        with self._noting_unsafe():
            found += [f"changes `{path}`"] if (path := snapshot.change()) else []
            found += ["changes its batch"] if _state_of(batch) != batch_before else []
        self.findings += [f"the step {each}" for each in found]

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
                self.findings.append(f"the step reads the trainer's `{name}`")
            with replaced(self, "_is_looking", False):  # a property reads others
                return object.__getattribute__(trainer, name)

        return read

    def _read_gradient(self, parameter: Tensor) -> Tensor | None:
        self.findings.append("the step reads a gradient of the step before")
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
                called = "\n".join(each.code for each in entry.calls or () if isinstance(each.code, str))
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
