"""MFU: the model's products in a second, as a share of what the GPU could do."""

import re
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from pl_train.checkpoint.storage import KEY
from pl_train.internals.fast import FlopCount
from pl_train.internals.hooks import Hooks, feature
from pl_train.speed.throughput import Throughput

# NVIDIA's 16-bit tensor-core figures without sparsity, which are half of those with it. The first match counts.
PEAK_TERAFLOPS = {
    "H[12]00 NVL": 835,
    "H100 PCIe": 756,
    "H[12]00": 989,
    "A100": 312,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "A10": 125,
}


def peak_of(gpu_name: str) -> float | None:
    known = (peak * 1e12 for name, peak in PEAK_TERAFLOPS.items() if re.search(rf"\b{name}\b", gpu_name))
    return None if "MIG" in gpu_name else next(known, None)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else ""


class Utilisation(Hooks):
    """Counts in the run's first batch, which is never compiled or replayed. A resumed run uses the saved count."""

    def __init__(self, saved: dict[str, Any], facts: dict[str, str]) -> None:
        self.facts = facts
        self._flops: float | None = saved.get("flops_per_item")
        self._is_due, self._peak = not saved, 0.0
        self._count: FlopCount | None = None
        self._counting = ExitStack()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._throughput = feature(trainer, Throughput)
        name = device_name(trainer.strategy.root_device)
        if "16" in trainer.precision:
            self._peak = peak_of(name) or 0.0
        if self._peak and (self._is_due or self._flops):
            self.facts["MFU"] = f"of {self._peak / 1e12:.0f} TFLOP/s, the 16-bit peak of an {name}"
        elif name:
            self.facts["MFU"] = "not logged: it takes 16-bit precision and a known GPU, from the run's first step"
        self._publish()

    def on_train_batch_start(self, *_: Any) -> None:
        if self._is_due and self._peak:
            self._is_due = False
            self._count = self._counting.enter_context(FlopCount())

    def on_gradients_ready(self, trainer: Trainer, optimizer: Optimizer) -> None:
        if trainer.lightning_module.automatic_optimization:
            self._stop()  # an optimizer's own products are not the model's

    def _stop(self, *_: Any, **__: Any) -> None:
        if self._count:
            self._counting.close()
            total, items = self._count.total, self._throughput.items_in_batch
            self._flops = total / items if items and total > 0 else None
            self._count = None
            if not self._flops:
                print("MFU is not logged: the first batch's size or its products could not be counted.")
            self._publish()

    on_train_batch_end = on_train_epoch_end = _stop

    def on_exception(self, *_: Any) -> None:
        self._counting.close()

    def _publish(self) -> None:
        if self._flops and self._peak:
            self._throughput.peak_items_per_second = self._peak / self._flops

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint.setdefault(KEY, {})["flops_per_item"] = self._flops
