"""The callback that records a trial's scores, and stops it when it has fallen behind."""

import math
import signal
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from pl_train.commands.sweep import trials
from pl_train.compat.loop_state import next_step
from pl_train.features.checkpoint.monitor import Monitor
from pl_train.hooks import Hooks, SafePoint
from pl_train.runtime.run_length import fraction_done
from pl_train.runtime.yaml_files import as_list


class Pruner(Hooks):
    """It stops a run as a signal does, which leaves it saved and ready to be resumed."""

    def __init__(self, folder: Path, number: int) -> None:
        self._folder, self._number = folder, number
        self._is_validated = False

    def join(self, arguments: dict[str, Any]) -> None:
        arguments["callbacks"] = [*as_list(arguments["callbacks"]), self]

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_validated = trainer.state.fn == "fit" and not trainer.sanity_checking

    def on_safe_point(self, trainer: Trainer, point: SafePoint) -> None:
        is_scored, self._is_validated = (
            self._is_validated or (point.ends_epoch and not trainer.enable_validation),
            False,
        )
        if not is_scored:
            return
        monitor = next(each for each in trainer.callbacks if isinstance(each, Monitor))  # type: ignore[attr-defined]
        if not monitor.settle(trainer) or not trainer.is_global_zero:
            return
        choice, step = monitor.choice, next_step(trainer, point.position)
        score = float(trainer.callback_metrics.get(choice.name, math.nan)) * (1 if choice.mode == "min" else -1)
        done = fraction_done(trainer, trainer.global_step, trainer.fit_loop.total_batch_idx + 1)
        with trials.opened(self._folder) as record:
            trial = record["trials"][self._number]
            if trial["scores"] and step <= trial["scores"][-1][0]:  # a resume has repeated it
                return
            trial["scores"].append([step, score if math.isfinite(score) else None])
            trial["is_behind"] = not point.ends_run and trials.is_behind(trial, record["trials"], done)
        if trial["is_behind"]:
            print(f"Pruned at step {step:,}: its {choice.name} is behind that of the other trials.")
            monitor.context.stop(signal.SIGTERM, None)
