"""Turns a path or a URL that the user has given into a local path, and downloads no more than that takes."""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from pl_train.errors import ConfigError
from pl_train.runtime import files
from pl_train.runtime.locks import file_lock
from pl_train.runtime.remote.local_copy import SUMMARY, LocalCopy
from pl_train.runtime.remote.storage import Folder, StorageError
from pl_train.runtime.remote.urls import FILE, URL, Place, cache, checked, home_of, url_of


@contextmanager
def explained_cache_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"Cannot keep a local copy in {cache()}: {error.strerror}. XDG_CACHE_HOME moves it."
        ) from None


def locate_run(given: Place, key: str) -> Path:
    """The directory of the run at `given`, which need not exist."""
    if isinstance(place := checked(given, key), Path):
        return place
    with explained_cache_errors():
        return LocalCopy(place).pull()


def locate(given: Place, key: str, relative_to: Path = Path()) -> Path:
    """The file or the run at `given`, which need not exist. A run's checkpoint is downloaded when it is read."""
    if isinstance(place := checked(given, key), Path):
        if place.is_absolute() or not (url := url_of(relative_to)):
            return relative_to / place
        scheme, _, rest = url.partition("://")  # from a copy, a relative name means what is beside the original
        rest = posixpath.normpath(PurePosixPath(rest, ".." if relative_to.name == FILE else "", place))
        place = str(checked(f"{scheme}://{rest}", key))
    folder, _, name = place.rpartition("/")
    is_checkpoint = folder.endswith("/checkpoints") and folder.count("/") > 2
    run = folder.removesuffix("/checkpoints") if is_checkpoint else folder
    with explained_cache_errors():
        if (is_checkpoint or name == "config.yaml") and _has_summary(run):
            return LocalCopy(run).pull() / place.removeprefix(f"{run}/")
        version = Folder(place).version()
        return _download(place, version) if version else LocalCopy(place).pull()


def _has_summary(url: str) -> bool:
    with suppress(StorageError):  # one may be allowed to read a file, and nothing around it
        return bool(Folder(url).version(SUMMARY))
    return False


def _download(url: str, version: str) -> Path:
    home = home_of(url)
    path, record = home / FILE / PurePosixPath(url).name, home / "@version"
    path.parent.mkdir(parents=True, exist_ok=True)
    with file_lock(home / "@download.lock"):
        if not (path.exists() and record.exists() and record.read_text() == version):
            record.unlink(missing_ok=True)
            with files.atomic_path(path) as partial:
                Folder(url).download("", partial)
            files.write_text(record, version)
    return path


def fetch_for(command: str, run: Path) -> None:
    """Download what the user's code may open in the run during `command`."""
    if url := url_of(run):
        LocalCopy(url).fetch_for(command)


def children(folder: str) -> list[str]:
    """The paths or URLs of what is directly in `folder`, in order."""
    if URL.fullmatch(folder):
        return [f"{folder}/{name}" for name in Folder(folder).names()]
    return [str(each) for each in sorted(Path(folder).glob("*"))]


def runs_under(url: str) -> list[Path]:
    """The local copies of the runs at or under `url`, but for those inside another."""
    names = set(map(PurePosixPath, Folder(url).versions()))
    runs = {each.parent for each in names if each.name == SUMMARY and each.with_name("config.yaml") in names}
    outermost = sorted(run for run in runs if runs.isdisjoint(run.parents))
    return [locate_run("/".join([url, *run.parts]), "report") for run in outermost]
