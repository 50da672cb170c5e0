"""Finds the entry point that the key `cli` names. This imports nothing heavy."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from pl_train import features
from pl_train.config import files
from pl_train.config.layers import MAX_FILES, OURS, Flag, Source, read_flag
from pl_train.errors import ConfigError
from pl_train.runtime import yaml_files
from pl_train.runtime.files import local_path
from pl_train.runtime.yaml_files import as_list

DEFINES_CLI = re.compile(rb"LightningCLI\s*[()]")


@dataclass(frozen=True)
class EntryPoint:
    """A script or module, maybe with the name of a function or class in it, and the command line that it sees."""

    place: str
    member: str
    command: str
    flags: list[list[str]]
    own_flags: list[list[str]] = field(default_factory=list)  # those that the script reads before the CLI sees them

    @property
    def name(self) -> str:
        return f"{self.place}:{self.member}" if self.member else self.place

    @property
    def text(self) -> str:
        """The value of `cli` that finds this again."""
        return " ".join([self.name, *map(shlex.join, self.own_flags)])

    @property
    def is_file(self) -> bool:
        return self.place.endswith(".py") or Path(self.place).is_file()


def find(sources: Sequence[Source], overrides: Sequence[tuple[str, Any]], command: str) -> EntryPoint | None:
    """Look for `cli` alone, because what the other keys mean depends on it."""
    flagged = [(each, Path()) for name, each in reversed(overrides) if name in ("cli", f"{OURS}.cli")]
    value, folder = flagged[0] if flagged else next(_in_sources(sources, Path(), command, []), (None, Path()))
    if value is None or (isinstance(value, Flag) and read_flag(value, "--cli") is None):
        return None
    if callable(value):
        value = f"{value.__module__}:{value.__qualname__}"
    if not isinstance(value, str | os.PathLike) or not (value := os.fspath(value)):
        raise ConfigError(f"cli takes a script, a module:function or a module:Class, not {value!r:.60}.")
    value, own_flags = _without_flags(value)
    place, _, member = (value, "", "") if value.endswith(".py") else value.partition(":")
    local_path(value if "://" in value else place, "cli")
    if place.endswith(".py"):
        # A run directory is usually inside its project, so it also works from elsewhere.
        nearby = (each / Path(place).expanduser() for each in (Path(), folder, *folder.absolute().parents))
        found = next((each for each in nearby if each.is_file()), None)
        if found is None or (flagged and not Path(place).expanduser().is_file()):
            raise ConfigError(f"cli: there is no script {place}. Run this in the project's folder, or add --cli FILE.")
        place = str(found)
    ours = (OURS, "base", "help", *features.keys())
    typed = [each for name, each in overrides if isinstance(each, Flag) and name.partition(".")[0] not in ours]
    flags = [["--config", str(path)] for path in _files(sources)] + [list(each.words) for each in typed if each.words]
    return EntryPoint(place, member, command, flags, own_flags)


def _without_flags(text: str) -> tuple[str, list[list[str]]]:
    name, has_flags, rest = text.partition(" --")
    try:
        words = shlex.split(f"--{rest}") if has_flags else []
    except ValueError as error:
        raise ConfigError(f"cli: {error} in {text}.") from None
    starts = [n for n, word in enumerate(words) if word.startswith("--")]
    return name, [words[start:stop] for start, stop in pairwise([*starts, len(words)])]


def _files(sources: Sequence[Source]) -> list[Path]:
    named = [each for each in sources if not isinstance(files.inline(each), Mapping)]
    return [files.locate(os.fspath(each), Path(), "--config")[0] for each in named]  # type: ignore[arg-type]


def _in_sources(sources: Sequence[Any], folder: Path, command: str, seen: list[Path]) -> Iterator[tuple[Any, Path]]:
    """Yield each `cli`, strongest first. What is wrong with a file is left for the merge to report."""
    for source in reversed(sources):
        values, place = files.inline(source), folder
        if isinstance(values, str | os.PathLike):
            with suppress(ConfigError):
                path = files.locate(os.fspath(values), folder, "")[0]
                if path.resolve() not in seen and len(seen) < MAX_FILES:
                    seen.append(path.resolve())
                    values, place = yaml_files.read(path)[0], path.parent
        if isinstance(values, Mapping):
            parts = [each for each in (values.get(command), values.get("fit"), values) if isinstance(each, Mapping)]
            parts = [each for part in parts for each in (part.get(OURS), part) if isinstance(each, Mapping)]
            yield from ((part[key], place) for part in parts for key in (f"{OURS}.cli", "cli") if part.get(key))
            for part in parts:
                yield from _in_sources(as_list(part.get("base")), place, command, seen)


def advice(sources: Sequence[Source], command: str, is_certain: bool) -> str:
    """What to add to an error that a missing `cli` may have caused. Empty if no script here suggests that."""
    scripts = [path for pattern in ("*.py", "*/*.py") for path in sorted(Path().glob(pattern))][:200]
    found = next((path for path in scripts if _calls_cli(path)), None)
    if not (found or is_certain):
        return ""
    named = [word for each in sources if isinstance(each, str | os.PathLike) for word in ("--config", os.fspath(each))]
    line = shlex.join(["pl-train", command, "--cli", str(found or "main.py"), *named])
    return f"\nIf this config is for the project's own LightningCLI, name that too: {line}"


def _calls_cli(path: Path) -> bool:
    with suppress(OSError):
        return bool(DEFINES_CLI.search(path.read_bytes()))
    return False
