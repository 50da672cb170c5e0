"""Modules with one flaw each, for `check` to find."""

import itertools
import random
from pathlib import Path

import numpy as np
import torch
import toy

noise = random.Random(0)


class Counting(toy.Net):
    def __init__(self, matters: bool = True):
        super().__init__()
        self.matters, self.seen = matters, 0

    def training_step(self, batch):
        self.seen += 1
        return super().training_step(batch) / (self.seen if self.matters else 1)


class GlobalStream(toy.Net):
    def training_step(self, batch):
        return super().training_step(batch) * noise.random()


class Unseeded(toy.Net):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng()

    def training_step(self, batch):
        return super().training_step(batch) * self.rng.random()


class Hidden(toy.Net):
    def __init__(self):
        super().__init__()
        self.scales = itertools.count(1)

    def training_step(self, batch):
        return super().training_step(batch) * next(self.scales)


class Spare(toy.Net):
    def __init__(self, bad_steps: list[int] | None = None):
        super().__init__(bad_steps=bad_steps)
        self.spare, self.odd = torch.nn.Linear(2, 2), torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        return super().training_step(batch) * (self.odd if self.global_step % 2 else 1)

    def test_step(self, batch):
        return batch["label"]


class Keepsake:
    pass


class Unopenable(toy.Net):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["keepsake"] = Keepsake()


class Writing(toy.Net):
    def __init__(self, notes: str):
        super().__init__()
        self.notes = notes

    def on_train_start(self):
        for path in (self.notes, Path(self.trainer.default_root_dir) / "root.txt"):
            with Path(path).open("a") as file:
                file.write("trained\n")
