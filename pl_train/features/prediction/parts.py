"""The files that predicting processes write, each its own, and their merge into one.

A line is "<loader> <key> <records>". The key is a sample's index, or a batch's number where the data has no indices.
"""

import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from pl_train.errors import ConfigError, TrainingError
from pl_train.runtime.files import atomic_path

SEPARATOR = b"\x1e"  # between the records of one key; JSON never holds it bare
LAST = -1  # the key of the line that says how many keys a loader without a length has
OFFSET_BITS = 44
WINDOW = 1 << 16


def line(loader: int, key: int, records: Iterable[Any]) -> bytes:
    return b"%d %d %s\n" % (loader, key, SEPARATOR.join(_to_json(record) for record in records))


def _to_json(record: Any) -> bytes:
    def convert(value: Any) -> Any:
        if isinstance(value, Tensor | np.ndarray | np.generic):
            return value.tolist()
        if isinstance(value, Path):
            return str(value)
        raise ConfigError(f"predict_step returned a {type(value).__name__}, which cannot be written as JSON.")

    text = json.dumps(record, default=convert)
    if "NaN" in text or "Infinity" in text:  # which JSON lacks
        text = json.dumps(json.loads(text, parse_constant=lambda _: None))
    return text.encode()


class Index:
    """The offset of each key's line. It is kept in a temporary file, so memory does not grow with the samples."""

    def __init__(self, sizes: Mapping[Path, int], loader: int) -> None:
        """`sizes` says how much of each part to read, as other jobs may be writing."""
        self.sizes, self.loader = sizes, loader
        self.total: int | None = None
        self.duplicate: int | None = None
        length = max((key for key, _ in self._lines()), default=0) + 2
        with tempfile.TemporaryFile() as file:
            self._places = np.memmap(file, np.int64, "w+", shape=length)
        for key, place in self._lines():
            if key in self:
                self.duplicate = key
            self._places[key] = place

    def _lines(self) -> Iterator[tuple[int, int]]:
        for number, (path, size) in enumerate(self.sizes.items(), 1):
            offset = 0
            with path.open("rb") as file:
                for text in file:
                    if offset + len(text) > size or not text.endswith(b"\n"):
                        break  # torn by a kill
                    loader, key, records = text.split(b" ", 2)
                    if int(loader) == self.loader and int(key) == LAST:
                        self.total = int(records)
                    elif int(loader) == self.loader:
                        yield int(key), number << OFFSET_BITS | offset
                    offset += len(text)

    def __contains__(self, key: int) -> bool:
        return key < len(self._places) and bool(self._places[key])

    def records(self) -> Iterator[bytes]:
        with ExitStack() as stack:
            files = [stack.enter_context(path.open("rb")) for path in self.sizes]
            for start in range(0, len(self._places), WINDOW):
                for place in filter(None, self._places[start : start + WINDOW].tolist()):
                    file = files[(place >> OFFSET_BITS) - 1]
                    file.seek(place & (1 << OFFSET_BITS) - 1)
                    yield from filter(None, file.readline()[:-1].split(b" ", 2)[2].split(SEPARATOR))


def sizes_in(folder: Path) -> dict[Path, int]:
    return {path: path.stat().st_size for path in sorted(folder.glob("*.part"))}


def merge(indexes: list[Index], target: Path) -> int:
    """Write every record in the order of the keys, and return how many there are."""
    for index in indexes:
        if index.duplicate is not None:
            raise TrainingError(
                f"Sample {index.duplicate} was predicted twice, by jobs whose shards or ranges overlap. "
                f"Remove one job's files from {next(iter(index.sizes)).parent}, and run predict again."
            )
    count = 0
    with atomic_path(target) as partial, partial.open("wb") as file:
        for index in indexes:
            for record in index.records():
                file.write(record + b"\n")
                count += 1
    return count
