"""Estimates the whole run's time, memory and disk from the first steps of a dry run."""

import math
from typing import Any

from pl_train.runtime.console import duration


def time(trainer: dict[str, Any], ranks: int, has_global_batch: bool, seen: dict[str, Any]) -> str:
    """Describe the run's duration. `trainer` and `ranks` are the real run's; `seen` is what the probes saw."""
    share, batch = seen["ranks"] / ranks, seen["batch_seconds"]

    def scaled(batches: float) -> float:
        return batches if math.isinf(batches) else math.ceil(batches * share)

    epoch = seen["epoch_batches"] if _is_count(trainer["limit_train_batches"]) else scaled(seen["epoch_batches"])
    per_step = seen["batches"] / max(1, seen["steps"]) * (share if has_global_batch else 1)
    by_epochs = epoch * seen["max_epochs"] if seen["max_epochs"] not in (None, -1) else math.inf
    batches = min(by_epochs, trainer["max_steps"] * per_step if trainer["max_steps"] >= 0 else math.inf)
    pace = f"{1 / (batch * per_step):.3g} steps/s on this {seen['device']}" if batch else "too short to time"
    if math.isinf(batches):
        limit = seen["max_seconds"]
        return f"{pace}; " + (f"max_time ends it at {duration(limit)}" if limit < math.inf else "its length is unknown")

    seconds, between = batches * batch, seen["batches_between_validations"]
    validation = scaled(seen["validation_batches"]) * seen["validation_batch_seconds"]
    caveat = ""
    if between and between < math.inf and 0 < seen["validation_batches"] < math.inf:
        between = between if _is_count(trainer["val_check_interval"]) else scaled(between)
        seconds += batches // (between * (trainer["check_val_every_n_epoch"] or 1)) * validation
    elif "validate" in seen["stages"]:
        caveat = ", without validation"
    caveat += f", if {ranks} of them scale perfectly" if share != 1 else ""
    seconds = min(seconds, seen["max_seconds"])
    return f"about {duration(max(1, seconds))} for {round(batches / per_step):,} steps, at {pace}{caveat}"


def _is_count(limit: Any) -> bool:
    return isinstance(limit, int)


def memory(seen: dict[str, Any]) -> str:
    where = "GPU memory" if seen["device"] not in ("cpu", "mps") else "main memory, loader workers aside"
    return f"{size(seen['memory'])} of {where}, at the peak"


def disk(checkpoint_bytes: int, keep_best: int) -> str:
    # The last, the one before it, the one being written, and the best.
    return f"up to {size((3 + keep_best) * checkpoint_bytes)}, in checkpoints of {size(checkpoint_bytes)}"


def size(count: float) -> str:
    unit = min(4, int(math.log10(max(1, count * 1.001)) // 3))
    return f"{count / 1000**unit:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[unit]}"
