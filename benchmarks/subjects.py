"""The model and data of the resume, saving and prediction benchmarks."""

import json
import os
import random
import time
from pathlib import Path

import lightning.pytorch as pl
import torch
from common import memory, reset_peak
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset


def note(**values: float) -> None:
    with Path("notes.jsonl").open("a") as file:
        file.write(json.dumps(values) + "\n")


def notes(folder: Path) -> dict[str, float]:
    lines = (folder / "notes.jsonl").read_text().splitlines()
    return {name: value for line in lines for name, value in json.loads(line).items()}


class Samples(Dataset):
    def __init__(self, size: int) -> None:
        self.size, self.seconds = size, float(os.environ.get("SECONDS_A_SAMPLE", 0))

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> torch.Tensor:
        if self.seconds:
            time.sleep(self.seconds)
        return torch.full((8,), index % 100 / 100 + random.random())


class Stream(IterableDataset):
    def __init__(self, size: int) -> None:
        self.samples = Samples(size)

    def __iter__(self):
        return (self.samples[index] for index in range(len(self.samples)))


class Data(pl.LightningDataModule):
    def __init__(self, size: int = 400, batch_size: int = 8, workers: int = 0, stream: bool = False) -> None:
        super().__init__()
        self.size, self.stream, self.options = size, stream, {"batch_size": batch_size, "num_workers": workers}

    def train_dataloader(self) -> DataLoader:
        if self.stream:
            return DataLoader(Stream(self.size), **self.options)
        return DataLoader(Samples(self.size), shuffle=True, **self.options)

    def predict_dataloader(self) -> DataLoader:
        return DataLoader(Samples(self.size), **self.options)


class Net(pl.LightningModule):
    def __init__(self, width: int = 32, ballast: int = 0) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, width), nn.Dropout(0.1), nn.Linear(width, 8))
        self.register_buffer("ballast", torch.ones(ballast))
        self.built_at: list[float] = [time.monotonic()]

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        if self.built_at:
            note(seconds_to_first_step=time.monotonic() - self.built_at.pop())
        return (self.layers(batch) - batch).square().mean()

    def predict_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.layers(batch)

    def on_train_end(self) -> None:
        torch.save(self.layers.state_dict(), "final.pt")
        if len(self.ballast):
            reset_peak()
            before, began = memory("VmRSS"), time.monotonic()
            self.trainer.save_checkpoint("measured.ckpt", weights_only=False)
            note(seconds=time.monotonic() - began, extra_mb=memory("VmHWM") - before)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())
