"""`ema`: Keep an exponential moving average of the weights."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelPruning
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from pl_train.compat.callbacks import AVERAGERS, to_be_pruned
from pl_train.errors import ConfigError, abbreviate
from pl_train.feature import SHAPES_MODEL, Config, Context, Feature, Section, Start
from pl_train.features.guard import Guard
from pl_train.hooks import LEAVE_WEIGHTS_ALONE, user_callbacks, user_hook
from pl_train.runtime.checkpoint_io import entries, peek, unaveraged
from pl_train.runtime.tensors import fingerprint, tensors_of

VALIDATION_HOOKS = ("on_validation_start", "on_validation_epoch_start", "on_validation_epoch_end", "on_validation_end")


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

    def check_start(self, config: Config, command: str, start: Start) -> None:
        if command != "fit" and config.asks_for("ema"):
            saved = entries(peek(start.ckpt_path, config.settings.trusted)) if start.ckpt_path else {}
            if not saved.get("trained") and not saved.get("config", {}).get("ema"):
                raise ConfigError(f"ema: there is no average to use in {start.source}. It is kept during `fit`.")


class TrainedWeights(Feature):
    """Resumes from the trained weights, not from their average. An evaluation with `--ema false` uses them too."""

    commands = SHAPES_MODEL

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._renamed: dict[str, Tensor] = {}  # by the module's `on_save_checkpoint`

    def is_enabled(self) -> bool:
        return True

    def on_checkpoint_read(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        context, saved, state = self.context, entries(checkpoint), checkpoint.get("state_dict", {})
        is_resume = context.command == "fit" and trainer.state.fn == "fit"
        if (trained := unaveraged(checkpoint)) and (is_resume or context.config.turns_off("ema")):
            self._renamed = {name: each for name, each in trained.items() if name not in state}
            saved["averages"] = {name: state[name] for name in trained if name in state} | saved.get("averages", {})
            state.update({name: each for name, each in trained.items() if name in state})
        elif not saved and context.command != "fit" and context.config.turns_off("ema"):
            print("`ema: false` changes nothing here: this file has one set of weights, which may be an average.")

    @torch.no_grad()
    def on_weights_loaded(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        """The module has loaded the average of those that it keeps under other names."""
        renamed, self._renamed = self._renamed, {}
        live = tensors_of(trainer.lightning_module) if renamed else {}
        live = {name: each for name, each in live.items() if name in renamed}
        for name, each in live.items():
            entries(checkpoint)["averages"].setdefault(name, each.clone())
        for name, each in live.items():
            each.copy_(renamed[name])


class FinalAverage(Feature):
    """Leaves the average in the module when training ends, before any `on_train_end` of the user's."""

    before = {"FinalWeights": "last.ckpt has the average too, so this is no change"}

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.find(Ema).swap(pl_module, True)


class Ema(Feature):
    """Averages the trainable weights and BatchNorm's statistics, and swaps the average in for validation.

    Lightning's WeightAveraging would copy the whole module, and before `configure_model`.
    """

    before = {"TrainableOnly": "the average must be in `state_dict` before frozen weights are dropped"}
    requires = ("guard",)
    saves = {
        "trained": "The trained weights, where `state_dict` holds their average.",
        "averages": "The average in 32 bits, where `state_dict` holds it in 16.",
    }

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._averages: dict[str, Tensor] = {}
        self._held: dict[str, Tensor] | None = None  # the trained weights, while the average is swapped in
        self._lent: dict[str, int] | None = None  # during a validation, its fingerprints if a hook may edit it
        self._step, self._has_warned = 0, False

    def describe(self) -> dict[str, str]:
        return {"ema": f"decay {self.settings.decay}"}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        prunings = user_callbacks(trainer, ModelPruning)
        if any(weight.requires_grad for each in prunings for weight in to_be_pruned(each)):
            raise ConfigError("ema cannot average the weights that ModelPruning renames and resets. Use one of them.")
        for each in user_callbacks(trainer, AVERAGERS):
            print(f"Warning: ema and {type(each).__name__} both average the weights, so results mix them. Use one.")

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        saved = entries(checkpoint).get("averages", {})
        names, device = _averaged(pl_module, also=saved), trainer.strategy.root_device
        self._averages = {name: _widened(each).to(device, copy=True) for name, each in saved.items() if name in names}
        self._step = checkpoint["global_step"]

    @torch.no_grad()
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if trainer.global_step == self._step:
            return
        self._step = trainer.global_step
        if self.find(Guard).changes_nothing(trainer):
            return
        current = _averaged(pl_module, also=self._averages)
        self._refuse_replaced(self._averages | current)
        known = [
            (_widened(each), current[name].requires_grad, self._averages[name])
            for name, each in current.items()
            if name in self._averages
        ]
        # The guard restores a skipped step's statistics only after this. `where` leaves them out without a host sync.
        latest = [
            each if is_trained else each.where(each.isfinite().all(), average) for each, is_trained, average in known
        ]
        if known:
            get_ema_multi_avg_fn(self.settings.decay)([average for *_, average in known], latest, None)
        self._averages |= {
            name: _widened(each).detach().clone() for name, each in current.items() if name not in self._averages
        }

    def _refuse_replaced(self, current: dict[str, Tensor]) -> None:
        lost = [
            name for name, each in self._averages.items() if name not in current or current[name].shape != each.shape
        ]
        if lost:
            raise ConfigError(f"ema cannot go on, as training has renamed, removed or reshaped {abbreviate(lost)}.")

    @contextmanager
    def evaluating(self, trainer: Trainer) -> Iterator[None]:
        """Begins before the user's hooks, so that a swap of their own lies inside ours."""
        if self._held is None:
            self.swap(module := trainer.lightning_module, True)
            may_edit = user_hook(trainer, *VALIDATION_HOOKS, ignoring=LEAVE_WEIGHTS_ALONE) and not self._has_warned
            self._lent = {name: fingerprint(each) for name, each in self._weights(module) if may_edit}
        yield
        self._take_back(trainer.lightning_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not is_overridden("on_validation_start", pl_module, LightningModule):  # else its own hook may undo a swap
            self._take_back(pl_module)

    def _weights(self, module: LightningModule) -> Iterator[tuple[str, Tensor]]:
        return ((name, each) for name, each in module.named_parameters() if name in self._averages)

    def _take_back(self, module: LightningModule) -> None:
        if (lent := self._lent) is None:
            return
        if edited := [name for name, each in self._weights(module) if name in lent and fingerprint(each) != lent[name]]:
            self._has_warned = True
            print(
                f"Warning: validation has changed ema's average of {abbreviate(edited)}, and not the trained weights."
            )
        self._lent = None
        self.swap(module, False)

    @torch.no_grad()
    def swap(self, module: LightningModule, to_average: bool) -> None:
        if to_average == (self._held is not None):
            return
        current = _averaged(module, also=self._averages)
        self._refuse_replaced(current)
        if self._held is None:
            # An average of the same type can hold the trained weights meanwhile, which saves a copy of the model.
            self._held = {}
            for name, average in self._averages.items():
                held = current[name].clone()
                current[name].copy_(average)
                self._held[name] = average.copy_(held) if average.dtype == held.dtype else held
        else:
            for name, held in self._held.items():
                swapped_in = current[name].clone()
                current[name].copy_(held)
                if held is self._averages[name]:
                    held.copy_(swapped_in)
            self._held = None

    def on_save_weights(self, trainer: Trainer, state_dict: dict[str, Any]) -> None:
        self.save(trainer, {"state_dict": state_dict})  # without the trained weights, which only a resume needs

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        module, state = trainer.lightning_module, checkpoint["state_dict"]
        first_names = {id(each): name for name, each in _averaged(module, also=self._averages).items()}
        names = {name: first_names.get(id(each), "") for name, each in tensors_of(module).items() if name in state}
        names = {name: first for name, first in names.items() if first in self._averages}
        wide = {name: self._averages[first] for name, first in names.items()}
        wide = {name: each for name, each in wide.items() if each.dtype != state[name].dtype}
        if self._held is None:
            trained = {name: state[name] for name in names}
            state.update({name: self._averages[first].to(state[name].dtype) for name, first in names.items()})
        else:
            trained = {name: self._held[first] for name, first in names.items()}
        return {"trained": trained} | ({"averages": wide} if wide else {})


def _widened(tensor: Tensor) -> Tensor:
    """In 16 bits, a step's small share would be rounded away."""
    return tensor.float() if tensor.element_size() < 4 else tensor


def _averaged(module: LightningModule, also: Container[str]) -> dict[str, Tensor]:
    """The trainable weights and the statistics, and `also` these weights, which may have been frozen since."""
    parameters = {name: each for name, each in module.named_parameters() if each.requires_grad or name in also}
    statistics = {name: each for name, each in module.named_buffers() if name.endswith(("running_mean", "running_var"))}
    return {**parameters, **statistics}
