"""The local copy of a run in object storage. A file that has not been needed yet is a pointer, as in Git LFS."""

import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple

from pl_train.runtime import files
from pl_train.runtime.locks import file_lock, may_be_held
from pl_train.runtime.remote.claim import CLAIMS, Claim
from pl_train.runtime.remote.storage import Folder, StorageError
from pl_train.runtime.remote.urls import RUN, home_of, url_of

POINTER, LONGEST_POINTER = b"pl-train has not downloaded this file.\n", 400
SUMMARY, LAST = "summary.json", "checkpoints/last.ckpt"
LOCAL_ONLY = ["*.partial", "*.partial/*", ".lock*", "eval/.predictions.lock*", "checkpoints/next.ckpt", f"{CLAIMS}/*"]
# The user's code may open any other file without us, so a command downloads it before it begins.
READ_BY_US = [
    f"checkpoints/{name}.*" for name in ("last", "previous", "best", "final", "step-*", "history-*", "parent")
]
READ_BY_US += ["source/*", "attempts/*", "parent_metrics.jsonl"]
READ_BY_US += ["superseded/*", "wandb/*", "images/*.png", "eval/images/*.png", "eval/wandb/*"]
OF_TRAINING = ["train.log", "metrics.jsonl", ".unsaved_steps", "lightning_logs/*", "*.ckpt"]


class Entry(NamedTuple):
    """What is known of a file in the storage. While it is being replaced, nothing is."""

    name: str
    version: str | None = None
    identities: tuple[str, ...] = ()  # of the local files and pointers that have its contents


def _pointer_in(file: IO[bytes]) -> str | None:
    head = os.pread(file.fileno(), LONGEST_POINTER, 0)
    return head.removeprefix(POINTER).decode() if head.startswith(POINTER) else None


def identity_of(file: IO[bytes]) -> tuple[str, bool]:
    """Something that differs between two contents and that hard links share, and whether the file is a pointer."""
    if pointer := _pointer_in(file):
        return pointer, True
    stat = os.fstat(file.fileno())
    # Inodes are reused, and times may be coarse. A checkpoint ends with a checksum of all that it holds.
    end = zlib.crc32(os.pread(file.fileno(), 1024, max(0, stat.st_size - 1024)))
    return f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {end}", False


def pointer_at(path: Path) -> str | None:
    if url_of(path):
        with suppress(OSError), path.open("rb") as file:
            return _pointer_in(file)
    return None


def fetched(path: Path) -> Path:
    """Return `path`, with the file's contents in place if it was a pointer."""
    if pointer_at(path):
        LocalCopy(str(url_of(next(each for each in path.parents if each.name == RUN)))).fetch(path)
    return path


def is_shared(name: str) -> bool:
    return not any(fnmatch(name, pattern) for pattern in LOCAL_ONLY)


class LocalCopy:
    """The run directory, and a ledger of what the storage holds. Each entry is a file, as processes share it."""

    def __init__(self, url: str) -> None:
        self.url, self.folder, self._home = url, Folder(url), home_of(url)
        self.path, self._ledger, self._removed = (self._home / name for name in (RUN, "@ledger", "@removed"))

    @cached_property
    def lock(self) -> Any:
        """Held by whoever brings the copy and the storage into step, other than a running `fit`."""
        self._home.mkdir(parents=True, exist_ok=True)
        return file_lock(self._home / "@lock")

    def entries(self) -> dict[str, Entry]:
        rows = _read_all(self._ledger)
        return {name: Entry(name, version, tuple(identities)) for name, version, identities in rows}

    def note(self, entry: Entry) -> None:
        _write(self._ledger, entry.name, entry)

    def forget(self, name: str) -> None:
        (self._ledger / _key(name)).unlink(missing_ok=True)

    def note_removed(self, path: Path) -> None:
        """Only what pl-train itself has removed is removed in the storage too, never what a cleaned cache lacks."""
        if path.is_relative_to(self.path) and is_shared(name := str(path.relative_to(self.path))):
            _write(self._removed, name, name)

    def removals(self) -> list[str]:
        """The names of files and folders."""
        return _read_all(self._removed)

    def forget_removal(self, name: str) -> None:
        (self._removed / _key(name)).unlink(missing_ok=True)

    def names(self, under: str = "") -> Iterator[str]:
        for folder, _, names in os.walk(self.path / under):
            for path in (Path(folder, name) for name in names):
                if is_shared(name := str(path.relative_to(self.path))) and path.is_file() and not path.is_symlink():
                    yield name

    def has_unsent_checkpoints(self) -> bool:
        sent = {identity for entry in self.entries().values() for identity in entry.identities}
        for name in self.names("checkpoints"):
            with suppress(FileNotFoundError), (self.path / name).open("rb") as file:
                identity, is_pointer = identity_of(file)
                if not is_pointer and identity not in sent:
                    return True
        return False

    def pull(self, is_inherited: bool | None = None) -> Path:
        """Take over what has changed in the storage. What was not uploaded stays, unless another has trained since.

        A caller that has taken the claim says whether it `is_inherited` from an earlier process with this copy.
        """
        with self.lock:
            if may_be_held(self.path / ".lock"):
                return self.path
            found = self.folder.versions() if self.folder.version(SUMMARY) else {}
            entries, has_unsent = self.entries(), self.has_unsent_checkpoints()
            if has_unsent and not found and is_inherited is None:  # perhaps just the wrong server
                return self.path
            is_as_left = all(found.get(name) == entries.get(name, Entry(name)).version for name in (SUMMARY, LAST))
            is_ours = Claim(self.url).is_from_here() if is_inherited is None else is_inherited
            is_newer = is_ours or (bool(found) and is_as_left)
            if not is_newer and (has_unsent or not found):
                self._start_afresh()
            entries, removed = self.entries(), self.removals()
            for name, entry in entries.items():
                if name not in found and (entry.version or not is_newer):
                    (self.path / name).unlink(missing_ok=True)
                    self.forget(name)
            for name, version in found.items():
                is_known = name in entries and entries[name].version in (version, None if is_newer else version)
                is_meant = (self.path / name).exists() or is_under(name, removed)
                if is_shared(name) and not (is_known and is_meant):
                    self._point(name, version)
            for name in (SUMMARY, "config.yaml"):
                fetched(self.path / name)
        return self.path

    def _start_afresh(self) -> None:
        if self.has_unsent_checkpoints():
            aside = self.path.rename(self._home / f"@unsent-{datetime.now():%Y-%m-%d_%H-%M-%S-%f}")
            print(f"{self.url} has changed since this machine last wrote it. What was never uploaded is in {aside}.")
        for folder in (self.path, self._ledger, self._removed):
            shutil.rmtree(folder, ignore_errors=True)

    def _point(self, name: str, version: str) -> None:
        path = self.path / name
        identity = f"{version} {_key(name)}"  # a version alone may be a size and a time
        path.parent.mkdir(parents=True, exist_ok=True)
        (partial := self._home / "@pointer.partial").write_bytes(POINTER + identity.encode())
        partial.replace(path)
        self.note(Entry(name, version, (identity,)))

    def fetch_for(self, command: str) -> None:
        unused = READ_BY_US + OF_TRAINING * (command != "fit") + ["eval/predictions*"] * (command != "predict")
        for name in list(self.names()):
            if not any(fnmatch(name, pattern) for pattern in unused):
                fetched(self.path / name)

    def fetch(self, path: Path) -> None:
        with file_lock(self._home / "@download.lock"):
            if not (pointer := pointer_at(path)):
                return
            if not (sources := [each for each in self.entries().values() if pointer in each.identities]):
                raise StorageError(f"{url_of(path)} has changed since this command began. Run it again.")
            (download := self._home / "@download.partial").unlink(missing_ok=True)
            try:
                self.folder.download(sources[0].name, download)
                files.sync(download)
                with download.open("rb") as file:
                    identity = identity_of(file)[0]
                for entry in self.entries().values():  # which an upload may have changed meanwhile
                    if pointer in entry.identities:
                        self.note(entry._replace(identities=(*entry.identities, identity)))
                for each in [each for each in path.parent.iterdir() if pointer_at(each) == pointer]:
                    files.link(download, each)
            finally:
                download.unlink(missing_ok=True)


def is_under(name: str, others: list[str]) -> bool:
    return any(f"{name}/".startswith(f"{other}/") for other in others)


def _key(name: str) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:32]


def _write(folder: Path, name: str, value: Any) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (partial := folder / f".{os.urandom(8).hex()}").write_text(json.dumps(value))
    partial.replace(folder / _key(name))


def _read_all(folder: Path) -> list[Any]:
    values = []
    for path in folder.glob("[!.]*"):
        with suppress(FileNotFoundError, ValueError):
            values.append(json.loads(path.read_bytes()))
    return values
