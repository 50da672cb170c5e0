"""Gives a branch what it needs of its parent, which may go on, go back or be deleted."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from pl_train.feature import Context
from pl_train.features.checkpoint import is_saving
from pl_train.runtime import files
from pl_train.runtime.remote.local_copy import fetched
from pl_train.runtime.remote.urls import shown


def keep_parent(context: Context) -> dict[str, Any] | None:
    """Keep the checkpoint that the run starts from, and the rows up to it. Return the `parent` for summary.json."""
    start, run_dir, step = context.start, context.start.run_dir, context.start_step
    path, parent = start.ckpt_path, start.checkpoints_run
    if path and path.absolute() == run_dir.parent_checkpoint.absolute():
        return run_dir.read_summary().get("parent")
    for old in filter(Path.exists, (run_dir.parent_checkpoint, run_dir.parent_metrics)):
        files.remove(old)
    if not path:
        return None
    if is_saving(context.built["trainer"]):
        run_dir.checkpoints.mkdir(exist_ok=True)
        if start.is_temporary:
            files.link(path, run_dir.parent_checkpoint)
        else:
            with suppress(OSError):  # on another file system, a copy could be too large
                run_dir.parent_checkpoint.hardlink_to(fetched(path).resolve())
    if parent:
        rows, latest = [], 0
        for row in (*parent.read_parent_metrics(), *parent.read_metrics()):
            latest = row["step"] if isinstance(row.get("step"), int | float) else latest
            rows += [f"{json.dumps(row)}\n"] if latest < step else []
        files.write_text(run_dir.parent_metrics, "".join(rows))
    record = {"dir": parent and shown(parent.path.absolute()), "id": parent and parent.read_summary().get("id")}
    record |= {"step": step, "checkpoint": None if start.is_temporary else shown(path.absolute())}
    return context.config.secrets.hide(record)
