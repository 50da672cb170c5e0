"""`activation_checkpointing`: Recompute the activations of these module classes."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pl_train.errors import ConfigError, suggest
from pl_train.feature import Feature
from pl_train.runtime import rng
from pl_train.runtime.forward import wrap_forward

# Larger ones are masks or packed weights, whose copies would take the memory that this is meant to save.
LARGEST_KEPT_INTEGERS = 1 << 16

Settings = list[str]


class ActivationCheckpointing(Feature):
    """Has the backward pass run the chosen submodules again, instead of keeping their activations."""

    before = {"Compiler": "it compiles the wrapped `forward`"}

    def on_model_ready(self, trainer: Trainer) -> None:
        children = list(trainer.lightning_module.modules())[1:]
        children = [child for child in children if type(child).forward is not nn.Module.forward]
        present = {type(child).__name__ for child in children}

        def is_named(child: nn.Module, name: str) -> bool:
            kinds = [type(child)] if name in present else type(child).__mro__[: type(child).__mro__.index(nn.Module)]
            return name in (kind.__name__ for kind in kinds)

        for name in self.settings:
            if not any(is_named(child, name) for child in children):
                hint = suggest(name, present) or f" It has {', '.join(sorted(present)[:12])}."
                raise ConfigError(f"activation_checkpointing: the model calls no module of class {name}.{hint}")
        chosen = [child for child in children if any(is_named(child, name) for name in self.settings)]
        for child in chosen:
            forward = wrap_forward(child, self.context.cleanup)
            forward.run = partial(_checkpointed, child, forward.__wrapped__)
        self.lines["recomputed"] = f"the activations of {len(chosen)} x {', '.join(self.settings)}"


def _checkpointed(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if torch.compiler.is_compiling():  # the compiler handles buffers itself
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)
    # As positional arguments, since torch looks only there for the devices whose RNG state it must keep.
    return checkpoint(_Repeatable(module, forward), args, kwargs, use_reentrant=False)


class _Repeatable:
    """A `forward` whose later calls see the first one's RNG state, buffers and caches, and leave no trace."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        self.forward, self.has_run = forward, False
        self.rng_state = rng.Generators().get()
        self.buffers = [
            (child, name, buffer.clone() if _may_change(buffer) else buffer)
            for child in module.modules()
            for name, buffer in child.named_buffers(recurse=False)
            if not nn.parameter.is_lazy(buffer)
        ]

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.has_run:
            self.has_run, self.first_inputs = True, _with_own_caches((args, kwargs))
            return self.forward(*args, **kwargs)
        args, kwargs = _with_own_caches(self.first_inputs)
        buffers = [(child, name, getattr(child, name)) for child, name, _ in self.buffers]
        _set_buffers([(child, name, buffer.clone()) for child, name, buffer in self.buffers])
        try:
            with rng.preserved():
                rng.Generators().set(self.rng_state)
                return self.forward(*args, **kwargs)
        finally:
            _set_buffers(buffers)


def _may_change(buffer: Tensor) -> bool:
    return buffer.is_floating_point() or buffer.is_complex() or buffer.numel() <= LARGEST_KEPT_INTEGERS


def _with_own_caches(value: Any) -> Any:
    """`value` with a copy of each of transformers' key-value caches, which a layer appends to. Tensors are shared."""
    if type(value) in (list, tuple):
        return type(value)(map(_with_own_caches, value))
    if type(value) is dict:
        return {name: _with_own_caches(item) for name, item in value.items()}
    if not any(base.__module__ == "transformers.cache_utils" for base in type(value).__mro__):
        return value
    copied = copy.copy(value)
    vars(copied).update(_with_own_caches(vars(value)))
    return copied


def _set_buffers(buffers: list[tuple[nn.Module, str, Tensor]]) -> None:
    for child, name, buffer in buffers:
        setattr(child, name, buffer)
