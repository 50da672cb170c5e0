"""Measures where the time of training goes."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from pl_train.compat.loaders import batch_size_of
from pl_train.compat.step import before_each_fetch
from pl_train.feature import Context, Feature
from pl_train.hooks import SafePoint
from pl_train.runtime.devices import peak_memory, synchronize

DATA_BOUND = 0.4  # the fraction of time spent waiting for data above which the summary gives advice
MIN_SECONDS_FOR_ADVICE = 5.0
START_UP_BATCHES = 2  # the first starts workers, and the second compiles


@dataclass
class Span:
    """What was done in a stretch of training time."""

    steps: int = 0
    samples: int = 0
    tokens: int = 0
    seconds: float = 0.0
    waiting: float = 0.0


class Throughput(Feature):
    """Logs rates under `time/`, leaving out validation and saving. Counts are this rank's, times the ranks."""

    before = {"Mfu": "it reads the rate of the row that is being logged"}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.total, self._since_row = Span(), Span()
        self.items_in_batch = 0  # tokens, or else samples
        self.items_per_second: float | None = None  # on this rank, in the row that is being logged
        self._first, self._batches = Span(), 0
        self._spans = self._first, self._since_row
        self._mark: float | None = None
        self._step, self._has_embedding = 0, False
        self._size: int | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = trainer.global_step
        before_each_fetch(trainer, self._tick)
        self._has_embedding = any(isinstance(child, nn.Embedding) for child in pl_module.modules())
        self._size = batch_size_of(trainer.train_dataloader)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._size = batch_size_of(trainer.train_dataloader)

    def _tick(self, is_waiting: bool = False) -> None:
        now = time.perf_counter()
        seconds, self._mark = now - (self._mark or now), now
        for span in self._spans:
            span.seconds += seconds
            span.waiting += seconds * is_waiting

    def on_safe_point(self, trainer: Trainer, point: SafePoint) -> None:
        self._tick()
        if self._spans[0] is self._first and self._batches >= START_UP_BATCHES:
            self._spans = self.total, self._since_row

    @contextmanager
    def evaluating(self, trainer: Trainer) -> Iterator[None]:
        yield
        self._mark = None

    def on_save_checkpoint(self, *_: Any) -> None:
        self._mark = None

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._tick(is_waiting=True)
        inputs = _inputs(batch)
        # The loader's batch size comes first, as the first dimension may be time, or the nodes of a graph.
        samples = self._size or 0
        if inputs is not None and (not samples or trainer.is_last_batch):
            samples = min(len(inputs), samples or len(inputs))
        tokens = inputs.numel() if self._has_embedding and inputs is not None and _are_tokens(inputs) else 0
        self.items_in_batch = tokens or samples
        for span in self._spans:
            span.samples += samples
            span.tokens += tokens

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        step = trainer.global_step
        self._batches += 1
        for span in self._spans:
            span.steps += step - self._step
        self._step = step

    def extra_metrics(self, trainer: Trainer) -> dict[str, float]:
        span, device = self._since_row, trainer.strategy.root_device
        self.items_per_second = None
        if not span.steps:
            return {}
        synchronize(device)  # the row is about to be read anyway
        self._tick()
        self._since_row = Span()
        self._spans = self._spans[0], self._since_row
        counts = {"steps": span.steps, "samples": span.samples * trainer.world_size}
        counts["tokens"] = span.tokens * trainer.world_size
        metrics = {f"{name}_per_second": count / span.seconds for name, count in counts.items() if count}
        metrics |= {"data_wait_share": span.waiting / span.seconds, "peak_memory_mb": peak_memory(device) / 1e6}
        self.items_per_second = (span.tokens or span.samples) / span.seconds
        return {f"time/{name}": float(f"{value:.5g}") for name, value in metrics.items()}

    @property
    def steps_per_second(self) -> float | None:
        span = self.total if self.total.steps else self._first
        return span.steps / span.seconds if span.steps and span.seconds else None

    def describe_result(self) -> dict[str, str]:
        total = self.total
        if total.seconds < MIN_SECONDS_FOR_ADVICE or total.waiting < DATA_BOUND * total.seconds:
            return {}
        share = total.waiting / total.seconds
        return {"advice": f"{share:.0%} of the time went to waiting for data: give the DataLoader more num_workers."}


def _inputs(batch: Any) -> Tensor | None:
    """The batch's `input_ids`, or else its first tensor."""
    if isinstance(batch, Tensor):
        return batch if batch.ndim else None
    if isinstance(batch, Mapping):
        batch = [batch["input_ids"]] if "input_ids" in batch else list(batch.values())
    for part in batch if isinstance(batch, list | tuple) else ():
        if (found := _inputs(part)) is not None:
            return found
    return None


def _are_tokens(inputs: Tensor) -> bool:
    return inputs.ndim == 2 and inputs.dtype in (torch.int64, torch.int32)
