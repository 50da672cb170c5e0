"""`checkpoint`: Set when to save, and which metric picks the best."""

from dataclasses import dataclass
from typing import Any, Literal

from pl_train.errors import ConfigError
from pl_train.feature import Config, Feature, Section


@dataclass
class Settings(Section):
    """What is saved, and when. A run also saves after each validation, on a signal and at its end.

    Args:
        every_steps: Save after this many optimizer steps.
        every_minutes: Save when this long has passed since the last save.
        monitor: The logged metric that picks best.ckpt. By default val_loss, else that of your ModelCheckpoint or
            EarlyStopping, else val/loss.
        mode: Whether the lowest or the highest value of `monitor` is best. By default, what those callbacks, the
            metric's `higher_is_better` or its name say, else min.
        keep_best: How many of the best checkpoints to keep.
        keep_every: Also keep a checkpoint every this many steps, for `ckpt_path: step:N` to start from.
        background: Write checkpoints while training goes on, from a copy in main memory. False saves in place.
        trainable_only: Leave frozen weights out of checkpoints.
        replay: False resumes an iterable dataset at once, without loading its consumed batches again. Not exact.
        attributes: Save and restore the plain attributes that training changes in your objects. False only names them.
    """

    every_steps: int | None = None
    every_minutes: float | None = 10.0
    monitor: str | None = None
    mode: Literal["min", "max"] | None = None
    keep_best: int = 1
    trainable_only: bool = False
    replay: bool = True
    attributes: bool = True
    background: bool = True
    keep_every: int | None = None

    free_on_resume, in_dry_run = ("*",), {"keep_best": 0, "keep_every": None}

    def __post_init__(self) -> None:
        for name in ("every_steps", "every_minutes", "keep_every"):
            if (value := getattr(self, name)) is not None and value <= 0:
                raise ConfigError(f"checkpoint.{name} must be above 0, or null for never.")
        if self.keep_best < 0:
            raise ConfigError("checkpoint.keep_best cannot be negative.")

    def validate(self, config: Config, command: str, ranks: int) -> None:
        if command == "fit" and self.keep_every and config.values["trainer"]["enable_checkpointing"] is False:
            raise ConfigError("checkpoint.keep_every saves checkpoints, and trainer.enable_checkpointing is false.")


def is_saving(arguments: dict[str, Any]) -> bool:
    """Whether a Trainer with these arguments writes checkpoints."""
    return arguments["enable_checkpointing"] is not False and not arguments["fast_dev_run"]


class NoCheckpoints(Feature):
    """Says so when the Trainer's arguments turn saving off."""

    def is_enabled(self) -> bool:
        return not is_saving(self.context.built["trainer"])

    def describe(self) -> dict[str, str]:
        return {"checkpoints": "off, so this run cannot be resumed"}
