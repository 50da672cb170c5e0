"""Reads the attempts of a run: each start of `fit`, with the steps that it has trained and the config that it had."""

from pathlib import Path
from typing import Any

from pl_train.runtime.remote.local_copy import fetched
from pl_train.runtime.run_dir import RunDir

Attempt = dict[str, Any]  # an entry of `attempts` in summary.json


def attempts_of(run_dir: RunDir) -> list[Attempt]:
    """Oldest first. A run that has not listed its attempts counts as one."""
    summary = run_dir.read_summary()
    if "attempts" in summary or "id" not in summary:
        return summary.get("attempts", [])
    config = run_dir.read_config() if run_dir.config.exists() else {}
    is_from_checkpoint = (config.get("pl_train") or {}).get("ckpt_path", config.get("ckpt_path")) not in (None, "last")
    known = {"command": summary.get("command"), "commit": (summary.get("git") or {}).get("commit"), "host": None}
    steps = {"from_step": 0, "to_step": summary.get("step", 0)}
    return [{"number": 1, **known, "start": "unknown" if is_from_checkpoint else "new", **steps}]


def in_force(attempts: list[Attempt]) -> list[Attempt]:
    """Those that have made the run as it is now. Each has trained up to the next one's `from_step`."""
    kept: list[Attempt] = []
    for attempt in attempts:
        kept = [each for each in kept if attempt["start"] == "resume" and each["from_step"] < attempt["from_step"]]
        kept.append(attempt)
    return kept


def trainer_of(attempts: list[Attempt], step: int) -> Attempt:
    """The attempt that has trained `step`."""
    kept = in_force(attempts)
    return next((each for each in reversed(kept) if each["from_step"] <= step), kept[0])


def is_superseded(attempts: list[Attempt], number: int, step: int) -> bool:
    """Whether the state that attempt `number` had before `step` has been trained again since."""
    return any(each["start"] != "resume" or each["from_step"] < step for each in attempts[number:])


def config_of(run_dir: RunDir, attempt: Attempt) -> Path:
    return fetched(run_dir.path / attempt.get("config", run_dir.config.name))
