"""Changes how a module runs by replacing its `forward`, which leaves its state-dict keys alone."""

import operator
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn


class Forward:
    """Stands in for a module's `forward`, and calls `run`."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self.__wrapped__ = self.run = original  # `inspect.signature` follows `__wrapped__`

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the module, such as a teacher, gets its own `forward`, not one that runs the original's.
        return operator.getitem, ([self.__wrapped__], 0)


def wrap_forward(module: nn.Module, cleanup: ExitStack) -> Forward:
    """Give `module` a `Forward` until `cleanup` closes."""
    attributes, forward = vars(module), Forward(module.forward)
    if "forward" in attributes:
        cleanup.callback(attributes.update, forward=attributes["forward"])
    else:
        cleanup.callback(attributes.pop, "forward", None)
    attributes["forward"] = forward
    return forward
