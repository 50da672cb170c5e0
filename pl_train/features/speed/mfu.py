"""MFU: achieved FLOP/s over the GPU's peak."""

import re
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from pl_train.compat.torch import FlopCount
from pl_train.feature import Context, Feature
from pl_train.features.logging.throughput import Throughput

# NVIDIA's 16-bit tensor-core figures without sparsity, which are half of those with it. The first match counts.
PEAK_TERAFLOPS = {"H[12]00 NVL": 835, "H100 PCIe": 756, "H[12]00": 989, "A100": 312}
PEAK_TERAFLOPS |= {"L40S": 362, "L40": 181, "L4": 121, "A10": 125}


def peak_of(gpu_name: str) -> float | None:
    known = (peak * 1e12 for name, peak in PEAK_TERAFLOPS.items() if re.search(rf"\b{name}\b", gpu_name))
    return None if "MIG" in gpu_name else next(known, None)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else ""


class Mfu(Feature):
    """Logs `time/mfu`, from the FLOPs of the run's first batch, which is always eager."""

    requires = ("logging",)
    saves = {"flops_per_item": "The FLOPs of a token or a sample."}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._flops: float | None = context.saved.get("flops_per_item")
        self._is_due, self._peak, self._gpu = not context.saved, 0.0, ""
        self._count: FlopCount | None = None
        self._counting = ExitStack()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._gpu = device_name(trainer.strategy.root_device)
        self._peak = (peak_of(self._gpu) or 0.0) if "16" in trainer.precision else 0.0

    def describe(self) -> dict[str, str]:
        if self._peak and (self._is_due or self._flops):
            return {"MFU": f"of {self._peak / 1e12:.0f} TFLOP/s, the 16-bit peak of an {self._gpu}"}
        missing = "not logged: it needs 16-bit precision and a known GPU, from the run's first step"
        return {"MFU": missing} if self._gpu else {}

    def on_train_batch_start(self, *_: Any) -> None:
        if self._is_due and self._peak:
            self._is_due = False
            self._count = self._counting.enter_context(FlopCount())

    def on_gradients_ready(self, trainer: Trainer, optimizer: Optimizer) -> None:
        if trainer.lightning_module.automatic_optimization:
            self._stop()  # an optimizer's own FLOPs are not the model's

    def _stop(self, *_: Any, **__: Any) -> None:
        if self._count:
            self._counting.close()
            total, items = self._count.total, self.find(Throughput).items_in_batch
            self._flops = total / items if items and total > 0 else None
            self._count = None
            if not self._flops:
                print(
                    "MFU is not logged: the first batch's size or its FLOPs could not be counted, as in compiled code."
                )

    on_train_batch_end = on_train_epoch_end = _stop

    def on_exception(self, *_: Any) -> None:
        self._counting.close()

    def extra_metrics(self, trainer: Trainer) -> dict[str, float]:
        rate = self.find(Throughput).items_per_second
        if rate is None or not (self._flops and self._peak):
            return {}
        return {"time/mfu": float(f"{rate * self._flops / self._peak:.5g}")}

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        return {"flops_per_item": self._flops}
