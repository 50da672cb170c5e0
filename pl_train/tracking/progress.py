"""The opening block and the progress display."""

import math
import shutil
import time
from datetime import timedelta
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from pl_train.internals.hooks import Hooks
from pl_train.internals.reentry import batch_size_of
from pl_train.speed.throughput import START_UP_BATCHES
from pl_train.tracking.terminal import Terminal

SECONDS_BETWEEN_DRAWS = 0.2
SECONDS_BETWEEN_LINES = 10.0
BAR_WIDTH = 20


def print_block(facts: dict[str, str]) -> None:
    for name, text in facts.items():
        print(f"{name:<11} " + text.replace("\n", "\n" + " " * 12))


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))).removeprefix("0:")


def values(metrics: dict[str, Any]) -> str:
    scalars = {name: each for name, each in metrics.items() if not isinstance(each, Tensor) or each.numel() == 1}
    return "  ".join(f"{name} {float(value):.4g}" for name, value in scalars.items())


class Opening(Hooks):
    def __init__(self, facts: dict[str, str], asked_precision: Any) -> None:
        self.facts, self.asked_precision = facts, asked_precision
        self._counts = ""

    def on_model_ready(self, trainer: Trainer) -> None:
        parameters = [each for each in trainer.lightning_module.parameters() if not nn.parameter.is_lazy(each)]
        total, trainable = (
            sum(each.numel() for each in parameters if each.requires_grad or all_) for all_ in (True, False)
        )
        self._counts = f"{total:,} parameters, {trainable:,} trainable"

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        size, ranks, accumulation = (
            batch_size_of(trainer.train_dataloader),
            trainer.world_size,
            trainer.accumulate_grad_batches,
        )
        factors = f"{ranks} rank{'s' * (ranks > 1)} x {accumulation} accumulated"
        batch = f"{size * ranks * accumulation} ({size} x {factors})" if size else f"of varied size ({factors})"
        steps = _total_steps(trainer)
        length = (
            f"{steps:,} steps" if steps else f"up to {trainer.max_epochs} epochs".replace("up to -1 epochs", "no limit")
        )
        self._print(trainer, {"batch": batch, "length": length})

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._print(trainer, {})

    on_test_start = on_predict_start = on_validation_start

    def _print(self, trainer: Trainer, more: dict[str, str]) -> None:
        device, precision = trainer.strategy.root_device.type, str(trainer.precision)
        nodes = f" on {trainer.num_nodes} nodes" if trainer.num_nodes > 1 else ""
        strategy = f", {type(trainer.strategy).__name__.removesuffix('Strategy')}" if trainer.world_size > 1 else ""
        if str(self.asked_precision) in ("16", "16-mixed") and precision == "bf16-mixed":
            precision += " (in place of 16-mixed, which Lightning does not run on a CPU)"
        model = f"{type(trainer.lightning_module).__name__}, {self._counts}"
        print_block(
            {"devices": f"{trainer.world_size} x {device}{nodes}{strategy}", "precision": precision, "model": model}
            | more
            | self.facts
        )


def _total_steps(trainer: Trainer) -> int | None:
    steps = trainer.estimated_stepping_batches
    if not trainer.lightning_module.automatic_optimization:
        # Lightning counts a step for each of the optimizers, and only the module knows how many it takes.
        return trainer.max_steps if trainer.max_steps > 0 else None
    return int(steps) if 0 < steps < math.inf else None


class Progress(Hooks):
    """A bar on a terminal, and elsewhere a plain line now and then. Between draws a step only reads the clock."""

    def __init__(self, terminal: Terminal) -> None:
        self.terminal = terminal
        self._next_draw = self._next_line = 0.0
        self._batches, self._began = 0, (0.0, 0, 0.0)  # the time, step and share done once the run has started up
        self._loss: Any = None
        self._total: int | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._total = _total_steps(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        self._loss = outputs.get("loss") if isinstance(outputs, dict) else None
        now = time.monotonic()
        self._batches += 1
        if self._batches <= START_UP_BATCHES:
            self._began = now, trainer.global_step, self._share(trainer) or 0.0
        if now < self._next_draw:
            return
        self._next_draw = now + SECONDS_BETWEEN_DRAWS
        if self.terminal.is_live:
            self._draw(self._share(trainer), self._status(trainer))
        elif now >= self._next_line:
            # Further apart as the run gets older, so that a week's log stays short.
            self._next_line = now + min(300, max(SECONDS_BETWEEN_LINES, (now - self._began[0]) / 20))
            print(self._status(trainer))

    def _share(self, trainer: Trainer) -> float | None:
        if self._total:
            return min(1.0, trainer.global_step / self._total)
        if (trainer.max_epochs or -1) < 1:
            return None
        within = (trainer.fit_loop.batch_idx + 1) / trainer.num_training_batches
        return min(1.0, (trainer.current_epoch + within) / (trainer.max_epochs or 1))

    def _place(self, trainer: Trainer) -> str:
        return f"step {trainer.global_step}{f'/{self._total}' if self._total else ''}  epoch {trainer.current_epoch}"

    def _status(self, trainer: Trainer) -> str:
        shown = dict(trainer.progress_bar_metrics)
        if self._loss is not None and not any("loss" in name and not name.startswith("val") for name in shown):
            shown = {"loss": self._loss * trainer.accumulate_grad_batches, **shown}
        parts, share = [self._place(trainer)], self._share(trainer)
        if trainer.global_step > self._began[1]:
            seconds = time.monotonic() - self._began[0]
            parts.append(f"{(trainer.global_step - self._began[1]) / seconds:.1f} steps/s")
            if share and share > self._began[2]:
                parts.append(f"{duration(seconds * (1 - share) / (share - self._began[2]))} left")
        return "  ".join([*parts, values(shown)]).rstrip()

    def _draw(self, share: float | None, text: str) -> None:
        filled = round(BAR_WIDTH * (share or 0))
        bar = "" if share is None else f"[{'=' * filled:{BAR_WIDTH}}] "
        columns = 140 if self.terminal.is_notebook else shutil.get_terminal_size().columns
        self.terminal.show_status((bar * (len(bar + text) < columns) + text)[: columns - 1])

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._before = dict(trainer.callback_metrics)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        now = time.monotonic()
        if now < self._next_draw or trainer.sanity_checking:
            return
        self._next_draw = now + SECONDS_BETWEEN_DRAWS
        stage = "test" if trainer.testing else "predict" if trainer.predicting else "val"
        total = getattr(trainer, f"num_{stage}_batches")[dataloader_idx]
        text = f"{stage} batch {batch_idx + 1}" + (f"/{total}" if total < math.inf else "")
        if self.terminal.is_live:
            self._draw((batch_idx + 1) / total if total < math.inf else None, text)
        elif trainer.state.fn != "fit" and now >= self._next_line:
            if self._next_line:
                print(text)
            self._next_line = now + SECONDS_BETWEEN_LINES

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            fresh = {
                name: each for name, each in trainer.callback_metrics.items() if each is not self._before.get(name)
            }
            print(f"{self._place(trainer)}  {values(dict(list(fresh.items())[:6]))}".rstrip())
