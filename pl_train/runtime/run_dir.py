"""The run directory: its files, its lock, and the one place that reads them."""

import itertools
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from pl_train.errors import ConfigError, RunInUse
from pl_train.runtime import yaml_files
from pl_train.runtime.files import holding, link, moved_folder, remove, write_text
from pl_train.runtime.locks import file_lock, may_be_held
from pl_train.runtime.remote import urls
from pl_train.runtime.remote.local_copy import fetched

FORMAT = 1
# What a scheduler, a job script or a file manager leaves in a folder before the run begins, and our own first files.
HARMLESS = ("slurm-*.out", "slurm-*.err", "code", ".DS_Store", ".lock*", "summary.json.partial")
RESULTS = ["metrics.jsonl", "**/*.ckpt", "eval/validate.json", "eval/test.json"]
RESULTS += ["eval/*.jsonl", "eval/**/*.part", "eval/*.doubtful"]


def parse_rows(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """Yield the lines that are JSON objects. Torn and damaged lines are skipped."""
    for line in lines:
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if isinstance(row, dict):
            yield row


def _rows_in(path: Path) -> list[dict[str, Any]]:
    with suppress(FileNotFoundError), fetched(path).open("rb") as file:
        return list(parse_rows(file))
    return []


def follows_training(name: str) -> bool:
    """Whether a logged value is, by its name, one that the weights and the data alone decide."""
    return "loss" in name.lower() or name.endswith("grad_norm")


def is_relative_name(name: str) -> bool:
    """Whether this `ckpt_path` means one of a run's states. A file of that name comes first."""
    return (name in ("best", "last", "final") or name.startswith("step:")) and not Path(name).exists()


def step_in(name: str) -> int | None:
    """The N of `step:N`."""
    if not (name.startswith("step:") and is_relative_name(name)):
        return None
    return parse_step(name.removeprefix("step:"), "ckpt_path: step:N")


def parse_step(text: str, key: str) -> int:
    if not re.fullmatch(r"[0-9]{1,15}|[0-9]{1,3}([,_][0-9]{3}){1,4}", text := text.strip()):
        raise ConfigError(f"{key} takes a step of metrics.jsonl, counted from 0, and not '{text:.60}'.")
    return int(text.replace(",", ""))


def number_in(checkpoint: Path) -> int:
    return int(checkpoint.stem.rpartition("-")[2])


def step_of_best(best: dict[str, Any]) -> int:
    return best.get("logged_step", best["step"])


def describe_best(summary: dict[str, Any]) -> dict[str, str]:
    best = summary.get("best")
    return {"best": f"{best['metric']} {best['value']:.5g} at step {step_of_best(best):,}"} if best else {}


def refuse_newer(version: Any, path: Path) -> None:
    if not isinstance(version, int) or version > FORMAT:
        raise ConfigError(
            f"{path} has format {version}, from a newer pl-train. This one reads up to {FORMAT}: upgrade."
        )


class RunDir:
    """The paths in one run directory, which need not exist yet. For a run at a `url`, those of its local copy."""

    is_unnamed = False

    def __init__(self, path: Path) -> None:
        self.place(path)

    def place(self, path: Path) -> None:
        self.path, self.url, self.name = path, urls.url_of(path), urls.shown(path)
        self.config = path / "config.yaml"
        self.log = path / "train.log"
        self.metrics = path / "metrics.jsonl"
        self.summary = path / "summary.json"
        self.lock = path / ".lock"
        self.unsaved_steps = path / ".unsaved_steps"
        self.eval = path / "eval"
        self.evaluations = self.eval / "history.jsonl"
        self.checkpoints = path / "checkpoints"
        self.next = self.checkpoints / "next.ckpt"  # on its way to be the last
        self.last = self.checkpoints / "last.ckpt"
        self.previous = self.checkpoints / "previous.ckpt"
        self.final = self.checkpoints / "final.ckpt"
        self.best = self.checkpoints / "best.ckpt"
        self.parent_checkpoint = self.checkpoints / "parent.ckpt"  # what a branch has started from
        self.parent_metrics = path / "parent_metrics.jsonl"
        self.attempts = path / "attempts"
        self.initial_weights = self.attempts / "initial.pt"
        self.source = path / "source"

    def history(self, step: int) -> Path:
        return self.checkpoints / f"history-{step}.ckpt"

    @classmethod
    def new(cls, parent: urls.Place) -> "RunDir":
        """A timestamped directory under `parent`. `claimed` makes the name unique, as others may start this second."""
        run_dir = cls(urls.run_path(urls.join(parent, f"{datetime.now():%Y-%m-%d_%H-%M-%S}"), "run.name"))
        run_dir.is_unnamed = True
        return run_dir

    @classmethod
    def holding(cls, file: Path) -> "RunDir | None":
        """The run that holds `file`, if any."""
        return next((run for folder in file.absolute().parents if (run := cls(folder)).is_run()), None)

    def is_run(self) -> bool:
        return bool(self.read_summary()) or (self.lock.exists() and self.config.exists())

    def can_lock(self) -> bool:
        with suppress(TimeoutError), file_lock(self.lock, timeout=0):
            return True
        return False

    def may_be_running(self) -> bool:
        """Whether the lock is held, or cannot be checked. Unlike `can_lock`, this changes no file."""
        return may_be_held(self.lock)

    def read_config(self) -> dict[str, Any]:
        return yaml_files.read(self.config)[0]

    def read_metrics(self, last_bytes: int | None = None) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl, or of its end."""
        with suppress(FileNotFoundError), fetched(self.metrics).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - last_bytes) if last_bytes else 0)
            return list(parse_rows(file))
        return []

    def read_parent_metrics(self) -> list[dict[str, Any]]:
        """The rows of the runs that this one descends from, up to its first step."""
        return _rows_in(self.parent_metrics)

    def read_evaluations(self) -> list[dict[str, Any]]:
        return _rows_in(self.evaluations)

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

    def set_aside(self, checkpoints: list[Path]) -> Path:
        """Keep these checkpoints, with the run's records as they are now, in a new run directory inside this one."""
        aside = RunDir.new(self.path / "superseded")
        aside._make()
        aside.checkpoints.mkdir()
        for path in checkpoints:
            link(path, aside.checkpoints / path.name)
        for path in filter(Path.exists, (self.config, self.metrics, self.summary)):
            shutil.copyfile(path, aside.path / path.name)
        for path in filter(Path.exists, (self.parent_metrics, *self.attempts.glob("*"))):
            (target := aside.path / path.relative_to(self.path)).parent.mkdir(exist_ok=True)
            link(path, target)
        return aside.path

    def go_back(self, checkpoint: Path | None, global_step: int, step: int) -> Path:
        """Make `checkpoint`, of these steps, the latest, or with None start over. Return where the rest is now."""
        aside = self.set_aside(sorted(self.checkpoints.glob("*.ckpt")))
        if self.eval.exists():
            self.eval.rename(aside / self.eval.name)
            remove(self.eval)  # in object storage too
        self.update_summary(status="interrupted", step=global_step, best=None)
        if checkpoint:
            link(checkpoint, self.last)
        later = [path for path in self.kept_checkpoints() if number_in(path) > global_step]
        later += [path for path in self.history_checkpoints() if number_in(path) > step]
        for path in (self.previous, self.final, self.best, *later):
            remove(path)
        return aside

    def kept_checkpoints(self) -> list[Path]:
        """The step-N.ckpt files, newest first."""
        return self._numbered("step")

    def history_checkpoints(self) -> list[Path]:
        return self._numbered("history")

    def _numbered(self, prefix: str) -> list[Path]:
        found = [path for path in self.checkpoints.glob("*.ckpt") if re.fullmatch(rf"{prefix}-[0-9]+", path.stem)]
        return sorted(found, key=number_in, reverse=True)

    @contextmanager
    def claimed(self, exclusive: bool) -> Iterator[None]:
        """Make or open the directory. If the config proves wrong before a new run has any result, nothing is left."""
        lock = ExitStack()
        is_new = self.is_unnamed or not self.is_run()
        before = self._harmless_files() if is_new and not self.is_unnamed else set()
        try:
            made = self._make()
            if exclusive:
                lock.enter_context(file_lock(self.lock, timeout=2))
            if is_new := is_new and (self.is_unnamed or not self.is_run()):  # another process may have made it since
                self.update_summary(status="untrained")
        except TimeoutError:
            raise RunInUse(self.name) from None
        except OSError as error:
            raise ConfigError(f"Cannot write in the run directory {self.path}: {error.strerror}.") from None
        try:
            with holding(self.path):
                try:
                    yield
                except ConfigError:
                    if is_new and not moved_folder() and not self._has_results():
                        self._discard(before, made)
                    raise
        finally:
            lock.close()

    def _has_results(self) -> bool:
        found = (file for pattern in RESULTS for file in self.path.glob(pattern))
        return any(file.stat().st_size for file in found if file != self.parent_checkpoint)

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
            self.place(first.with_name(f"{first.name}_{attempt}"))
        return made

    def _harmless_files(self) -> set[Path]:
        if self.path.is_file():
            raise ConfigError(f"run.dir: {self.path} is a file, not a folder.")
        files = set(self.path.glob("*"))
        self.refuse_foreign([] if self.is_run() else [file.name for file in files])  # it may just have become one
        return files

    def refuse_foreign(self, names: list[str]) -> None:
        if foreign := sorted(name for name in names if not any(fnmatch(name, ok) for ok in HARMLESS)):
            raise ConfigError(
                f"run.dir: {self.name} is not a pl-train run, and holds other files ({', '.join(foreign[:3])}). "
                "Choose a new or empty folder."
            )

    def _discard(self, keep: set[Path], made: list[Path]) -> None:
        # By name, because the user's own code may have put files here since.
        ours = {self.path / name for name in ("checkpoints", "eval", "wandb", "lightning_logs", "deepspeed.json")}
        ours |= {self.attempts, self.source, self.parent_metrics}
        for path in (ours | {self.config, self.log, self.metrics, self.summary, self.lock}) - keep:
            with suppress(OSError):
                remove(path)
        with suppress(OSError):
            for folder in made:
                folder.rmdir()
