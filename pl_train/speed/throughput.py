"""Measures where the time of training goes."""

import resource
import sys
import time
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from pl_train.internals.hooks import Hooks, Rest
from pl_train.internals.reentry import batch_size_of

DATA_BOUND = 0.4  # the share of waiting above which the summary gives advice
SHORTEST_JUDGED_SECONDS = 5.0


@dataclass
class Span:
    steps: int = 0
    batches: int = 0
    seconds: float = 0.0
    waiting: float = 0.0


class Throughput(Hooks):
    """Counts the time from the end of one rest to the end of the next batch, so validation and saving stay out."""

    def __init__(self) -> None:
        self.total, self._since_row = Span(), Span()
        self._rested = self._fetched = 0.0
        self._step = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step, self._rested = trainer.global_step, time.perf_counter()

    def on_reentry(self, trainer: Trainer) -> None:
        self._rested = time.perf_counter()

    def on_rest(self, trainer: Trainer, rest: Rest) -> None:
        self._rested = time.perf_counter()

    def on_save_checkpoint(self, *_: Any) -> None:
        self._rested = 0.0  # the save comes after this callback's rest

    def on_train_batch_start(self, *_: Any) -> None:
        self._fetched = time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        step, began = trainer.global_step, self._rested or self._fetched
        seconds = time.perf_counter() - began
        for span in (self.total, self._since_row):
            span.steps += step - self._step
            span.batches += 1
            span.seconds += seconds
            span.waiting += self._fetched - began
        self._step = step

    def extra_metrics(self, trainer: Trainer) -> dict[str, float]:
        span, self._since_row = self._since_row, Span()
        if not span.seconds:
            return {}
        metrics = {"steps_per_second": span.steps / span.seconds, "data_wait_share": span.waiting / span.seconds}
        if size := batch_size_of(trainer.train_dataloader):
            metrics["samples_per_second"] = span.batches * size * trainer.world_size / span.seconds
        metrics["peak_memory_mb"] = peak_memory(trainer.strategy.root_device) / 1e6
        return {f"time/{name}": round(value, 3) for name, value in metrics.items()}

    @property
    def steps_per_second(self) -> float | None:
        return self.total.steps / self.total.seconds if self.total.seconds else None

    def advice(self) -> str | None:
        total = self.total
        if total.seconds < SHORTEST_JUDGED_SECONDS or total.waiting < DATA_BOUND * total.seconds:
            return None
        return f"{total.waiting / total.seconds:.0%} of the time went to waiting for data: give the DataLoader more num_workers."


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
