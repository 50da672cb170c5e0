"""One config, merged, interpolated and checked against the classes that it names."""

import copy
import dataclasses
import json
import os
import typing
from argparse import ArgumentError
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import yaml
from lightning.pytorch import LightningDataModule, LightningModule

from pl_train.checkpoint.storage import plain
from pl_train.config import explain, files, interpolation, schema
from pl_train.config.layers import Flag, Layers, Source, escape
from pl_train.errors import ConfigError
from pl_train.secrets import Secrets
from pl_train.tracking.terminal import without_chatter

TORCH_HOMES = {"optimizer": torch.optim, "lr_scheduler": torch.optim.lr_scheduler}


class _WrongKey(Exception):
    """Carries a key and its `ConfigError`."""


def known_keys(cls: Any = schema.Settings, prefix: str = "") -> list[str]:
    """The dotted names of our own keys."""
    names = []
    for name, hint in typing.get_type_hints(cls).items():
        inner = next((part for part in (hint, *typing.get_args(hint)) if dataclasses.is_dataclass(part)), None)
        names += known_keys(inner, f"{prefix}{name}.") if inner else [prefix + name]
    return names


class Config:
    """`values` has every setting as plain data, `settings` has ours as objects, and `components` builds the rest."""

    def __init__(
        self, sources: Sequence[Source], overrides: Sequence[tuple[str, Any]], objects: dict[str, Any] | None = None
    ) -> None:
        """`objects` holds a `model` or `data` that was made in Python, and takes the place of the config's."""
        self.objects = objects or {}
        as_text: set[str] = set()
        while True:
            self.layers = Layers(sources, overrides, as_text)
            resolved, self.secrets = interpolation.resolve(self.layers)
            try:
                self._parse({key: value for key, value in resolved.items() if key not in self.objects})
                return
            except _WrongKey as wrong:
                key, error = wrong.args
                flag = self.layers.flags.get(key)
                if flag in as_text or not any(name == flag and isinstance(value, Flag) for name, value in overrides):
                    raise ConfigError(self.secrets.mask(str(error))) from None
                as_text.add(str(flag))  # such as `--run.name 2024`

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("layers", "secrets", "objects", "_resolved")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        with without_chatter():
            self._parse(self._resolved)

    def _parse(self, resolved: dict[str, Any]) -> None:
        self._resolved, values = resolved, copy.deepcopy(resolved)
        own_keys = [field.name for field in dataclasses.fields(schema.Settings)]
        for name in values:
            if name in ("fit", "validate", "test", "predict"):
                raise ConfigError(
                    f"{self.layers.origin((name,))}: move the keys under `{name}:` to the top of the file."
                )
            if name not in (*schema.LIGHTNING_KEYS, *own_keys):
                raise explain.unknown_key((str(name),), [*schema.LIGHTNING_KEYS, "base", *own_keys], self.layers)
        for name in ("trainer", *(key.split(".")[0] for key in known_keys() if "." in key)):
            if not isinstance(values.get(name), dict | None):
                raise ConfigError(
                    f"{self.layers.origin((name,))}: {name} takes a mapping of keys, not {values[name]!r:.60}."
                )
        for name, home in TORCH_HOMES.items():
            _qualify(values.get(name), home)
        explain.check_classes(values, self.layers)
        interval, inner_schedulers = self._take_interval(values), _take_inner_schedulers(values)
        parser = schema.settings_parser()
        try:
            self.components = schema.Components({key: values[key] for key in schema.LIGHTNING_KEYS if key in values})
            ours = parser.parse_object({key: values[key] for key in own_keys if key in values})
        except ArgumentError as error:
            trainer = [f"trainer.{name}" for name in schema.Components(None).config.trainer.as_dict()]
            raise _WrongKey(*explain.explain(str(error), self.layers, [*known_keys(), *trainer])) from None
        try:
            self.settings = schema.Settings(**parser.instantiate(ours).as_dict())
        except ValueError as error:
            raise explain.refusal_inside(error) from None

        theirs = yaml.safe_load(
            self.components.parser.dump(self.components.config, skip_unset=False, skip_validation=True)
        )
        self.values: dict[str, Any] = {key: _without_objects(theirs.get(key)) for key in schema.LIGHTNING_KEYS}
        self.values |= json.loads(json.dumps(dataclasses.asdict(self.settings), default=str))
        # Unset, the seed is LightningCLI's: 0. Only an explicit `true` asks for a random one.
        seed = self.components.seed
        if seed is True and ("seed_everything" not in values or "PL_GLOBAL_SEED" in os.environ):
            seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        self.values["seed_everything"] = seed
        if self.values["lr_scheduler"]:
            self.values["lr_scheduler"]["interval"] = interval
        for key, given in self.objects.items():
            self._describe_object(key, given)
        if inner_schedulers:
            self.values["lr_scheduler"]["init_args"]["schedulers"] = inner_schedulers

    def _take_interval(self, values: dict[str, Any]) -> str | None:
        scheduler, key = values.get("lr_scheduler"), ("lr_scheduler", "interval")
        interval = scheduler.pop("interval", None) if isinstance(scheduler, dict) else None
        if interval not in (None, "step", "epoch"):
            raise ConfigError(f"{self.layers.origin(key)}: lr_scheduler.interval is step or epoch, not {interval!r}.")
        return interval

    @property
    def given(self) -> set[str]:
        """The dotted keys that a file or flag has set."""
        return {".".join(key) for key in self.layers.origins}

    @property
    def masked(self) -> dict[str, Any]:
        """The values without secrets: what may be stored and logged."""
        return copy.deepcopy(self.secrets.mask(self.values))

    def settled(self, run_dir: Path, seed: int | None) -> dict[str, Any]:
        """The values with what was left open filled in, and without the permissions that hold for one command."""
        run = self.values["run"] | {"dir": str(run_dir), "name": self.name, "accept_changes": False}
        once = {"run": run, "weights_only": None, "prediction": self.values["prediction"] | {"overwrite": False}}
        return self.values | once | {"seed_everything": False if seed is None else seed}

    @property
    def name(self) -> str:
        return self.settings.run.name or self.layers.name or "run"

    def to_yaml(self, values: dict[str, Any]) -> str:
        """Text that reads back as `values`."""
        return files.to_yaml(_for_file(values, self.secrets))

    def _describe_object(self, key: str, given: Any) -> None:
        explain.refuse_old_package(type(given))
        base = LightningModule if key == "model" else LightningDataModule
        if not isinstance(given, base):
            raise ConfigError(f"{key}= takes a {base.__name__} object, and got {given!r:.60}.")
        arguments = {name: value for name, value in plain(given.hparams).items() if not name.startswith("_")}
        described = {"class_path": f"{type(given).__module__}.{type(given).__qualname__}", "init_args": arguments}
        self.values[key] = json.loads(json.dumps(described, default=str))


def _without_objects(value: Any) -> Any:
    """A default that YAML cannot hold, such as a lambda, is left out, so that the class's own applies again."""

    def is_object(item: Any) -> bool:
        if isinstance(item, list):
            return any(map(is_object, item))
        return isinstance(item, str) and item.startswith("Unable to serialize instance")

    if isinstance(value, dict):
        return {name: _without_objects(item) for name, item in value.items() if not is_object(item)}
    return [_without_objects(item) for item in value] if isinstance(value, list) else value


def _qualify(spec: Any, home: ModuleType) -> None:
    """A bare name means torch's class, also once bitsandbytes or DeepSpeed has brought a namesake."""
    if not isinstance(spec, dict) or not isinstance(name := spec.get("class_path"), str) or not hasattr(home, name):
        return
    arguments = spec["init_args"] if isinstance(spec.get("init_args"), dict) else {}
    spec["class_path"] = f"{'lightning.pytorch.cli' if 'monitor' in arguments else home.__name__}.{name}"
    for inner in arguments.get("schedulers") or ():
        _qualify(inner, home)


def _take_inner_schedulers(values: dict[str, Any]) -> Any:
    """Those of SequentialLR and ChainedScheduler, which the parser refuses for lack of an optimizer."""
    scheduler = values.get("lr_scheduler")
    arguments = scheduler.get("init_args") if isinstance(scheduler, dict) else None
    if not isinstance(arguments, dict) or "schedulers" not in arguments:
        return None
    inner, arguments["schedulers"] = arguments["schedulers"], []
    return inner


def _for_file(value: Any, secrets: Secrets) -> Any:
    if isinstance(value, dict):
        return {name: _for_file(item, secrets) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_for_file(item, secrets) for item in value]
    if isinstance(value, str):
        value = Secrets({name: escape(secret) for name, secret in secrets.values.items()}).mask(escape(value))
    return secrets.mask(value)
