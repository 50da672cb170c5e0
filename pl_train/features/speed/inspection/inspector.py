"""Inspects a real step for anything that compiling or a replay would leave out."""

import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import CodeType, FunctionType
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torchmetrics import Metric

from pl_train.compat.attributes import TENSOR_HOOKS
from pl_train.compat.patching import replaced
from pl_train.compat.step import Step
from pl_train.compat.torch import UNREPLAYABLE_CALLS, collectives_so_far, first_hooked_member, version_of
from pl_train.features.speed.inspection import NeedsPython
from pl_train.features.speed.inspection.call_log import Calls, recording_calls
from pl_train.features.speed.inspection.signature import signature_of
from pl_train.features.speed.inspection.snapshot import Snapshot
from pl_train.hooks import user_hook
from pl_train.runtime.members import is_library
from pl_train.runtime.rng import GLOBAL_GENERATORS, read_state
from pl_train.runtime.walk import GENERATOR_TYPES

# The trainer's attributes that are the same in every training step.
CONSTANT = {"world_size", "global_rank", "local_rank", "node_rank", "num_nodes", "num_devices", "is_global_zero"}
CONSTANT |= {"training", "validating", "testing", "predicting", "evaluating", "sanity_checking", "precision"}
# These count only in the user's code, since libraries read the clock and their own files for reasons of their own.
USER_CALLS = {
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
    if member := first_hooked_member(trainer.lightning_module):
        return f"{member} has a hook"
    # Either of these could run a second backward pass, for which the activations are gone.
    hook = user_hook(trainer, "on_before_backward", "backward")
    return hook and f"{hook} runs inside the step"


def names_create_graph(module: LightningModule) -> bool:
    """Whether any of the user's code that a step can reach passes `create_graph`, if only in a later epoch."""
    try:
        found = Snapshot({"self": module}, module.device).found
    except NeedsPython:
        return False
    constants: list[Any] = [each.__code__ for _, each in found if isinstance(each, FunctionType)]
    for each in constants:
        if isinstance(each, CodeType) and not is_library(each.co_filename):
            constants += each.co_consts
    return any(isinstance(each, tuple) and "create_graph" in each for each in constants)  # a call's keywords


class StepInspector:
    """Collects `findings`: the things that a step does which need its Python to run."""

    def __init__(self, module: LightningModule) -> None:
        self.findings: list[str] = []
        self.has_fed_metric = False
        self._module = module
        self._is_inspecting, self._collectives = False, 0

    def run(self, step: Step) -> dict[str, Any]:
        """Run one step unchanged, and record its side effects."""
        module = self._module
        training_step, backward = module.training_step, module.backward
        self.findings += filter(None, [hook_in_passes(module.trainer)])

        def inspected_step(batch: Any, *more: Any) -> Any:
            with self._inside(self._any_pass(), self._forward_pass(batch)):
                return training_step(batch, *more)

        def inspected_backward(*args: Any, **kwargs: Any) -> None:
            with _staying_hooked(module), self._inside(self._any_pass()):  # for the Python of an autograd Function
                backward(*args, **kwargs)

        with replaced(module, "backward", inspected_backward):
            return step.run_with(inspected_step)

    @contextmanager
    def _inside(self, *contexts: AbstractContextManager[None]) -> Iterator[None]:
        """Enter `contexts`. One that cannot be entered is a finding, and the step runs without it."""
        with ExitStack() as stack:
            with self._recording_refusal():
                for each in contexts:
                    stack.enter_context(each)
            with replaced(self, "_is_inspecting", True):
                yield

    @contextmanager
    def _recording_refusal(self) -> Iterator[None]:
        try:
            yield
        except NeedsPython as reason:
            self.findings.append(str(reason))

    def _record(self, effects: list[str]) -> None:
        self.findings += [f"the step {each}" for each in effects]

    @contextmanager
    def _any_pass(self) -> Iterator[None]:
        module = self._module
        self._snapshot = snapshot = Snapshot({"self": module}, module.device)
        drawn = [(name, each, read_state(each)) for name, each in _generators(snapshot, module.device)]
        with replaced(type(module.trainer), "__getattribute__", self._trainer_reader()):
            yield
        self._record([f"draws from {name}" for name, each, before in drawn if read_state(each) != before])
        with self._recording_refusal():
            self._record([f"changes `{path}`"] if (path := snapshot.change()) else [])

    @contextmanager
    def _forward_pass(self, batch: Any) -> Iterator[None]:
        if sys.getprofile():
            raise NeedsPython("a profiler is running")  # and Python has room for only one
        metrics = [each for each in self._snapshot.metrics if isinstance(each, Metric)]
        updates = [each.update_count for each in metrics]
        self._collectives, batch_before = collectives_so_far(), _state_of(batch)
        with (
            replaced(nn.Parameter, "grad", property(self._read_gradient, _GRADIENT.__set__)),
            replaced(LightningModule, "log", self._uninspected(LightningModule.log)),
            recording_calls() as calls,
        ):
            yield
        self.has_fed_metric = updates != [each.update_count for each in metrics]
        self._record(
            _effects_of(calls, holds_iterator=any(isinstance(each, Iterator) for _, each in self._snapshot.found))
        )
        self._record(["runs a collective"] if collectives_so_far() != self._collectives else [])
        with self._recording_refusal():
            self._record(["changes its batch"] if _state_of(batch) != batch_before else [])

    def _uninspected(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Exempt `function` from inspection. This is for `self.log`, which is called again after each replay."""

        def call(*args: Any, **kwargs: Any) -> Any:
            self._collectives -= collectives_so_far()
            with replaced(self, "_is_inspecting", False):
                returned = function(*args, **kwargs)
            self._collectives += collectives_so_far()
            return returned

        return call

    def _trainer_reader(self) -> Callable[[Any, str], Any]:
        def read(trainer: Any, name: str) -> Any:
            if self._is_inspecting and name not in CONSTANT and not name.startswith("__"):
                self._record([f"reads the trainer's `{name}`"])
            with replaced(self, "_is_inspecting", False):  # a property reads others
                return object.__getattribute__(trainer, name)

        return read

    def _read_gradient(self, parameter: Tensor) -> Tensor | None:
        self._record(["reads a gradient of the step before"])
        return _GRADIENT.__get__(parameter)


def _effects_of(calls: Calls, holds_iterator: bool) -> list[str]:
    by_user = USER_CALLS | ({r"builtins\.next>": "advances an iterator"} if holds_iterator else {})
    found = set()
    for caller, callee in calls:
        patterns = UNREPLAYABLE_CALLS if isinstance(callee, str) else {}
        patterns = patterns if is_library(caller.co_filename) else patterns | by_user
        found |= {
            what for name, what in patterns.items() if re.search(name, getattr(callee, "co_qualname", str(callee)))
        }
        found |= {what for code, what in FUNCTIONS.items() if code is callee}
    return sorted(found)


@contextmanager
def _staying_hooked(module: LightningModule) -> Iterator[None]:
    """Our hooks that record DDP's gradient order remove themselves, which must not look like a change by the step."""
    with ExitStack() as stack:
        for each in module.parameters():
            if each.requires_grad and any(TENSOR_HOOKS(each)):
                stack.enter_context(each.register_post_accumulate_grad_hook(lambda _: None))
        yield


def _generators(snapshot: Snapshot, device: torch.device) -> list[tuple[str, Any]]:
    """All generators but the device's own, which a replay advances as the step would."""
    labels = {"python": "Python's generator", "numpy": "NumPy's generator"}
    labels |= {} if device.type == "cpu" else {"torch": "torch's CPU generator"}
    found = [(label, GLOBAL_GENERATORS[name]) for name, label in labels.items()]
    return found + [(f"`{path}`", each) for path, each in snapshot.found if isinstance(each, GENERATOR_TYPES)]


def _state_of(batch: Any) -> Any:
    tensors: list[Tensor] = []
    return signature_of(batch, tensors), [(id(each), version_of(each)) for each in tensors]
