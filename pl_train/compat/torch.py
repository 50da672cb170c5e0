"""torch's private APIs: hooks, autograd, schedulers and collectives."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.utils import counters
from torch._ops import HigherOrderOperator
from torch.distributed import distributed_c10d
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim import optimizer as optimizer_module
from torch.optim.lr_scheduler import SequentialLR
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data._utils import pin_memory
from torch.utils.flop_counter import flop_registry

from pl_train.compat.attributes import HOOK_TABLES, TENSOR_HOOKS
from pl_train.compat.patching import replaced

BUFFER_BUCKET_BYTES = 2**25
# What torch's schedulers keep for each parameter group, and whether it is a learning rate.
PER_GROUP = {"base_lrs": True, "max_lrs": True, "min_lrs": True, "_last_lr": True, "lr_lambdas": False}
PER_GROUP |= {"base_momentums": False, "max_momentums": False}
# Functions that a replay would leave out, as cProfile names them, with what each does.
UNREPLAYABLE_CALLS = {
    r"\.urandom>": "draws from the system's generator",
    r"(_state|seed)' of 'torch\._C\.Generator": "saves or sets torch's RNG state, as recomputing activations does",
    r"_cuda_synchronize|'(synchronize|query|elapsed_time)' of 'torch\._C\.": "waits for the GPU",
    r"_cuda_(memoryStats|emptyCache|resetPeak)|cudaMemGetInfo": "asks about the GPU's memory",
    r"'pin_memory'": "copies from the CPU",
}
# One kernel for a list of tensors.
foreach_norm, foreach_mul, foreach_copy = torch._foreach_norm, torch._foreach_mul, torch._foreach_copy_


def has_compiled_parts(module: nn.Module) -> bool:
    """Whether `torch.compile` has been applied to a submodule or to its `forward`."""
    return any(
        "_orig_mod" in each._modules or each._compiled_call_impl or hasattr(each.forward, "_torchdynamo_orig_callable")
        for each in module.modules()
    )


def persistent_buffers(module: nn.Module) -> list[tuple[str, Tensor]]:
    """The module's own buffers that are in its `state_dict`."""
    found = module._buffers.items()
    return [(name, each) for name, each in found if each is not None and name not in module._non_persistent_buffers_set]


class FlopCount(TorchDispatchMode):
    """Counts FLOPs. Unlike torch's FlopCounterMode, it neither decomposes operators nor adds hooks."""

    supports_higher_order_operators = True
    total = 0.0  # NaN if some could not be counted

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Else `torch.compile` refuses each frame that it meets in this mode, for good."""
        return True

    def __enter__(self) -> "FlopCount":
        self._graphs = counters["stats"]["unique_graphs"]
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if counters["stats"]["unique_graphs"] != self._graphs:  # compiled kernels bypass the dispatcher
            self.total = float("nan")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned = func(*args, **kwargs or {})
        if isinstance(func, HigherOrderOperator):  # what it runs inside is not seen
            self.total = float("nan")
        formula = flop_registry.get(getattr(func, "overloadpacket", None))
        is_recomputed = torch._C._current_graph_task_id() >= 0 and torch.is_grad_enabled()
        if formula and not is_recomputed:
            try:
                self.total += formula(*args, **kwargs or {}, out_val=returned)
            except (AssertionError, NotImplementedError):  # shapes that torch has no formula for
                self.total = float("nan")
        return returned


@contextmanager
def pinning_what_can_be() -> Iterator[None]:
    """Have DataLoaders pass on the tensors that cannot be pinned: sparse ones, and those on a GPU already."""
    pin = pin_memory.pin_memory

    def if_possible(data: Any, *arguments: Any) -> Any:
        is_refused = isinstance(data, torch.Tensor) and not (data.is_cpu and data.layout is torch.strided)
        return data if is_refused else pin(data, *arguments)

    with replaced(pin_memory, "pin_memory", if_possible):  # it calls itself by this name
        yield


def inner_schedulers(scheduler: Any) -> list[Any]:
    return getattr(scheduler, "_schedulers", [])


def milestones_of(scheduler: SequentialLR) -> list[int]:
    return scheduler._milestones


def steps_taken(scheduler: Any) -> int:
    return scheduler.last_epoch if hasattr(scheduler, "last_epoch") else steps_taken(inner_schedulers(scheduler)[0])


def steps_in(state: dict[str, Any]) -> int:
    """`steps_taken`, from a scheduler's state."""
    return state["last_epoch"] if "last_epoch" in state else steps_in(state["_schedulers"][0])


def last_rates(scheduler_state: dict[str, Any]) -> list[float]:
    return scheduler_state.get("_last_lr", [])


def unscale_before_clipping(optimizer: Optimizer) -> None:
    """Have the fp16 scaler unscale the gradients, as a fused optimizer would do it too late for clipping."""
    optimizer._step_supports_amp_scaling = False  # type: ignore[attr-defined]


def abort_process_groups() -> None:
    distributed_c10d._abort_process_group()


def broadcast_buffers(module: nn.Module) -> None:
    """Give every rank rank 0's buffers, as DDP does."""
    if buffers := list(module.buffers()):
        torch.distributed._broadcast_coalesced(torch.distributed.group.WORLD, buffers, BUFFER_BUCKET_BYTES, 0)  # type: ignore[arg-type]


def rebuild_buckets(ddp: DistributedDataParallel, order: list[torch.nn.Parameter]) -> None:
    """Give a new DDP the buckets that it takes on after its first step, where gradients arrived in `order`.

    A gradient's place in its bucket decides the order in which three or more ranks sum it.
    """
    accumulated = [None if each.grad is None else each.grad.clone() for each in order]
    for parameter in order:
        parameter.grad = None
    ddp.reducer.prepare_for_backward([])
    # Autograd runs the node that was made last first.
    torch.stack([parameter.flatten()[:0].sum().float() for parameter in reversed(order)]).sum().backward()
    ddp.reducer._rebuild_buckets()
    ddp._has_rebuilt_buckets = True
    for parameter, gradient in zip(order, accumulated, strict=True):
        parameter.grad = gradient


def first_hooked_member(module: nn.Module) -> str | None:
    """The name of a submodule or a parameter with a hook that runs in a forward or backward pass."""
    if any(module_hooks()):
        return "every module"
    for name, child in module.named_modules(prefix="self"):
        registered = [hook for table in HOOK_TABLES for hook in getattr(child, table).values()]
        if any(map(_is_users, registered)):
            return name
    for name, parameter in module.named_parameters(prefix="self"):
        if any(_is_users(hook) for table in filter(None, TENSOR_HOOKS(parameter)) for hook in table.values()):
            return name
    return None


def _is_users(hook: Any) -> bool:
    return not str(getattr(hook, "__module__", "")).startswith("pl_train.")


def optimizer_hooks(optimizer: Optimizer) -> list[Any]:
    own = [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    return [*own, optimizer_module._global_optimizer_pre_hooks, optimizer_module._global_optimizer_post_hooks]


def module_hooks() -> list[dict[int, Any]]:
    """The hook tables that apply to all modules."""
    return [getattr(nn.modules.module, f"_global{table}") for table in HOOK_TABLES]


def version_of(tensor: Tensor) -> int:
    """The number of times that `tensor` was changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def collectives_so_far() -> int:
    groups: Any = distributed_c10d._world.pg_map
    return sum(group._get_sequence_number_for_group() for group in groups)


@contextmanager
def aliased_parameters(module: nn.Module) -> Iterator[dict[Tensor, Tensor]]:
    """Replace each trained parameter with a new leaf on the same memory. Yield the originals by their aliases."""
    aliases = {each: nn.Parameter(each.detach()) for each in module.parameters() if each.requires_grad}
    with ExitStack() as stack:
        for child in module.modules():
            table: dict[str, Any] = child._parameters
            stack.callback(table.update, dict(table))
            table.update({name: aliases[each] for name, each in table.items() if each in aliases})
            if isinstance(child, nn.RNNBase):  # which would otherwise move the aliases to new memory
                weights = [getattr(child, name, None) for name in child._flat_weights_names]
                references = [None if each is None else weakref.ref(each) for each in weights]
                stack.enter_context(replaced(child, "_flat_weights", weights))
                stack.enter_context(replaced(child, "_flat_weight_refs", references))
        yield {alias: each for each, alias in aliases.items()}


@torch.enable_grad()
def has_old_node(parameter: Tensor) -> bool:
    """Whether its AccumulateGrad node outlives a step. That node keeps the CUDA stream on which it was made."""
    torch.autograd.graph.get_gradient_edge(parameter).node.metadata["pl_train"] = True  # type: ignore[index]
    return "pl_train" in torch.autograd.graph.get_gradient_edge(parameter).node.metadata  # type: ignore[operator]


def leaves_of(loss: Tensor) -> list[Tensor]:
    """The tensors in whose `grad` a backward pass from `loss` would leave something."""
    nodes: list[Any] = [torch.autograd.graph.get_gradient_edge(loss).node]
    seen = set(nodes)
    for node in nodes:
        for each, _ in node.next_functions:
            if each is not None and each not in seen:
                seen.add(each)
                nodes.append(each)
    return [node.variable for node in nodes if hasattr(node, "variable")]
