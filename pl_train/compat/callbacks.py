"""What Lightning's callbacks set up as they go, and leave out of their `state_dict`."""

from copy import deepcopy
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelPruning, StochasticWeightAveraging, WeightAveraging
from torch import Tensor

from pl_train.compat.loop_state import at_epoch, load_checkpoint_again

AVERAGERS = (StochasticWeightAveraging, WeightAveraging)


def catch_up(trainer: Trainer, swa: StochasticWeightAveraging, has_ended_epoch: bool) -> None:
    """Repeat the hooks that a resume would miss, as it starts after the epochs in which they run."""
    if swa._scheduler_state is None or swa._initialized:
        return
    module, epoch = trainer.lightning_module, trainer.current_epoch
    with at_epoch(trainer, swa._latest_update_epoch):  # which makes the scheduler, and averages nothing again
        swa.on_train_epoch_start(trainer, module)
    if has_ended_epoch and epoch == swa.swa_end + 2:  # the extra epoch for BatchNorm, which `on_train_end` winds up
        with at_epoch(trainer, epoch - 1):
            swa.on_train_epoch_start(trainer, module)
            swa.on_train_epoch_end(trainer)
    load_checkpoint_again(trainer)


def is_near_extra_epoch(trainer: Trainer, swa: StochasticWeightAveraging) -> bool:
    has_one = getattr(swa, "_model_contains_batch_norm", False) and trainer.max_epochs != -1
    return bool(has_one) and swa.swa_end <= trainer.current_epoch <= swa.swa_end + 1


def copy_anew(callback: StochasticWeightAveraging | WeightAveraging, module: LightningModule) -> tuple[Any, Any]:
    """Replace the copy that it has taken in `setup`. Return the owner of `update_parameters`, and the new copy."""
    is_swa = isinstance(callback, StochasticWeightAveraging)
    owner, name = (callback, "_average_model") if is_swa else (callback._average_model, "module")
    device = getattr(owner, name).device
    setattr(owner, name, None)  # so that there are never two
    setattr(owner, name, copy := deepcopy(module).to(device))
    return owner, copy


def to_be_pruned(pruning: ModelPruning) -> list[Tensor]:
    """The parameters that it has chosen in `setup`, unless it is switched off."""
    return [getattr(layer, name) for layer, name in pruning._parameters_to_prune or () if pruning._apply_pruning]


def first_weights(pruning: ModelPruning) -> dict[tuple[int, str], Tensor]:
    """The copies to which the lottery ticket hypothesis resets each parameter, by its layer's id and its name."""
    layers = pruning._original_layers or {}
    return {(key, name): getattr(layer["data"], name) for key, layer in layers.items() for _, name in layer["names"]}
