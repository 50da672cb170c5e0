"""The callbacks that `check` adds to a dry run. Rank 0 leaves what they saw in a JSON file."""

import json
import math
import signal
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from pl_train.commands.check import fingerprints
from pl_train.compat.loop_state import current_step
from pl_train.features.logging.throughput import peak_memory
from pl_train.hooks import Hooks

WARM_UP_BATCHES = 3
TIMED_BATCHES, TIMED_SECONDS, MAX_SECONDS = 100, 2.0, 10.0


class Probe(Hooks):
    """Records non-finite losses, can stop the run, and writes what it has seen at the end."""

    def __init__(self, folder: str) -> None:
        """It reads `folder`/stop and writes `folder`/seen.json, so that one config serves a run and its resume."""
        self.folder = Path(folder)
        self.may_stop = (self.folder / "stop").exists()
        self.seen: dict[str, Any] = {"stopped": False, "bad_losses": []}
        self._step = 0

    def stop(self, trainer: Trainer) -> None:
        """Send SIGTERM, as a scheduler would: the run saves after this step, and ends."""
        if self.may_stop and trainer.is_global_zero and not self.seen["stopped"]:
            self.seen["stopped"] = True
            signal.raise_signal(signal.SIGTERM)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._step = current_step(trainer)

    def on_loss(self, loss: Tensor) -> None:
        # Reading a value is not allowed while a CUDA graph is captured.
        if not (loss.is_cuda and torch.cuda.is_current_stream_capturing()) and not loss.isfinite().all():
            self.seen["bad_losses"].append(self._step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._write(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._write(trainer)

    def _write(self, trainer: Trainer) -> None:
        if trainer.is_global_zero:
            (self.folder / "seen.json").write_text(json.dumps(self.seen | self.at_end(trainer)))

    def at_end(self, trainer: Trainer) -> dict[str, Any]:
        return {}


class Witness(Probe):
    """Writes its file once an evaluation has its data and begins."""

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._write(trainer)

    on_test_start = on_predict_start = on_validation_start
    on_exception = None  # type: ignore[assignment]


class Stopwatch(Probe):
    """Times the first steps of the run as it is configured, records how long it is, and stops it."""

    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        self._seconds: list[float] = []
        self._mark: float | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        owners = [each for each in (pl_module, trainer.datamodule) if each is not None]  # type: ignore[attr-defined]
        stages = {"validate": ("validation", "val"), "test": ("test", "test"), "predict": ("predict", "predict")}
        self.seen |= {
            "stages": [
                stage
                for stage, (step, loader) in stages.items()
                if (stage == "predict" or is_overridden(f"{step}_step", pl_module))
                and any(is_overridden(f"{loader}_dataloader", owner) for owner in owners)
                and getattr(trainer, f"limit_{loader}_batches") != 0
            ],
            "device": trainer.strategy.root_device.type,
            "ranks": trainer.world_size,
            "accumulation": trainer.accumulate_grad_batches,
            "epoch_batches": trainer.num_training_batches,
            "batches_between_validations": trainer.val_check_batch if trainer.enable_validation else None,
            "max_epochs": trainer.max_epochs,
            "max_seconds": min((each.time_remaining() or math.inf for each in _timers(trainer)), default=math.inf),
        }

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._mark = None

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._mark = None

    def on_save_checkpoint(self, *_: Any) -> None:
        self._mark = None

    def on_train_batch_start(self, trainer: Trainer, *arguments: Any) -> None:
        super().on_train_batch_start(trainer, *arguments)
        self._mark = self._mark or time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        began, self._mark = self._mark, _now(trainer)
        self._seconds.append(self._mark - (began or self._mark))
        timed = self._seconds[WARM_UP_BATCHES:]
        if len(timed) >= TIMED_BATCHES or sum(timed) > (TIMED_SECONDS if len(timed) >= 5 else MAX_SECONDS):
            self.stop(trainer)

    def at_end(self, trainer: Trainer) -> dict[str, Any]:
        # The slowest tenth is left out: compiling, a cold cache or another program.
        timed = sorted(self._seconds[WARM_UP_BATCHES:] or self._seconds[-1:] or [0.0])
        return {
            "batch_seconds": statistics.fmean(timed[: math.ceil(0.9 * len(timed))]),
            "batches": len(self._seconds),
            "steps": trainer.global_step,
            "validation_batches": sum(trainer.fit_loop.epoch_loop.val_loop.max_batches),
            "memory": peak_memory(trainer.strategy.root_device),
        }


class Tracer(Probe):
    """Records the state before each batch and its result, and may stop the run early in its second epoch."""

    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        self.seen |= {"trace": []}
        self._validation_seconds: list[float] = []
        self._watched: set[str] = set()
        self._wanted: set[str] = set()  # the parameters that this batch could give a gradient
        self._reached: set[str] = set()
        self._ever: set[str] = set()
        self._missed: set[str] = set()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        entry = {"step": self._step, "batch": fingerprints.of(batch), "state": fingerprints.state(trainer)}
        self.seen["trace"].append(entry)
        trained = {name: each for name, each in pl_module.named_parameters() if each.requires_grad}
        self._wanted, self._reached = set(trained), set()
        for name in self._wanted - self._watched:
            if not torch.nn.parameter.is_lazy(trained[name]):
                trained[name].register_post_accumulate_grad_hook(lambda _, name=name: self._reached.add(name))
                self._watched.add(name)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        loss = outputs.get("loss") if isinstance(outputs, dict) else None
        self.seen["trace"][-1]["result"] = fingerprints.of([loss, *map(fingerprints.of, pl_module.parameters())])
        if self._reached:  # else the batch was skipped, or a CUDA graph was replayed
            self._ever |= self._reached
            self._missed |= (self._wanted & self._watched) - self._reached
        if trainer.current_epoch >= 1:
            self.stop(trainer)

    def on_validation_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, *_: Any) -> None:
        if batch_idx == 0:  # a later batch's time includes its loading
            self._mark = _now(trainer)

    def on_validation_batch_end(self, trainer: Trainer, *_: Any) -> None:
        began, self._mark = self._mark, _now(trainer)
        self._validation_seconds.append(self._mark - began)

    def at_end(self, trainer: Trainer) -> dict[str, Any]:
        is_automatic = trainer.lightning_module.automatic_optimization
        return {
            "never_reached": sorted(self._missed - self._ever),
            "sometimes_reached": sorted(self._missed & self._ever) if is_automatic else [],
            "reached": len(self._ever),
            "logged": list(trainer.callback_metrics),
            "validation_batch_seconds": statistics.median(self._validation_seconds or [0.0]),
        }


def _timers(trainer: Trainer) -> list[Any]:
    return [each for each in trainer.callbacks if hasattr(each, "time_remaining")]  # type: ignore[attr-defined]


def _now(trainer: Trainer) -> float:
    if (device := trainer.strategy.root_device).type != "cpu":
        torch.get_device_module(device).synchronize()
    return time.perf_counter()
