"""Modules, data and a callback that use less common parts of Lightning."""

import torch
import toy
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader


class OwnLoaders(toy.Net):
    def train_dataloader(self):
        return DataLoader(toy.Points(40, True), 4, shuffle=True)

    def val_dataloader(self):
        return [DataLoader(toy.Points(size), 4) for size in (5, 9)]

    def validation_step(self, batch, batch_idx, dataloader_idx):
        super().validation_step(batch)


class Longest(toy.Data):
    def train_dataloader(self):
        return CombinedLoader([DataLoader(toy.Points(size, True), 4, shuffle=True) for size in (40, 12)], "max_size")


class SkipsNone(toy.Net):
    def training_step(self, batch):
        loss = super().training_step([each for each in batch if each is not None])
        return None if self.global_step % 7 == 6 else loss


class Fetching(toy.Net):
    def training_step(self, dataloader_iter):
        toy.reach("step")
        return self.loss(next(dataloader_iter)[0])[0]


class Closure(toy.Net):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=1)


class HeadFirst(toy.Net):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam([each for each in self.parameters() if each.requires_grad], 0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]


class Thaw(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.blocks)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.blocks, optimizer)
