"""`prediction`: Choose which samples to predict, and where they go."""

import re
from dataclasses import dataclass

from pl_train.errors import ConfigError
from pl_train.feature import Section


@dataclass
class Settings(Section):
    """Which samples `predict` takes, and where it writes. The job that completes the dataset merges all jobs' files.

    Args:
        dir: The folder for predictions.jsonl. By default, the run's eval folder.
        shard: `i/n`, from 0: this job takes every nth batch.
        range: `[start, stop]`: this job takes the samples from start up to, not including, stop.
        overwrite: Replace an earlier result.
    """

    dir: str | None = None
    shard: str | None = None
    range: tuple[int, int] | None = None
    overwrite: bool = False

    free_on_resume, one_time, paths = ("*",), ("overwrite",), ("dir",)
    in_dry_run = {"dir": None, "shard": None, "range": None}

    def __post_init__(self) -> None:
        found = re.fullmatch(r"(\d+)/(\d+)", self.shard or "0/1")
        if not found or int(found[1]) >= int(found[2]):
            raise ConfigError(f"prediction.shard is i/n with i from 0 to n - 1, such as 0/4, and not '{self.shard}'.")
        if self.range and not 0 <= self.range[0] < self.range[1]:
            raise ConfigError("prediction.range is [start, stop], with 0 <= start < stop.")

    def takes_batch(self, number: int) -> bool:
        index, count = map(int, (self.shard or "0/1").split("/"))
        return number % count == index
