"""Modules whose loss or gradients overflow."""

import toy


class InfiniteLoss(toy.Net):
    def training_step(self, batch):
        return super().training_step(batch) + (float("inf") if (self.global_step, self.global_rank) == (2, 1) else 0)


class Steep(toy.Net):
    def training_step(self, batch):
        return super().training_step(batch) * 1000
