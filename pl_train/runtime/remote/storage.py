"""The few requests that pl-train makes of an fsspec file system, with their errors in plain words."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

from pl_train.errors import ConfigError, first_line, require_extra

BLOCK_BYTES, MOST_BLOCKS = 16 << 20, 9000  # S3 takes 10,000 parts
VERSIONS = ("ETag", "etag", "generation", "mtime", "created")  # what a file system may tell a file's contents by


class StorageError(ConfigError):
    """A request has failed."""


@cache
def _file_system(origin: str, process: int) -> Any:
    """A fork needs connections of its own."""
    import fsspec

    if origin.startswith(("s3://", "s3a://")):
        require_extra("s3fs", "s3", "An s3:// URL")
    system = fsspec.url_to_fs(origin, skip_instance_cache=True)[0]
    system.dircache.use_listings_cache = False
    return system


class Folder:
    """The files under a URL, by their names below it. The name "" is the URL itself."""

    def __init__(self, url: str) -> None:
        self.url = url

    @contextmanager
    def _request(self, action: str, name: str = "") -> Iterator[tuple[Any, str]]:
        """Yield the file system and the path of `name` in it."""
        from fsspec.core import strip_protocol

        url = f"{self.url}/{name}".rstrip("/")
        try:
            yield _file_system("/".join(url.split("/")[:3]), os.getpid()), strip_protocol(url)
        except ConfigError:
            raise
        except Exception as error:
            _file_system.cache_clear()  # the user may set credentials, and try again
            shown = self.url if name.startswith(".") else url
            raise StorageError(f"Cannot {action} {shown}: {_reason(error)}.") from error

    def names(self, name: str = "") -> list[str]:
        """Of the files and folders directly in the folder `name`."""
        with self._request("read", name) as (system, path), suppress(FileNotFoundError, NotADirectoryError):
            found = (each.rstrip("/") for each in system.ls(path, detail=False))
            return sorted(each.rpartition("/")[2] for each in found if each != path)
        return []

    def versions(self) -> dict[str, str]:
        """Of all files, at any depth. A name that could lead out of a local folder is left out."""
        with self._request("read") as (system, path):
            found = {each.removeprefix(f"{path}/"): info for each, info in system.find(path, detail=True).items()}
        safe = (name for name in found if {"", ".", ".."}.isdisjoint(name.split("/")) and name != path)
        return {name: _version(found[name]) for name in safe if found[name]["type"] == "file"}

    def version(self, name: str = "") -> str | None:
        """Something that changes with the file, or None if there is no such file."""
        with self._request("read", name) as (system, path), suppress(FileNotFoundError):
            info = system.info(path)
            return _version(info) if info["type"] == "file" else None
        return None

    def age(self, name: str) -> float:
        """Seconds since the file was written, by this machine's clock."""
        with self._request("read", name) as (system, path), suppress(FileNotFoundError):
            return time.time() - system.modified(path).timestamp()
        return 0

    def read(self, name: str) -> bytes | None:
        with self._request("read", name) as (system, path), suppress(FileNotFoundError):
            return system.cat_file(path)
        return None

    def download(self, name: str, target: Path) -> None:
        with self._request("download", name) as (system, path):
            system.get_file(path, str(target))

    def create(self, name: str, content: bytes) -> bool:
        """Write the file only if there is none. Return whether it now holds `content`."""
        try:
            with self._request("write to", name) as (system, path):
                _make_parent(system, path)
                system.pipe_file(path, content, mode="create")
        except StorageError:
            # Servers word the refusal differently, and a request that was repeated may have met its own first try.
            with suppress(StorageError):
                if (found := self.read(name)) is not None:
                    return found == content
            raise
        return True

    def upload(self, name: str, source: IO[bytes], before_commit: Callable[[], None] = lambda: None) -> None:
        """Replace the file, all at once, with what `source` holds now."""
        size = os.fstat(source.fileno()).st_size
        source.seek(0)
        block = max(BLOCK_BYTES, size // MOST_BLOCKS)
        with self._request("write to", name) as (system, path):
            if size <= block and system.async_impl:  # an object store, where one request does that
                before_commit()
                system.pipe_file(path, source.read(size))
                return
            _make_parent(system, path)
            target = system.open(path, "wb", block_size=block, autocommit=False)
            try:
                with target:
                    for start in range(0, size, block):
                        target.write(source.read(min(block, size - start)))
                before_commit()
                target.commit()
            except BaseException:
                with suppress(Exception):
                    target.discard()
                raise

    def copy(self, source: str, name: str) -> bool:
        """Copy on the server. Return whether that could be done."""
        with self._request("write to", name) as (system, path), suppress(FileNotFoundError, NotImplementedError):
            _make_parent(system, path)
            system.cp_file(path.removesuffix(name) + source, path)
            return True
        return False

    def remove(self, name: str) -> None:
        with self._request("delete in", name) as (system, path), suppress(FileNotFoundError):
            system.rm_file(path)


def _make_parent(system: Any, path: str) -> None:
    if not system.async_impl:  # an object store has no folders, and would create a missing bucket
        system.makedirs(path.rpartition("/")[0], exist_ok=True)


def _version(info: dict[str, Any]) -> str:
    return f"{info['size']} {next((info[key] for key in VERSIONS if info.get(key)), time.time_ns())}"


def _reason(error: Exception) -> str:
    if type(error).__name__ == "NoCredentialsError":
        return "no credentials were found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
    return first_line(error).rstrip(".") or type(error).__name__
