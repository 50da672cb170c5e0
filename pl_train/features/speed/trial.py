"""Runs the forward and backward passes of a call on the side, and undoes all that they did."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from pl_train.compat.compiler import NewGraph, without_gradient_hooks
from pl_train.compat.patching import replaced
from pl_train.runtime import rng
from pl_train.runtime.side_effects import undone
from pl_train.runtime.tensors import tensors_of

FP16_LOSS_SCALE = 256.0  # against underflow. The run's own scale is kept at the edge of overflow

Values = dict[str, Tensor]


@dataclass
class Result:
    """What one trial gave, on the CPU."""

    outputs: Values
    gradients: Values  # without the absent ones
    tensors: Values  # the buffers, weights and arguments afterwards
    changed: set[str]  # those of them that it may have changed
    saved: set[str]  # those that it has changed, and that the backward pass reads
    has_drawn: bool  # from torch's generators


class Trials:
    """Tries functions on copies of the same arguments, from the same state.

    The gradients never reach `grad`, so accumulation, DDP and the fp16 scaler see nothing of them.
    """

    def __init__(
        self, trainer: Trainer, graph: NewGraph, arguments: Any, outputs: Callable[[Any], Values], retain_graph: bool
    ) -> None:
        self._trainer, self._module, self._graph = trainer, trainer.lightning_module, graph
        self._arguments, self._outputs, self._retain_graph = arguments, outputs, retain_graph
        own = {id(each): (f"`self.{name}`", each) for name, each in reversed(tensors_of(self._module).items())}
        read = dict(own.get(id(each), (f"tensor {n} of the graph", each)) for n, each in enumerate(graph.inputs))
        self._tensors = read | self._buffers()
        self._before = _on_cpu(self._tensors)
        # Also those that the graph does not read, to notice a gradient that it leaves out.
        known = dict(reversed(own.values())) | read
        self._trained = {name: each for name, each in known.items() if each.requires_grad and each.is_leaf}

    def _buffers(self) -> Values:
        named = tensors_of(self._module).items()
        return {f"`self.{name}`": each for name, each in named if not isinstance(each, nn.Parameter)}

    def run(self, function: Callable[..., Any], noise: float = 0.0, seed: int = 0) -> Result:
        """With `noise`, each weight is first changed by about that fraction."""
        with (
            undone(self._trainer),
            _contents_restored(self._graph.changed),  # also where no walk leads
            without_gradient_hooks(self._trained.values()),
        ):
            try:
                if noise:
                    self._perturb(noise, torch.Generator().manual_seed(seed))
                return self._passes(function)
            finally:
                for name in self._changed(self._tensors):
                    self._tensors[name].data.copy_(self._before[name])

    def _perturb(self, noise: float, generator: torch.Generator) -> None:
        for each in self._tensors.values():
            if isinstance(each, nn.Parameter) and each.is_floating_point():
                each.data.add_(each.data * torch.randn(each.shape, generator=generator).to(each) * noise)

    def _changed(self, tensors: Values) -> Values:
        return {name: each for name, each in tensors.items() if not _is_same(each, self._before.get(name))}

    def _passes(self, function: Callable[..., Any]) -> Result:
        (args, kwargs), leaves, copies = self._copy_arguments()
        device, addresses, rng_state = self._module.device, set(), self._rng_state()
        sources = self._trained | {name: each for name, each in leaves.items() if each.requires_grad}

        def pack(tensor: Tensor) -> Tensor:
            addresses.add(_address(tensor))
            return tensor.detach()

        # These hooks also hide the trial from a `checkpoint` around the call.
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            outputs = self._outputs(function(*args, **kwargs))
        ends = [each for each in outputs.values() if each.requires_grad]
        gradients: Any = ()
        if ends and sources:
            with torch.autocast(device.type, enabled=False):
                seeds, inputs = [self._seed(each) for each in ends], [*sources.values()]
                gradients = torch.autograd.grad(ends, inputs, seeds, self._retain_graph, allow_unused=True)
        changed = self._changed(self._tensors | self._buffers())
        return Result(
            outputs=_on_cpu(outputs),
            gradients=_on_cpu({name: each for name, each in zip(sources, gradients, strict=False) if each is not None}),
            tensors=self._before | _on_cpu(changed | copies),
            changed={*changed, *copies},
            saved={name for name, each in changed.items() if _address(each) in addresses},
            has_drawn=self._rng_state() != rng_state,
        )

    def _rng_state(self) -> Any:
        return rng.read_state(torch.default_generator), rng.device_state(self._module.device)

    def _seed(self, output: Tensor) -> Tensor:
        """The gradient to start from. Equal elements would give zeros after a softmax or a norm layer."""
        if output.numel() == 1:
            return torch.full_like(output, FP16_LOSS_SCALE if torch.float16 in self._graph.dtypes else 1.0)
        return torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)

    def _copy_arguments(self) -> tuple[Any, Values, Values]:
        """Return a copy that the same compiled code accepts, the leaves behind its tensors, and those tensors."""
        leaves: Values = {}
        copies: Values = {}

        def copy_tensor(tensor: Tensor, memo: Any) -> Tensor:
            name, leaf = f"input {len(leaves)}", tensor.detach().requires_grad_(tensor.requires_grad)
            # An expanded tensor cannot be written, by this or by the call.
            is_expanded = any(size > 1 and not step for size, step in zip(leaf.shape, leaf.stride(), strict=True))
            leaves[name] = leaf
            copies[name] = leaf if is_expanded else leaf.new_empty_strided(leaf.shape, leaf.stride()).copy_(leaf)
            return copies[name]

        module = self._module
        shared = [self._trainer, *module.modules(), *module.parameters(), *module.buffers()]
        with replaced(Tensor, "__deepcopy__", copy_tensor), torch.enable_grad():
            return copy.deepcopy(self._arguments, {id(each): each for each in shared}), leaves, copies


def tensors_in(value: Any, name: str, seen: tuple[int, ...] = ()) -> Values:
    """The tensors in what a call returns, by name."""
    if isinstance(value, Tensor):
        return {name: value}
    if id(value) in seen or callable(value):
        return {}
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        members = {f"{name}[{key!r}]": each for key, each in items}
    else:
        members = {f"{name}.{key}": each for key, each in getattr(value, "__dict__", {}).items()}
    found = (tensors_in(each, path, (*seen, id(value))) for path, each in members.items())
    return {path: tensor for each in found for path, tensor in each.items()}


@contextmanager
def _contents_restored(containers: list[Any]) -> Iterator[None]:
    before = [(each, dict(each) if isinstance(each, dict) else list(each)) for each in containers]
    try:
        yield
    finally:
        for container, items in before:
            container.clear()
            (container.extend if isinstance(container, list | deque) else container.update)(items)


def _on_cpu(tensors: Values) -> Values:
    return {name: each.detach().to("cpu", copy=True) for name, each in tensors.items()}


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else 0


def _is_same(tensor: Tensor, before: Tensor | None) -> bool:
    if before is None or (tensor.shape, tensor.dtype) != (before.shape, before.dtype):
        return False
    tensor, before = tensor.detach().cpu().to_dense(), before.to_dense()
    return torch.equal(tensor, before) or torch.allclose(tensor, before, rtol=0, atol=0, equal_nan=True)
