"""Compiles the outermost submodules that have not been rejected, each as one graph."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import nn

from pl_train.compat.compiler import repeatable_backward
from pl_train.features.speed.requirements import compilable_submodules
from pl_train.features.speed.verdicts import EVERYTHING, Verdicts
from pl_train.features.speed.verified import Rejected, VerifiedCode
from pl_train.runtime.forward import Forward, wrap_forward


def _call(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


class CompiledSubmodules:
    """Switches the chosen submodules between their eager and their compiled `forward`."""

    def __init__(
        self, trainer: Trainer, verdicts: Verdicts, reject: Callable[[str, Rejected], None], cleanup: ExitStack
    ) -> None:
        self._trainer, self._verdicts, self._reject, self._cleanup = trainer, verdicts, reject, cleanup
        children = compilable_submodules(trainer.lightning_module)
        self._forwards = {child: wrap_forward(child, cleanup) for child in children}
        self._compiled: dict[Forward, Callable[..., Any]] = {}

    def __bool__(self) -> bool:
        return bool(self._compiled)

    def choose(self, dynamic: bool | None) -> None:
        """Bring the choice up to date with the verdicts. A submodule that was already chosen keeps its code."""
        if not self._compiled:
            self._cleanup.enter_context(repeatable_backward())  # the eager step around them may use `retain_graph`
        self.run_eager()
        before, self._compiled = self._compiled, {}
        names = {child: name for name, child in self._trainer.lightning_module.named_modules(prefix="self")}
        for child in self._outermost(names):
            if child not in self._forwards:
                self._forwards[child] = wrap_forward(child, self._cleanup)
            forward = self._forwards[child]
            self._compiled[forward] = before.get(forward) or partial(
                self._run,
                VerifiedCode(names[child], _call, self._trainer, self._verdicts, dynamic=dynamic),
                forward.__wrapped__,
            )

    def _outermost(self, names: dict[nn.Module, str]) -> Iterator[nn.Module]:
        parents: list[nn.Module] = [] if EVERYTHING in self._verdicts.rejected else [self._trainer.lightning_module]
        for parent in parents:
            for child in compilable_submodules(parent):
                if names[child] in self._verdicts.rejected:
                    parents.append(child)
                else:
                    yield child

    def clear(self) -> None:
        self.run_eager()
        self._compiled = {}

    def run_compiled(self) -> None:
        for forward, compiled in self._compiled.items():
            forward.run = compiled

    def run_eager(self) -> None:
        for forward in self._compiled:
            forward.run = forward.__wrapped__

    def _run(self, code: VerifiedCode, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._verdicts.is_comparing:  # it is also part of another submodule
            return forward(*args, **kwargs)
        try:
            return code(forward, *args, **kwargs)
        except Rejected as rejected:
            self._reject(code.name, rejected)
        self.run_compiled()
        return forward(*args, **kwargs)
