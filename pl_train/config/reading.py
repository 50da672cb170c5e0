"""Merges a config's sources and has the parsers read the result, again if they show that merging erred."""

import copy
from argparse import ArgumentError
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from pl_train.compat.cli_parser import Parser
from pl_train.config import explain, interpolation, keys, schema
from pl_train.config.hyperparameters import from_checkpoint
from pl_train.config.interpolation import leaves
from pl_train.config.layers import OURS, Flag, Layers, Shape, Source
from pl_train.errors import ConfigError
from pl_train.runtime.yaml_files import Key

TORCH_MODULES = {"optimizer": torch.optim, "lr_scheduler": torch.optim.lr_scheduler}


class Reading:
    """The result of reading: `resolved` is the merged config, `parsed` the CLI's part of it and `settings` ours."""

    def __init__(
        self,
        parser: Parser,
        sources: Sequence[Source],
        overrides: Sequence[tuple[str, Any]],
        command: str,
        left_out: Sequence[str],
        is_project: bool,
    ) -> None:
        """`left_out` are the keys for which an object was given."""
        self._is_project, self._left_out = is_project, left_out
        self.words: list[str] = []  # the flags that only the project's parser can read
        # Without a project, `${...}` is always resolved. With "omegaconf+" the parser does that itself.
        self.left_alone = parser.keys if is_project and parser.mode != "omegaconf" else []
        self.is_escaped = not is_project or parser.mode.startswith("omegaconf")
        self._shape = Shape(
            *(parser.keys, parser.classes, parser.groups, parser.commands, parser.default, parser.loader),
            *(not self.left_alone, schema.SWITCHES, schema.SHORTHANDS),
        )
        self._shape.not_inherited = set() if is_project else None
        self._overrides = self._take_words(parser, overrides) if is_project else list(overrides)
        self.notes: list[str] = []
        self._beside_file: dict[Key, str] = {}
        self._merge(sources, command)
        with self.secrets.hidden_in_errors():
            if "model" not in left_out and (model := from_checkpoint(self.resolved, parser, is_project, self.notes)):
                sources = [{"model": model}, *sources]
                self._merge(sources, command)
            while self._learns_something(parser):
                self._merge(sources, command)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what holds the user's objects. `parse` makes it again."""
        return {name: each for name, each in vars(self).items() if name not in ("parsed", "settings", "_shape")}

    def _take_words(self, parser: Parser, overrides: Sequence[tuple[str, Any]]) -> list[tuple[str, Any]]:
        kept = []
        for name, value in overrides:
            key, is_text = parser.key_of(name) if name and isinstance(value, Flag) else (name, False)
            if not key and value.words:
                self.words += value.words
            else:
                kept.append((key or name, value))
                self._shape.as_text |= {str(key)} if is_text else set()
        return kept

    def _learns_something(self, parser: Parser) -> bool:
        """Parse, and return whether the types in the result, or an error, call for another merge."""
        try:
            self.parse(parser)
        except ArgumentError as error:
            if self._learn_from_error(str(error), parser):
                return True
            raise self._explain(str(error), parser)[1] from None
        plain = {key for key in self.layers.taken_for_classes if isinstance(self.parsed.at(key), dict)}
        plain -= self._shape.not_classes
        paths = self._paths_beside_files(self.parsed.is_path) if self._is_project else {}
        self._shape.not_classes |= plain
        self._beside_file |= paths
        return bool(plain or paths)

    def _merge(self, sources: Sequence[Source], command: str) -> None:
        for_fit = Layers(sources, self._overrides, self._shape)
        others = {name: Layers(sources, self._overrides, self._shape, name) for name in for_fit.sections - {"fit"}}
        self.layers = others.get(command, for_fit)
        self.has_sections = bool(for_fit.sections)
        # What a run remembers of the other commands' sections.
        changes = {name: _changes(for_fit.values, others[name].values) for name in sorted(others)}
        self.other_commands = {name: each for name, each in changes.items() if each and command == "fit"}
        sections = {name: each.values for name, each in ({"fit": for_fit} | others).items() if self.has_sections}
        explain.import_classes(self.layers.values, self.layers)  # they may register resolvers
        resolved, self.secrets = interpolation.resolve(self.layers, sections, self.left_alone)
        if interpolation.pin_output_paths(self.layers, schema.own(resolved, "run")):
            resolved, self.secrets = interpolation.resolve(self.layers, sections, self.left_alone)
        self.resolved = {key: value for key, value in copy.deepcopy(resolved).items() if key not in self._left_out}
        for key, path in self._beside_file.items():
            interpolation.put(self.resolved, key, path)

    def parse(self, parser: Parser) -> None:
        theirs, ours = self._split(parser)
        explain.import_classes(theirs, self.layers)
        for home, names in zip(TORCH_MODULES.values(), (parser.optimizers, parser.schedulers), strict=True):
            for name in names:
                _qualify(theirs.get(name), home)
        # These of the scheduler's keys are ours.
        self.scheduler: dict[str, Any] = {}
        if parser.builds_scheduler and "lr_scheduler" in parser.classes:
            spec = theirs.get("lr_scheduler")
            self.scheduler = {"interval": self._take_interval(spec), "schedulers": _take_inner_schedulers(spec)}
            self.scheduler["leaves_mode"] = _leaves_mode(spec)
        self.parsed = parser.parse(theirs, self.words, self.layers.files, self.layers.appended)
        self.averaged: list[Any] | None = ours.pop("ckpt_path") if isinstance(ours.get("ckpt_path"), list) else None
        self.settings = schema.read_settings(ours)

    def _split(self, parser: Parser) -> tuple[dict[str, Any], dict[str, Any]]:
        values = copy.deepcopy(self.resolved)
        hidden = values.pop(OURS, {})
        ours = {name: values.pop(name) for name in schema.OWN_KEYS if name in values and name not in parser.keys}
        theirs = {name: value for name, value in values.items() if name not in parser.keys_of_other_commands}
        for name in theirs.keys() - set(parser.keys):
            raise explain.unknown_key((str(name),), [*parser.keys, "base", *schema.OWN_KEYS], self.layers)
        for name in hidden.keys() - set(schema.OWN_KEYS):
            raise explain.unknown_key((OURS, name), schema.OWN_KEYS, self.layers)
        ours |= hidden
        mappings = {name: ours.get(name) for name in schema.SECTIONS} | {"trainer": theirs.get("trainer")}
        for name, value in mappings.items():
            if not isinstance(value, dict | None):
                raise ConfigError(f"{self.layers.origin((name,))}: {name} takes a mapping, not {value!r:.60}.")
        return theirs, ours

    def _take_interval(self, scheduler: Any) -> str | None:
        interval = scheduler.pop("interval", None) if isinstance(scheduler, dict) else None
        if interval not in (None, "step", "epoch"):
            origin = self.layers.origin(("lr_scheduler", "interval"))
            raise ConfigError(f"{origin}: lr_scheduler.interval is step or epoch, not {interval!r}.")
        return interval

    def _explain(self, message: str, parser: Parser) -> tuple[Key, ConfigError]:
        ours = [leaf.name for top in keys.our_keys() for leaf in top.leaves()]
        known = [*parser.dotted_keys, *ours]
        return explain.explain(message, self.layers, known, parser)

    def _learn_from_error(self, message: str, parser: Parser) -> bool:
        """Note another reading of the value that was refused, if it has one."""
        key = self._explain(message, parser)[0]
        refused = {each for each in self.layers.inherited if key[: len(each)] == each}
        if refused and self._shape.not_inherited is not None:
            self._shape.not_inherited |= refused
            return True
        flag = self.layers.flags.get(key) or self.layers.flags.get((OURS, *key))
        is_flag = any(name == flag and isinstance(value, Flag) for name, value in self._overrides)
        if is_flag and flag not in self._shape.as_text:
            self._shape.as_text.add(str(flag))  # such as `--run.name 2024`
            return True
        paths = self._paths_beside_files(lambda at: at[: len(key)] == key)
        paths = {at: path for at, path in paths.items() if Path(path).exists() and Path(path).name in message}
        self._beside_file |= paths
        return bool(paths)

    def _paths_beside_files(self, is_path: Callable[[Key], bool]) -> dict[Key, str]:
        """The parser takes a sub-config, and a path of its own types, as relative to the file that names it."""
        found = {}
        for key, text in leaves(self.resolved):
            folder = self.layers.folder(self.layers.origin(key))
            if isinstance(text, str) and folder != Path() and key not in self._beside_file and is_path(key):
                with suppress(OSError, ValueError):
                    if (folder / text).exists() or not Path(text).exists():
                        found[key] = str(folder / text)
        return found


def _changes(old: Any, new: Any) -> Any:
    """What has to be merged over `old` to give `new`, apart from keys that `new` lacks."""
    if not (isinstance(old, dict) and isinstance(new, dict)) or old.get("class_path") != new.get("class_path"):
        return new
    changed = {name: _changes(old.get(name), value) for name, value in new.items() if old.get(name, ...) != value}
    return {name: value for name, value in changed.items() if value != {}}


def _qualify(spec: Any, home: ModuleType) -> None:
    """Resolve a bare name to torch's class, even if bitsandbytes or DeepSpeed has one of the same name."""
    if not isinstance(spec, dict) or not isinstance(name := spec.get("class_path"), str) or not hasattr(home, name):
        return
    arguments = spec["init_args"] if isinstance(spec.get("init_args"), dict) else {}
    spec["class_path"] = f"{'lightning.pytorch.cli' if 'monitor' in arguments else home.__name__}.{name}"
    for inner in arguments.get("schedulers") or ():
        _qualify(inner, home)


def _leaves_mode(scheduler: Any) -> bool:
    """Whether it leaves its `mode` to the run. A run stores that as null, which is removed for the parser."""
    arguments = (scheduler.get("init_args") or {}) if isinstance(scheduler, dict) else {}
    if not isinstance(arguments, dict) or arguments.get("mode") is not None or "monitor" in arguments:
        return False
    arguments.pop("mode", None)
    return isinstance(scheduler, dict) and str(scheduler.get("class_path")).endswith("ReduceLROnPlateau")


def _take_inner_schedulers(scheduler: Any) -> Any:
    """Remove the schedulers inside SequentialLR or ChainedScheduler, which the parser refuses without an optimizer."""
    arguments = scheduler.get("init_args") if isinstance(scheduler, dict) else None
    if not isinstance(arguments, dict) or "schedulers" not in arguments:
        return None
    inner, arguments["schedulers"] = arguments["schedulers"], []
    return inner
