"""Compiles `training_step` as one piece, loss included, for as long as that is safe and needs no recompiling."""

from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from pl_train.compat.patching import replaced

INDEX = "more[0]"  # Dynamo's name for `batch_idx`, in `_call`


# Its parameters' names are part of the guard names that checkpoints store.
def _call(training_step: Callable[..., Any], batch: Any, *more: Any) -> Any:
    returned = training_step(batch, *more)
    if not isinstance(returned, Mapping):
        return returned
    # A compiled backward pass would send zeros through the other outputs, which can become NaN or trigger weight decay.
    return {name: each if name == "loss" else _detached_copy(each) for name, each in returned.items()}


def _detached_copy(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    if type(value) is dict:
        return {name: _detached_copy(each) for name, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)([_detached_copy(each) for each in value])
    if value is None or isinstance(value, int | float | str):
        return value
    raise TypeError("the step logs or returns an object that may hold tensors")  # so only its submodules are compiled


class CompiledStep:
    """`training_step` as one compiled graph, with its `self.log` calls made afterwards.

    `numbers` has each Python number that the code was compiled for. It is saved, so that a resumed run finds a change
    at the same step as an uninterrupted one.
    """

    def __init__(
        self,
        module: LightningModule,
        training_step: Callable[..., Any],
        numbers: dict[str, float],
        dynamic: bool | None,
    ) -> None:
        self.numbers = numbers
        self.blocker: str | None = None
        self._module, self._training_step = module, training_step
        self._logged: list[tuple[Any, ...]] = []
        # Dynamo keeps compiled code with the code object, where another run in this process must not find it.
        own = FunctionType(_call.__code__.replace(), globals())
        options: dict[str, Any] = {"guard_filter_fn": self._record_guards}
        self._compiled = torch.compile(own, fullgraph=True, dynamic=dynamic, options=options)

    def __call__(self, *arguments: Any) -> Any:
        """Run the step. As there is only one graph, a CompileError is raised before anything has run."""
        self._logged.clear()
        with replaced(self._module, "log", self._log), replaced(self._module, "log_dict", self._log_dict):
            returned = self._compiled(self._training_step, *arguments)
        for method, args, kwargs in self._logged:
            getattr(self._module, method)(*args, **kwargs)
        return returned

    def _log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        self._logged.append(("log", (name, _detached_copy(value), *args), kwargs))

    def _log_dict(self, dictionary: Any, *args: Any, **kwargs: Any) -> None:
        self._logged.append(("log_dict", (_detached_copy(dictionary), *args), kwargs))

    def _record_guards(self, guards: list[Any]) -> list[bool]:
        for guard in guards:
            is_own = "training_step" in guard.name or guard.name.startswith(("batch", INDEX)) or guard.is_global
            if not (guard.has_value and is_own and type(guard.value) in (int, float, bool)):
                continue
            if guard.name == INDEX:
                self.blocker = "the step uses `batch_idx`"
            elif repr(self.numbers.setdefault(guard.name, guard.value)) != repr(guard.value):
                self.blocker = f"`{guard.name.replace('training_step.__self__', 'self')}` has changed"
        return [True] * len(guards)
