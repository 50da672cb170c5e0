"""The report's table, as text cells that the terminal and the page both show."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

from pl_train.commands.report.survey import Key, RunInfo
from pl_train.runtime.curves import printable

UNSET = "-"
UNKNOWN = "?"
# Too vague without the key above them, or the title of another column.
VAGUE = {"path", "name", "mode", "dir", "stage", "run", "status", "step", "best"}


@dataclass
class Column:
    """One column of the table. `meaning` is the full key behind a shortened title, and `values` what the cells show."""

    title: str
    cells: list[str]
    meaning: str = ""
    values: list[Any] = field(default_factory=list)

    @property
    def is_numeric(self) -> bool:
        return all(re.fullmatch(r"[-?]|-?[\d,.]+(e[-+]\d+)?( ± \S+)?", cell) for cell in self.cells)


@dataclass
class Comparison:
    """A row for each run or, without a `status`, for each group of runs. Each setting that differs has a column."""

    title: str
    rows: list[list[RunInfo]]  # the runs that each row's figures are of
    names: Column
    status: Column | None
    results: list[Column]
    settings: list[Column]
    sheet: dict[str, list[Any]]  # the same as data, by column
    remarks: list[str] = field(default_factory=list)

    @property
    def columns(self) -> list[Column]:
        if not self.status:
            return [self.names, *self.settings, *self.results]
        return [self.names, self.status, *self.results, *self.settings]

    @property
    def notes(self) -> list[str]:
        named = zip(self.names.cells, self.rows, strict=True) if self.status else ()
        return self.remarks + [
            f"{name}: {note}" for name, (run,) in named for note in filter(None, [run.parent, *run.problems])
        ]

    def printable(self) -> "Comparison":
        for column in self.columns:
            column.title, column.meaning = printable(column.title), printable(column.meaning)
            column.cells = [printable(cell) for cell in column.cells]
        return self


def natural(text: str) -> str:
    """A sort key that puts 9 before 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), text)


def under_common_folder(places: list[str]) -> tuple[str, list[str]]:
    """The folder that holds all these absolute paths or URLs, and their names in it."""
    levels = zip(*(each.split("/")[:-1] for each in places), strict=False)
    root = "".join(f"{names[0]}/" for names in takewhile(lambda names: len(set(names)) == 1, levels))
    folder = root if root.endswith("://") or root == "/" else root[:-1]
    return folder.removeprefix(f"{Path.cwd()}/") or "several places", [each.removeprefix(root) for each in places]


def compare(runs: Sequence[RunInfo]) -> Comparison:
    """Tabulate the runs: best first when they monitor the same metric, else by name."""
    runs = sorted(runs, key=lambda run: natural(run.dir.name))
    monitors = {(run.best.metric, run.best.mode) for run in runs if run.best}
    if len(monitors) == 1:
        ((metric, mode),) = monitors
        runs.sort(key=lambda run: (1, 0) if not run.best else (0, -run.best.value if mode == "max" else run.best.value))
        best = Column(f"best {metric}", [f"{run.best.value:.5g}" if run.best else UNSET for run in runs])
    else:
        best = Column("best", [f"{run.best.metric} {run.best.value:.5g}" if run.best else UNSET for run in runs])

    place, names = under_common_folder([run.dir.name for run in runs])
    settings = differences(runs)
    sheet: dict[str, list[Any]] = {
        "run": names,
        "status": [run.status for run in runs],
        "step": [run.step for run in runs],
    }
    sheet |= {f"best_{part}": [run.best and getattr(run.best, part) for run in runs] for part in ("metric", "value")}
    sheet["steps_per_second"] = [run.steps_per_second for run in runs]
    return Comparison(
        title=printable(f"{len(runs)} run{'s' * (len(runs) > 1)} in {place}"),
        rows=[[run] for run in runs],
        names=Column("run", names),
        status=Column("status", [run.status for run in runs]),
        results=[
            Column("step", [UNSET if run.step is None else f"{run.step:,}" for run in runs]),
            best,
            Column("steps/s", [_speed(run.steps_per_second) for run in runs]),
        ],
        settings=settings,
        sheet=sheet | {column.meaning + "_" * (column.meaning in sheet): column.values for column in settings},
    ).printable()


def _speed(speed: float | None) -> str:
    return UNSET if speed is None else f"{speed:,.0f}" if speed >= 100 else f"{speed:.3g}"


def differences(runs: Sequence[RunInfo]) -> list[Column]:
    known = [run.settings for run in runs if run.settings is not None]
    keys = list(dict.fromkeys(key for settings in known for key in settings))
    columns = []
    for key in keys:
        values = [settings.get(key) for settings in known]
        if len(set(map(repr, values))) == 1:  # as NaN differs from itself, and a limit of 1 from one of 1.0
            continue
        texts = iter(_texts(key, values))
        cells = [UNKNOWN if run.settings is None else next(texts) for run in runs]
        raw = [(run.settings or {}).get(key) for run in runs]
        data = [_text(value) if isinstance(value, list) else value for value in raw]
        columns.append(Column(_short_name(key, keys), cells, ".".join(key), data))
    return columns


def _texts(key: Key, values: list[Any]) -> list[str]:
    """Rounded numbers and bare class names, unless that would hide a difference."""
    full = [_text(value) for value in values]
    if key[-1] == "class_path":
        short = [text.rpartition(".")[2] for text in full]
    else:
        short = [_text(float(f"{value:.4g}") if isinstance(value, float) else value) for value in values]
    for texts in (short, full):
        if len(set(texts)) == len(set(map(repr, values))):
            return texts
    return [UNSET if value is None else repr(value) for value in values]


def _text(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value))}]"
    return UNSET if value is None else str(value).lower() if isinstance(value, bool) else str(value) or "''"


def _short_name(key: Key, keys: Iterable[Key]) -> str:
    """The shortest end of the key that no other setting shares."""
    others = [_without_class_path(other) for other in keys if other != key]
    key = _without_class_path(key)
    for length in range(2 if key[-1] in VAGUE else 1, len(key)):
        if all(other[-length:] != key[-length:] for other in others):
            return ".".join(key[-length:])
    return ".".join(key)


def _without_class_path(key: Key) -> Key:
    return key[:-1] if key[-1] == "class_path" and len(key) > 1 else key
