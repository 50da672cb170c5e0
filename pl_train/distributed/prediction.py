"""Streams predictions to disk, from any number of ranks and independent jobs, and carries on after a kill."""

import json
import shutil
import uuid
import zlib
from pathlib import Path
from typing import IO, Any

import torch
from filelock import FileLock
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import LightningModule, Trainer

from pl_train.checkpoint.trainable import checksum
from pl_train.distributed import parts
from pl_train.distributed.shares import IndexedWork, PredictionSettings, StreamedWork
from pl_train.distributed.team import Team
from pl_train.errors import ConfigError
from pl_train.internals.hooks import Hooks
from pl_train.internals.reentry import is_indexed, with_indices
from pl_train.rundir import write_text

HOW_IT_LOADS = ("batch_size", "num_workers", "workers", "pin_memory", "persistent_workers", "prefetch_factor")


class Predictions(Hooks):
    def __init__(self, settings: PredictionSettings, folder: Path, config: dict[str, Any], team: Team) -> None:
        self.settings, self.config, self.team = settings, config, team
        self.folder = Path(settings.dir).expanduser() if settings.dir else folder
        self.result = self.folder / "predictions.jsonl"
        self._parts = self.folder / "predictions.parts"
        self._work: list[Any] = []
        self._file: IO[bytes] | None = None
        self._is_complete = False

    def shards_loaders(self, trainer: Trainer) -> bool:
        return True

    def shard_loaders(self, trainer: Trainer, loaders: list[Any]) -> list[Any]:
        limit = trainer.limit_predict_batches
        self._work = [
            (IndexedWork if is_indexed(each) else StreamedWork)(each, limit, self.settings, self.team)
            for each in loaders
        ]
        outcome: Any = None
        if self.team.rank == 0:
            try:
                outcome = self._open_folder(self._source(trainer, loaders))
            except ConfigError as error:
                outcome = error
        sizes = self.team.all_gather(outcome)[0]
        if isinstance(sizes, ConfigError):
            raise sizes
        self._is_complete = sizes is None
        if self._is_complete:
            print(f"{self.result} is complete, from these weights and data. prediction.overwrite makes it anew.")
            return [[] for _ in loaders]
        if any(sizes.values()):
            print(f"Carrying on from the predictions in {self._parts}.")
        for number, work in enumerate(self._work):
            work.plan(parts.Index(sizes, number))
        return [
            with_indices(each, work) if is_indexed(each) else work
            for each, work in zip(loaders, self._work, strict=True)
        ]

    def _source(self, trainer: Trainer, loaders: list[Any]) -> dict[str, Any]:
        """What the predictions depend on."""
        tensors = [each for each in trainer.lightning_module.state_dict().values() if isinstance(each, torch.Tensor)]
        specs = [self.config[section] or {} for section in ("model", "data")]
        arguments = [
            {
                name: [value, _file_digest(value)]
                for name, value in spec.get("init_args", {}).items()
                if name not in HOW_IT_LOADS
            }
            | {"class_path": spec.get("class_path")}
            for spec in specs
        ]
        shapes = [
            sized_len(loader.dataset)
            if is_indexed(loader)
            else [getattr(loader, "batch_size", None), work.divides_itself and self.team.size]
            for loader, work in zip(loaders, self._work, strict=True)
        ]
        data = json.dumps([arguments, shapes, trainer.limit_predict_batches], sort_keys=True, default=str)
        return {
            "weights": zlib.crc32(repr([checksum(each) for each in tensors]).encode()),
            "data or settings": zlib.crc32(data.encode()),
        }

    def _open_folder(self, source: dict[str, Any]) -> dict[Path, int] | None:
        """The parts to carry on from, or None if the result is there already."""
        record = self.folder / "predictions.source.json"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"prediction.dir: cannot make {self.folder}: {error.strerror}.") from None
        with self._lock():
            earlier = json.loads(record.read_bytes()) if record.exists() else {}
            others = [name for name in source if earlier.get(name) != source[name]]
            has_result = self.result.exists()
            if (has_result or any(parts.sizes_in(self._parts).values())) and not self.settings.overwrite:
                if others:
                    raise ConfigError(
                        f"{self.folder} holds predictions from other {' and '.join(others)}.\n"
                        "Name another prediction.dir, or add `--prediction.overwrite true`."
                    )
                if has_result:
                    return None
            elif others or has_result:
                self.result.unlink(missing_ok=True)
                shutil.rmtree(self._parts, ignore_errors=True)
            write_text(record, json.dumps(source))
            self._parts.mkdir(exist_ok=True)
            return parts.sizes_in(self._parts)

    def _lock(self) -> FileLock:
        return FileLock(self.folder / ".predictions.lock")

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        tag = {"dataloader_idx": dataloader_idx} if len(self._work) > 1 else {}
        lines = [
            (key, [(value if isinstance(value, dict) else {"prediction": value}) | tag for value in values])
            for key, values in self._work[dataloader_idx].lines(outputs)
        ]
        self._write(dataloader_idx, lines)

    def _write(self, loader: int, lines: list[tuple[int, list[Any]]]) -> None:
        if lines:
            self._file = self._file or (self._parts / f"rank-{self.team.rank}-{uuid.uuid4().hex[:8]}.part").open("xb")
            self._file.write(b"".join(parts.line(loader, key, records) for key, records in lines))
            self._file.flush()

    def on_exception(self, *_: Any) -> None:
        if self._file:
            self._file.close()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._is_complete or not self._work:
            return
        for number, work in enumerate(self._work):
            self._write(number, work.last_lines())
        self.on_exception()
        self.team.largest(0)
        if self.team.rank == 0:
            with self._lock():
                self._merge()

    def _merge(self) -> None:
        if self.result.exists():
            return  # another job has merged our part too
        indexes = [parts.Index(parts.sizes_in(self._parts), number) for number in range(len(self._work))]
        if missing := sum(work.missing(index) for work, index in zip(self._work, indexes, strict=True)):
            unit = "samples" if isinstance(self._work[0], IndexedWork) else "batches"
            print(
                f"This job's share is in {self._parts}, and {missing:,} {unit} are still missing. The job that "
                "completes them writes predictions.jsonl; so does predict without a shard or a range."
            )
            return
        print(f"Wrote {parts.merge(indexes, self.result):,} predictions to {self.result}.")
        shutil.rmtree(self._parts)


def _file_digest(value: Any) -> list[int] | None:
    """The size and the beginning of the file that an argument names, if it names one."""
    try:
        if not Path(value).is_file():
            return None
        with Path(value).open("rb") as file:
            return [Path(value).stat().st_size, zlib.crc32(file.read(1 << 20))]
    except (OSError, TypeError, ValueError):
        return None
