"""Keeps the weights that `on_train_end` leaves, which last.ckpt predates."""

import torch
from lightning.pytorch import LightningModule, Trainer

from pl_train.feature import Feature
from pl_train.features import USER_CALLBACKS
from pl_train.features.checkpoint import is_saving
from pl_train.hooks import user_hook
from pl_train.runtime import files


class FinalWeights(Feature):
    """Writes final.ckpt if the user's `on_train_end` changes the weights, as stochastic weight averaging does."""

    before = {USER_CALLBACKS: "it must see the weights before they change them"}
    _before: list[str] | None = None

    def is_enabled(self) -> bool:
        return is_saving(self.context.built["trainer"])

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            files.remove(self.context.start.run_dir.final)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if user_hook(trainer, "on_train_end"):
            self._before = _norms(pl_module)

    def on_training_ended(self, trainer: Trainer) -> None:
        if self._before is not None and self.ranks.any(self._before != _norms(trainer.lightning_module)):
            trainer.save_checkpoint(path := self.context.start.run_dir.final, weights_only=True)
            print(f"The weights changed in on_train_end. They are in {path} (`--ckpt_path final`).")


@torch.no_grad()
def _norms(module: LightningModule) -> list[str]:
    trained = [each for each in module.parameters() if each.requires_grad and not torch.nn.parameter.is_lazy(each)]
    return [repr(float(torch.linalg.vector_norm(each.float(), 1))) for each in trained]
