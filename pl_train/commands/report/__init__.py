"""`pl-train report`: runs side by side, in the terminal and on a page. Nothing here imports torch."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pl_train.commands.report import page
from pl_train.commands.report.comparison import UNSET, Column, Comparison, compare
from pl_train.commands.report.survey import survey
from pl_train.errors import ConfigError, require_extra
from pl_train.runtime.curves import printable

PIPE_WIDTH = 200
GAP = 2
STATUS_STYLES = {"finished": "green", "running": "cyan", "failed": "red", "killed": "red", "damaged": "red"}


def report(folders: Sequence[Path], out: Path | None = None) -> None:
    """Print a table of the runs under `folders`; with `out`, also write it and their curves as one HTML page."""
    comparison = compare(survey(folders))
    # The page comes first, so that `| head` cannot cut it off and a refusal is all that is printed.
    if out is not None:
        require_extra("matplotlib", "notebook", "report --out")
        try:
            _check_replaceable(out)
            out.write_text(page.render(comparison), encoding="utf-8")
        except OSError as error:
            raise ConfigError(f"Cannot write {printable(out)}: {error.strerror}.") from None

    console = Console()
    if not console.is_terminal and not console.is_jupyter and "COLUMNS" not in os.environ:
        console.width = PIPE_WIDTH
    console.print(_text(console, comparison.title, "bold"), soft_wrap=True)
    for columns in _tables(comparison, console.width):
        console.print()
        console.print(_table(console, columns, comparison.status))
    notes = comparison.notes + ([] if out is None else [f"Wrote {printable(out)}"])
    if notes:
        console.print()
        console.print(_text(console, "\n".join(notes)), soft_wrap=True)


def _check_replaceable(out: Path) -> None:
    if out.is_file():
        with out.open("rb") as file:
            if file.read(len(page.OPENING)) in (page.OPENING.encode(), b""):
                return
    if out.exists():
        raise ConfigError(f"{printable(out)} exists and is not a pl-train report. Give --out another file name.")


def _tables(comparison: Comparison, width: int) -> list[list[Column]]:
    """One table where it fits; else the settings get their own, as columns or, failing that, as name=value."""
    names, settings = comparison.names, comparison.settings
    if not settings or _width(comparison.columns) <= width:
        return [comparison.columns]
    if _width([names, *settings]) > width:
        pairs = [
            "  ".join(f"{column.title}={column.cells[row]}" for column in settings if column.cells[row] != UNSET)
            for row in range(len(names.cells))
        ]
        settings = [Column("settings that differ", pairs)]
    return [[names, comparison.status, *comparison.results], [names, *settings]]


def _width(columns: list[Column]) -> int:
    return sum(max(map(cell_len, [column.title, *column.cells])) + GAP for column in columns) - GAP


def _table(console: Console, columns: list[Column], status: Column) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, GAP // 2))
    for column in columns:
        # Folded, never cut: the end of a long name is often the only part that differs.
        justify: Any = "right" if column.is_numeric else "left"
        table.add_column(_text(console, column.title), justify=justify, overflow="fold")
    for row in range(len(status.cells)):
        style = STATUS_STYLES.get(status.cells[row], "yellow")
        table.add_row(*(_text(console, column.cells[row], style if column is status else "") for column in columns))
    return table


def _text(console: Console, text: str, style: str = "") -> Text:
    """Text that rich does not read as markup, and that the terminal's encoding can hold."""
    return Text(text.encode(console.encoding, "backslashreplace").decode(console.encoding), style)
