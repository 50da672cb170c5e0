"""Atomic writes: a file gets its name only once it is complete and on disk."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` if the block succeeds."""
    partial = path.with_name(path.name + ".partial")
    try:
        remove(partial)  # a kill may have left a hard link there, which must not be written through
        yield partial
        _sync(partial)
        rename(partial, path)
    finally:
        with suppress(OSError):
            remove(partial)


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as partial:
        partial.write_bytes(text.encode())


def link(source: Path, target: Path) -> None:
    """Give `source` the second name `target`, or copy it on a file system without hard links."""
    if target.exists() and target.samefile(source):
        return
    with atomic_path(target) as partial:
        try:
            partial.hardlink_to(source)
        except OSError:
            (shutil.copytree if source.is_dir() else shutil.copyfile)(source, partial)


def rename(source: Path, target: Path) -> None:
    if target.is_dir():
        remove(target)
    source.replace(target)
    with suppress(OSError):  # not every file system can sync a folder
        _sync(target.parent)


def remove(path: Path) -> None:
    """Remove a file, or the folder that a sharded checkpoint is."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
