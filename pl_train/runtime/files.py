"""Atomic writes: a file gets its name only once it is complete and on disk, and only in the folder that was meant."""

import filecmp
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pl_train.errors import ConfigError, TrainingError

URL = re.compile(r"[a-zA-Z][\w+.-]+:/|.*://")  # Path has made "s3:/a" of "s3://a"
LONGEST_NAME, LONGEST_PATH = 240, 3800  # in bytes, with room for the names that we add
_held: list[tuple[Path, Path, int]] = []  # each folder, with its absolute path and its descriptor
_removal_watchers: list[Callable[[Path], None]] = []


def local_path(given: str | os.PathLike[str], key: str) -> Path:
    """The path that the user has given for `key`, with `~` expanded."""
    text = os.fspath(given)
    if URL.match(text):
        raise ConfigError(f"{key} must be a path on a file system, and '{text:.100}' is a URL.")
    if not text or "\0" in text:
        raise ConfigError(f"{key} must be a path on a file system, and is {text!r:.100}.")
    try:
        path = Path(text).expanduser()
    except RuntimeError:
        raise ConfigError(f"{key}: there is no home directory for {text:.100}.") from None
    if len(bytes(path)) > LONGEST_PATH or any(len(os.fsencode(part)) > LONGEST_NAME for part in path.parts):
        limits = f"{LONGEST_NAME} bytes for a name, and {LONGEST_PATH} in all"
        raise ConfigError(f"{key}: the path {text[:40]}... is longer than the limit of {limits}.")
    return path


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """In the block, refuse to write under the path `folder` once it leads to another folder than it does now."""
    _held.append(entry := (folder, folder.absolute(), os.open(folder, os.O_RDONLY)))
    try:
        yield
    finally:
        _held.remove(entry)
        os.close(entry[2])


def moved_folder(path: Path | None = None) -> Path | None:
    """The held folder, if there is one, that `path` was to be in and that is no longer there."""
    for given, absolute, descriptor in _held:
        folder = absolute if path and path.is_absolute() else given
        with suppress(OSError):
            if os.path.samestat(folder.stat(), os.fstat(descriptor)):
                continue
        if path is None or path.resolve().is_relative_to(folder.resolve()):
            return folder
    return None


def require_unmoved(path: Path) -> None:
    if folder := moved_folder(path):
        raise TrainingError(
            f"{folder} was moved or removed while this process used it, or the working directory has changed. "
            "The process stops, and writes nothing there. A moved run resumes with `--config NEW_PLACE`."
        )


@contextmanager
def atomic_path(path: Path, is_lasting: bool = True) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` if the block succeeds."""
    partial = _free_partial(path)
    try:
        yield partial
        require_unmoved(path)
        sync(partial)
        rename(partial, path, is_lasting)
    except BaseException:
        with suppress(OSError, TrainingError):
            remove(partial)
        raise


def _free_partial(path: Path) -> Path:
    remove(partial := path.with_name(path.name + ".partial"))  # a kill may have left a hard link there
    return partial


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as partial:
        partial.write_bytes(text.encode())


def link(source: Path, target: Path, is_lasting: bool = True) -> None:
    """Give `source` the second name `target`, or copy it on a file system without hard links."""
    if target.exists() and target.samefile(source):
        return
    partial = _free_partial(target)
    try:
        partial.hardlink_to(source)
    except OSError:
        with atomic_path(target) as partial:
            (shutil.copytree if source.is_dir() else shutil.copyfile)(source, partial)
    else:
        rename(partial, target, is_lasting)


def is_same_file(first: Path, second: Path) -> bool:
    """Whether they are links to one file, or copies of it, as in a run that has been moved."""
    return first.samefile(second) or filecmp.cmp(first, second, shallow=False)


def rename(source: Path, target: Path, is_lasting: bool = True) -> None:
    """Unless it `is_lasting`, the new name survives a power cut only once the folder has been synced."""
    require_unmoved(target)
    if target.is_dir():
        remove(target)
    source.replace(target)
    if is_lasting:
        sync_folder(target.parent)


def sync_folder(folder: Path) -> None:
    with suppress(OSError):  # not every file system can
        sync(folder)


def remove(path: Path) -> None:
    """Remove a file, or the folder that a sharded checkpoint is."""
    require_unmoved(path)
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
    for watcher in _removal_watchers:
        watcher(path)


@contextmanager
def watching_removals(watcher: Callable[[Path], None]) -> Iterator[None]:
    _removal_watchers.append(watcher)
    try:
        yield
    finally:
        _removal_watchers.remove(watcher)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
