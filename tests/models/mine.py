"""A user's dataset, and a module that records the items of each step."""

import json
import os
import signal
import threading
from pathlib import Path

import lightning.pytorch as pl
import torch


class Numbers(torch.utils.data.Dataset):
    def __init__(self, start: int, count: int):
        self.start, self.count = start, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"id": self.start + index, "noise": torch.rand(())}


def size(item):
    return 1 + item["id"] % 4


class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        if os.environ.get("KILL_AT") == str(self.global_step) and self.global_rank == 0:
            for thread in threading.enumerate():
                if thread.name == "pl-train save":
                    thread.join()
            os.killpg(0, signal.SIGKILL)
        kind, batch = (None, batch) if isinstance(batch, dict) else batch
        with Path(f"{self.trainer.default_root_dir}-{self.global_rank}.jsonl").open("a") as file:
            print(json.dumps([self.current_epoch, kind, batch["id"].tolist()]), file=file)
        return (self.layer(batch["noise"][:, None]) - batch["id"][:, None] / 100).square().mean()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("mean_id", batch["id"].float().mean(), batch_size=len(batch["id"]), add_dataloader_idx=False)

    def predict_step(self, batch):
        return batch["id"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
