"""Checksums of what a run has read, the user's source files and the config's data files, and what has changed since."""

import hashlib
import itertools
import json
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pl_train.errors import abbreviate
from pl_train.runtime import saved_source
from pl_train.runtime.attempts import Attempt
from pl_train.runtime.remote.local_copy import fetched
from pl_train.runtime.run_dir import RunDir
from pl_train.runtime.saved_source import SavedSource

MOST_FILES_IN_FOLDER = 1000
MOST_BYTES_READ = 64 << 20  # of all data files together. Those beyond it are sampled
SAMPLES, SAMPLE_BYTES = 16, 4096
OUTPUT_WORDS = {"out", "output", "outputs", "save", "log", "logs", "cache", "ckpt", "checkpoint", "results", "tmp"}
NOT_THE_USERS = ("pl_train", "_remote_module_non_scriptable")  # torch writes the latter to a temporary file
# "source" has, by module: its `path`, its `sha256`, and its name in the `copy`. "data" has, by path in the config and
# then by file: the `size`, `sha256` and, if that is of samples, the time it was `modified`.
Inputs = dict[str, dict[str, Any]]


def own_modules() -> dict[str, Path]:
    """The imported modules that are not installed, by name. A script is `__main__`."""
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    standard = sysconfig.get_path("stdlib") + os.sep
    installed = re.compile(rf"{re.escape(standard)}|.*/(site|dist)-packages/").match
    found = {}
    for name, file in files.items():
        if isinstance(file, str) and file.endswith(".py") and not installed(file) and Path(file).is_file():
            name = getattr(
                getattr(sys.modules[name], "__spec__", None), "name", "__main__" if name[:2] == "__" else name
            )
            package = name.partition(".")[0]
            if package not in NOT_THE_USERS and not installed(str(files.get(package))):
                found[name] = Path(file).absolute()
    if source := saved_source.current():  # whose originals may be gone
        found |= {name: source.modules[name][0] for name in source.names if name in sys.modules}
    return found


def as_typed(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def read_source(path: Path) -> bytes | None:
    """The code that an import of `path` runs."""
    with suppress(OSError):
        return saved_source.file_for(path).read_bytes()
    return None


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def changed_source(recorded: dict[str, Any]) -> list[str]:
    imported, changed = own_modules(), []
    for name, entry in recorded.items():
        content = read_source(imported[name] if name in imported and name != "__main__" else Path(entry["path"]))
        if content is None or digest(content) != entry["sha256"]:
            changed.append(entry["path"] + " (not found)" * (content is None))
    return list(dict.fromkeys(changed))


def data_files(values: Any, run: Path) -> dict[str, Any]:
    """Checksums of the files, and of those in the folders, that `values` names."""
    found: dict[str, Any] = {}
    left = MOST_BYTES_READ
    for text in dict.fromkeys(_texts(values)):
        with suppress(OSError, ValueError, RuntimeError):  # text that is no path
            path, own = Path(text).expanduser().resolve(), run.resolve()
            if text and not (path.is_relative_to(own) or own.is_relative_to(path) or Path.cwd().is_relative_to(path)):
                for name, file in (_files_at(path) or {}).items():
                    is_whole = (size := file.stat().st_size) <= left
                    found.setdefault(text, {})[name] = _describe(file, is_whole)
                    left -= size * is_whole
    return found


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            if key != "class_path" and OUTPUT_WORDS.isdisjoint(str(key).lower().split("_")):
                yield from _texts(item)
    elif isinstance(value, list):
        yield from (text for item in value for text in _texts(item))
    elif isinstance(value, str):
        yield value


def _files_at(path: Path) -> dict[str, Path] | None:
    """By their names under `path`. None if there are too many."""

    def walk(folder: Path) -> Iterator[Path]:
        with os.scandir(folder) as found:  # which, unlike os.walk, does not list all of a huge folder
            for entry in (each for each in found if not each.name.startswith((".", "__pycache__"))):
                yield Path(entry)
                yield from walk(Path(entry)) if entry.is_dir(follow_symlinks=False) else ()

    if not path.is_dir():
        return {"": path} if path.is_file() else {}
    found = list(itertools.islice(walk(path), MOST_FILES_IN_FOLDER + 1))
    files = {str(each.relative_to(path)): each for each in sorted(found) if each.is_file()}
    return files if len(found) <= MOST_FILES_IN_FOLDER else None


def _describe(path: Path, is_whole: bool) -> dict[str, Any]:
    with path.open("rb") as file:
        stat = os.fstat(file.fileno())
        if is_whole:
            return {"size": stat.st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}
        offsets = (max(0, stat.st_size - SAMPLE_BYTES) * n // (SAMPLES - 1) for n in range(SAMPLES))
        samples = b"".join(os.pread(file.fileno(), SAMPLE_BYTES, offset) for offset in offsets)
        return {"size": stat.st_size, "sha256": digest(samples), "modified": int(stat.st_mtime)}


def changed_data(recorded: dict[str, Any]) -> list[str]:
    changed = []
    for text, before in recorded.items():
        try:
            files = _files_at(Path(text).expanduser())
            changes = {name: _change(before.get(name), files.get(name)) for name in before | files} if files else {}
        except OSError as error:
            changed.append(f"{text} ({error.strerror})")
            continue
        changed += [f"{Path(text, name)}{how}" for name, how in changes.items() if how is not None]
        changed += [] if files else [f"{text} ({'more files' if files is None else 'not found'})"]
    return changed


def _change(before: dict[str, Any] | None, path: Path | None) -> str | None:
    """What to say after the file's name, or None if it is the same."""
    if before is None or path is None:
        return " (new)" if path else " (not found)"
    now = _describe(path, "modified" not in before) if path.stat().st_size == before["size"] else {}
    if now.get("sha256") != before["sha256"]:
        return ""
    return None if now == before else " (by its date; it is too large to compare)"


def inputs_of(run_dir: RunDir, attempt: Attempt) -> Inputs:
    with suppress(KeyError, OSError, ValueError):
        return json.loads(fetched(run_dir.path / attempt["inputs"]).read_bytes())
    return {"source": {}, "data": {}}


def saved_by(run_dir: RunDir, attempt: Attempt) -> SavedSource | None:
    if not attempt.get("source"):
        return None
    folder, entries = (run_dir.path / attempt["source"]).absolute(), inputs_of(run_dir, attempt)["source"].items()
    kept = {name: (Path(each["path"]).absolute(), folder / each["copy"]) for name, each in entries if each["copy"]}
    return SavedSource(folder, {name: pair for name, pair in kept.items() if fetched(pair[1]).is_file()})


def describe_changes(run_dir: RunDir, attempt: Attempt) -> list[str]:
    """Sentences that name the files that have changed since `attempt` read them."""
    recorded, since = inputs_of(run_dir, attempt), f"since attempt {attempt['number']} of {run_dir.name}"
    code, data = changed_source(recorded["source"]), changed_data(recorded["data"])
    advice = ""
    if attempt.get("source") and not saved_source.current():
        advice = f" It was as in {run_dir.name}/{attempt['source']}, which `--run.use_saved_source true` runs."
    lines = {f"The code has changed {since}: {abbreviate(code, 12)}.{advice}": code}
    lines[f"The data has changed {since}: {abbreviate(data, 12)}."] = data
    return [line for line, names in lines.items() if names]
