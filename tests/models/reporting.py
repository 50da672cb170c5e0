"""Modules that tell the test what they see during a run."""

import os
import random
import warnings
from pathlib import Path

import torch
import toy


class Backend(toy.Net):
    def on_train_start(self):
        print("backend", torch.distributed.get_backend())


class Workers(toy.Net):
    def on_train_start(self):
        print("workers", self.trainer.train_dataloader.num_workers)


class Seeds(toy.Net):
    def on_train_start(self):
        Path(f"rank{self.global_rank}").write_text(f"{self.head.bias.sum()} {torch.initial_seed()} {random.random()}")


class Environment(toy.Net):
    def teardown(self, stage):
        print("rank", os.environ["RANK"], "of", os.environ["WORLD_SIZE"])


class Secret(toy.Net):
    def __init__(self, token: str, url: str, plain: str):
        super().__init__()
        self.save_hyperparameters()
        assert self.hparams.token == "-".join(["hunter" + "2"] * 2) and url.endswith(token)
        print("logging in with", token)


class Warns(toy.Net):
    def on_train_start(self):
        warnings.warn("the user's own", stacklevel=1)
