"""Validates with rank 0's buffers, which are the ones that a checkpoint holds."""

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from pl_train.compat.ddp import shared_buffers
from pl_train.feature import Context, Feature
from pl_train.features import USER_CALLBACKS
from pl_train.runtime.tensors import fingerprint, tensors_of


class SharedBuffers(Feature):
    """Lends rank 0's buffers to the others for a validation, where DDP does not send them, as in manual optimization.

    Each rank gets its own back, so that training goes on as in stock Lightning.
    """

    before = {USER_CALLBACKS: "it must give the buffers back before they swap theirs", "Ema": "likewise"}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._own: dict[str, tuple[Tensor, int]] = {}  # each with the fingerprint of what has replaced it

    def is_enabled(self) -> bool:
        return self.ranks.size > 1

    @torch.no_grad()
    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        ddp = trainer.strategy.model
        if not isinstance(ddp, DistributedDataParallel) or ddp.will_sync_module_buffers():
            return
        saved = shared_buffers(ddp)
        buffers = {name: each for name, each in tensors_of(pl_module).items() if name in saved}
        if not (names := self.ranks.differing({name: fingerprint(each) for name, each in buffers.items()})):
            return
        shared = self.ranks.broadcast({name: buffers[name].to("cpu", copy=True) for name in names if name in buffers})
        for name, value in shared.items():
            if self.ranks.rank and name in buffers and buffers[name].shape == value.shape:
                self._own[name] = buffers[name].clone(), fingerprint(value)
                buffers[name].copy_(value)

    @torch.no_grad()
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        live = tensors_of(pl_module) if self._own else {}
        while self._own:
            name, (own, lent) = self._own.popitem()
            if name in live and fingerprint(live[name]) == lent:  # else the validation has set it anew
                live[name].copy_(own)
