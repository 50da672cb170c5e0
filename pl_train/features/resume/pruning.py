"""Resumes a module that `torch.nn.utils.prune` has pruned during training, as `ModelPruning` does."""

from collections.abc import Container, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelPruning
from torch import Tensor, nn
from torch.nn.utils import prune

from pl_train.compat.callbacks import first_weights
from pl_train.feature import Feature
from pl_train.hooks import user_callbacks
from pl_train.runtime.checkpoint_io import entries

ORIGINAL, MASK = "_orig", "_mask"


class Pruning(Feature):
    """Loads the weights in the form that the module has, and puts the masks back once the optimizer is built.

    Pruning moves a parameter to the end of its layer's, and an optimizer's state is saved by position.
    """

    before = {"Resume": "it finds parameters by the names that they have once pruned"}
    saves = {
        "pruned": "The `_mask` and the `_orig` of each pruned parameter.",
        "aliased": "Those whose memory `ModelPruning`'s copy of their first values has come to share.",
        "lottery": "`ModelPruning`'s copy of the first values, where those came from `weights`.",
    }

    @property
    def _is_renewed(self) -> bool:
        return bool(self.context.saved.get("lottery") or self.context.config.settings.weights)

    @torch.no_grad()
    def on_model_ready(self, trainer: Trainer) -> None:
        """Renew the lottery ticket's first values, which were copied before `weights` loaded."""
        saved = self.context.saved.get("lottery", {})
        for name, layer, parameter, copy in _copies(trainer) if self._is_renewed else ():
            copy.copy_(saved.get(name, getattr(layer, parameter)))

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        pruned = _pruned(trainer.lightning_module)
        aliased = [name for name, weight, copy in _with_copies(trainer, pruned) if weight.data_ptr() == copy.data_ptr()]
        first = {name: copy.detach() for name, *_, copy in _copies(trainer)} if self._is_renewed else {}
        return ({"pruned": pruned, "aliased": aliased} if pruned else {}) | ({"lottery": first} if first else {})

    def on_checkpoint_read(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        state, is_pruned = checkpoint.get("state_dict", {}), _pruned(trainer.lightning_module)
        for name, saved in entries(checkpoint).get("pruned", {}).items():
            original, mask = (state.pop(name + suffix, saved[suffix]) for suffix in (ORIGINAL, MASK))
            state.pop(name, None)  # their product, which `make_pruning_permanent` saves in their place
            state |= {name + ORIGINAL: original, name + MASK: mask} if name in is_pruned else {name: original}

        to_prune = {name + ORIGINAL: name for name in entries(checkpoint).get("pruned", {}) if name not in is_pruned}
        for saved in checkpoint.get("callbacks", {}).values() if to_prune else ():
            # BaseFinetuning rebuilds the optimizer's groups from their parameters' names.
            for groups in saved.get("internal_optimizer_metadata", {}).values() if isinstance(saved, dict) else ():
                for group in groups:
                    group["params"] = [to_prune.get(name, name) for name in group["params"]]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_pruned = _pruned(pl_module)
        for name, saved in self.context.saved.get("pruned", {}).items():
            if name not in is_pruned:
                layer, _, parameter = name.rpartition(".")
                prune.custom_from_mask(pl_module.get_submodule(layer), parameter, saved[MASK].to(pl_module.device))
        # On a CPU the first reset makes the copy an alias, so that later ones change nothing.
        for _, weight, copy in _with_copies(trainer, self.context.saved.get("aliased", ())):
            copy.data = weight.data


def _copies(trainer: Trainer) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    """Each parameter that the lottery ticket resets: its full name, its layer, its name there, and its first value."""
    for callback in user_callbacks(trainer, ModelPruning):
        layers = {id(layer): (path, layer) for path, layer in trainer.lightning_module.named_modules()}
        for (key, parameter), copy in first_weights(callback).items():
            if key in layers:
                path, layer = layers[key]
                yield f"{path}.{parameter}".lstrip("."), layer, parameter, copy


def _with_copies(trainer: Trainer, names: Container[str]) -> Iterator[tuple[str, Tensor, Tensor]]:
    for name, layer, parameter, copy in _copies(trainer):
        if name in names:
            yield name, getattr(layer, parameter + ORIGINAL), copy


def _pruned(module: nn.Module) -> dict[str, dict[str, Tensor]]:
    if not prune.is_pruned(module):
        return {}
    parameters = dict(module.named_parameters(remove_duplicate=False))
    masks = {name.removesuffix(MASK): each for name, each in module.named_buffers(remove_duplicate=False)}
    return {
        name: {ORIGINAL: parameters[name + ORIGINAL].detach(), MASK: mask}
        for name, mask in masks.items()
        if name + ORIGINAL in parameters
    }
