"""Makes those of Lightning's callbacks resume exactly whose own `state_dict` is not enough."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder, SpikeDetection, StochasticWeightAveraging

from pl_train.compat.callbacks import catch_up, is_near_extra_epoch
from pl_train.compat.patching import replaced
from pl_train.feature import Feature
from pl_train.features.resume import Resume
from pl_train.features.resume.attributes import Attributes
from pl_train.hooks import user_callbacks

SEARCHES = {LearningRateFinder: "lr_find", BatchSizeFinder: "scale_batch_size"}


class Finders(Feature):
    """Keeps a resume from searching again. What the search has set is restored like any other attribute."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        for callback in user_callbacks(trainer) if stage == "fit" else ():
            for name in (name for kind, name in SEARCHES.items() if isinstance(callback, kind)):
                search = partial(self._search, getattr(callback, name))
                self.context.cleanup.enter_context(replaced(callback, name, search))

    def _search(self, search: Callable[..., None], trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if not self.find(Resume).is_waiting:
            self.find(Attributes).begin_watching(trainer)  # Lightning runs its finders before all other callbacks
            search(trainer, *args, **kwargs)


class Spikes(Feature):
    """Skips `SpikeDetection.load_state_dict`, which fails. Its state is restored like any other attribute."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        for callback in user_callbacks(trainer):
            if type(callback).load_state_dict is SpikeDetection.load_state_dict:
                self.context.cleanup.enter_context(replaced(callback, "load_state_dict", lambda state: None))


class Averaging(Feature):
    """Resumes `StochasticWeightAveraging` after its last update too."""

    saves = {"stale_gradients": "Those of the last step, with which the extra epoch for BatchNorm takes one more."}

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        averagers = user_callbacks(trainer, StochasticWeightAveraging)
        if "optimizer_states" not in checkpoint or not any(is_near_extra_epoch(trainer, each) for each in averagers):
            return {}
        parameters = trainer.lightning_module.named_parameters()
        return {"stale_gradients": {name: each.grad for name, each in parameters if each.grad is not None}}

    def on_resume(self, trainer: Trainer) -> None:
        module = trainer.lightning_module
        for name, gradient in self.context.saved.get("stale_gradients", {}).items():
            module.get_parameter(name).grad = gradient.to(module.device, copy=True)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for callback in user_callbacks(trainer, StochasticWeightAveraging) if self.find(Resume).is_waiting else ():
            catch_up(trainer, callback, has_ended_epoch=self.context.saved["position"] == "epoch")
