"""Compiled code that runs only once it has been compared with the eager code."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer

from pl_train.compat.compiler import (
    NewGraph,
    compile_as_one_graph,
    draws_as_eager,
    needs_compiling,
    stopping_at_new_graph,
)
from pl_train.compat.patching import replaced
from pl_train.errors import first_line
from pl_train.features.speed import comparison
from pl_train.features.speed.trial import Trials, Values, tensors_in
from pl_train.features.speed.verdicts import Verdicts


class Rejected(Exception):
    """The reason why compiled code must not be used. The call has had no effect yet."""

    def __init__(self, reason: str, needs_equal_draws: bool = False) -> None:
        super().__init__(reason)
        self.needs_equal_draws = needs_equal_draws


class VerifiedCode:
    """Runs `call(function, ...)` as one compiled graph. Each new graph is first tried against the eager code.

    A trial runs only what Dynamo could trace. So it never prints or writes a file, and what it changes is known.
    """

    may_retain_graph = True  # whether eager code around it may run its backward pass twice

    def __init__(
        self, name: str, call: Callable[..., Any], trainer: Trainer, verdicts: Verdicts, **options: Any
    ) -> None:
        self.name, self._eager, self._options = name, call, options
        self._trainer, self._verdicts = trainer, verdicts
        self._discard_code()

    def _discard_code(self) -> None:
        self._compiled = compile_as_one_graph(self._eager, **self._options)
        self._keys: set[str] = set()

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._run_compiled(function, *args, **kwargs)
        except RuntimeError as error:
            if not needs_compiling(error):
                raise
        try:
            with stopping_at_new_graph(lambda graph: not self.blocker(graph)):
                return self._compiled(function, *args, **kwargs)  # only if it has no tensor operation
        except NewGraph as graph:
            is_trusted = self._verify(graph, function, (args, kwargs))
        except Exception as error:
            if needs_compiling(error):  # while a CUDA graph is captured
                raise
            cause = first_line(getattr(error, "inner_exception", error))  # a backend's error comes wrapped
            raise Rejected(f"torch could not compile it as one graph ({cause})") from None
        if not is_trusted:
            self._discard_code()
            return function(*args, **kwargs)
        try:
            return self._run_compiled(function, *args, **kwargs)
        except RuntimeError as error:
            if needs_compiling(error):
                raise Rejected("it needs new code at each call") from None
            raise

    def _run_compiled(self, /, *args: Any, **kwargs: Any) -> Any:
        with torch.compiler.set_stance("fail_on_recompile"):
            return self._compiled(*args, **kwargs)

    def blocker(self, graph: NewGraph) -> str | None:
        """A reason against `graph` that needs no trial."""
        if graph.has_collective:  # the other ranks may need no new code, and so make no trial
            return "it runs a collective, which a trial cannot repeat"
        if graph.changes_more:
            return "it changes a global, a closure or another object that a trial cannot restore"
        if graph.differentiable_outputs > 1:  # any step may leave one out of its loss, with no new code
            return "it has several outputs with gradients, and an unused one would get zeros or NaN in place of none"
        return None

    def outputs(self, returned: Any) -> Values:
        """The tensors to compare, by name."""
        return tensors_in(returned, "the output")

    def _verify(self, graph: NewGraph, function: Callable[..., Any], arguments: Any) -> bool:
        """Return True if `graph` may run, or False if this batch cannot tell."""
        if blocker := self.blocker(graph):
            raise Rejected(blocker)
        key, verdicts = f"{self.name} {graph.key:08x}", self._verdicts
        # A resume compiles trusted graphs again, which does not count.
        verdicts.has_new_code |= key not in verdicts.trusted or key in self._keys
        self._keys.add(key)
        if key not in verdicts.trusted:
            try:
                with replaced(verdicts, "is_comparing", True):
                    self._compare(key, graph, function, arguments)
            except Rejected:
                raise
            except Exception as error:  # such as a lack of memory
                raise Rejected(f"its comparison with the eager code failed ({first_line(error)})") from None
        return key in verdicts.trusted

    def _compare(self, key: str, graph: NewGraph, function: Callable[..., Any], arguments: Any) -> None:
        trials = Trials(self._trainer, graph, arguments, self.outputs, self.may_retain_graph)
        run_eager = partial(trials.run, partial(self._eager, function))
        eager = run_eager()
        if eager.has_drawn:  # perhaps only to fill a cache, which Dynamo would ignore
            eager = run_eager()
        if not comparison.has_finite_gradients(eager):
            return
        compiled = trials.run(partial(self._run_compiled, function))
        has_equal_draws = not eager.has_drawn or draws_as_eager()
        precision = comparison.precision_of(graph.dtypes, self._trainer.lightning_module.device)
        if difference := comparison.find_difference(eager, compiled, precision if has_equal_draws else None, run_eager):
            raise Rejected(difference, eager.has_drawn and not comparison.structural_difference(eager, compiled))
        self._verdicts.trusted[key] = has_equal_draws
