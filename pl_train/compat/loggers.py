"""Reopens Lightning's CSV and TensorBoard logs, which it can only start anew."""

import csv
import io
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from lightning.fabric.loggers.csv_logs import _ExperimentWriter
from lightning.fabric.loggers.tensorboard import _TENSORBOARD_AVAILABLE, _TENSORBOARDX_AVAILABLE
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from pl_train.compat.patching import replaced

CSV_FILE = _ExperimentWriter.NAME_METRICS_FILE


def default_logger(folder: Any, version: int | None) -> CSVLogger | TensorBoardLogger:
    """The logger that Lightning would choose here."""
    kind = TensorBoardLogger if _TENSORBOARD_AVAILABLE or _TENSORBOARDX_AVAILABLE else CSVLogger
    return kind(folder, version=version)


def has_version(logger: Any) -> bool:
    """Whether it is given or already chosen. Reading `version` would choose one."""
    return logger._version is not None


def set_version(logger: Any, version: int | str) -> None:
    logger._version = version


def keeping_csv(target_for: Callable[[str], str | None], may_write: Callable[[], bool]) -> AbstractContextManager[Any]:
    """A context in which a CSV log that starts appends to `target_for(its folder)`. With None it deletes, as ever."""
    stock, stock_save = _ExperimentWriter._check_log_dir_exists, CSVLogger.save

    def check(writer: Any) -> None:
        if (path := target_for(writer.log_dir)) is None:
            stock(writer)
        else:
            writer.metrics_file_path = path
            writer.metrics_keys = (_read(writer._fs, path) or [[]])[0]

    def save(logger: CSVLogger) -> None:
        if may_write():
            stock_save(logger)

    stack = ExitStack()
    stack.enter_context(replaced(CSVLogger, "save", save))
    stack.enter_context(replaced(_ExperimentWriter, "_check_log_dir_exists", check))
    stack.enter_context(replaced(_ExperimentWriter, "_rewrite_with_new_header", _rewrite))
    return stack


def _rewrite(writer: Any, names: list[str]) -> None:
    """Lightning rewrites the file in place, where a kill would lose all of it."""
    header, *rows = _read(writer._fs, writer.metrics_file_path) or [[]]
    cells = (dict(zip(header, row, strict=False)) for row in rows)
    _write(writer._fs, writer.metrics_file_path, [names, *([row.get(name, "") for name in names] for row in cells)])


def count_rows(fs: Any, path: str) -> int:
    return max(0, fs.cat_file(path).count(b"\n") - 1) if fs.isfile(path) else 0


def keep_rows(fs: Any, path: str, count: int | None) -> None:
    """Drop the rows after the first `count`, and a line that a kill has cut short."""
    if rows := _read(fs, path):
        _write(fs, path, rows if count is None else rows[: count + 1])
    elif fs.isfile(path):
        fs.rm_file(path)


def _read(fs: Any, path: str) -> list[list[str]]:
    text = fs.read_text(path, newline="") if fs.isfile(path) else ""
    return list(csv.reader(io.StringIO(text[: text.rfind("\n") + 1], newline="")))


def _write(fs: Any, path: str, rows: list[list[str]]) -> None:
    csv.writer(text := io.StringIO(newline="")).writerows(rows)
    write_whole(fs, path, text.getvalue())


def write_whole(fs: Any, path: str, text: str) -> None:
    fs.makedirs(path.rpartition("/")[0], exist_ok=True)
    fs.write_text(f"{path}.partial", text, newline="")
    fs.mv(f"{path}.partial", path)
