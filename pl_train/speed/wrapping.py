"""Changes how a module runs by standing in for its `forward`, which leaves its state-dict keys alone."""

import operator
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn

from pl_train.internals.hooks import Hooks


class Forward:
    def __init__(self, plain: Callable[..., Any]) -> None:
        self.__wrapped__ = self.run = plain  # `inspect.signature` follows `__wrapped__`

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the module, such as a teacher, gets its own plain `forward`, not one that runs the original.
        return operator.getitem, ([self.__wrapped__], 0)


class Wrapping(Hooks):
    """What is entered in `undo` lasts until the end of the fit."""

    def __init__(self) -> None:
        self.undo = ExitStack()

    def wrap(self, module: nn.Module) -> Forward:
        attributes, forward = vars(module), Forward(module.forward)
        before = attributes.get("forward")
        if before is None:
            self.undo.callback(attributes.pop, "forward", None)
        elif not isinstance(before, Forward):  # whichever feature wrapped it first puts it back
            self.undo.callback(attributes.update, forward=before)
        attributes["forward"] = forward
        return forward

    def teardown(self, *_: Any, **__: Any) -> None:
        self.undo.close()

    on_exception = teardown
