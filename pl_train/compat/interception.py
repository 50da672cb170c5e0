"""Calls a listener just before each collective, whether Python, C++ or compiled code starts it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import FrameType
from typing import Any

import torch

# Every call passes this dispatch key, also in inference mode. Unlike a dispatch mode, it leaves torch.compile alone.
KEY = torch._C.DispatchKey.BackendSelect
Listener = Callable[[str, FrameType], None]


@cache
def _collectives() -> dict[str, Any]:
    names = [name.removeprefix("c10d::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::")]
    operators = {name: getattr(torch.ops.c10d, name).default for name in names}
    return {name.strip("_"): each for name, each in operators.items() if "ProcessGroup" in str(each._schema)}


def _kernel(listener: Listener, name: str, operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    listener(name, sys._getframe(1))
    return operator.redispatch(keys.remove(KEY), *args, **kwargs)


@contextmanager
def before_collectives(listener: Listener) -> Iterator[None]:
    """Call `listener` with the collective's name, such as "allreduce", and its caller. It hears its own too."""
    # Dynamo must not trace it, but takes seconds to import.
    kernel = torch.compiler.disable(_kernel) if "torch._dynamo" in sys.modules else _kernel
    with torch.library._scoped_library("c10d", "IMPL") as library:
        for name, operator in _collectives().items():
            library.impl(operator, partial(kernel, listener, name, operator), KEY.name, with_keyset=True)
        yield
