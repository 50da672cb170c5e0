"""`pl-train report`: runs side by side, or averaged over seeds, in the terminal and in a file. It imports no torch."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pl_train.commands.report import formats, page, terminal
from pl_train.commands.report.comparison import Comparison, compare
from pl_train.commands.report.groups import group
from pl_train.commands.report.survey import survey
from pl_train.errors import ConfigError, require_extra
from pl_train.runtime.curves import printable
from pl_train.runtime.files import local_path
from pl_train.runtime.remote.urls import Place, checked

if TYPE_CHECKING:
    from pandas import DataFrame

WRITERS = {".csv": formats.to_csv, ".md": formats.to_markdown, ".tex": formats.to_latex}
Names = str | Sequence[str] | None


def report(folders: Sequence[Path | str], out: Path | None = None, metrics: Names = None, over: Names = None) -> None:
    """Print a table of the runs under `folders`, of which a string is a URL. With `out`, also write it there."""
    # The file comes first, so that `| head` cannot cut it off and a refusal is all that is printed.
    comparison = _tabulate(folders, out, metrics, over)
    terminal.show(comparison, [] if out is None else [f"Wrote {printable(out)}"])


def as_frame(
    folders: Place | Sequence[Place], metrics: Names = None, over: Names = None, out: Place | None = None
) -> "DataFrame":
    """Return the table of `pl-train report`, with each figure unrounded in a column of its own.

    Args:
        folders: One or more runs, folders of runs, or URLs.
        metrics: The metrics to average. Without these and `over`, there is a row for each run.
        over: The config keys to average over, such as `seed_everything`.
        out: A .html, .csv, .md or .tex file to write too.
    """
    require_extra("pandas", "notebook", "pl_train.report")
    import pandas

    places = [checked(each, "report") for each in ([folders] if isinstance(folders, str | os.PathLike) else folders)]
    comparison = _tabulate(places, None if out is None else local_path(out, "out"), metrics, over)
    for note in comparison.notes:
        print(note)
    frame = pandas.DataFrame(comparison.sheet)
    figures = [name for name in frame if name.endswith(("_mean", "_std")) and comparison.status is None]
    return frame.astype({name: float for name in figures if frame[name].isna().all()})


def _names(given: Names) -> list[str]:
    texts = [given] if isinstance(given, str) else given or []
    return [name.strip() for text in texts for name in text.split(",") if name.strip()]


def _tabulate(folders: Sequence[Path | str], out: Path | None, metrics: Names, over: Names) -> Comparison:
    runs, metrics, over = survey(folders), _names(metrics), _names(over)
    comparison = group(runs, metrics, over) if metrics or over else compare(runs)
    if out is not None:
        if (write := WRITERS.get(out.suffix.lower())) is None:
            require_extra("matplotlib", "notebook", "report --out")
        try:
            _check_replaceable(out)
            out.write_text((write or page.render)(comparison), encoding="utf-8")
        except OSError as error:
            raise ConfigError(f"Cannot write {printable(out)}: {error.strerror}.") from None
    return comparison


def _check_replaceable(out: Path) -> None:
    if out.is_file():
        with out.open("rb") as file:
            content = file.read(1 << 22)
        is_marked = content.startswith((page.OPENING.encode(), f"% {formats.MARK}".encode()))
        if (
            not content
            or is_marked
            or formats.is_our_csv(content)
            or (content.endswith(f"{formats.MARK} -->\n".encode()) and content[:1] == b"|")
        ):
            return
    if out.exists():
        raise ConfigError(f"{printable(out)} exists and is not a pl-train report. Give --out another file name.")
