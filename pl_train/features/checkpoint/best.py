"""The ranking of a run's best checkpoints, and their files."""

import math
import re
from pathlib import Path
from typing import Any

from pl_train.features.checkpoint.monitor import Choice
from pl_train.runtime import files
from pl_train.runtime.run_dir import RunDir

# A checkpoint's `value` and global `step`, its `logged_step` if that differs, and the `metrics` logged with it.
Entry = dict[str, Any]


class BestCheckpoints:
    """The `count` best are step-N.ckpt. Every rank ranks them alike, and one `has_files` to manage."""

    def __init__(self, run_dir: RunDir, count: int, has_files: bool) -> None:
        self._run_dir, self._count, self._has_files = run_dir, count, has_files
        self._folder = run_dir.checkpoints.absolute()  # a hook may change directory while a save is written
        self.kept: list[Entry] = []  # best first
        self.ranked_by: tuple[str, str] | None = None  # the metric and the mode
        self.final: Entry | None = None  # the run's final weights, if they are better still

    @property
    def first(self) -> Entry | None:
        return self.final or next(iter(self.kept), None)

    def file(self, step: int) -> Path:
        return self._folder / f"step-{step}.ckpt"

    def restore(self, saved: dict[str, Any]) -> None:
        """Go back to a checkpoint's ranking, which knows nothing of the final weights of a shorter run."""
        self.kept = [each for each in saved["kept"] if self.file(each["step"]).exists()][: self._count]
        self.ranked_by = saved["monitor"], saved["mode"]
        if self.kept and self._has_files:
            files.link(self.file(self.kept[0]["step"]), self._run_dir.best)
        elif not saved["kept"] and self._count and self._has_files:
            files.remove(self._run_dir.best)

    def with_candidate(self, choice: Choice, step: int, value: float, logged_step: int | None = None) -> list[Entry]:
        """The checkpoints to keep, if this one is among them. Else none."""
        rivals = [each for each in self.kept if each["step"] != step and self.ranked_by == (choice.name, choice.mode)]
        candidate, sign = {"value": value, "step": step}, 1 if choice.mode == "min" else -1
        candidate |= {} if logged_step in (None, step) else {"logged_step": logged_step}
        ranked = sorted([*rivals, candidate], key=lambda each: sign * each["value"])[: self._count]
        return ranked if math.isfinite(value) and candidate in ranked else []

    def rank_by(self, choice: Choice) -> None:
        if self.ranked_by == (choice.name, choice.mode):
            return
        if self.kept and self._has_files:
            aside = self._run_dir.set_aside([self.file(each["step"]) for each in self.kept])
            print(f"The best checkpoint is chosen again, by the {choice.mode} of {choice.name}.")
            print(f"Those that were the best are kept in {aside}.")
        self.kept, self.ranked_by = [], (choice.name, choice.mode)

    def update_files(self, kept: list[Entry]) -> None:
        """Link best.ckpt, sync the folder, and remove those that are no longer `kept`, which last.ckpt must list."""
        wanted = [self.file(each["step"]) for each in kept]
        if wanted:
            files.link(wanted[0], self._folder / self._run_dir.best.name, is_lasting=False)
        files.sync_folder(self._folder)
        for path in self._folder.iterdir() if wanted else ():
            if re.fullmatch(r"step-\d+\.ckpt(\.partial)?", path.name) and path not in wanted:
                files.remove(path)
