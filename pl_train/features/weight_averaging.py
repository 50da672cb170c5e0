"""Keeps Lightning's weight averaging callbacks right where our keys change the model."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from pl_train.compat.callbacks import AVERAGERS, copy_anew
from pl_train.compat.patching import replaced
from pl_train.compat.quantized import Quantized, quantized_layers
from pl_train.feature import Feature
from pl_train.hooks import user_callbacks


class AveragedCopies(Feature):
    """Renews the copy of the module that each averaging callback took before `weights` and `bitsandbytes` applied."""

    before = {"ActivationCheckpointing": "a copy's wrapped `forward` would run the original"}

    def on_model_ready(self, trainer: Trainer) -> None:
        module, settings = trainer.lightning_module, self.context.config.settings
        is_changed = settings.weights or (settings.bitsandbytes and settings.bitsandbytes.changes_model)
        for callback in user_callbacks(trainer, AVERAGERS):
            if is_changed or quantized_layers(module):  # a model object may come so from an earlier command
                updater, copy = copy_anew(callback, module)
                pairs = list(zip(quantized_layers(module), quantized_layers(copy), strict=True))
                update = partial(_update, updater.update_parameters, pairs)
                self.context.cleanup.enter_context(replaced(updater, "update_parameters", update))


def _update(update: Callable[..., None], pairs: list[tuple[Quantized, Quantized]], *args: Any, **kwargs: Any) -> None:
    """Average all but the quantized weights, whose bits are no numbers. Being frozen, each is its own average."""
    with ExitStack() as stack:
        for layer, copy in pairs:
            for source, target in zip(layer.stored, copy.stored, strict=True):
                target.copy_(source)  # a checkpoint may have brought others
            stack.enter_context(layer.weight_hidden())
            stack.enter_context(copy.weight_hidden())
        update(*args, **kwargs)
