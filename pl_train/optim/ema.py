"""An exponential moving average of the weights."""

from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from pl_train.checkpoint.storage import KEY, ours
from pl_train.errors import ConfigError
from pl_train.internals.hooks import Hooks


@dataclass
class EmaSettings:
    """A moving average of the weights. Validation uses it, and it is the `state_dict` of each checkpoint.

    Args:
        decay: The share of the average that each step keeps.
    """

    decay: float = 0.999

    def __post_init__(self) -> None:
        if not 0 <= self.decay < 1:
            raise ConfigError("ema.decay must be at least 0 and below 1.")


class TrainedWeights(Hooks):
    """Training goes on from the weights themselves, also when the average has been switched off since."""

    def on_checkpoint_read(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        trained = ours(checkpoint).get("trained")
        if trained and trainer.state.fn == "fit":
            state = checkpoint["state_dict"]
            checkpoint[KEY]["averages"] = {name: state[name] for name in trained if name in state}
            state.update(trained)


class Ema(Hooks):
    """Lightning's WeightAveraging copies the whole module before `configure_model`. This copies only what trains."""

    def __init__(self, settings: EmaSettings) -> None:
        self.decay = settings.decay
        self._averages: dict[str, Tensor] = {}
        self._step = 0
        self._is_swapped = False

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        names = _changing(pl_module, frozen_too=True)
        saved = ours(checkpoint).get("averages", {})
        self._averages = {
            name: each.to(trainer.strategy.root_device, copy=True) for name, each in saved.items() if name in names
        }
        self._step = checkpoint["global_step"]

    @torch.no_grad()
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if trainer.global_step == self._step:
            return
        self._step = trainer.global_step
        current = _changing(pl_module)
        known = [(each, self._averages[name]) for name, each in current.items() if name in self._averages]
        # A skipped step's statistics are put right only after this. The device chooses, so the host need not wait.
        latest = [each if each.requires_grad else each.where(each.isfinite().all(), average) for each, average in known]
        if known:
            get_ema_multi_avg_fn(self.decay)([average for _, average in known], latest, None)
        self._averages |= {name: each.detach().clone() for name, each in current.items() if name not in self._averages}

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._swap(pl_module, True)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._swap(pl_module, False)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._swap(pl_module, True)

    @torch.no_grad()
    def _swap(self, module: LightningModule, to_average: bool) -> None:
        if to_average != self._is_swapped:
            self._is_swapped = to_average
            current = _changing(module, frozen_too=True)
            for name, average in self._averages.items():
                held = current[name].clone()
                current[name].copy_(average)
                average.copy_(held)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._is_swapped:
            return
        current, state = _changing(pl_module, frozen_too=True), checkpoint["state_dict"]
        by_tensor = {id(current[name]): average for name, average in self._averages.items()}
        named = [*pl_module.named_parameters(remove_duplicate=False), *pl_module.named_buffers(remove_duplicate=False)]
        averages = {name: by_tensor[id(each)] for name, each in named if id(each) in by_tensor and name in state}
        checkpoint.setdefault(KEY, {})["trained"] = {name: state[name] for name in averages}
        state.update(averages)


def _changing(module: LightningModule, frozen_too: bool = False) -> dict[str, Tensor]:
    parameters = {name: each for name, each in module.named_parameters() if frozen_too or each.requires_grad}
    statistics = {name: each for name, each in module.named_buffers() if name.endswith(("running_mean", "running_var"))}
    return {**parameters, **statistics}
