"""The report in a terminal."""

import os
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pl_train.commands.report.comparison import UNSET, Column, Comparison

PIPE_WIDTH = 200
GAP = 2
STATUS_STYLES = {"finished": "green", "running": "cyan", "failed": "red", "killed": "red", "damaged": "red"}


def show(comparison: Comparison, more_notes: list[str]) -> None:
    console = Console()
    if not console.is_terminal and not console.is_jupyter and "COLUMNS" not in os.environ:
        console.width = PIPE_WIDTH
    console.print(_text(console, comparison.title, "bold"), soft_wrap=True)
    for columns in _tables(comparison, console.width):
        console.print()
        console.print(_table(console, columns, comparison.status))
    if notes := comparison.notes + more_notes:
        console.print()
        console.print(_text(console, "\n".join(notes)), soft_wrap=True)


def _tables(comparison: Comparison, width: int) -> list[list[Column]]:
    """One table where it fits; else the settings get their own, as columns or, failing that, as name=value."""
    names, settings = comparison.names, comparison.settings
    if not settings or not comparison.status or _width(comparison.columns) <= width:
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


def _table(console: Console, columns: list[Column], status: Column | None) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, GAP // 2))
    for column in columns:
        # Folded, never cut: the end of a long name is often the only part that differs.
        justify: Any = "right" if column.is_numeric else "left"
        table.add_column(_text(console, column.title), justify=justify, overflow="fold")
    for row in range(len(columns[0].cells)):
        style = STATUS_STYLES.get(status.cells[row], "yellow") if status else ""
        table.add_row(*(_text(console, column.cells[row], style if column is status else "") for column in columns))
    return table


def _text(console: Console, text: str, style: str = "") -> Text:
    """Text that rich does not read as markup, and that the terminal's encoding can hold."""
    return Text(text.encode(console.encoding, "backslashreplace").decode(console.encoding), style)
