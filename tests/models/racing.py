"""Modules that bring about what otherwise takes an unlucky moment."""

import os
import shutil
import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import toy

EXECUTORS = []


class Overtaken(toy.Net):
    """With REPLACE, that checkpoint becomes another while the data is set up, as if its run were still training."""

    def setup(self, stage):
        if path := os.environ.get("REPLACE"):
            Path(shutil.copy("run/checkpoints/previous.ckpt", "other.ckpt")).replace(path)


class OvertakenEarly(toy.Net):
    """The same, while the model is built."""

    def __init__(self):
        super().__init__()
        Overtaken.setup(self, "fit")


class OutOfThreads(toy.Net):
    def on_train_batch_start(self, *_):
        threading.stack_size(1 << 60)  # which no address space holds


class Signalling:
    def __del__(self):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(1)


class Finalizing(toy.Net):
    def on_test_start(self):
        Signalling()
        time.sleep(60)


class Forking(toy.Net):
    def setup(self, stage):
        os.register_at_fork(after_in_parent=lambda: os.kill(os.getpid(), signal.SIGTERM))


class Disconnected(toy.Net):
    def on_save_checkpoint(self, checkpoint):
        raise ConnectionResetError(104, "Connection reset by peer")


class KeepsExecutor(toy.Net):
    def setup(self, stage):
        EXECUTORS.append(ProcessPoolExecutor(1))
        assert EXECUTORS[-1].submit(abs, -1).result() == 1


class SlowOnOneRank(torch.utils.data.IterableDataset):
    def __iter__(self):
        for index in range(40):
            if os.environ.get("SLOW_RANK") == os.environ["RANK"] and index == 9:
                time.sleep(300)
            yield toy.sample(2 * index + int(os.environ["RANK"]), augment=False)


class Streaming(toy.Data):
    def train_dataloader(self):
        return torch.utils.data.DataLoader(SlowOnOneRank(), 4)
