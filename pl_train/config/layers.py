"""Merges bases, files and flags into one raw mapping, before anything is interpolated or typed."""

import ast
import copy
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, Self

from pl_train.config import files, references
from pl_train.config.references import escape
from pl_train.errors import ConfigError
from pl_train.runtime import yaml_files
from pl_train.runtime.remote.places import locate_run
from pl_train.runtime.remote.urls import shown, url_of
from pl_train.runtime.run_dir import RunDir
from pl_train.runtime.yaml_files import Key, as_list

MAX_FILES = 100
OURS = "pl_train"  # the key that ours can always be given under
COMMANDS = ("fit", "validate", "test", "predict")
CLASS_KEYS = ("model", "data", "optimizer", "lr_scheduler")
SPEC_KEYS = ("class_path", "init_args", "dict_kwargs")
# Our keys that go beside `class_path`, where any other is short for one of the `init_args`.
BESIDE_CLASS = (("lr_scheduler", "interval"),)
CLASS_NAME = re.compile(r"([A-Za-z_]\w*\.)+[A-Za-z_]\w*|[A-Z]\w*")

Source = str | os.PathLike[str] | Mapping[str, Any]


class Flag(str):
    """A value as typed on the command line. It is read as YAML unless its key wants text."""

    words: Sequence[str]  # the flag and its value

    def __new__(cls, text: str, words: Sequence[str] = ()) -> Self:
        flag = super().__new__(cls, text)
        flag.words = words
        return flag


@dataclass
class Shape:
    """What merging needs to know of the parser. The defaults are those of a bare LightningCLI."""

    keys: Collection[str] = ()  # its top-level keys, which hide ours of the same name
    classes: Collection[str] = CLASS_KEYS  # those that take a class
    groups: Collection[str] = ("trainer",)  # those that hold a fixed class's arguments
    commands: Collection[str] = COMMANDS
    default: Callable[[Key], Any] = lambda key: None
    load: Callable[[str], Any] | None = None  # for files that are not plain YAML
    resolves_each_file: bool = True  # whether a `${...}` in a section's file can mean that file's own key
    switches: Collection[str] = ()
    shorthands: Mapping[str, str] = field(default_factory=dict)
    # What the parser has shown on an earlier try: the flags that are text, and the mappings that are no class.
    as_text: set[str] = field(default_factory=set)
    not_classes: set[Key] = field(default_factory=set)
    # With a set, a changed class inherits the old one's arguments, as in LightningCLI, but for these that it refuses.
    not_inherited: set[Key] | None = None


class Layers:
    """The merged `values` for one command, with the origin of each key for error messages.

    Our keys end up at the top level, except those that the parser's hide, which are under `pl_train`.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        overrides: Iterable[tuple[str, Any]],
        shape: Shape | None = None,
        command: str = "fit",
    ) -> None:
        self._shape, self._command = shape or Shape(), command
        self.values: dict[str, Any] = {}
        self.origins: dict[Key, str] = {}
        self.flags: dict[Key, str] = {}  # the keys that were overridden, each with the name used for it
        self.name: str | None = None
        self.files: list[Path] = []  # those that were named as sources
        self.folders: dict[str, Path] = {}  # of each file that was read, except a run's
        self.sections: set[str] = set()  # the commands that some source has a section for
        self.taken_for_classes: set[Key] = set()
        self.inherited: set[Key] = set()  # the arguments that were given to an earlier class
        self.appended: set[Key] = set()
        self.names_run = False  # whether a source, or a base, is a run directory
        self.run: RunDir | None = None  # the last such source
        self._files_read = 0
        for source in sources:
            if isinstance(source := files.inline(source), Mapping):
                self._add(_plain(source, 0), {}, "the config", Path(), ())
            else:
                self._add_file(os.fspath(source), Path(), "--config", ())
        run = _as_dict(self.values.get(OURS)).get("run") or self.values.get("run")
        self._stated_dir = _as_dict(run).get("dir")
        for name, value in overrides:
            if not name:
                raise ConfigError(
                    f"Unexpected argument '{value}'. Use `--config FILE` for a file, `--key value` for a key."
                )
            origin = f"--{name}" if isinstance(value, Flag) else f"the override '{name}'"
            if isinstance(value, Flag):
                value = str(value) if name in self._shape.as_text else read_flag(value, origin)
            self._override(name, _plain(value, 0), origin, Path(), is_flag=True)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_shape": None}

    @property
    def stated_run(self) -> RunDir | None:
        """The run at the files' own `run.dir`, whatever a flag makes of that."""
        is_plain = isinstance(self._stated_dir, str) and "${" not in self._stated_dir
        return RunDir(locate_run(str(self._stated_dir), "run.dir")) if is_plain else None

    def origin(self, key: Key) -> str:
        """Where `key` was set, or else the nearest key above it."""
        return next((self.origins[key[:n]] for n in range(len(key), 0, -1) if key[:n] in self.origins), "the config")

    def folder(self, origin: str) -> Path:
        """The folder of the file that `origin` is in, or else the working directory."""
        return self.folders.get(origin.rpartition(":")[0]) or self.folders.get(origin, Path())

    def _read(self, path: Path, is_run: bool = False) -> tuple[dict[str, Any], dict[Key, str]]:
        self._files_read += 1
        if self._files_read > MAX_FILES:
            raise ConfigError(f"{path}: more than the limit of {MAX_FILES} config files.")
        self.folders[str(path)] = Path() if is_run or url_of(path) else path.parent
        is_foreign = self._shape.load and not is_run
        return (files.load(path, self._shape.load), {}) if is_foreign else yaml_files.read(path)

    def _add_file(self, name: str, relative_to: Path, named_by: str, chain: tuple[Path, ...]) -> None:
        path, run = files.locate(name, relative_to, named_by)
        if path.resolve() in chain:
            cycle = " -> ".join(file.name for file in (*chain[chain.index(path.resolve()) :], path))
            raise ConfigError(f"{named_by}: the bases form a cycle: {cycle}")
        values, origins = self._read(path, bool(run))
        if not chain:
            self.name = self.name or (Path(shown(path)).absolute().parent.name if path.stem == "config" else path.stem)
            self.files.append(path)
        trust = self._ours().get("weights_only")
        self._add(values, origins, str(path), path.parent, (*chain, path.resolve()))
        if run:
            # A run may be someone else's, so it cannot allow its own checkpoints to run code.
            if self._ours().get("weights_only") != trust:
                self._ours()["weights_only"] = trust
            self.names_run, self.run = True, self.run if chain else run
            self._override(f"{OURS}.run.dir", escape(run.name), str(path), Path())

    def _ours(self) -> dict[str, Any]:
        return _as_dict(self.values.get(OURS)) if "weights_only" in self._shape.keys else self.values

    def _add(
        self, values: dict[str, Any], origins: dict[Key, str], source: str, folder: Path, chain: tuple[Path, ...]
    ) -> None:
        commands = [name for name in {*COMMANDS, *self._shape.commands} if name not in self._shape.keys]
        sections = {name: values.pop(name) for name in commands if name in values}
        ours = values.pop(OURS, None) or {}
        for name, section in (sections | {OURS: ours}).items():
            if not isinstance(section, dict | None):
                raise ConfigError(f"{origins.get((name,), source)}: {name} takes a mapping, not {section!r:.60}.")
        for name in {"subcommand", "$schema"} - set(self._shape.keys):
            values.pop(name, None)
        bases = ours.pop("base", None) or ("base" not in self._shape.keys and values.pop("base", None)) or []
        named_by = f"{origins.get(('base',), source)}: base"
        for base in bases if isinstance(bases, list) else [bases]:
            if not isinstance(base, str):
                raise ConfigError(f"{named_by} takes a file, a run directory or a recipe, or a list of them.")
            self._add_file(base, folder, named_by, chain)
        for name, value in values.items():
            if isinstance(name, str) and ("." in name or self._is_file_of_its_own(name, value)):
                self._override(name, value, origins.get((name,), source), folder)
            else:
                self._merge(self.values, {name: value}, (), (), origins, source)
        for name, value in ours.items():
            self._override(f"{OURS}.{name}", value, origins.get((OURS, name), source), folder)
        self.sections |= sections.keys()
        if section := sections.get(self._command):
            inside = {key[1:]: origin for key, origin in origins.items() if key[0] == self._command}
            self._add(section, inside, source, folder, chain)

    def _is_file_of_its_own(self, name: str, value: Any) -> bool:
        return name in (*self._shape.classes, *self._shape.groups) and files.is_config(value)

    def _section(self, key: Key, path: Path) -> tuple[dict[str, Any], dict[Key, str]]:
        """Read a file that holds the value of `key`."""
        values, origins = self._read(path)
        return references.moved_under(values, key) if self._shape.resolves_each_file else values, origins

    def _override(self, name: str, value: Any, origin: str, folder: Path, is_flag: bool = False) -> None:
        key = tuple(name.split("."))
        if len(key) - 1 > yaml_files.MAX_DEPTH:
            raise ConfigError(f"{origin}: nested deeper than the limit of {yaml_files.MAX_DEPTH} levels.")
        if key == (OURS,) and isinstance(value, dict):
            for inner, item in value.items():
                self._override(f"{OURS}.{inner}", item, origin, folder, is_flag)
            return
        if key[0] == OURS and key[1:] and key[1].removesuffix("+") not in self._shape.keys:
            key = key[1:]
        origins: dict[Key, str] = {}
        if self._is_file_of_its_own(name, value):
            value, lines = self._section(key, path := files.beside(folder, value, origin))
            origin, origins = str(path), {(*key, *inner): at for inner, at in lines.items()}
        for length in range(1, len(key)):
            self._start_from_default(key[:length])
        for part in reversed(key):
            value = {part: value}
        before = dict(self.origins)
        self._merge(self.values, value, (), (), origins, origin)
        if is_flag:
            self.flags |= {key: name for key, at in self.origins.items() if at is origin and before.get(key) is not at}

    def _start_from_default(self, key: Key) -> None:
        """Put the parser's default in place, for a flag that changes a part of it."""
        owner = self.values
        for name in key[:-1]:
            owner = _as_dict(owner.get(name))
        if key[-1] not in owner and (default := self._shape.default(key)) and isinstance(default, dict | list):
            owner = self.values
            for name in key[:-1]:
                owner = owner.setdefault(name, {})
            owner[key[-1]] = copy.deepcopy(default)

    def _class_named(self, text: str, at: Key, origin: str) -> dict[str, Any] | None:
        """The class that `text` names, itself or through a file, if it can be one."""
        if at in self._shape.not_classes or self._own_key(at[:1]) or at[0] == OURS:
            return None
        if files.is_config(text):
            path = self.folder(origin) / text
            spec = self._section(at, path)[0] if path.is_file() else {}
            return spec if "class_path" in spec else None
        return {"class_path": text} if ".".join(at) in self._shape.classes or _is_class_name(text) else None

    def _own_key(self, at: Key) -> str | None:
        """The name of our top-level key at `at`, if that is one."""
        if len(at) == 1 and at[0] not in (*self._shape.keys, *self._shape.classes, *self._shape.groups, OURS):
            return at[0]
        return at[1] if len(at) == 2 and at[0] == OURS else None

    def _expanded(self, old: Any, at: Key) -> Any:
        """What the text `old` stands for, now that something is merged into it."""
        if not isinstance(old, str):
            return old
        if (target := references.target(old, self.values)) is not None:
            return copy.deepcopy(target)
        if spec := self._class_named(old, at, self.origin(at)):
            self.taken_for_classes.add(at)
        return spec or old

    def _inherited_from(self, spec: dict[str, Any], at: Key) -> dict[str, Any]:
        """What is left of `spec` for another class that takes its place."""
        refused = self._shape.not_inherited
        arguments = {} if refused is None else _as_dict(spec.get("init_args"))
        kept = {name: each for name, each in arguments.items() if (*at, "init_args", name) not in (refused or ())}
        self.inherited |= {(*at, "init_args", name) for name in kept}
        return {"init_args": kept} if kept else {}

    def _merge(self, old: Any, new: Any, at: Key, written: Key, origins: dict[Key, str], source: str) -> Any:
        """Merge `new` over `old`. `at` is their key in the result, and `written` the key in `new`'s own file."""
        own_key, shape = self._own_key(at) or "", self._shape
        if own_key in shape.switches and isinstance(new, bool):
            return (old or {}) if new else None
        if own_key in shape.shorthands and isinstance(new, str | list):
            new = {shape.shorthands[own_key]: new}
        is_class = (len(at) == 1 and at[0] in shape.classes) or bool({"class_path", "init_args"} & _as_dict(old).keys())
        if is_class and isinstance(new, str) and not new.startswith("${"):
            source = self.origins.get(at, source)
            new = self._class_named(new, at, source) or new
        if isinstance(new, list):
            return [
                self._merge(None, item, (*at, str(n)), (*written, str(n)), origins, source)
                for n, item in enumerate(new)
            ]
        if not isinstance(new, dict):
            return new
        if isinstance(old, list) and old and "class_path" not in new and not origins:
            # `--trainer.callbacks.patience 3` means the callback that was added last, as in LightningCLI.
            place = (*at, str(len(old) - 1))
            if "class_path" in _as_dict(last := self._expanded(old[-1], place)):
                return [*old[:-1], self._merge(last, new, place, written, origins, source)]
        merged = old if isinstance(old, dict) else {}
        if "class_path" in new and not _same_class(merged.get("class_path"), new["class_path"]):
            merged = self._inherited_from(merged, at)
        is_class = (is_class or "class_path" in new or "init_args" in new) and at not in shape.not_classes
        if is_class:  # what came earlier did not show that it is for a class
            for name in [name for name in merged if _is_argument(at, name)]:
                merged.setdefault("init_args", {})[name] = merged.pop(name)
                self.taken_for_classes.add(at)
        for name, value in new.items():
            origin = origins.get((*written, str(name)), source)
            target, place = merged, at
            if is_class and _is_argument(at, name):
                if not isinstance(merged.get("init_args"), dict):
                    merged["init_args"] = {}
                target, place = merged["init_args"], (*at, "init_args")
                self.taken_for_classes.add(at)
            spot, appends = (*written, str(name)), isinstance(name, str) and name.endswith("+")
            name = name[:-1] if appends else name
            key, earlier = (*place, str(name)), target.get(name)
            if appends or isinstance(value, dict) or (files.is_config(earlier) and _is_class_name(value)):
                earlier = self._expanded(earlier, key)
            if appends:
                self.appended.add(key)
                for n in range(len(as_list(earlier))):
                    self.origins.setdefault((*key, str(n)), self.origin(key))
                value = [*as_list(earlier if name in target else shape.default(key)), *as_list(value)]
            is_heading = name == "init_args" or ".".join(key) in shape.groups
            if value is None and (is_heading or self._own_key(key) in ("run", "checkpoint")):
                continue  # with nothing under it
            self.origins[key] = origin
            self.inherited.discard(key)
            target[name] = self._merge(earlier, value, key, spot, origins, source)
        return merged


def read_flag(text: str, origin: str) -> Any:
    if text.startswith(("[", "{")):
        try:
            value = yaml_files.parse(text.encode(errors="replace"), origin)[0]
        except ConfigError as error:
            if "not valid YAML" not in str(error) or ": " in text:
                raise
            return str(text)  # such as the file name {epoch}-{val_loss:.2f}
        with suppress(ValueError, SyntaxError):
            value = ast.literal_eval(text) if "None" in text else value  # `wandb agent` spells values as Python does
        return value
    if text == "None":
        return None
    if not text or not all(character.isalnum() or character in "+-._~" for character in text):
        return str(text)
    value = yaml_files.parse(text.encode(errors="replace"), origin)[0]
    return value if isinstance(value, bool | int | float) or text in ("null", "~") else str(text)


def _is_argument(at: Key, name: Any) -> bool:
    return name not in SPEC_KEYS and (*at, name) not in BESIDE_CLASS


def _is_class_name(value: Any) -> bool:
    return isinstance(value, str) and bool(CLASS_NAME.fullmatch(value)) and not files.is_config(value)


def _same_class(old: Any, new: Any) -> bool:
    if not isinstance(old, str) or not isinstance(new, str):
        return old is None
    return old == new or old.endswith(f".{new}") or new.endswith(f".{old}")


def _as_dict(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else {}


def _plain(value: Any, depth: int) -> Any:
    """A copy of a Python value in the types that a YAML file would give."""
    if depth > yaml_files.MAX_DEPTH:
        raise ConfigError(f"The config is nested deeper than the limit of {yaml_files.MAX_DEPTH} levels.")
    if isinstance(value, Mapping):
        return {name: _plain(item, depth + 1) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, os.PathLike):
        return escape(os.fspath(value))
    if isinstance(value, Enum):
        return value.name
    return value.tolist() if hasattr(value, "tolist") else value
