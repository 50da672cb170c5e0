"""The losses and logged values since the last save, kept in a small file for a resume to compare with."""

import json
import os
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from pl_train.runtime.files import write_text

MAX_BYTES = 1 << 20  # some 25,000 values
LOSS = ""  # its name among the logged values' names
MEASUREMENTS = {"time", "timing", "timestamp", "clock", "elapsed", "duration", "latency", "eta", "speed", "throughput"}
MEASUREMENTS |= {"ms", "sec", "secs", "second", "seconds", "minutes", "hours", "fps", "mfu", "tflops"}
MEASUREMENTS |= {"memory", "mem", "ram", "vram", "rss", "mb", "gb", "mib", "gib"}


@lru_cache(4096)
def is_measurement(name: str) -> bool:
    """Whether a logged value is, by its name, a time or a memory reading, which no two runs share."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name.replace("iB", "ib"))
    return name.startswith("DeviceStatsMonitor") or not MEASUREMENTS.isdisjoint(map(str.lower, words))


class Entry(NamedTuple):
    """One value, as text, so that NaN equals itself."""

    batch: int  # counted over the whole run
    step: int
    name: str
    value: str


class StepRecord:
    """For each save, a header that says which checkpoint it is and under what conditions, then a line for each entry.

    Those of earlier saves stay for a while, as a kill may come before the latest checkpoint is written. It is only a
    check, so it is not synced, and a write error ends the record and not the run.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._size = self._latest = 0  # of the file, and up to its latest header
        self._descriptor: int | None = None

    def read(self, after: Any) -> tuple[dict[str, Any], list[Entry]]:
        """The header and the entries that follow the checkpoint at `after`, if there are any."""
        found: tuple[dict[str, Any], list[Entry]] = {}, []
        entries: list[Entry] = []
        with suppress(OSError, ValueError, TypeError), self._path.open("rb") as file:  # a crash may have torn the end
            for row in map(json.loads, file):
                if isinstance(row, dict):
                    entries = []
                    found = (row, entries) if row.get("after") == after else found
                else:
                    batch, step, name, value = row
                    entries.append(Entry(int(batch), int(step), str(name), str(value)))
        return found

    def begin(self, header: dict[str, Any], entries: list[Entry]) -> None:
        with suppress(OSError):
            if self._descriptor is None or self._size > MAX_BYTES:
                latest = self._path.read_text()[self._latest :] if self._descriptor is not None else ""
                self.close()
                write_text(self._path, latest)
                self._descriptor, self._size = os.open(self._path, os.O_WRONLY | os.O_APPEND), len(latest)
            self._latest = self._size
            self._write("".join(f"{json.dumps(each)}\n" for each in (header, *entries)))

    def add(self, batch: int, step: int, name: str, value: str) -> None:
        if self._size - self._latest < MAX_BYTES:  # `json.dumps` of the whole line would double the cost
            self._write(f'[{batch}, {step}, "{name and json.dumps(name)[1:-1]}", "{value}"]\n')

    def _write(self, text: str) -> None:
        try:
            if self._descriptor is not None:
                self._size += os.write(self._descriptor, text.encode())  # unbuffered, so that a kill loses nothing
        except OSError:
            self.close()

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with suppress(OSError):
                os.close(descriptor)
