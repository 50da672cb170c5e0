"""The private APIs of torch's compiler: its settings, and compiling a function without running it."""

import random
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.convert_frame import always_optimize_code_objects
from torch._dynamo.variables import UserDefinedObjectVariable
from torch._functorch import config as autograd_config
from torch.fx import GraphModule

from pl_train.compat.patching import replaced


def compiler_settings() -> Any:
    """A context in which compiled code does what the eager code would."""
    return torch._dynamo.config.patch(
        skip_nnmodule_hook_guards=False,  # or a hook that is added later is never called
        use_numpy_random_stream=True,  # or NumPy's draws come from torch's generator
        recompile_limit=64,  # one submodule may be called in many ways
    )


def repeatable_backward() -> Any:
    """A context in which a compiled backward pass does not write over its saved tensors, and so can run twice."""
    return autograd_config.patch(donated_buffer=False)


def draws_as_eager() -> bool:
    """Whether compiled code calls torch's own random operators, and not its faster ones."""
    from torch._inductor import config

    return config.fallback_random


def draw_as_eager() -> None:
    from torch._inductor import config

    config.fallback_random = True


def compile_as_one_graph(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    # Dynamo keeps compiled code with the code object, where no other caller must find it.
    own = FunctionType(function.__code__.replace(), function.__globals__)
    always_optimize_code_objects[own.__code__] = True  # even if Dynamo sees no tensor among the arguments
    return torch.compile(own, fullgraph=True, **options)


def never_compile(code: CodeType) -> None:
    """For a function that Python itself calls, perhaps from inside the user's compiled code."""
    torch._dynamo.eval_frame.skip_code(code)


def needs_compiling(error: Exception) -> bool:
    """Whether the stance "fail_on_recompile" has raised `error`."""
    return str(error).startswith("Detected recompile")


@dataclass
class NewGraph(BaseException):
    """Describes a graph that was just compiled, and is raised in place of its first run."""

    key: int  # the same in every process
    dtypes: set[torch.dtype]
    differentiable_outputs: int  # those that it stores in attributes too
    has_collective: bool
    changed: list[Any]  # the containers that it changes, and the `__dict__` of each object that it sets attributes of
    changes_more: bool  # such as a global or a closure
    inputs: list[Tensor] = field(default_factory=list)  # every tensor that it reads or writes


@contextmanager
def stopping_at_new_graph(is_wanted: Callable[[NewGraph], bool]) -> Iterator[None]:
    """Have a call in the block compile its graph, and raise `NewGraph` before it has had any effect."""
    from torch._dynamo.output_graph import OutputGraph

    call_backend, python_state = OutputGraph.call_user_compiler, random.getstate()

    def compile_with_stop(tracer: Any, module: GraphModule, example_inputs: Any) -> Callable[..., Any]:
        pending = [_describe(tracer, module)]
        compiled = call_backend(tracer, module, example_inputs) if is_wanted(pending[0]) else module

        def run(*inputs: Any) -> Any:
            if not pending:
                return compiled(*inputs)
            random.setstate(python_state)  # Dynamo makes Python's draws ahead of the graph
            pending[0].inputs = [each for each in inputs if isinstance(each, Tensor)]
            raise pending.pop()

        return run

    with replaced(OutputGraph, "call_user_compiler", compile_with_stop):
        yield


def _describe(tracer: Any, module: GraphModule) -> NewGraph:
    graphs = [each for each in module.modules() if isinstance(each, GraphModule)]
    nodes = [node for each in graphs for node in each.graph.nodes]
    tensors = _tensors(nodes)
    kinds = [(each.shape, each.stride(), each.dtype, each.device.type, each.requires_grad) for each in tensors]
    effects = tracer.side_effects
    tracked = [(each, effects.id_to_variable.get(id(each))) for each in effects.keepalive]
    changed = [_containers(each, var) for each, var in tracked if var is not None and _is_changed(effects, var)]
    return NewGraph(
        key=zlib.crc32(repr([torch.__version__, [each.code for each in graphs], kinds]).encode()),
        dtypes={each.dtype for each in tensors},
        differentiable_outputs=sum(each.requires_grad for each in _tensors(module.graph.output_node().all_input_nodes)),
        has_collective=any(node.op == "call_function" and _is_collective(node.target) for node in nodes),
        changed=[each for containers in changed for each in containers],
        changes_more=not all(changed),
    )


def _is_changed(effects: Any, variable: Any) -> bool:
    is_new = type(variable.mutation_type).__name__.endswith("New")  # the call has made it
    return not is_new and effects.is_modified(variable)


def _containers(value: Any, variable: Any) -> list[Any]:
    """The containers that hold all the state of `value`. There are none if it has state elsewhere."""
    if any(vars(each).get("__slots__") for each in type(value).__mro__):
        return []
    has_attributes = isinstance(variable, UserDefinedObjectVariable) and hasattr(value, "__dict__")
    return [value] * isinstance(value, dict | list | set | deque) + ([vars(value)] if has_attributes else [])


def _tensors(nodes: Iterable[Any]) -> list[Tensor]:
    return [value for node in nodes if isinstance(value := node.meta.get("example_value"), Tensor)]


def _is_collective(function: Any) -> bool:
    return "c10d" in str(function) or str(getattr(function, "__module__", "")).startswith("torch.distributed")


@contextmanager
def without_gradient_hooks(tensors: Iterable[Tensor]) -> Iterator[None]:
    with ExitStack() as stack:
        for table in filter(None, (each._backward_hooks for each in tensors)):
            stack.callback(table.update, dict(table))
            table.clear()
        yield


@contextmanager
def watching_double_backward() -> Iterator[list[bool]]:
    """Yield a list that gets the `create_graph` of each backward pass."""
    run_backward = torch.autograd._engine_run_backward
    seen: list[bool] = []

    def run(outputs: Any, gradients: Any, retain_graph: bool, create_graph: bool, *args: Any, **kwargs: Any) -> Any:
        seen.append(create_graph)
        return run_backward(outputs, gradients, retain_graph, create_graph, *args, **kwargs)

    with replaced(torch.autograd, "_engine_run_backward", run):
        yield seen
