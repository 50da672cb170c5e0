"""The keys that a config may hold: LightningCLI's, and each feature's settings."""

from dataclasses import dataclass, field, make_dataclass
from functools import cache
from typing import Any

from jsonargparse import ArgumentParser, Namespace
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from pl_train import features
from pl_train.feature import Section

LIGHTNING_KEYS = ("seed_everything", "model", "data", "trainer", "optimizer", "lr_scheduler")
SECTIONS = {key: kind for key, kind in features.settings().items() if Section in getattr(kind, "__mro__", ())}
# The sections that `key: true` switches on, and those that `key: TEXT` sets one field of.
SWITCHES = [key for key, kind in SECTIONS.items() if kind.is_optional and not kind.shorthand]
SHORTHANDS = {key: kind.shorthand for key, kind in SECTIONS.items() if kind.shorthand}


@dataclass(kw_only=True)
class CommandSettings:
    """The arguments of LightningCLI's commands.

    Args:
        ckpt_path: A checkpoint to evaluate or to resume from, or `best` or `last`.
        weights_only: False allows a checkpoint or weights file to run code when it is loaded.
        verbose: Whether `validate` and `test` print their metrics.
        return_predictions: Whether `Run.predict` also returns the predictions, which holds them all in memory.
    """

    ckpt_path: str | None = None
    weights_only: bool | None = None
    verbose: bool = True
    return_predictions: bool | None = None

    @property
    def trusted(self) -> bool:
        return self.weights_only is False


def _field(key: str, kind: Any) -> tuple[str, Any, Any]:
    is_optional = key in SECTIONS and kind.is_optional
    return (key, kind | None, None) if is_optional else (key, kind, field(default_factory=kind))


_FIELDS = [_field(key, kind) for key, kind in features.settings().items()]
Settings: Any = make_dataclass("Settings", _FIELDS, bases=(CommandSettings,))


def section_keys(attribute: str) -> list[str]:
    """The dotted keys that the sections list under `attribute`, such as `free_on_resume`."""
    return [f"{key}.{name}".removesuffix(".*") for key, kind in SECTIONS.items() for name in getattr(kind, attribute)]


@cache
def settings_parser() -> ArgumentParser:
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(Settings, as_group=False)
    return parser


class Components(LightningCLI):
    """LightningCLI's parser and instantiation, as two separate steps, and with no trainer or command of its own."""

    def __init__(self, values: dict[str, Any] | None) -> None:
        super().__init__(args=values, run=False, save_config_callback=None, parser_kwargs={"exit_on_error": False})

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(Trainer, "trainer")
        # Not required here, because a notebook may hand over an object instead.
        parser.add_lightning_class_args(LightningModule, "model", subclass_mode=True, required=False)
        parser.add_lightning_class_args(LightningDataModule, "data", subclass_mode=True, required=False)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_object(args or {})
        # Seeding waits until the run is known, as a resume takes the seed that it started with.
        self.seed, self.config.seed_everything = self.config.seed_everything, False

    def instantiate_classes(self) -> None:
        """Nothing is built until `build`."""

    def build(self) -> Namespace:
        try:
            return self.parser.instantiate_classes(self.config)
        except ValueError as error:
            raised: BaseException = error
        # The parser wraps what a constructor raises, wherever the key may also be null.
        while str(raised).startswith("Does not validate against any of the Union") and raised.__cause__:
            raised = raised.__cause__
        raise raised
