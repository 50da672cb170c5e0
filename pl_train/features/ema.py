"""`ema`: Keep an exponential moving average of the weights."""

from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from pl_train.errors import ConfigError
from pl_train.feature import Config, Context, Feature, Section
from pl_train.runtime.checkpoint_io import entries


@dataclass
class Settings(Section):
    """Keep an exponential moving average of the weights. Validation uses it, and it is each checkpoint's `state_dict`.

    Args:
        decay: The weight of the old average in each step's update.
    """

    decay: float = 0.999

    is_optional = True

    def __post_init__(self) -> None:
        if not 0 <= self.decay < 1:
            raise ConfigError("ema.decay must be at least 0 and below 1.")

    def validate(self, config: Config, command: str, ranks: int) -> None:
        if command == "fit" and config.settings.zero and config.settings.zero.stage == 3:
            raise ConfigError("ema needs whole weights on each rank, and zero.stage 3 shards them.")


class TrainedWeights(Feature):
    """Resumes from the trained weights, not from their average, even if `ema` has been switched off since."""

    def is_enabled(self) -> bool:
        return True

    def on_checkpoint_read(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        trained = entries(checkpoint).get("trained")
        if trained and trainer.state.fn == "fit":
            state = checkpoint["state_dict"]
            entries(checkpoint)["averages"] = {name: state[name] for name in trained if name in state}
            state.update(trained)


class Ema(Feature):
    """Averages the trainable weights and BatchNorm's statistics, and swaps the average in for validation.

    Lightning's WeightAveraging would copy the whole module, and before `configure_model`.
    """

    before = {"TrainableOnly": "the average must be in `state_dict` before frozen weights are dropped"}
    saves = {"trained": "The trained weights, where `state_dict` holds their average."}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._averages: dict[str, Tensor] = {}
        self._step = 0
        self._is_swapped = False

    def describe(self) -> dict[str, str]:
        return {"ema": f"decay {self.settings.decay}"}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        names, device = _averaged(pl_module, frozen_too=True), trainer.strategy.root_device
        saved = entries(checkpoint).get("averages", {})
        self._averages = {name: each.to(device, copy=True) for name, each in saved.items() if name in names}
        self._step = checkpoint["global_step"]

    @torch.no_grad()
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if trainer.global_step == self._step:
            return
        self._step = trainer.global_step
        current = _averaged(pl_module)
        known = [(each, self._averages[name]) for name, each in current.items() if name in self._averages]
        # The guard restores a skipped step's statistics only after this. `where` leaves them out without a host sync.
        latest = [each if each.requires_grad else each.where(each.isfinite().all(), average) for each, average in known]
        if known:
            get_ema_multi_avg_fn(self.settings.decay)([average for _, average in known], latest, None)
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
            current = _averaged(module, frozen_too=True)
            for name, average in self._averages.items():
                held = current[name].clone()
                current[name].copy_(average)
                average.copy_(held)

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        pl_module = trainer.lightning_module
        if self._is_swapped:
            return {}
        current, state = _averaged(pl_module, frozen_too=True), checkpoint["state_dict"]
        by_tensor = {id(current[name]): average for name, average in self._averages.items()}
        named = [*pl_module.named_parameters(remove_duplicate=False), *pl_module.named_buffers(remove_duplicate=False)]
        averages = {name: by_tensor[id(each)] for name, each in named if id(each) in by_tensor and name in state}
        trained = {name: state[name] for name in averages}
        state.update(averages)
        return {"trained": trained}


def _averaged(module: LightningModule, frozen_too: bool = False) -> dict[str, Tensor]:
    parameters = {name: each for name, each in module.named_parameters() if frozen_too or each.requires_grad}
    statistics = {name: each for name, each in module.named_buffers() if name.endswith(("running_mean", "running_var"))}
    return {**parameters, **statistics}
