"""Records what one thread calls. From Python 3.12 on, cProfile records all threads, such as one that pins batches."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, ModuleType
from typing import Any

from pl_train.compat.compiler import never_compile

Calls = set[tuple[CodeType, CodeType | str]]  # each caller, with the callee's code or a built-in's name


@contextmanager
def recording_calls() -> Iterator[Calls]:
    calls: Calls = set()

    def record(frame: FrameType, event: str, function: Any) -> None:
        if event == "call" and frame.f_back:
            calls.add((frame.f_back.f_code, frame.f_code))
        elif event == "c_call":  # named as by cProfile
            owner, name = function.__self__, function.__name__
            method = None if isinstance(owner, ModuleType | None) else getattr(type(owner), name, None)
            prefix = f"{function.__module__}." if function.__module__ else ""
            calls.add((frame.f_code, repr(method) if method else f"<built-in method {prefix}{name}>"))

    never_compile(record.__code__)
    sys.setprofile(record)
    try:
        yield calls
    finally:
        sys.setprofile(None)
