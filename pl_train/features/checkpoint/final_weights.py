"""Keeps the weights that `on_train_end` leaves, which last.ckpt predates."""

from lightning.pytorch import LightningModule, Trainer

from pl_train.feature import Feature
from pl_train.features import USER_CALLBACKS
from pl_train.features.checkpoint import is_saving
from pl_train.hooks import user_hook
from pl_train.runtime import files
from pl_train.runtime.tensors import fingerprints


class FinalWeights(Feature):
    """Writes final.ckpt if the user's `on_train_end` changes the weights, as stochastic weight averaging does."""

    before = {USER_CALLBACKS: "it must see the weights before they change them"}
    _before: dict[str, int] | None = None

    def is_enabled(self) -> bool:
        return is_saving(self.context.built["trainer"])

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            files.remove(self.context.start.run_dir.final)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if user_hook(trainer, "on_train_end"):
            self._before = fingerprints(pl_module)

    def on_training_ended(self, trainer: Trainer) -> None:
        if self._before is not None and self.ranks.any(self._before != fingerprints(trainer.lightning_module)):
            trainer.save_checkpoint(path := self.context.start.run_dir.final, weights_only=True)
            print(f"The weights changed in on_train_end. They are in {path} (`--ckpt_path final`).")
