"""`countdown`: Count the batches down, and say what is left."""

from dataclasses import dataclass
from pathlib import Path

from pl_train.errors import ConfigError
from pl_train.feature import Feature, Section


@dataclass
class Settings(Section):
    """Count the training batches down from a number.

    Args:
        start: The number to count down from.
        file: Write what is left to this file at the end.
    """

    start: int = 100
    file: str | None = None

    is_optional = True
    free_on_resume = paths = ("file",)
    in_dry_run = {"file": None}

    def validate(self, config, command, ranks):
        if config.settings.ema:
            raise ConfigError("countdown does not combine with ema.")


class Countdown(Feature):
    """Counts the batches."""

    before = {"Checkpointer": "a save must see the batch counted"}
    saves = {"countdown": "The number of batches so far."}

    def __init__(self, context):
        super().__init__(context)
        self.batches = context.saved.get("countdown", 0)

    def describe(self):
        return {"countdown": f"from {self.settings.start - self.batches}"}

    def on_train_batch_end(self, *_):
        self.batches += 1

    def save(self, trainer, checkpoint):
        return {"countdown": self.batches}

    def on_train_end(self, trainer, pl_module):
        if self.settings.file:
            Path(self.settings.file).write_text(str(self.settings.start - self.batches))
