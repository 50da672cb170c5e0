"""Defers what a captured step logs or adds to a metric, and does it after each replay."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from typing import Any, NoReturn

from lightning.pytorch import LightningModule
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from pl_train.compat.patching import replaced
from pl_train.features.speed.inspection import NeedsPython
from pl_train.features.speed.inspection.snapshot import METRICS, Snapshot


class Placeholder:
    """A value that is new in each step, as a capture sees it. It can only be passed on and logged."""

    __slots__ = ("name", "value")

    def __init__(self, name: str) -> None:
        self.name = name
        self.value: Any = None

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise NeedsPython(f"the step uses {self.name}")

    __getattr__ = refuse

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> None:
        apply_to_collection([args, kwargs], Placeholder, Placeholder.refuse)


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "divmod", "pow", "and", "or", "xor", "lshift")
_READS = ("bool", "eq", "ne", "lt", "le", "gt", "ge", "hash", "int", "float", "index", "neg", "repr", "format", "iter")
for _name in (*_READS, "getitem", *_ARITHMETIC, *(f"r{each}" for each in _ARITHMETIC)):
    setattr(Placeholder, f"__{_name}__", Placeholder.refuse)


class DeferredCalls:
    """The logging and metric calls of a captured step."""

    def __init__(self) -> None:
        self.batch_idx = Placeholder("`batch_idx`")
        self.has_metrics = False
        self._calls: list[tuple[Any, str, Any, Placeholder]] = []

    def _deferring(self, owner: Any, name: str) -> Callable[..., Placeholder]:
        def defer(*args: Any, **kwargs: Any) -> Placeholder:
            # The copies are part of the graph, as the step may yet change a tensor that it has logged.
            arguments, result = filled((args, kwargs), keeps_placeholders=True), Placeholder("a metric's value")
            self._calls.append((owner, name, arguments, result))
            return result

        return defer

    @contextmanager
    def recording(self, snapshot: Snapshot) -> Iterator[None]:
        modules = [each for _, each in snapshot.found if isinstance(each, LightningModule)]
        metrics = snapshot.metrics
        with ExitStack() as stack:
            for owner, name in [*product(modules, ("log", "log_dict")), *product(metrics, ("forward", "update"))]:
                stack.enter_context(replaced(owner, name, self._deferring(owner, name)))
            for metric, name in product(metrics, ("compute", "reset")):
                stack.enter_context(replaced(metric, name, Placeholder(f"a metric's `{name}`").refuse))
            yield
        self.has_metrics = any(isinstance(owner, METRICS) for owner, *_ in self._calls)

    def replay(self, batch_idx: int) -> None:
        self.batch_idx.value = batch_idx
        for owner, name, arguments, result in self._calls:
            args, kwargs = filled(arguments)
            result.value = getattr(owner, name)(*args, **kwargs)


def filled(value: Any, keeps_placeholders: bool = False) -> Any:
    """Return `value` with placeholders filled in, and with copies of its tensors, which the next replay overwrites."""

    def fill(each: Any) -> Any:
        if type(each) is Placeholder:
            return each if keeps_placeholders else each.value
        return each.detach().clone()

    return apply_to_collection(value, (Placeholder, Tensor), fill)
