"""Streams predictions to disk, from any number of ranks and independent jobs, and resumes after a kill."""

import itertools
import json
import uuid
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import LightningModule, Trainer

from pl_train.compat.loaders import is_indexed, with_indices
from pl_train.compat.loop_state import predict_batch
from pl_train.compat.quantized import lazy_state_dicts
from pl_train.errors import ConfigError
from pl_train.feature import Context, Feature
from pl_train.features.prediction import parts
from pl_train.features.prediction.shards import IndexedShard, StreamedShard
from pl_train.features.prediction.splitting import ContradictionError
from pl_train.runtime.checkpoint_io import checksum
from pl_train.runtime.files import remove, require_unmoved, write_text
from pl_train.runtime.locks import file_lock
from pl_train.runtime.remote.urls import shown
from pl_train.runtime.side_effects import undone

LOADER_OPTIONS = ("batch_size", "num_workers", "workers", "pin_memory", "persistent_workers", "prefetch_factor")


class Predictions(Feature):
    """Writes this rank's predictions to a part file, and merges all parts into predictions.jsonl at the end."""

    commands = ("predict",)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.folder = Path(self.settings.dir).expanduser() if self.settings.dir else context.folder
        is_divided = self.settings.shard or self.settings.range or self.ranks.layout.nodes > 1
        if is_divided and context.start.run_dir.url and not self.settings.dir:
            raise ConfigError("Several jobs or nodes cannot merge predictions in object storage. Set prediction.dir.")
        self.result = self.folder / "predictions.jsonl"
        self._parts = self.folder / "predictions.parts"
        self._replaced = self.folder / "predictions.replaced.jsonl"  # kept until the new result is whole
        self._shards: list[Any] = []
        self._file: IO[bytes] | None = None
        self._is_complete = False

    def finish(self, trainer: Trainer, result: Any) -> Any:
        if not self.context.config.settings.return_predictions:
            return self.result
        loaders = [result or []] if len(self._shards) == 1 else result or [[] for _ in self._shards]
        # The ranks have taken the batches in turn.
        whole = [list(_in_turn(each)) for each in zip(*self.ranks.all_gather(loaders), strict=True)]
        return whole[0] if len(whole) == 1 else whole

    def shard_loaders(self, trainer: Trainer, loaders: list[Any]) -> list[Any]:
        limit = trainer.limit_predict_batches
        kinds = [IndexedShard if is_indexed(each) else StreamedShard for each in loaders]
        self._shards = [kind(each, limit, self.settings, self.ranks) for kind, each in zip(kinds, loaders, strict=True)]
        outcome: Any = None
        if self.ranks.rank == 0:
            try:
                outcome = self._open_folder(self._source(trainer, loaders), trainer.predict_loop.return_predictions)
            except ConfigError as error:
                outcome = error
        sizes = self.ranks.all_gather(outcome)[0]
        if isinstance(sizes, ConfigError):
            raise sizes
        self._is_complete = sizes is None
        if self._is_complete:
            print(f"{shown(self.result)} is complete, from these weights and data. prediction.overwrite replaces it.")
            return [[] for _ in loaders]
        if any(sizes.values()):
            print(f"Resuming from the predictions in {shown(self._parts)}.")
        for number, shard in enumerate(self._shards):
            shard.plan(parts.Index(sizes, number))
        pairs = zip(loaders, self._shards, strict=True)
        return [with_indices(loader, shard) if is_indexed(loader) else shard for loader, shard in pairs]

    def _source(self, trainer: Trainer, loaders: list[Any]) -> dict[str, Any]:
        """Return checksums of what the predictions depend on."""
        with lazy_state_dicts():
            state = trainer.lightning_module.state_dict()
        tensors = [each for each in state.values() if isinstance(each, torch.Tensor)]
        config = self.context.config
        specs = [config.secrets.mask(config.values[section]) or {} for section in ("model", "data")]
        arguments = list(map(_arguments, specs))
        if others := [key for key in config.project_keys if key not in ("trainer", "seed_everything")]:
            # A project's classes may be fixed, and under any key.
            specs = [config.secrets.mask(config.values.get(key)) for key in others]
            arguments = [_arguments(each if _is_spec(each) else {"init_args": _as_mapping(each)}) for each in specs]
        shapes = [
            sized_len(loader.dataset)
            if is_indexed(loader)
            else [getattr(loader, "batch_size", None), shard.shards_itself and self.ranks.size]
            for loader, shard in zip(loaders, self._shards, strict=True)
        ]
        data = json.dumps([arguments, shapes, trainer.limit_predict_batches], sort_keys=True, default=str)
        weights = repr([checksum(each) for each in tensors])
        checksums = {"weights": zlib.crc32(weights.encode()), "data or settings": zlib.crc32(data.encode())}
        return checksums | {"precision": str(trainer.precision)}

    def _open_folder(self, source: dict[str, Any], needs_all: bool) -> dict[Path, int] | None:
        """Return the sizes of the parts to resume from, or None if the result is complete.

        A caller that `needs_all` predictions in memory has them all made again, so that the file agrees with them.
        """
        record = self.folder / "predictions.source.json"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"prediction.dir: cannot make {self.folder}: {error.strerror}.") from None
        with self._lock():
            earlier = json.loads(record.read_bytes()) if record.exists() else {}
            earlier = {"precision": source["precision"]} | earlier  # which an earlier release has not recorded
            others = [name for name in source if earlier.get(name) != source[name]]
            has_result, has_parts = self.result.exists(), any(parts.sizes_in(self._parts).values())
            if (has_result or has_parts) and not self.settings.overwrite:
                if others:
                    raise ConfigError(
                        f"{shown(self.folder)} holds predictions from other {' and '.join(others)}.\n"
                        "Name another prediction.dir, or add `--prediction.overwrite true`."
                    )
                if has_result and not needs_all:
                    return None
            is_one_of_several = self.settings.shard or self.settings.range
            if others or has_result or (needs_all and not is_one_of_several):
                if has_result:
                    self.result.replace(self._replaced)
                    remove(self.result)  # in object storage too
                remove(self._parts)
            elif needs_all and has_parts:
                print("What earlier jobs have predicted is not predicted again, and so is not returned.")
            write_text(record, json.dumps(source))
            self._parts.mkdir(exist_ok=True)
            return parts.sizes_in(self._parts)

    def _lock(self) -> Any:
        return file_lock(self.folder / ".predictions.lock")

    def on_predict_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *arguments: Any) -> None:
        dataloader_idx = arguments[2] if len(self._shards) > 1 else 0
        tag = {"dataloader_idx": dataloader_idx} if len(self._shards) > 1 else {}

        def predict(loader: Any) -> Any:
            with undone(trainer):
                return predict_batch(trainer, next(iter(loader)), arguments[1], dataloader_idx)

        lines = [
            (key, [(value if isinstance(value, dict) else {"prediction": value}) | tag for value in values])
            for key, values in self._shards[dataloader_idx].lines(outputs, predict)
        ]
        self._write(dataloader_idx, lines)

    def _write(self, loader: int, lines: list[tuple[int, list[Any]]]) -> None:
        if lines:
            require_unmoved(self._parts)
            self._file = self._file or (self._parts / f"rank-{self.ranks.rank}-{uuid.uuid4().hex[:8]}.part").open("xb")
            self._file.write(b"".join(parts.line(loader, key, records) for key, records in lines))
            self._file.flush()

    def on_failure(self, error: BaseException) -> None:
        if isinstance(error, ContradictionError) and self._file:
            aside = Path(self._file.name).rename(self.folder / f"{Path(self._file.name).stem}.doubtful")
            error.args = (f"{error}\nThe lines so far may be wrong, so no job builds on them. They are in {aside}.",)

    def on_exception(self, *_: Any) -> None:
        if self._file:
            self._file.close()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._is_complete or not self._shards:
            return
        for number, shard in enumerate(self._shards):
            self._write(number, shard.last_lines())
        self.on_exception()
        self.ranks.barrier()
        if self.ranks.rank == 0:
            with self._lock():
                self._merge()

    def _merge(self) -> None:
        if self.result.exists():
            return  # another job has merged our part too
        indexes = [parts.Index(parts.sizes_in(self._parts), number) for number in range(len(self._shards))]
        if missing := sum(shard.missing(index) for shard, index in zip(self._shards, indexes, strict=True)):
            unit = "samples" if isinstance(self._shards[0], IndexedShard) else "batches"
            print(
                f"This job's shard is in {self._parts}, and {missing:,} {unit} are still missing. The job that "
                "completes them writes predictions.jsonl; so does predict without a shard or a range."
            )
            return
        print(f"Wrote {parts.merge(indexes, self.result):,} predictions to {shown(self.result)}.")
        remove(self._parts)
        remove(self._replaced)


def _in_turn(ranks: Sequence[list[Any]]) -> Iterator[Any]:
    absent = object()
    return (each for turn in itertools.zip_longest(*ranks, fillvalue=absent) for each in turn if each is not absent)


def _is_spec(value: Any) -> bool:
    return isinstance(value, dict) and "class_path" in value


def _as_mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {"": value}


def _arguments(spec: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in spec.get("init_args", {}).items() if name not in LOADER_OPTIONS}
    return {name: [value, _file_digest(value)] for name, value in given.items()} | {
        "class_path": spec.get("class_path")
    }


def _file_digest(value: Any) -> list[int] | None:
    """The size, and a checksum of the first megabyte, of the file that an argument names, if it names one."""
    try:
        if not Path(value).is_file():
            return None
        with Path(value).open("rb") as file:
            return [Path(value).stat().st_size, zlib.crc32(file.read(1 << 20))]
    except (OSError, TypeError, ValueError):
        return None
