"""Modules with one flaw each, for `check` to find."""

import itertools
import time
from pathlib import Path

import numpy as np
import torch
import toy

calls = 0


class Counting(toy.Net):
    def __init__(self, matters: bool = True):
        super().__init__()
        self.matters, self.seen = matters, itertools.count(1)

    def training_step(self, batch):
        seen = next(self.seen)
        return super().training_step(batch) / (seen if self.matters else 1)


class Averaging(toy.Net):
    """The lost count changes only a buffer, the optimizer's state or a logged value."""

    def __init__(self, where: str):
        super().__init__()
        self.where, self.steps = where, itertools.count(1)
        self.register_buffer("average", torch.zeros(()))

    def training_step(self, batch):
        loss, steps = super().training_step(batch), next(self.steps)
        if self.where == "buffer":
            self.average += (loss.detach() - self.average) / steps
        elif self.where == "optimizer" and (state := self.trainer.optimizers[0].state.get(self.head.bias)):
            state["seen"] = torch.tensor(float(steps))
        elif self.where == "log":
            self.log("steps", float(steps))
        elif self.where == "clock":
            self.average.fill_(time.perf_counter() % 1)
        return loss


class GlobalCount(toy.Net):
    def training_step(self, batch):
        global calls
        calls += 1
        return super().training_step(batch) / calls


class Unseeded(toy.Net):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng()

    def training_step(self, batch):
        return super().training_step(batch) * self.rng.random()


class Hidden(toy.Net):
    def __init__(self):
        super().__init__()
        self.scales = (scale for scale in range(1, 999))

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


class Transformer(toy.Net):
    """It has no flaw, but transformers sets attributes on its submodules as they run."""

    def __init__(self):
        from transformers import GPT2Config, GPT2Model

        super().__init__()
        self.gpt = GPT2Model(GPT2Config(vocab_size=toy.CLASSES, n_positions=4, n_embd=8, n_layer=1, n_head=1))

    def training_step(self, batch):
        hidden = self.gpt(batch[1][:, None], output_hidden_states=True).hidden_states[-1]
        return super().training_step(batch) + hidden.square().mean()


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
