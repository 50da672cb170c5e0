"""The private parts that it takes to record one training step, and to stand in for it."""

import operator
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.distributed import distributed_c10d
from torch.optim import Optimizer
from torch.optim import optimizer as optimizer_module

from pl_train.internals.fast import HOOK, replaced

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
MEMBER_TABLES = ("_modules", "_parameters", "_buffers")
# These attributes of a module play no part in a step.
BOOKKEEPING = {*vars(nn.Module()), "_metric_attributes"} - {"training", *HOOK_TABLES, *MEMBER_TABLES}
TENSOR_HOOKS = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


@dataclass(slots=True)
class Step:
    """What Lightning does with one batch: `training_step`, the backward pass and, when it is due, the update."""

    loop: Any
    inner: Callable[..., dict[str, Any]]
    optimizer: Optimizer
    batch_idx: int
    named_arguments: dict[str, Any]

    @property
    def arguments(self) -> tuple[Any, ...]:
        """Those of `training_step`: the batch, and its index if that is asked for."""
        return tuple(self.named_arguments.values())

    def run(self) -> dict[str, Any]:
        return self.inner(self.optimizer, self.batch_idx, self.named_arguments)

    def run_with(self, training_step: Callable[..., Any]) -> dict[str, Any]:
        with replaced(self.loop.trainer.lightning_module, "training_step", training_step):
            return self.run()

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        counts = self.loop.optim_progress.state_dict()
        try:
            yield
        finally:
            self.loop.optim_progress.load_state_dict(counts)

    def count(self) -> None:
        """Move `global_step` and its kin on, as `run` does when it updates."""
        progress = self.loop.optim_progress.optimizer
        progress.zero_grad.increment_ready()
        progress.zero_grad.increment_started()
        progress.zero_grad.increment_completed()
        progress.step.increment_ready()
        progress.step.increment_completed()


def around_each_step(trainer: Trainer, take: Callable[[Step], dict[str, Any]]) -> None:
    """Under automatic optimization. Whoever asks last is outermost."""
    loop = trainer.fit_loop.epoch_loop.automatic_optimization
    inner = loop.run
    vars(loop)["run"] = lambda *arguments: take(Step(loop, inner, *arguments))


@contextmanager
def as_in_training_step(module: LightningModule, with_precision: bool) -> Iterator[None]:
    precision = module.trainer.precision_plugin.train_step_context() if with_precision else nullcontext()
    with replaced(module, HOOK, "training_step"), precision:
        yield


def hooked_part(module: nn.Module) -> str | None:
    """The name of a child or a parameter with a hook that runs in a forward or backward pass."""
    if any(module_hooks()):
        return "every module"
    for name, child in module.named_modules(prefix="self"):
        registered = [hook for table in HOOK_TABLES for hook in getattr(child, table).values()]
        if any(not str(getattr(hook, "__module__", "")).startswith("pl_train.") for hook in registered):
            return name
    named = module.named_parameters(prefix="self")
    return next((name for name, each in named if any(TENSOR_HOOKS(each))), None)


def optimizer_hooks(optimizer: Optimizer) -> list[Any]:
    own = [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    return [*own, optimizer_module._global_optimizer_pre_hooks, optimizer_module._global_optimizer_post_hooks]


def module_hooks() -> list[dict[int, Any]]:
    """Those that are registered for all modules."""
    return [getattr(nn.modules.module, f"_global{table}") for table in HOOK_TABLES]


def version_of(tensor: Tensor) -> int:
    """How often it has been changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def collectives_so_far() -> int:
    groups: Any = distributed_c10d._world.pg_map
    return sum(group._get_sequence_number_for_group() for group in groups)


@contextmanager
def twin_parameters(module: nn.Module) -> Iterator[dict[Tensor, Tensor]]:
    """Puts a new leaf on the same memory in each trained parameter's place. Yields the originals by their twins."""
    twins = {each: nn.Parameter(each.detach()) for each in module.parameters() if each.requires_grad}
    with ExitStack() as stack:
        for child in module.modules():
            table: dict[str, Any] = child._parameters
            stack.callback(table.update, dict(table))
            table.update({name: twins[each] for name, each in table.items() if each in twins})
            if isinstance(child, nn.RNNBase):  # which would otherwise move the twins to new memory
                weights = [getattr(child, name, None) for name in child._flat_weights_names]
                references = [None if each is None else weakref.ref(each) for each in weights]
                stack.enter_context(replaced(child, "_flat_weights", weights))
                stack.enter_context(replaced(child, "_flat_weight_refs", references))
        yield {twin: each for each, twin in twins.items()}


@torch.enable_grad()
def has_old_node(parameter: Tensor) -> bool:
    """Whether its node in autograd outlives a step. That node keeps the stream on which it was made."""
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
