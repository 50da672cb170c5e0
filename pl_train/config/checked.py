"""One config, merged, interpolated and checked against the classes that it names."""

import copy
import dataclasses
import json
import os
from argparse import ArgumentError
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
import yaml
from lightning.pytorch import LightningDataModule, LightningModule

from pl_train.config import explain, interpolation, keys, schema
from pl_train.config.layers import Flag, Layers, Source, escape
from pl_train.errors import ConfigError
from pl_train.feature import Section, Start
from pl_train.runtime import yaml_files
from pl_train.runtime.checkpoint_io import plain
from pl_train.runtime.isolation import quiet_libraries
from pl_train.runtime.layout import Layout
from pl_train.runtime.secrets import Secrets

TORCH_MODULES = {"optimizer": torch.optim, "lr_scheduler": torch.optim.lr_scheduler}


class _WrongKey(Exception):
    """Carries a key and its `ConfigError`."""


class Config:
    """A checked config. `values` has all keys as plain data, `settings` ours as objects, `components` the rest."""

    def __init__(
        self, sources: Sequence[Source], overrides: Sequence[tuple[str, Any]], objects: dict[str, Any] | None = None
    ) -> None:
        """`objects` holds a `model` or `data` that was made in Python, and takes the place of the config's."""
        self.objects = objects or {}
        as_text: set[str] = set()
        while True:
            self.layers = Layers(sources, overrides, as_text, schema.SWITCHES, schema.SHORTHANDS)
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
        with quiet_libraries():
            self._parse(self._resolved)

    def _parse(self, resolved: dict[str, Any]) -> None:
        self._resolved, values = resolved, copy.deepcopy(resolved)
        own_keys = [field.name for field in dataclasses.fields(schema.Settings)]
        for name in values:
            if name in ("fit", "validate", "test", "predict"):
                raise ConfigError(f"{self.layers.origin((name,))}: move the keys under `{name}:` to the top level.")
            if name not in (*schema.LIGHTNING_KEYS, *own_keys):
                raise explain.unknown_key((str(name),), [*schema.LIGHTNING_KEYS, "base", *own_keys], self.layers)
        for name in ("trainer", *schema.SECTIONS):
            if not isinstance(values.get(name), dict | None):
                raise ConfigError(f"{self.layers.origin((name,))}: {name} takes a mapping, not {values[name]!r:.60}.")
        for name, home in TORCH_MODULES.items():
            _qualify(values.get(name), home)
        explain.check_classes(values, self.layers)
        interval, inner_schedulers = self._take_interval(values), _take_inner_schedulers(values)
        parser = schema.settings_parser()
        try:
            self.components = schema.Components({key: values[key] for key in schema.LIGHTNING_KEYS if key in values})
            ours = parser.parse_object({key: values[key] for key in own_keys if key in values})
        except ArgumentError as error:
            known = [leaf.name for top in keys.all_keys() for leaf in top.leaves()]
            raise _WrongKey(*explain.explain(str(error), self.layers, known)) from None
        try:
            self.settings = schema.Settings(**parser.instantiate(ours).as_dict())
        except ValueError as error:
            raise explain.refusal_inside(error) from None

        dumped = self.components.parser.dump(self.components.config, skip_unset=False, skip_validation=True)
        theirs = yaml.safe_load(dumped)
        self.values: dict[str, Any] = {key: _without_objects(theirs.get(key)) for key in schema.LIGHTNING_KEYS}
        self.values |= json.loads(json.dumps(dataclasses.asdict(self.settings), default=str))
        # Unset, the seed is LightningCLI's: 0. Only an explicit `true` asks for a random one.
        seed = self.components.seed
        if seed is True and ("seed_everything" not in values or "PL_GLOBAL_SEED" in os.environ):
            seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        self.values["seed_everything"] = seed
        self.name: str = self.settings.run.name or self.layers.name or "run"
        self.flags = list(self.layers.flags)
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

    @property
    def sections(self) -> list[Section]:
        """Those that are switched on."""
        return [section for key in schema.SECTIONS if (section := getattr(self.settings, key))]

    def validate(self, command: str, layout: Layout) -> Layout:
        """Refuse keys that do not combine, and return the layout as the sections have adjusted it."""
        if not self.values["model"]:
            raise ConfigError("model: the config names no model. Add `model: {class_path: model.Net}`.")
        if self.values["trainer"]["barebones"]:
            raise ConfigError("trainer.barebones disables the logging and saving that pl-train needs.")
        for section in self.sections:
            layout = section.configure_ranks(layout)
            section.validate(self, command, layout.size)
        return layout

    def build(self) -> dict[str, Any]:
        """Build the config's objects. "trainer" holds the Trainer's arguments."""
        built = self.components.build()
        return vars(built) | self.objects | {"trainer": dict(vars(built.trainer))}

    def for_run(self, start: Start) -> dict[str, Any]:
        """The values to store with a run: its directory and seed filled in, and no one-time permissions."""
        values: dict[str, Any] = dict(self.values)
        values.update(weights_only=None, seed_everything=False if start.seed is None else start.seed)
        values["run"] = values["run"] | {"dir": str(start.run_dir.path), "name": self.name}
        for key, name in (each.split(".") for each in schema.section_keys("one_time")):
            values[key] = values[key] and values[key] | {name: False}
        return values

    def to_yaml(self, values: dict[str, Any]) -> str:
        """Text that reads back as `values`."""
        return yaml_files.to_yaml(_for_file(values, self.secrets))

    def _describe_object(self, key: str, given: Any) -> None:
        explain.refuse_old_package(type(given))
        base = LightningModule if key == "model" else LightningDataModule
        if not isinstance(given, base):
            raise ConfigError(f"{key}= takes a {base.__name__} object, and got {given!r:.60}.")
        arguments = {name: value for name, value in plain(given.hparams).items() if not name.startswith("_")}
        described = {"class_path": f"{type(given).__module__}.{type(given).__qualname__}", "init_args": arguments}
        self.values[key] = json.loads(json.dumps(described, default=str))


def _without_objects(value: Any) -> Any:
    """Drop defaults that YAML cannot hold, such as a lambda, so that the class's own apply again."""

    def is_object(item: Any) -> bool:
        if isinstance(item, list):
            return any(map(is_object, item))
        return isinstance(item, str) and item.startswith("Unable to serialize instance")

    if isinstance(value, dict):
        return {name: _without_objects(item) for name, item in value.items() if not is_object(item)}
    return [_without_objects(item) for item in value] if isinstance(value, list) else value


def _qualify(spec: Any, home: ModuleType) -> None:
    """Resolve a bare name to torch's class, even if bitsandbytes or DeepSpeed has one of the same name."""
    if not isinstance(spec, dict) or not isinstance(name := spec.get("class_path"), str) or not hasattr(home, name):
        return
    arguments = spec["init_args"] if isinstance(spec.get("init_args"), dict) else {}
    spec["class_path"] = f"{'lightning.pytorch.cli' if 'monitor' in arguments else home.__name__}.{name}"
    for inner in arguments.get("schedulers") or ():
        _qualify(inner, home)


def _take_inner_schedulers(values: dict[str, Any]) -> Any:
    """Remove the schedulers inside SequentialLR or ChainedScheduler, which the parser refuses without an optimizer."""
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
