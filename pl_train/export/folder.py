"""The folder of an export. It gets its files only once all are written, and only an earlier export's are replaced."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from pl_train.errors import ConfigError, abbreviate
from pl_train.runtime.files import remove, rename, write_text
from pl_train.runtime.remote.storage import Folder
from pl_train.runtime.remote.urls import checked

LISTING = ".pl-train-export"  # the names that we have written
PARTIAL = ".pl-train-partial"


def checked_folder(given: str | Path) -> Path | str:
    """Return the path to write, or as a string the URL."""
    out = checked(given, "--out")
    if isinstance(out, Path) and out.exists() and not out.is_dir():
        raise ConfigError(f"--out: {out} is a file, and this format is a folder.")
    names = Folder(out).names() if isinstance(out, str) else [each.name for each in out.glob("*")]
    if others := sorted(set(names) - {LISTING, PARTIAL, *([] if isinstance(out, str) else _listed(out))}):
        raise ConfigError(f"--out: {out} holds {abbreviate(others)}, so it is left alone. Name a new folder.")
    return out


def _listed(folder: Path) -> list[str]:
    listed = (folder / LISTING).read_text().splitlines() if (folder / LISTING).is_file() else []
    return [each.name for each in folder.glob("*") if each.name in listed]


@contextmanager
def written(out: Path | str) -> Iterator[Path]:
    """Yield an empty folder, whose files go to `out` if the block succeeds."""
    try:
        with _uploaded(out) if isinstance(out, str) else _moved(out) as partial:
            yield partial
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"--out: cannot write {out}: {error}.") from None


@contextmanager
def _uploaded(url: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="pl-train-") as name:
        yield (folder := Path(name))
        for path in filter(Path.is_file, folder.rglob("*")):
            with path.open("rb") as file:
                Folder(url).upload(path.relative_to(folder).as_posix(), file)


@contextmanager
def _moved(out: Path) -> Iterator[Path]:
    is_new = not out.exists()
    remove(partial := out / PARTIAL)
    partial.mkdir(parents=True)
    try:
        yield partial
        old, new = _listed(out), sorted(each.name for each in partial.iterdir())
        write_text(out / LISTING, "".join(f"{name}\n" for name in sorted({*old, *new})))
        for name in old:  # first, so that no kill leaves one export's config with another's weights
            remove(out / name)
        for path in filter(Path.is_file, partial.rglob("*")):
            path.chmod((out / LISTING).stat().st_mode)  # by the umask, which safetensors ignores
        for name in new:
            rename(partial / name, out / name)
        write_text(out / LISTING, "".join(f"{name}\n" for name in new))
    finally:
        remove(partial)
        if is_new and not os.listdir(out):  # noqa: PTH208
            out.rmdir()
