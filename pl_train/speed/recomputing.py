"""`activation_checkpointing`: the backward pass runs chosen modules again, instead of keeping their activations."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pl_train.errors import ConfigError, suggest
from pl_train.speed.wrapping import Wrapping

LARGEST_KEPT_BUFFER = 1 << 16  # a copy of each mask or table would take the memory that this is meant to save


class ActivationCheckpointing(Wrapping):
    def __init__(self, class_names: list[str], facts: dict[str, str]) -> None:
        super().__init__()
        self.class_names, self.facts = class_names, facts

    def on_model_ready(self, trainer: Trainer) -> None:
        children = list(trainer.lightning_module.modules())[1:]
        present = {type(child).__name__ for child in children if type(child).forward is not nn.Module.forward}
        for name in self.class_names:
            if name not in present:
                hint = suggest(name, present) or f" It has {', '.join(sorted(present)[:12])}."
                raise ConfigError(f"activation_checkpointing: the model calls no module of class {name}.{hint}")
        chosen = [child for child in children if type(child).__name__ in self.class_names]
        for child in chosen:
            forward = self.wrap(child)
            forward.run = partial(_checkpointed, child, forward.__wrapped__)
        self.facts["recomputed"] = f"the activations of {len(chosen)} x {', '.join(self.class_names)}"


def _checkpointed(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if torch.compiler.is_compiling():  # the compiler sees to buffers itself
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)
    # As positional arguments, since torch looks only there for the devices whose random state it must keep.
    return checkpoint(_Repeatable(module, forward), args, kwargs, use_reentrant=False)


class _Repeatable:
    """Each call after the first finds what the first found, and changes nothing: BatchNorm counts a batch once."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        self.forward, self.has_run = forward, False
        self.streams = random.getstate(), np.random.get_state(legacy=False)
        self.buffers = [
            (child, name, buffer.clone() if buffer.numel() <= LARGEST_KEPT_BUFFER else buffer)
            for child in module.modules()
            for name, buffer in child.named_buffers(recurse=False)
            if not nn.parameter.is_lazy(buffer)
        ]

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.has_run:
            self.has_run = True
            return self.forward(*args, **kwargs)
        with self._as_at_first():
            return self.forward(*args, **kwargs)

    @contextmanager
    def _as_at_first(self) -> Iterator[None]:
        streams = random.getstate(), np.random.get_state(legacy=False)
        buffers = [(child, name, getattr(child, name)) for child, name, _ in self.buffers]
        _set(self.streams, [(child, name, buffer.clone()) for child, name, buffer in self.buffers])
        try:
            yield
        finally:
            _set(streams, buffers)


def _set(streams: tuple[Any, Any], buffers: list[tuple[nn.Module, str, Tensor]]) -> None:
    random.setstate(streams[0])
    np.random.set_state(streams[1])
    for child, name, buffer in buffers:
        setattr(child, name, buffer)
