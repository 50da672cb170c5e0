"""What a captured step logs or adds to a metric is noted, and done after each replay instead."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

from lightning.pytorch import LightningModule
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from pl_train.internals.fast import replaced
from pl_train.speed.watching import Unsafe
from pl_train.speed.watching.snapshot import METRICS, Snapshot


class Unknown:
    """Stands in a capture for a value that is new in each step. It can be handed on and logged, and no more."""

    __slots__ = ("name", "value")

    def __init__(self, name: str) -> None:
        self.name = name
        self.value: Any = None

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Unsafe(f"the step uses {self.name}")

    __getattr__ = refuse

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> None:
        apply_to_collection([args, kwargs], Unknown, Unknown.refuse)


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "divmod", "pow", "and", "or", "xor", "lshift")
_READS = ("bool", "eq", "ne", "lt", "le", "gt", "ge", "hash", "int", "float", "index", "neg", "repr", "format", "iter")
for _name in (*_READS, "getitem", *_ARITHMETIC, *(f"r{each}" for each in _ARITHMETIC)):
    setattr(Unknown, f"__{_name}__", Unknown.refuse)


class Calls:
    def __init__(self) -> None:
        self.batch_idx = Unknown("`batch_idx`")
        self.has_metrics = False
        self._noted: list[tuple[Any, str, Any, Unknown]] = []

    def _noting(self, owner: Any, name: str) -> Callable[..., Unknown]:
        def note(*args: Any, **kwargs: Any) -> Unknown:
            # The copies are part of the graph, as the step may yet change a tensor that it has logged.
            arguments, result = filled((args, kwargs), keeps_unknowns=True), Unknown("a metric's value")
            self._noted.append((owner, name, arguments, result))
            return result

        return note

    @contextmanager
    def taken_from(self, owners: Iterable[Any], *names: str) -> Iterator[None]:
        with ExitStack() as stack:
            for owner in owners:
                for name in names:
                    stack.enter_context(replaced(owner, name, self._noting(owner, name)))
            yield

    @contextmanager
    def taken_from_step(self, snapshot: Snapshot) -> Iterator[None]:
        modules = [each for _, each in snapshot.found if isinstance(each, LightningModule)]
        metrics = snapshot.metrics
        with ExitStack() as stack:
            stack.enter_context(self.taken_from(modules, "log", "log_dict"))
            stack.enter_context(self.taken_from(metrics, "forward", "update"))
            for metric in metrics:
                for name in ("compute", "reset"):
                    stack.enter_context(replaced(metric, name, Unknown(f"a metric's `{name}`").refuse))
            yield
        self.has_metrics = any(isinstance(owner, METRICS) for owner, *_ in self._noted)

    def make(self, batch_idx: int) -> None:
        self.batch_idx.value = batch_idx
        for owner, name, arguments, result in self._noted:
            args, kwargs = filled(arguments)
            result.value = getattr(owner, name)(*args, **kwargs)


def filled(value: Any, keeps_unknowns: bool = False) -> Any:
    """With copies of its tensors, which the next replay will overwrite."""

    def fill(each: Any) -> Any:
        if type(each) is Unknown:
            return each if keeps_unknowns else each.value
        return each.detach().clone()

    return apply_to_collection(value, (Unknown, Tensor), fill)
