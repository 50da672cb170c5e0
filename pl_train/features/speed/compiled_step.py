"""Compiles `training_step` as one piece, loss included, for as long as that is safe and needs no recompiling."""

from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from pl_train.compat.compiler import NewGraph
from pl_train.compat.patching import replaced
from pl_train.features.speed.trial import Values, tensors_in
from pl_train.features.speed.verdicts import STEP, Verdicts
from pl_train.features.speed.verified import VerifiedCode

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


class CompiledStep(VerifiedCode):
    """`training_step` as one compiled graph, with its `self.log` calls made afterwards.

    `numbers` has each Python number that the code was compiled for. It is saved, so that a resumed run finds a change
    at the same step as an uninterrupted one.
    """

    may_retain_graph = False

    def __init__(self, trainer: Trainer, verdicts: Verdicts, numbers: dict[str, float], dynamic: bool | None) -> None:
        options = {"guard_filter_fn": self._record_guards}
        super().__init__(STEP, _call, trainer, verdicts, dynamic=dynamic, options=options)
        self._module, self._numbers = trainer.lightning_module, numbers
        self._blocker: str | None = None
        self._logged: list[tuple[Any, ...]] = []

    def run(self, training_step: Callable[..., Any], *arguments: Any) -> Any:
        self._logged.clear()
        with replaced(self._module, "log", self._log), replaced(self._module, "log_dict", self._log_dict):
            returned = self(training_step, *arguments)
        for method, args, kwargs in self._logged:
            getattr(self._module, method)(*args, **kwargs)
        return returned

    def blocker(self, graph: NewGraph) -> str | None:
        return self._blocker or super().blocker(graph)

    def outputs(self, returned: Any) -> Values:
        named = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
        outputs = {"the loss" if name == "loss" else f"the returned `{name}`": each for name, each in named.items()}
        for method, args, _ in self._logged:
            logged = {args[0]: args[1]} if method == "log" else args[0]
            outputs |= {f"the logged `{name}`": each for name, each in logged.items()}
        return {path: tensor for name, each in outputs.items() for path, tensor in tensors_in(each, name).items()}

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
                self._blocker = "the step uses `batch_idx`"
            elif repr(self._numbers.setdefault(guard.name, guard.value)) != repr(guard.value):
                self._blocker = f"`{guard.name.replace('training_step.__self__', 'self')}` has changed"
        return [True] * len(guards)
