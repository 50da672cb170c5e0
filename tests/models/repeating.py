"""Modules whose steps do, or do not, give the same when a resume repeats them."""

import itertools
import os
import time

import toy


class Forgetful(toy.Net):
    """From step 13 its loss depends on a count that no checkpoint holds, unless FIXED is set."""

    def __init__(self):
        super().__init__()
        self.counter = itertools.count()

    def training_step(self, batch):
        count = self.global_step if "FIXED" in os.environ else next(self.counter)
        return super().training_step(batch) * (count if self.global_step >= 12 else 1)


class ForgetfulByHand(toy.ByHand):
    def __init__(self, lr: float = 0.01):
        super().__init__(lr=lr)
        self.counter = itertools.count(1)

    def manual_backward(self, loss):
        super().manual_backward(loss * next(self.counter))


class Silent(toy.Net):
    """Logs nothing, and skips a batch."""

    def training_step(self, batch):
        toy.reach("step")
        return None if self.trainer.fit_loop.total_batch_idx == 11 else self.loss(batch)[0]


class Lossless(toy.Net):
    def training_step(self, batch):
        toy.reach("step")


class Timed(toy.Net):
    def __init__(self, name: str):
        super().__init__()
        self.name = name

    def training_step(self, batch):
        self.log(self.name, time.perf_counter() % 1)
        return super().training_step(batch)
