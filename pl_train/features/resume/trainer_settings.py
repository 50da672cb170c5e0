"""Restores the Trainer's settings that the user's code changes during training."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer

from pl_train.feature import Context, Feature

NAMES = ("accumulate_grad_batches", "gradient_clip_val", "check_val_every_n_epoch")


class TrainerSettings(Feature):
    """Restores the accumulation, the clipping and the validation interval, if they start as they did before."""

    before = {"Resume": "it compares the accumulation with the checkpoint's"}
    saves = {"trainer": "The Trainer's settings that training has changed, each with its first and its latest value."}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._first: dict[str, Any] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._first = _read(trainer)

    def on_resume(self, trainer: Trainer) -> None:
        for name, (first, latest) in self.context.saved.get("trainer", {}).items():
            if name in NAMES and self._first[name] == first:
                setattr(trainer, name, latest)

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        now = _read(trainer)
        changed = {name: (first, now[name]) for name, first in self._first.items() if now[name] != first}
        return {"trainer": changed} if changed else {}


def _read(trainer: Trainer) -> dict[str, Any]:
    values = {name: getattr(trainer, name) for name in NAMES}
    return {name: each.item() if hasattr(each, "item") else each for name, each in values.items()}
