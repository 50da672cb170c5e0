"""Modules and data for the tests of clusters, devices and ways to start workers."""

import multiprocessing
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import torch
import torchmetrics
import toy

RELEASED = threading.Event()


class Paced(toy.Net):
    """Trains slowly for as long as the file "hold" exists, and says when it has begun."""

    def on_train_batch_start(self, *_):
        if self.global_step >= 3 and Path("hold").exists():
            Path(f"training{os.environ.get('SLURM_ARRAY_TASK_ID', '')}").touch()
            time.sleep(1)


class WaitsOnDevice(toy.Net):
    """Rank 1 fails. Rank 0 waits as under NCCL, where only an abort tells it of that."""

    def on_train_batch_start(self, *_):
        if self.global_step == 2 and self.global_rank == 1:
            raise ZeroDivisionError("the user's own bug")
        if self.global_step == 2:
            RELEASED.wait()
            raise RuntimeError("The communicator was aborted.")


class Pooled(toy.Net):
    def on_train_end(self):
        with multiprocessing.Pool(1) as pool:  # which ends its process with SIGTERM
            print("pooled", pool.map(abs, [-1]))


class Starting(toy.Net):
    def on_train_epoch_start(self):
        toy.reach("epoch_start")


class Decoded(toy.Points):
    def __getitem__(self, index):
        program = subprocess.Popen(["sleep", "30"])
        program.terminate()
        assert program.wait() == -signal.SIGTERM
        if index == 8:  # in a batch that is only prefetched
            Path("stuck").write_text(str(os.getpid()))
            time.sleep(1000)
        return super().__getitem__(index)


class Decoding(toy.Data):
    def train_dataloader(self):
        return torch.utils.data.DataLoader(Decoded(40), 4, num_workers=1)


class LazyNoise(toy.Net):
    """Makes its generator on first use, and collects tensors of both devices."""

    def __init__(self):
        super().__init__()
        self.generator, self.outputs = None, []

    def training_step(self, batch):
        self.generator = self.generator or torch.Generator(self.device).manual_seed(3)
        loss = super().training_step(batch) * torch.rand((), device=self.device, generator=self.generator)
        self.outputs.append((loss.detach(), batch[1].cpu()))
        return loss

    def on_train_epoch_end(self):
        losses, labels = zip(*self.outputs, strict=True)
        self.log_dict({"losses": torch.stack(losses).sum(), "labels": torch.cat(labels).numpy().mean().item()})
        self.outputs.clear()


class NoisyValidation(toy.Net):
    def training_step(self, batch):
        print("training drew", torch.rand((), device=self.device).item())
        return super().training_step(batch)

    def validation_step(self, batch):
        self.log("val_loss", torch.rand((), device=self.device), batch_size=1)


class Counting(toy.Net):
    def __init__(self):
        super().__init__()
        self.average, self.steps, self.extremes = None, 0, torchmetrics.MinMaxMetric(torchmetrics.MeanMetric())
        self.register_buffer("total", torch.ones(1), persistent=False)

    def training_step(self, batch):
        loss = super().training_step(batch)
        self.average = loss.detach()[None] if self.average is None else 0.9 * self.average + 0.1 * loss.detach()
        self.steps, self.total = self.steps + 1, self.total + self.average
        self.log("highest", self.extremes(loss.detach())["max"], batch_size=1)
        return loss * (self.average * self.steps / self.total).sum()
