"""Modules whose ranks do not run the same collectives, and one with a rank that is only slow."""

import time
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, IterableDataset


class Shard(IterableDataset):
    def __init__(self, size, rank):
        self.size, self.rank = size, rank

    def __iter__(self):
        return (torch.tensor([index / 10, self.rank]) for index in range(self.size))


class Stuck(pl.LightningModule):
    def __init__(self, fault: str, rank: int = 0):
        super().__init__()
        self.layer, self.fault, self.faulty_rank = torch.nn.Linear(2, 1), fault, rank

    def has(self, fault):
        return self.fault == fault and self.global_rank == self.faulty_rank

    def training_step(self, batch, batch_idx):
        loss = self.layer(batch).pow(2).mean()
        if batch_idx == 2:
            if self.has("skips"):
                return torch.zeros((), requires_grad=True)
            if self.has("gathers_alone"):
                self.all_gather(loss)  # gathers_alone
            if self.has("reduces_alone"):
                torch.distributed.all_reduce(torch.ones(4096))  # reduces_alone
            if self.fault == "other_sizes":
                self.all_gather(torch.ones(1 if self.has("other_sizes") else 64))  # other_sizes
            if self.has("slow"):
                any(time.sleep(0.1) or "have waited" in Path("run/train.log").read_text() for _ in range(600))  # slow
            if self.fault == "sends":
                self.send_to_all()
        return loss

    def send_to_all(self):
        if self.has("sends"):
            for rank in range(1, self.trainer.world_size):
                torch.distributed.send(torch.ones(1), rank)
        else:
            torch.distributed.recv(torch.ones(1), 0)

    def on_train_epoch_end(self):
        if self.has("sends"):
            time.sleep(5)

    def on_fit_end(self):
        if self.has("waits_at_the_end"):
            self.trainer.strategy.barrier()  # waits_at_the_end

    def train_dataloader(self):
        return DataLoader(Shard(10 if self.has("more_batches") else 8, self.global_rank), 2)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class StepsAlone(Stuck):
    def __init__(self, fault: str, rank: int = 0):
        super().__init__(fault, rank)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.layer(batch).pow(2).mean())
        if batch_idx != 2 or self.has("steps_alone"):
            self.optimizers().step()  # steps_alone
