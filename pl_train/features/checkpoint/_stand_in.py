"""The `trainer.checkpoint_callback` and `progress_bar_callback` of a run in which ours do their work.

The module's name is private, or jsonargparse would find a config's bare `ModelCheckpoint` ambiguous.
"""

from typing import Any

import torch
from lightning.pytorch import callbacks

from pl_train.feature import STAGES, Feature, ReplayJob
from pl_train.features.checkpoint.checkpointer import Checkpointer
from pl_train.runtime.remote.local_copy import fetched
from pl_train.runtime.run_dir import RunDir


class ModelCheckpoint(callbacks.ModelCheckpoint):
    """Describes the run's own checkpoints. It is not among the callbacks, so it saves nothing."""

    def __init__(self, run_dir: RunDir, checkpointer: Checkpointer | None, replay: ReplayJob | None) -> None:
        super().__init__(dirpath=run_dir.checkpoints)
        self._run_dir, self._checkpointer, self._replay = run_dir, checkpointer, replay
        self.dirpath = str(run_dir.checkpoints)
        del self.best_model_path, self.last_model_path
        if checkpointer:
            del self.best_model_score, self.monitor, self.mode

    def __getattr__(self, name: str) -> Any:
        if name in ("best_model_path", "last_model_path"):
            if self._replay:
                self._replay.doubts.append(f"your code reads {name}, which is empty in a replay")
            if self._checkpointer:
                self._checkpointer.wait_for_files()
            path = self._run_dir.trained_weights() if name == "best_model_path" else self._run_dir.last
            return str(fetched(path)) if path and path.exists() else ""
        if name not in ("monitor", "mode", "best_model_score") or not self._checkpointer:
            raise AttributeError(f"'ModelCheckpoint' object has no attribute {name!r}")
        choice, best = self._checkpointer.monitor.choice, self._checkpointer.best.first
        return {"monitor": choice.name, "mode": choice.mode}.get(name) or (best and torch.tensor(best["value"]))


class ProgressBar(callbacks.TQDMProgressBar):
    """A bar that is never drawn."""

    def print(self, *args: Any, **kwargs: Any) -> None:
        print(*args, **kwargs)


class StandIn(Feature):
    """Answers for the default ModelCheckpoint and progress bar that Lightning would have added."""

    commands = STAGES

    def is_enabled(self) -> bool:
        return True

    def after_trainer(self, trainer: Any) -> None:
        arguments = self.context.built["trainer"]
        if arguments["enable_checkpointing"] is not False:
            checkpointer = next((each for each in self.context.features if isinstance(each, Checkpointer)), None)
            trainer.stand_in_checkpoint = ModelCheckpoint(self.context.start.run_dir, checkpointer, self.context.replay)
        if arguments["enable_progress_bar"] is not False:
            trainer.stand_in_bar = ProgressBar()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if trainer.stand_in_bar:
            trainer.stand_in_bar.setup(trainer, pl_module, stage)
