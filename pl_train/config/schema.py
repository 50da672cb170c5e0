"""The keys that a config may hold: LightningCLI's, and each feature's settings."""

import copy
import math
from dataclasses import dataclass, field, fields, is_dataclass, make_dataclass
from functools import cache
from typing import Any, get_args, get_type_hints

from jsonargparse import ArgumentParser
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from pl_train import features
from pl_train.compat.cli import Call
from pl_train.config.layers import OURS
from pl_train.errors import ConfigError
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
        ckpt_path: A checkpoint to evaluate or to resume from, or `best`, `last` or `step:N`, the state before step N.
            `all` has `validate` and `test` take each kept one in turn, and `export` averages a list.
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
    is_optional = kind.is_optional if key in SECTIONS else kind is str
    return (key, kind | None, None) if is_optional else (key, kind, field(default_factory=kind))


_FIELDS = [_field(key, kind) for key, kind in features.settings().items()]
Settings: Any = make_dataclass("Settings", _FIELDS, bases=(CommandSettings,))


OWN_KEYS = [each.name for each in fields(Settings)]


def holder(values: dict[str, Any], key: str) -> dict[str, Any]:
    """The mapping in a config's `values` that has our `key`."""
    return hidden if key in (hidden := values.get(OURS) or {}) else values


def own(values: dict[str, Any], key: str) -> Any:
    return holder(values, key).get(key)


def is_debug_run(values: dict[str, Any]) -> bool:
    return bool(own(values, "run")["debug"] or values["trainer"]["fast_dev_run"])


def section_keys(attribute: str) -> list[str]:
    """The dotted keys that the sections list under `attribute`, such as `free_on_resume`."""
    return [f"{key}.{name}".removesuffix(".*") for key, kind in SECTIONS.items() for name in getattr(kind, attribute)]


@cache
def settings_parser() -> ArgumentParser:
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(Settings, as_group=False)
    return parser


def read_settings(values: dict[str, Any]) -> Any:
    """Check our keys, and return them as `Settings`. Raises `ArgumentError`."""
    return _as_dataclass(Settings, settings_parser().parse_object(copy.deepcopy(values)).as_dict(), values, "")


def _as_dataclass(hint: Any, value: Any, given: Any, at: str) -> Any:
    """Stand in for the parser's `instantiate`, which would also build any class that a free mapping names."""
    kind = next(filter(is_dataclass, (hint, *get_args(hint))), None)
    if isinstance(value, float) and math.isnan(value):
        raise ConfigError(f"{at} must be a number, and is NaN.")
    if kind is None or value is None:
        return given if isinstance(value, dict) and isinstance(given, dict) else value
    if isinstance(value, list):
        return [_as_dataclass(kind, item, None, at) for item in value]
    hints, value = get_type_hints(kind), value if isinstance(value, dict) else value.as_dict()
    given = given if isinstance(given, dict) else {}
    parts = {name: (hints[name], item, given.get(name), f"{at}.{name}".lstrip(".")) for name, item in value.items()}
    return kind(**{name: _as_dataclass(*part) for name, part in parts.items()})  # type: ignore[operator]


class _BareCli(LightningCLI):
    """The CLI of a config without `cli`."""

    def __init__(self, objects: dict[str, Any]) -> None:
        self.objects = objects
        super().__init__(args=[], run=False, save_config_callback=None)

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(Trainer, "trainer")
        # Not required here, because a notebook may hand over an object instead.
        parser.add_lightning_class_args(LightningModule, "model", subclass_mode=True, required=False)
        parser.add_lightning_class_args(LightningDataModule, "data", subclass_mode=True, required=False)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        self.model, self.datamodule = self.objects.get("model", self.model), self.objects.get("data", self.datamodule)
        return super().instantiate_trainer(**kwargs)


def bare_call(objects: dict[str, Any]) -> Call:
    """`objects` holds a `model` or `data` that takes the place of the config's."""
    return Call(_BareCli, (objects,))
