"""Modules with state besides their weights."""

import collections
import dataclasses
import enum
import os
from pathlib import Path

import numpy as np
import toy


class Counting(toy.Net):
    seen = 0

    def on_train_batch_end(self, *_):
        self.seen += 1


class Stamped(toy.Net):
    def __init__(self):
        super().__init__()
        self.pid = os.getpid()


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass(frozen=True)
class Shape:
    depth: int = 2
    root: Path = Path("a")


class RichHyperparameters(toy.Net):
    def __init__(self, where: Path = Path("b"), mode: Mode = Mode.FAST, shape: Shape = Shape()):
        super().__init__()
        self.save_hyperparameters()
        self.hparams.update(where=where, mode=mode, shape=shape)


class OwnEntry(toy.Net):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["own"] = [np.arange(3), np.float32(2), Mode.FAST, Path("x"), collections.Counter("aa")]

    def on_load_checkpoint(self, checkpoint):
        print(checkpoint["own"])
