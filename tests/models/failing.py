"""Modules and data that fail, stall or break something, each in one way."""

import os
import signal
import time
from pathlib import Path

import torch
import toy

import pl_train


class OutOfMemory(toy.Net):
    def training_step(self, batch):
        torch.empty(1 << 60, dtype=torch.uint8)


class BadInit(toy.Net):
    def __init__(self):
        int("x")


class KeyErrorData(toy.Data):
    def __init__(self):
        raise KeyError("no corpus")


class ConfigErrorData(toy.Data):
    def __init__(self):
        raise pl_train.ConfigError("no corpus")


class ByWidth(toy.Net):
    """Raises at width 1, and is killed at width 2."""

    def on_train_start(self):
        _ = 1 / (self.hparams.width - 1)
        if self.hparams.width == 2:
            os.kill(os.getpid(), signal.SIGKILL)


class Slow(toy.Net):
    def on_train_batch_start(self, *_):
        if self.global_step >= 3 and Path("slow").exists():
            Path("reached").touch()
            time.sleep(0.5)


class KillsWandb(toy.Net):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            # The only child of this process is wandb's service.
            (service,) = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
            os.kill(int(service), signal.SIGKILL)
