"""Merges bases, files and flags into one raw mapping, before anything is interpolated or typed."""

import ast
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any

from pl_train.config import files
from pl_train.errors import ConfigError
from pl_train.runtime import yaml_files
from pl_train.runtime.yaml_files import Key, as_list

MAX_FILES = 100
CLASS_KEYS = ("model", "data", "optimizer", "lr_scheduler")
SPEC_KEYS = ("class_path", "init_args", "dict_kwargs")
# Our keys that go beside `class_path`, where any other is short for one of the `init_args`.
BESIDE_CLASS = (("lr_scheduler", "interval"),)

Source = str | os.PathLike[str] | Mapping[str, Any]


class Flag(str):
    """A value as typed on the command line. It is read as YAML unless its key wants text."""


class Layers:
    """The merged `values`, with the origin of each key for error messages."""

    def __init__(
        self,
        sources: Sequence[Source],
        overrides: Iterable[tuple[str, Any]],
        as_text: Iterable[str] = (),
        switches: Iterable[str] = (),
        shorthands: Mapping[str, str] | None = None,
    ) -> None:
        self._switches, self._shorthands = switches, shorthands or {}
        self.values: dict[str, Any] = {}
        self.origins: dict[Key, str] = {}
        self.flags: dict[Key, str] = {}  # the keys that were overridden, each with the name used for it
        self.name: str | None = None
        self._files_read = 0
        for source in sources:
            if isinstance(source, Mapping):
                self._add(_plain(source, 0), {}, "the config", Path(), ())
            else:
                self._add_file(os.fspath(source), Path(), "--config", ())
        for name, value in overrides:
            origin = f"--{name}" if isinstance(value, Flag) else f"the override '{name}'"
            if isinstance(value, Flag):
                value = str(value) if name in as_text else read_flag(value, origin)
            self._override(name, _plain(value, 0), origin)

    def origin(self, key: Key) -> str:
        """Where `key` was set, or else the nearest key above it."""
        return next((self.origins[key[:n]] for n in range(len(key), 0, -1) if key[:n] in self.origins), "the config")

    def _add_file(self, name: str, relative_to: Path, named_by: str, chain: tuple[Path, ...]) -> None:
        path, run = files.locate(name, relative_to, named_by)
        if path.resolve() in chain:
            cycle = " -> ".join(file.name for file in (*chain[chain.index(path.resolve()) :], path))
            raise ConfigError(f"{named_by}: the bases form a cycle: {cycle}")
        self._files_read += 1
        if self._files_read > MAX_FILES:
            raise ConfigError(f"{named_by}: more than the limit of {MAX_FILES} config files.")
        values, origins = yaml_files.read(path)
        if not chain:
            self.name = self.name or (path.absolute().parent.name if path.stem == "config" else path.stem)
        self._add(values, origins, str(path), path.parent, (*chain, path.resolve()))
        if run:
            self._merge(self.values, {"run": {"dir": escape(str(run.path))}}, (), (), {}, str(path))

    def _add(
        self, values: dict[str, Any], origins: dict[Key, str], source: str, folder: Path, chain: tuple[Path, ...]
    ) -> None:
        bases = values.pop("base", None) or []
        named_by = f"{origins.get(('base',), source)}: base"
        for base in bases if isinstance(bases, list) else [bases]:
            if not isinstance(base, str):
                raise ConfigError(f"{named_by} takes a file, a run directory or a recipe, or a list of them.")
            self._add_file(base, folder, named_by, chain)
        for name, value in values.items():
            if isinstance(name, str) and "." in name:
                self._override(name, value, origins.get((name,), source), is_flag=False)
            elif _is_file_of_its_own(name, value):
                self._add_section(name, folder / value)
            else:
                self._merge(self.values, {name: value}, (), (), origins, source)

    def _add_section(self, name: str, path: Path) -> None:
        values, origins = yaml_files.read(path)
        self._merge(self.values, {name: values}, (), (), {(name, *key): at for key, at in origins.items()}, str(path))

    def _override(self, name: str, value: Any, origin: str, is_flag: bool = True) -> None:
        if _is_file_of_its_own(name, value):
            self._add_section(name, Path(value))
            return
        *parents, last = name.split(".")
        if len(parents) > yaml_files.MAX_DEPTH:
            raise ConfigError(f"{origin}: nested deeper than the limit of {yaml_files.MAX_DEPTH} levels.")
        for part in [last, *reversed(parents)]:
            value = {part: value}
        before = dict(self.origins)
        self._merge(self.values, value, (), (), {}, origin)
        if is_flag:
            self.flags |= {key: name for key, at in self.origins.items() if at is origin and before.get(key) is not at}

    def _merge(self, old: Any, new: Any, at: Key, written: Key, origins: dict[Key, str], source: str) -> Any:
        """Merge `new` over `old`. `at` is their key in the result, and `written` the key in `new`'s own file."""
        if len(at) == 1 and at[0] in self._switches and isinstance(new, bool):
            return (old or {}) if new else None
        if len(at) == 1 and at[0] in self._shorthands and isinstance(new, str):
            new = {self._shorthands[at[0]]: new}
        is_class = (len(at) == 1 and at[0] in CLASS_KEYS) or (isinstance(old, dict) and "class_path" in old)
        if is_class and isinstance(new, str) and not new.startswith("${"):
            new, source = {"class_path": new}, self.origins.get(at, source)
        if isinstance(new, list):
            return [
                self._merge(None, item, (*at, str(n)), (*written, str(n)), origins, source)
                for n, item in enumerate(new)
            ]
        if not isinstance(new, dict):
            return new
        if _lists_classes(old, at) and "class_path" not in new and not origins:
            # `--trainer.callbacks.patience 3` means the callback that was added last, as in LightningCLI.
            last = {"class_path": old[-1]} if isinstance(old[-1], str) else old[-1]
            return [*old[:-1], self._merge(last, new, (*at, str(len(old) - 1)), written, origins, source)]
        merged = old if isinstance(old, dict) else {}
        if "class_path" in new and not _same_class(merged.get("class_path"), new["class_path"]):
            merged.clear()
        is_class = is_class or "class_path" in new
        for name, value in new.items():
            origin = origins.get((*written, str(name)), source)
            target, place = merged, at
            if is_class and name not in SPEC_KEYS and (*at, name) not in BESIDE_CLASS:
                if not isinstance(merged.get("init_args"), dict):
                    merged["init_args"] = {}
                target, place = merged["init_args"], (*at, "init_args")
            spot = (*written, str(name))
            if isinstance(name, str) and name.endswith("+"):
                name = name[:-1]
                value = [*as_list(target.get(name)), *as_list(value)]
            key = (*place, str(name))
            if value is None and (name == "init_args" or (not at and name in ("trainer", "run", "checkpoint"))):
                continue  # a heading with nothing under it
            self.origins[key] = origin
            target[name] = self._merge(target.get(name), value, key, spot, origins, source)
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


def escape(text: str) -> str:
    """Escape `text`, so that interpolation turns it back into itself."""
    *heads, tail = text.split("${")
    return "".join(head + "\\" * (len(head) - len(head.rstrip("\\"))) + "\\${" for head in heads) + tail


def _is_file_of_its_own(name: Any, value: Any) -> bool:
    return name in (*CLASS_KEYS, "trainer") and isinstance(value, str) and value.endswith(files.SUFFIXES)


def _lists_classes(value: Any, at: Key) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return at[0] == "trainer" if isinstance(value[-1], str) else "class_path" in _as_dict(value[-1])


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
