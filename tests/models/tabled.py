"""Modules whose runs are easy to tabulate wrongly."""

import os

import toy


class Fragile(toy.Net):
    def __init__(self, lr: float = 0.01):
        if os.environ.get("BREAKS"):
            raise FileNotFoundError("vocabulary.txt")
        super().__init__(lr=lr)


class ByEpoch(toy.Net):
    """Its rows count epochs, and its monitored metric is forked, is best from epoch 1 on, and is in none of them."""

    def training_step(self, batch):
        self.log("train_epoch", float(self.current_epoch))
        return super().training_step(batch)

    def validation_step(self, batch):
        self.log("val_loss", 0.5 if self.current_epoch else 1.0, on_step=True, on_epoch=True, logger=False)

    def on_validation_epoch_end(self):
        self.log_dict({"step": float(self.current_epoch), "val_epoch": float(self.current_epoch)})
        if self.current_epoch == 0:
            self.log("rare", 1.0)


class Silent(toy.Net):
    def save_hyperparameters(self):
        """Most modules never call it."""
