"""search.json, the one record of a search that its workers share, and the rule that prunes a trial."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pl_train.errors import ConfigError
from pl_train.runtime.files import write_text
from pl_train.runtime.locks import file_lock
from pl_train.runtime.run_dir import FORMAT, parse_rows, refuse_newer

REDUCTION = 4  # one trial in this many passes a rung, and each rung is this many times as far as the one before
MOST_RUNGS = 3
# Its `params` as flags; its `state`, which is null until it has ended; and its `scores`, each a step and the monitored
# metric there, signed so that lower is better. `is_behind` once it is to be pruned; `result` once it has finished.
Trial = dict[str, Any]


@contextmanager
def opened(folder: Path) -> Iterator[dict[str, Any]]:
    """Yield the record, to be read or edited while no other worker does."""
    path = folder / "search.json"
    (folder / ".locks").mkdir(parents=True, exist_ok=True)
    with file_lock(folder / ".locks" / "search"):
        content = path.read_bytes() if path.exists() else None
        record = next(parse_rows([content]), {}) if content is not None else {"format": FORMAT, "trials": []}
        if not isinstance(record.get("trials"), list):
            raise ConfigError(f"{path} is damaged. Restore it, or set another run.dir.")
        refuse_newer(record.get("format"), path)
        yield record
        if (text := json.dumps(record) + "\n").encode() != content:
            write_text(path, text)


def best_of(trial: Trial, count: int | None = None) -> float:
    """Its best score in its first `count` validations."""
    return min((score for _, score in trial["scores"][:count] if score is not None), default=math.inf)


def is_behind(trial: Trial, trials: list[Trial], fraction_done: float) -> bool:
    """Asynchronous successive halving. It counts validations, so that other batch sizes compare fairly."""
    count = len(trial["scores"])
    lengths = [len(each["scores"]) for each in trials if each["state"] == "finished"]
    planned = round(count / fraction_done) if fraction_done else math.inf
    length = min(planned, max(lengths, default=math.inf))
    if length == math.inf or 2 * count > length:  # stopping it would save little
        return False
    first = max(1, int(length) // REDUCTION**MOST_RUNGS)
    if count not in (first * REDUCTION**rung for rung in range(MOST_RUNGS + 1)):
        return False
    rivals = sorted(best_of(each, count) for each in trials if len(each["scores"]) >= count)
    return best_of(trial) == math.inf or best_of(trial) > rivals[max(1, len(rivals) // REDUCTION) - 1]
