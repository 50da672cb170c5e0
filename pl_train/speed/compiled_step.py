"""Compiles `training_step` as one piece, loss included, for as long as that is safe and needs no recompiling."""

from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from pl_train.internals.fast import replaced

INDEX = "more[0]"  # Dynamo's name for `batch_idx`, in `_call`


def _call(training_step: Callable[..., Any], batch: Any, *more: Any) -> Any:
    returned = training_step(batch, *more)
    if not isinstance(returned, Mapping):
        return returned
    # A compiled backward pass would send zeros through the other outputs, which can become NaN or wake weight decay.
    return {name: each if name == "loss" else _as_it_is_now(each) for name, each in returned.items()}


def _as_it_is_now(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    if type(value) is dict:
        return {name: _as_it_is_now(each) for name, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)([_as_it_is_now(each) for each in value])
    if value is None or isinstance(value, int | float | str):
        return value
    raise TypeError("the step logs or returns an object that may hold tensors")  # so only its children are compiled


class CompiledStep:
    """`numbers` has each Python number that the code so far was compiled for. It is saved with the run, so that a
    resumed run finds a change at the same step as one that was never stopped."""

    def __init__(
        self,
        module: LightningModule,
        training_step: Callable[..., Any],
        numbers: dict[str, float],
        dynamic: bool | None,
    ) -> None:
        self.numbers = numbers
        self.obstacle: str | None = None
        self._module, self._training_step = module, training_step
        self._logged: list[tuple[Any, ...]] = []
        # Dynamo keeps compiled code with the code object, where another run in this process must not find it.
        own = FunctionType(_call.__code__.replace(), globals())
        options: dict[str, Any] = {"guard_filter_fn": self._note_guards}
        self._compiled = torch.compile(own, fullgraph=True, dynamic=dynamic, options=options)

    def __call__(self, *arguments: Any) -> Any:
        """Raises CompileError before anything has run, as there is only one graph."""
        self._logged.clear()
        with replaced(self._module, "log", self._log), replaced(self._module, "log_dict", self._log_dict):
            returned = self._compiled(self._training_step, *arguments)
        for method, args, kwargs in self._logged:
            getattr(self._module, method)(*args, **kwargs)
        return returned

    def _log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        self._logged.append(("log", (name, _as_it_is_now(value), *args), kwargs))

    def _log_dict(self, dictionary: Any, *args: Any, **kwargs: Any) -> None:
        self._logged.append(("log_dict", (_as_it_is_now(dictionary), *args), kwargs))

    def _note_guards(self, guards: list[Any]) -> list[bool]:
        for guard in guards:
            is_own = "training_step" in guard.name or guard.name.startswith(("batch", INDEX)) or guard.is_global
            if not (guard.has_value and is_own and type(guard.value) in (int, float, bool)):
                continue
            if guard.name == INDEX:
                self.obstacle = "the step uses `batch_idx`"
            elif repr(self.numbers.setdefault(guard.name, guard.value)) != repr(guard.value):
                self.obstacle = f"`{guard.name.replace('training_step.__self__', 'self')}` has changed"
        return [True] * len(guards)
