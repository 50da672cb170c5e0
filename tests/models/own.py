"""Modules with a scheduler or a configure_model of their own."""

import torch
import toy

import pl_train


class Scheduled(toy.Net):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [pl_train.WarmupLinear(optimizer, warmup_steps=2)]


class Late(toy.Net):
    def configure_model(self):
        self.head = torch.nn.Linear(16, 4)
        self.late = torch.nn.Parameter(torch.ones(()))

    def forward(self, *batch):
        return super().forward(*batch) * self.late
