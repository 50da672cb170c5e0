"""8-bit Adam and swapped embeddings on an unmodified module."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.optim import Optimizer

from pl_train.errors import ConfigError
from pl_train.internals.hooks import Hooks

NOT_IN_8BIT = ("amsgrad", "maximize", "differentiable")


@dataclass
class EightBitSettings:
    """bitsandbytes. A part that is left unset is on wherever it applies; one that is set and cannot apply is an error.

    Args:
        optimizer: Turn Adam and AdamW into their 8-bit twins.
        embedding: Keep the optimizer state of embedding tables in 32 bits. `stable` also adds a LayerNorm to each,
            which is for training from scratch only.
        linear: Hold frozen linear layers in int8.
    """

    optimizer: bool | None = None
    embedding: bool | Literal["stable"] | None = None
    linear: bool = False


def bnb_parts() -> ModuleType:
    """The part of this feature that imports bitsandbytes."""
    # On some CPUs bitsandbytes asks the Hugging Face hub for a 4-bit kernel, which we never use, if `kernels` imports.
    hidden = "kernels" not in sys.modules
    if hidden:
        sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        return import_module("pl_train.optim.bnb")
    except ImportError as error:
        raise ConfigError(f"bitsandbytes cannot be imported ({error}). Install it: pip install bitsandbytes") from None
    finally:
        if hidden:
            del sys.modules["kernels"]


class EightBit(Hooks):
    def __init__(self, settings: EightBitSettings, is_training: bool, facts: dict[str, str]) -> None:
        self.settings, self.is_training, self.facts = settings, is_training, facts
        self.embeddings = _Embeddings(self)
        self._loaded: set[int] = set()  # the tables into which a state dict was loaded
        self._tables: list[nn.Embedding] = []
        self._done: list[str] = []
        self._saved_bytes = 0
        if is_training or settings.linear or settings.embedding == "stable":
            bnb_parts()

    @contextmanager
    def watching_loads(self) -> Iterator[None]:
        """Held while the model is built, to notice embeddings that are given pretrained weights."""
        handles = []

        def watch(parent: nn.Module, name: str, child: nn.Module) -> None:
            if isinstance(child, nn.Embedding):
                handles.append(child.register_load_state_dict_post_hook(lambda table, _: self._loaded.add(id(table))))

        if self.settings.embedding == "stable":
            handles.append(nn.modules.module.register_module_module_registration_hook(watch))
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()

    def swap_embeddings(self, module: LightningModule) -> None:
        """Changing each table's class in place keeps its parameter, ties, hooks and every reference to it."""
        choice = self.settings.embedding
        if choice is False or not (self.is_training or choice == "stable"):
            return
        self._tables = [each for each in module.modules() if isinstance(each, nn.Embedding)]
        if choice and not self._tables:
            raise ConfigError(f"bitsandbytes.embedding: {type(module).__name__} has no nn.Embedding to swap.")
        if choice == "stable":
            self._refuse_stable(module)
        for table in self._tables:
            bnb_parts().swap_embedding(table, stable=choice == "stable")
        if self._tables:
            kind = "stable embedding" if choice == "stable" else "embedding"
            self._done.append(f"{len(self._tables)} {kind}{'s' * (len(self._tables) > 1)} with 32-bit state")

    def _refuse_stable(self, module: LightningModule) -> None:
        is_hub_model = any(getattr(each, "name_or_path", None) for each in module.modules())
        is_loaded = any(id(table) in self._loaded or not table.weight.requires_grad for table in self._tables)
        if is_hub_model or is_loaded:
            raise ConfigError(
                "bitsandbytes.embedding: stable adds a new LayerNorm after each table, which damages pretrained "
                "weights.\nIt is for training from scratch. Use `embedding: true` here."
            )
        for table in self._tables:
            if type(table) is not nn.Embedding and not type(table).__module__.startswith("bitsandbytes."):
                raise ConfigError(
                    f"bitsandbytes.embedding: stable would replace the code of {type(table).__name__}. "
                    "Use `embedding: true`, which keeps it."
                )

    def on_model_ready(self, trainer: Trainer) -> None:
        module = trainer.lightning_module
        if self.settings.linear:
            layers = _frozen_linears(module)
            if not layers:
                raise ConfigError("bitsandbytes.linear: there is no frozen nn.Linear. Freeze some with params.freeze.")
            self._saved_bytes += sum(layer.weight.numel() * (layer.weight.element_size() - 1) for layer in layers)
            for layer in layers:
                bnb_parts().hold_in_int8(layer)
            self._done.append(f"{len(layers)} frozen linear layer{'s' * (len(layers) > 1)} in int8")
        self._report()

    def edit_optimizers(self, module: LightningModule, optimizers: list[Optimizer], schedulers: list[Any]) -> None:
        tables = [table.weight for table in self._tables]
        swaps, obstacles = [], []
        for optimizer in optimizers:
            name = type(optimizer).__name__
            if type(optimizer).__module__.startswith("bitsandbytes."):
                bnb_parts().keep_in_32_bits(optimizer, tables)
                swaps.append(f"{name} as given")
            elif self.settings.optimizer is False:
                continue
            elif obstacle := _obstacle(optimizer):
                obstacles.append(obstacle)
            else:
                self._saved_bytes += bnb_parts().swap_optimizer(optimizer, tables)
                swaps.append(f"{name} -> {type(optimizer).__name__}")
        has_other_effect = self.settings.linear or self.settings.embedding == "stable"
        if not swaps and (self.settings.optimizer or (obstacles and not has_other_effect)):
            raise ConfigError(f"bitsandbytes: {obstacles[0]}. Only Adam and AdamW have 8-bit twins here.")
        self._done = [*swaps, *self._done, *(f"left alone: {obstacle}" for obstacle in obstacles)]
        if not self._done:
            raise ConfigError("bitsandbytes: none of its parts applies to this model. Set it to false.")
        self._report()

    def _report(self) -> None:
        if self._done:
            self.facts["8-bit"] = f"{', '.join(self._done)}; saves {self._saved_bytes / 1e6:,.2f} MB"


class _Embeddings(Hooks):
    """A callback of its own, as the tables are swapped before `weights` are loaded, and linear layers after."""

    def __init__(self, owner: EightBit) -> None:
        self.owner = owner

    def on_model_ready(self, trainer: Trainer) -> None:
        self.owner.swap_embeddings(trainer.lightning_module)


def _obstacle(optimizer: Optimizer) -> str | None:
    name = type(optimizer).__name__
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        return f"the optimizer is {name}"
    used = [option for option in NOT_IN_8BIT if any(group.get(option) for group in optimizer.param_groups)]
    return f"{name} uses {used[0]}, which its 8-bit twin lacks" if used else None


def _frozen_linears(module: LightningModule) -> list[nn.Linear]:
    """Those whose weight nothing else shares. Subclasses are left alone, as their owners may read the weight."""
    owners: dict[int, int] = {}
    for child in module.modules():
        for parameter in child.parameters(recurse=False):
            owners[id(parameter)] = owners.get(id(parameter), 0) + 1
    return [
        layer
        for layer in module.modules()
        if isinstance(layer, nn.Linear)
        and (type(layer) is nn.Linear or type(layer).__name__ == "Int8Linear")
        and not layer.weight.requires_grad
        and owners[id(layer.weight)] == 1
    ]
