"""Keeps the weights that `on_train_end` leaves, as stochastic weight averaging does. last.ckpt is from before it."""

import torch
from lightning.pytorch import LightningModule, Trainer

from pl_train.checkpoint import storage
from pl_train.distributed.team import Team
from pl_train.internals.hooks import Hooks, users_hook
from pl_train.rundir import RunDir


class FinalWeights(Hooks):
    """It must come before the user's callbacks."""

    def __init__(self, run_dir: RunDir, team: Team) -> None:
        self.run_dir, self.team = run_dir, team
        self._before: list[str] | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            storage.remove(self.run_dir.final)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if users_hook(trainer, "on_train_end"):
            self._before = _norms(pl_module)

    def on_training_ended(self, trainer: Trainer) -> None:
        if self._before is not None and self.team.largest(self._before != _norms(trainer.lightning_module))[0]:
            trainer.save_checkpoint(self.run_dir.final, weights_only=True)
            print(f"The weights changed in on_train_end. They are in {self.run_dir.final} (`--ckpt_path final`).")


@torch.no_grad()
def _norms(module: LightningModule) -> list[str]:
    trained = [each for each in module.parameters() if each.requires_grad and not torch.nn.parameter.is_lazy(each)]
    return [repr(float(torch.linalg.vector_norm(each.float(), 1))) for each in trained]
