"""The run directory: where its files are, who may write in it, and its summary."""

import itertools
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from fnmatch import fnmatch
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from pl_train.errors import ConfigError

FORMAT = 1
# What a scheduler, a job script or a file manager leaves in a folder before the run begins, and our own first files.
HARMLESS = ("slurm-*.out", "slurm-*.err", "code", ".DS_Store", ".lock", "summary.json.partial")


@dataclass
class RunSettings:
    """The run and its directory.

    Args:
        dir: The run directory. With it, the same command starts, resumes or says that the run is finished.
        name: Without `dir`, the run goes in runs/<name>/<timestamp>. By default, the config file's name.
        tags: Labels for the run, also passed to wandb.
        debug: A few batches of each stage, with no workers and no wandb. Never touches a real run.
        quiet: Write to train.log alone.
        accept_changes: Resume although the config has changed in a way that alters training.
    """

    dir: str | None = None
    name: str | None = None
    tags: list[str] = field(default_factory=list)
    debug: bool = False
    quiet: bool = False
    accept_changes: bool = False


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole and on disk."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Make renames in `folder` survive a power cut, on the systems that offer it."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def refuse_newer(version: Any, path: Path) -> None:
    if not isinstance(version, int) or version > FORMAT:
        raise ConfigError(
            f"{path} has format {version}, written by a newer pl-train. This one reads up to format {FORMAT}: upgrade."
        )


class RunDir:
    is_unnamed = False

    def __init__(self, path: Path) -> None:
        self._place(path)

    def _place(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.log = path / "train.log"
        self.metrics = path / "metrics.jsonl"
        self.summary = path / "summary.json"
        self.eval = path / "eval"
        self.checkpoints = path / "checkpoints"
        self.last = self.checkpoints / "last.ckpt"
        self.previous = self.checkpoints / "previous.ckpt"
        self.final = self.checkpoints / "final.ckpt"
        self.best = self.checkpoints / "best.ckpt"

    @classmethod
    def new(cls, parent: Path) -> "RunDir":
        """A timestamped directory under `parent`. Claiming it settles its name, as others may start this second."""
        run_dir = cls(parent / datetime.now().strftime("%Y-%m-%d_%H-%M-%S"))
        run_dir.is_unnamed = True
        return run_dir

    @classmethod
    def holding(cls, file: Path) -> "RunDir | None":
        """The run that `file` lies in, if any."""
        return next((run for folder in file.absolute().parents if (run := cls(folder)).is_run()), None)

    def is_run(self) -> bool:
        return bool(self.read_summary()) or ((self.path / ".lock").exists() and self.config.exists())

    def is_live(self) -> bool:
        try:
            with FileLock(self.path / ".lock", timeout=0):
                return False
        except Timeout:
            return True

    def read_summary(self) -> dict[str, Any]:
        """The summary, or nothing if it is missing, damaged or another program's."""
        try:
            summary = json.loads(self.summary.read_bytes())
        except (OSError, ValueError):
            return {}
        if not isinstance(summary, dict) or not {"format", "status"} <= summary.keys():
            return {}
        refuse_newer(summary["format"], self.summary)
        return summary

    def update_summary(self, **fields: Any) -> None:
        summary = {"format": FORMAT, **self.read_summary(), **fields}
        write_text(self.summary, json.dumps(summary, indent=2) + "\n")

    def trained_weights(self) -> Path | None:
        """The best checkpoint, else the latest."""
        return next((path for path in (self.best, self.final, self.last) if path.exists()), None)

    @contextmanager
    def claimed(self, exclusive: bool) -> Iterator[None]:
        """Make or open the directory. If the config proves wrong before a new run has saved, nothing is left of it."""
        is_new = self.is_unnamed or not self.is_run()
        before = self._harmless_files() if is_new and not self.is_unnamed else set()
        try:
            made = self._make()
            lock = FileLock(self.path / ".lock", timeout=2)
            if exclusive:
                lock.acquire()
            if is_new:
                self.update_summary(status="untrained")
        except Timeout:
            raise ConfigError(f"{self.path} is in use by a running process. Stop it, or set another run.dir.") from None
        except OSError as error:
            raise ConfigError(f"Cannot write in the run directory {self.path}: {error.strerror}.") from None
        try:
            yield
        except ConfigError:
            if is_new and not self.last.exists():
                self._discard(before, made)
            raise
        finally:
            lock.release()

    def _make(self) -> list[Path]:
        """Returns the folders that were not there before."""
        made = [folder for folder in self.path.parents if not folder.exists()]
        self.path.parent.mkdir(parents=True, exist_ok=True)
        first = self.path
        for attempt in itertools.count(2):
            with suppress(FileExistsError):
                self.path.mkdir()
                return [self.path, *made]
            if not self.is_unnamed:
                break
            self._place(first.with_name(f"{first.name}_{attempt}"))
        return made

    def _harmless_files(self) -> set[Path]:
        if self.path.is_file():
            raise ConfigError(f"run.dir: {self.path} is a file, not a folder.")
        files = set(self.path.glob("*"))
        foreign = sorted(file.name for file in files if not any(fnmatch(file.name, ok) for ok in HARMLESS))
        if foreign:
            raise ConfigError(
                f"run.dir: {self.path} is not a pl-train run, and holds other files ({', '.join(foreign[:3])}). "
                "Choose a new or empty folder."
            )
        return files

    def _discard(self, keep: set[Path], made: list[Path]) -> None:
        # By name, because the user's own code may have put files here since.
        for name in ("checkpoints", "eval", "wandb", "lightning_logs"):
            shutil.rmtree(self.path / name, ignore_errors=True)
        ours = {self.config, self.log, self.metrics, self.summary, self.path / ".lock", self.path / "deepspeed.json"}
        for file in ours - keep:
            file.unlink(missing_ok=True)
        with suppress(OSError):
            for folder in made:
                folder.rmdir()
