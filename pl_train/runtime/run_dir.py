"""The run directory: its files, its lock, and the one place that reads them."""

import fcntl
import itertools
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from pl_train.errors import ConfigError
from pl_train.runtime import yaml_files
from pl_train.runtime.files import write_text

FORMAT = 1
# What a scheduler, a job script or a file manager leaves in a folder before the run begins, and our own first files.
HARMLESS = ("slurm-*.out", "slurm-*.err", "code", ".DS_Store", ".lock", "summary.json.partial")


def parse_rows(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """Yield the lines that are JSON objects. Torn and damaged lines are skipped."""
    for line in lines:
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if isinstance(row, dict):
            yield row


def describe_best(summary: dict[str, Any]) -> dict[str, str]:
    best = summary.get("best")
    return {"best": f"{best['metric']} {best['value']:.5g} at step {best['step']:,}"} if best else {}


def refuse_newer(version: Any, path: Path) -> None:
    if not isinstance(version, int) or version > FORMAT:
        raise ConfigError(
            f"{path} has format {version}, from a newer pl-train. This one reads up to {FORMAT}: upgrade."
        )


class RunDir:
    """The paths in one run directory, which need not exist yet."""

    is_unnamed = False

    def __init__(self, path: Path) -> None:
        self._place(path)

    def _place(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.log = path / "train.log"
        self.metrics = path / "metrics.jsonl"
        self.summary = path / "summary.json"
        self.lock = path / ".lock"
        self.eval = path / "eval"
        self.checkpoints = path / "checkpoints"
        self.last = self.checkpoints / "last.ckpt"
        self.previous = self.checkpoints / "previous.ckpt"
        self.final = self.checkpoints / "final.ckpt"
        self.best = self.checkpoints / "best.ckpt"

    @classmethod
    def new(cls, parent: Path) -> "RunDir":
        """A timestamped directory under `parent`. `claimed` makes the name unique, as others may start this second."""
        run_dir = cls(parent / datetime.now().strftime("%Y-%m-%d_%H-%M-%S"))
        run_dir.is_unnamed = True
        return run_dir

    @classmethod
    def holding(cls, file: Path) -> "RunDir | None":
        """The run that holds `file`, if any."""
        return next((run for folder in file.absolute().parents if (run := cls(folder)).is_run()), None)

    def is_run(self) -> bool:
        return bool(self.read_summary()) or (self.lock.exists() and self.config.exists())

    def can_lock(self) -> bool:
        from filelock import FileLock, Timeout  # slow to import, and `--help` does not need it

        with suppress(Timeout), FileLock(self.lock, timeout=0):
            return True
        return False

    def may_be_running(self) -> bool:
        """Whether the lock is held, or cannot be checked. Unlike `can_lock`, this changes no file."""
        try:
            with self.lock.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return False

    def read_config(self) -> dict[str, Any]:
        return yaml_files.read(self.config)[0]

    def read_metrics(self, last_bytes: int | None = None) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl, or of its end."""
        with suppress(FileNotFoundError), self.metrics.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - last_bytes) if last_bytes else 0)
            return list(parse_rows(file))
        return []

    def read_any_summary(self) -> dict[str, Any]:
        """summary.json of whatever format, or {} if it is missing or damaged."""
        with suppress(OSError):
            return next(parse_rows([self.summary.read_bytes()]), {})
        return {}

    def read_summary(self) -> dict[str, Any]:
        """The summary, or {} if it is missing, damaged or another program's."""
        summary = self.read_any_summary()
        if not {"format", "status"} <= summary.keys():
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
        from filelock import FileLock, Timeout

        is_new = self.is_unnamed or not self.is_run()
        before = self._harmless_files() if is_new and not self.is_unnamed else set()
        try:
            made = self._make()
            lock = FileLock(self.lock, timeout=2)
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
        """Create the directory, and return the folders that are new."""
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
        ours = {self.config, self.log, self.metrics, self.summary, self.lock, self.path / "deepspeed.json"}
        for file in ours - keep:
            file.unlink(missing_ok=True)
        with suppress(OSError):
            for folder in made:
                folder.rmdir()
