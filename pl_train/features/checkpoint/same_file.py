"""Notices that a run which is still training has replaced the checkpoint that a command has chosen."""

from typing import Any

from lightning.pytorch import Trainer

from pl_train.errors import ConfigError
from pl_train.feature import SHAPES_MODEL, Feature
from pl_train.runtime.checkpoint_io import step_of
from pl_train.runtime.remote.urls import shown


class SameCheckpoint(Feature):
    """Refuses a checkpoint of another step than was chosen, as each rank opens it by name once the model is built."""

    commands = SHAPES_MODEL
    _is_checked = False

    def is_enabled(self) -> bool:
        return self.context.start.ckpt_step is not None

    def on_checkpoint_read(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        start = self.context.start
        if self._is_checked or not start.ckpt_path or str(trainer.ckpt_path) != str(start.ckpt_path):
            return
        self._is_checked = True
        if (step := step_of(checkpoint)) != start.ckpt_step:
            raise ConfigError(
                f"{shown(start.ckpt_path)} was of step {start.ckpt_step:,} when this command began, and training has "
                f"since replaced it with step {step:,}. Run the command again, or give it a copy as --ckpt_path."
            )
