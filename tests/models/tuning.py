import torch
import toy
from lightning.pytorch.callbacks import LearningRateFinder
from torch.nn.utils import prune


class LateFinder(LearningRateFinder):
    """Saves a checkpoint in the middle of the fit, trains a little, and restores it."""

    def __init__(self):
        super().__init__(num_training_steps=5, max_lr=0.1, update_attr=False)
        self.is_done = False

    def on_fit_start(self, trainer, pl_module):
        pass

    def on_train_epoch_start(self, trainer, pl_module):
        if trainer.current_epoch == 1 and not self.is_done:
            self.is_done = True
            self.lr_find(trainer, pl_module)


class Tuned(toy.Net):
    """Has what Lightning's callbacks look for, and state that a search changes."""

    steps = 0

    @property
    def backbone(self):
        return self.encoder

    def training_step(self, batch):
        self.steps += 1
        return super().training_step(batch) * (1 + 0.01 * self.steps)

    def configure_optimizers(self):
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], self.lr)

    def on_train_end(self):
        toy.reach("train_end")

    def on_train_batch_start(self, *_):
        if self.trainer.callbacks[1:]:  # not in a search
            toy.reach("batch")


class Data(toy.Data):
    batch_size = 4

    def train_dataloader(self):
        return torch.utils.data.DataLoader(toy.Points(40), self.batch_size, shuffle=True)


class Pruned(toy.Net):
    def on_train_epoch_end(self):
        prune.l1_unstructured(self.head, "weight", 0.2)


class Growing(toy.Net):
    def on_train_epoch_end(self):
        self.head.weight = torch.nn.Parameter(self.head.weight.detach().repeat(2, 1))
        self.head.bias = torch.nn.Parameter(self.head.bias.detach().repeat(2))

    def training_step(self, batch):
        return self(batch[0], batch[2]).square().mean()
