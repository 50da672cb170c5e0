"""Makes the CSV and TensorBoard logs of a resumed run go on from its checkpoint, as metrics.jsonl does."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from pl_train.compat import loggers
from pl_train.compat.loggers import CSV_FILE
from pl_train.feature import STAGES, Feature
from pl_train.runtime.files import moved_folder, remove

EVENTS = "events.out.tfevents."


class Log:
    """One logger's folder. A small file in it says which run writes there, and which event files are that run's."""

    def __init__(self, logger: CSVLogger | TensorBoardLogger, number: int, run_id: str, may_move: bool) -> None:
        """If the logger `may_move`, it gets the version that this run has used before."""
        self.logger, self._run_id, self._name = logger, run_id, f".pl-train-{number}.json"
        root = os.path.expanduser(os.path.expandvars(logger.root_dir))  # noqa: PTH111, as it may be a URL
        self._fs = get_filesystem(root)
        for folder in self._list(root) if may_move else ():
            if self._read_claim(f"{root}/{folder}"):
                numbered = re.fullmatch(r"version_(\d+)", folder)
                loggers.set_version(logger, int(numbered[1]) if numbered else folder)
        self._claim = self._read_claim(self._folder) if loggers.has_version(logger) else {}
        self.is_continued = bool(self._claim)
        self._earlier: list[str] = self._claim.get("events", [])
        self._found = self._list(logger.log_dir) if loggers.has_version(logger) else []

    @property
    def _folder(self) -> str:
        """The version's folder. TensorBoard's `log_dir` may lie deeper."""
        return self.logger.log_dir.removesuffix(f"/{getattr(self.logger, 'sub_dir', None)}")

    def _list(self, folder: str) -> list[str]:
        with suppress(OSError):
            return sorted(PurePosixPath(path).name for path in self._fs.ls(folder, detail=False))
        return []

    def _read_claim(self, folder: str) -> dict[str, Any]:
        with suppress(OSError, ValueError):
            claim = json.loads(self._fs.cat_file(f"{folder}/{self._name}"))
            return claim if claim["run"] == self._run_id else {}
        return {}

    def claim(self) -> None:
        names = self._list(self.logger.log_dir) if isinstance(self.logger, TensorBoardLogger) else []
        new = [name for name in names if name.startswith(EVENTS) and name not in self._found]
        if self._claim != (claim := {"run": self._run_id, "events": [*self._earlier, *new]}):
            self._claim = claim
            loggers.write_whole(self._fs, f"{self._folder}/{self._name}", json.dumps(claim))

    def sizes(self) -> dict[str, int]:
        """How much each file holds, once all is written: rows of a CSV file, bytes of an event file."""
        self.logger.save()
        self.claim()
        if isinstance(self.logger, CSVLogger):
            return {CSV_FILE: loggers.count_rows(self._fs, f"{self.logger.log_dir}/{CSV_FILE}")}
        paths = {name: f"{self.logger.log_dir}/{name}" for name in self._claim["events"]}
        return {name: self._fs.size(path) for name, path in paths.items() if self._fs.isfile(path)}

    def copy_to(self, folder: Path) -> None:
        for name in self._list(self.logger.log_dir):
            if name == CSV_FILE or name in self._earlier:
                folder.mkdir(parents=True, exist_ok=True)
                self._fs.get_file(f"{self.logger.log_dir}/{name}", str(folder / name))

    def truncate(self, sizes: dict[str, int] | None) -> None:
        """Drop what was logged after `sizes` were taken, and is about to be logged again. None keeps all."""
        if isinstance(self.logger, CSVLogger):
            count = None if sizes is None else sizes.get(CSV_FILE, 0)
            loggers.keep_rows(self._fs, f"{self.logger.log_dir}/{CSV_FILE}", count)
        elif sizes is not None:
            for name in self._earlier:
                if (path := Path(self.logger.log_dir, name)).exists():
                    os.truncate(path, min(sizes[name], path.stat().st_size)) if name in sizes else remove(path)


class ContinuedLogs(Feature):
    """Reopens the user's CSV and TensorBoard logs on a resume. An evaluation leaves training's CSV file as it is."""

    commands = STAGES
    saves = {"logs": "For each CSV or TensorBoard logger, by its position: the rows or bytes in each of its files."}

    def after_trainer(self, trainer: Trainer) -> None:
        context = self.context
        self._logs: dict[str, Log] = {}
        # What a finished run has logged since its last checkpoint, such as a test, is not logged again.
        self._was_finished = context.start.run_dir.read_summary().get("status") == "finished"
        context.cleanup.enter_context(loggers.keeping_csv(self._csv_file, lambda: not moved_folder()))
        is_named = any(key.startswith("trainer.logger") and key.endswith(".version") for key in context.config.given)
        for number, logger in enumerate(trainer.loggers if context.command == "fit" else ()):
            if isinstance(logger, CSVLogger | TensorBoardLogger):
                log = Log(logger, number, context.start.run_id, may_move=not (is_named and loggers.has_version(logger)))
                self._logs |= {str(number): log} if self.ranks.rank == 0 else {}
        for position, log in self._logs.items():
            if log.is_continued and context.start.aside:
                log.copy_to(context.start.aside / f"logger-{position}")
            if log.is_continued and not context.saved_by_this_run:
                log.truncate({})

    def _csv_file(self, folder: str) -> str | None:
        context, path = self.context, f"{folder}/{CSV_FILE}"
        if context.command == "fit":
            is_continued = any(log.is_continued and log.logger.log_dir == folder for log in self._logs.values())
            return path if is_continued or context.saved_by_this_run else None
        if not Path(folder).is_relative_to(context.folder):
            if not get_filesystem(path).exists(path):
                return path
            path = str(context.folder / f"{context.command}.csv")
        Path(path).unlink(missing_ok=True)  # an earlier evaluation's
        return path

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        for log in self._logs.values() if stage == "fit" else ():
            log.claim()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        saved = self.context.saved_by_this_run
        for number, log in self._logs.items() if saved else ():
            log.logger.save()
            log.truncate(saved.get("logs", {}).get(number) if log.is_continued and not self._was_finished else None)

    def on_resume(self, trainer: Trainer) -> None:
        self.on_train_start(trainer, trainer.lightning_module)  # the start hooks have logged again

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        return {"logs": {number: log.sizes() for number, log in self._logs.items()}} if self._logs else {}
