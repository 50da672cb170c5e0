"""Modules for the tests of ZeRO."""

import torch
import toy
from torch import nn


class Net(toy.Net):
    """Has tied, frozen and scalar parameters, BatchNorm, two groups and a schedule. No size divides by 2 or 3."""

    def __init__(self, adam: bool = False, bad_steps: list[int] | None = None):
        super().__init__(width=67, norm=True, bad_steps=bad_steps)
        self.blocks[1][0].weight = self.blocks[0][0].weight
        self.encoder[0].requires_grad_(False)
        self.temperature = nn.Parameter(torch.tensor(0.5))
        self.adam = adam

    def forward(self, features, index):
        return super().forward(features, index) * self.temperature

    def configure_optimizers(self):
        groups = [
            {"params": [each for each in self.parameters() if each.ndim > 1], "weight_decay": 0.01},
            {"params": [each for each in self.parameters() if each.ndim < 2], "lr": 0.01},
        ]
        optimizer = torch.optim.AdamW(groups, 0.002, eps=1e-4) if self.adam else torch.optim.SGD(groups, 0.1, 0.9)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Restarting(Net):
    def on_train_epoch_start(self):
        """Makes a resume load the checkpoint once more, into the running engine."""
        self.temperature.data.mul_(0.9)


class Clamping(Net):
    def on_train_batch_end(self, *_):
        self.head.weight.data.clamp_(-0.05, 0.05)


class Unfreezing(Net):
    def on_train_epoch_start(self):
        self.encoder[0].requires_grad_(self.current_epoch > 0)


class Unused(Net):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(3, 3)


class Clipping(Net):
    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        nn.utils.clip_grad_norm_(self.parameters(), 1.0)
