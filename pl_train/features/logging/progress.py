"""The progress display."""

import math
import shutil
import time
from typing import Any

import rich.console
import rich.progress
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from torch import Tensor

from pl_train.compat.loop_state import current_step
from pl_train.feature import STAGES, Feature
from pl_train.features.logging.startup import total_steps
from pl_train.features.logging.throughput import START_UP_BATCHES
from pl_train.runtime.console import duration
from pl_train.runtime.yaml_files import as_list

SECONDS_BETWEEN_DRAWS = 0.2
SECONDS_BETWEEN_LINES = 10.0
BAR_WIDTH = 20


def values(metrics: dict[str, Any]) -> str:
    scalars = {name: each for name, each in metrics.items() if not isinstance(each, Tensor) or each.numel() == 1}
    return "  ".join(f"{name} {float(value):.4g}" for name, value in scalars.items())


class ProgressDisplay(Feature):
    """Shows a bar on a terminal, and elsewhere a plain line now and then. Between draws a step only reads the clock."""

    commands = STAGES
    _next_draw = _next_line = 0.0
    _batches, _began = 0, (0.0, 0, 0.0)  # the time, step and fraction done once the run has started up
    _loss: Any = None
    _total: int | None = None

    def is_enabled(self) -> bool:
        arguments = self.context.built["trainer"]
        has_own_bar = any(isinstance(each, ProgressBar) for each in as_list(arguments["callbacks"]))
        return self.ranks.rank == 0 and arguments["enable_progress_bar"] is not False and not has_own_bar

    def before_trainer(self, arguments: dict[str, Any]) -> None:
        # rich only renders the bar. Its live display would redirect the output, and a kill would leave no cursor.
        self._renderer = rich.console.Console(force_terminal=True, force_jupyter=False)
        self._bar = rich.progress.Progress(rich.progress.BarColumn(BAR_WIDTH), console=self._renderer)
        self._task = self._bar.add_task("", total=1)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._total, self._steps_done = total_steps(trainer), self.context.start_step

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        self._loss = outputs.get("loss") if isinstance(outputs, dict) else None
        now = time.monotonic()
        self._batches, self._steps_done = self._batches + 1, current_step(trainer) + 1
        if self._batches <= START_UP_BATCHES:
            self._began = now, trainer.global_step, self._fraction(trainer) or 0.0
        if now < self._next_draw:
            return
        self._next_draw = now + SECONDS_BETWEEN_DRAWS
        if self.context.console.is_live:
            self._draw(self._fraction(trainer), self._status(trainer))
        elif now >= self._next_line:
            # Further apart as the run gets older, so that a week's log stays short.
            self._next_line = now + min(300, max(SECONDS_BETWEEN_LINES, (now - self._began[0]) / 20))
            print(self._status(trainer))

    def _fraction(self, trainer: Trainer) -> float | None:
        if self._total:
            return min(1.0, trainer.global_step / self._total)
        if (trainer.max_epochs or -1) < 1:
            return None
        within = (trainer.fit_loop.batch_idx + 1) / trainer.num_training_batches
        return min(1.0, (trainer.current_epoch + within) / (trainer.max_epochs or 1))

    def _position(self, trainer: Trainer) -> str:
        if not trainer.lightning_module.automatic_optimization:  # where `global_step` counts each optimizer
            return f"step {self._steps_done}  epoch {trainer.current_epoch}"
        return f"step {trainer.global_step}{f'/{self._total}' if self._total else ''}  epoch {trainer.current_epoch}"

    def _status(self, trainer: Trainer) -> str:
        shown = dict(trainer.progress_bar_metrics)
        if self._loss is not None and not any("loss" in name and not name.startswith("val") for name in shown):
            shown = {"loss": self._loss * trainer.accumulate_grad_batches, **shown}
        parts, fraction = [self._position(trainer)], self._fraction(trainer)
        if trainer.global_step > self._began[1]:
            seconds = time.monotonic() - self._began[0]
            parts.append(f"{(trainer.global_step - self._began[1]) / seconds:.1f} steps/s")
            if fraction and fraction > self._began[2]:
                parts.append(f"{duration(seconds * (1 - fraction) / (fraction - self._began[2]))} left")
        return "  ".join([*parts, values(shown)]).rstrip()

    def _draw(self, fraction: float | None, text: str) -> None:
        console, bar = self.context.console, ""
        columns = 140 if console.is_notebook else shutil.get_terminal_size().columns
        if fraction is not None and BAR_WIDTH + 1 + len(text) < columns:
            self._bar.update(self._task, completed=fraction)
            with self._renderer.capture() as rendered:
                self._renderer.print(self._bar)
            bar = rendered.get().rstrip("\n") + " "
        console.show_status(bar + text[: columns - 1])

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._before = dict(trainer.callback_metrics)

    def on_validation_batch_end(self, trainer: Trainer, *arguments: Any) -> None:
        batch_idx, dataloader_idx = (*arguments[3:], 0)[:2]  # with one loader, Lightning leaves out its index
        now = time.monotonic()
        if now < self._next_draw or trainer.sanity_checking:
            return
        self._next_draw = now + SECONDS_BETWEEN_DRAWS
        stage = "test" if trainer.testing else "predict" if trainer.predicting else "val"
        total = getattr(trainer, f"num_{stage}_batches")[dataloader_idx]
        text = f"{stage} batch {batch_idx + 1}" + (f"/{total}" if total < math.inf else "")
        if self.context.console.is_live:
            self._draw((batch_idx + 1) / total if total < math.inf else None, text)
        elif trainer.state.fn != "fit" and now >= self._next_line:
            if self._next_line:
                print(text)
            self._next_line = now + SECONDS_BETWEEN_LINES

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end  # type: ignore[assignment]

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            fresh = [
                (name, each) for name, each in trainer.callback_metrics.items() if each is not self._before.get(name)
            ]
            print(f"{self._position(trainer)}  {values(dict(fresh[:6]))}".rstrip())
