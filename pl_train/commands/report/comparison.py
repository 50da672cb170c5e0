"""The report's table, as text cells that the terminal and the page both show."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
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
    """One column of the table. `meaning` is the full key behind a shortened title."""

    title: str
    cells: list[str]
    meaning: str = ""

    @property
    def is_numeric(self) -> bool:
        return all(re.fullmatch(r"[-?]|-?[\d,.]+(e[-+]\d+)?", cell) for cell in self.cells)


@dataclass
class Comparison:
    """The table of runs, with a column for each setting in which they differ."""

    title: str
    runs: list[RunInfo]
    names: Column
    status: Column
    results: list[Column]
    settings: list[Column]

    @property
    def columns(self) -> list[Column]:
        return [self.names, self.status, *self.results, *self.settings]

    @property
    def notes(self) -> list[str]:
        named = zip(self.names.cells, self.runs, strict=True)
        return [f"{name}: {problem}" for name, run in named for problem in run.problems]


def compare(runs: Sequence[RunInfo]) -> Comparison:
    """Tabulate the runs: best first when they monitor the same metric, else by name."""
    runs = sorted(runs, key=lambda run: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(run.dir.path)))
    monitors = {(run.best.metric, run.best.mode) for run in runs if run.best}
    if len(monitors) == 1:
        ((metric, mode),) = monitors
        runs.sort(key=lambda run: (1, 0) if not run.best else (0, -run.best.value if mode == "max" else run.best.value))
        best = Column(f"best {metric}", [f"{run.best.value:.5g}" if run.best else UNSET for run in runs])
    else:
        best = Column("best", [f"{run.best.metric} {run.best.value:.5g}" if run.best else UNSET for run in runs])

    root = Path(os.path.commonpath([run.dir.path.parent for run in runs]))
    place = root.relative_to(Path.cwd()) if Path.cwd() in root.parents else root
    comparison = Comparison(
        title=printable(f"{len(runs)} run{'s' * (len(runs) > 1)} in {place}"),
        runs=runs,
        names=Column("run", [str(run.dir.path.relative_to(root)) for run in runs]),
        status=Column("status", [run.status for run in runs]),
        results=[
            Column("step", [UNSET if run.step is None else f"{run.step:,}" for run in runs]),
            best,
            Column("steps/s", [_speed(run.steps_per_second) for run in runs]),
        ],
        settings=_differences(runs),
    )
    for column in comparison.columns:
        column.title, column.meaning = printable(column.title), printable(column.meaning)
        column.cells = [printable(cell) for cell in column.cells]
    return comparison


def _speed(speed: float | None) -> str:
    return UNSET if speed is None else f"{speed:,.0f}" if speed >= 100 else f"{speed:.3g}"


def _differences(runs: Sequence[RunInfo]) -> list[Column]:
    known = [run.settings for run in runs if run.settings is not None]
    keys = list(dict.fromkeys(key for settings in known for key in settings))
    columns = []
    for key in keys:
        values = [settings.get(key) for settings in known]
        if all(value == values[0] or repr(value) == repr(values[0]) for value in values):  # repr, for NaN
            continue
        texts = iter(_texts(key, values))
        cells = [UNKNOWN if run.settings is None else next(texts) for run in runs]
        columns.append(Column(_short_name(key, keys), cells, ".".join(key)))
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
