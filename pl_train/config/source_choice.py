"""`--run.use_saved_source`: chooses the copy before the config is read, since reading it imports the user's code."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pl_train.config import files
from pl_train.config.layers import OURS, Flag, Layers, Source, read_flag
from pl_train.errors import ConfigError
from pl_train.runtime import checkpoint_io, inputs
from pl_train.runtime.attempts import Attempt, attempts_of, trainer_of
from pl_train.runtime.remote import places
from pl_train.runtime.run_dir import RunDir, step_in
from pl_train.runtime.saved_source import SavedSource

KEY = "run.use_saved_source"


def asked_for(sources: Sequence[Source], overrides: Sequence[tuple[str, Any]], command: str) -> SavedSource | None:
    """The code that has trained the checkpoint that `command` will start from, if a flag asks for it."""
    flags = {name.removeprefix(f"{OURS}."): value for name, value in overrides}
    flags = {
        name: read_flag(value, f"--{name}") if isinstance(value, Flag) else value
        for name, value in flags.items()
        if name in (KEY, "run.dir", "ckpt_path", "weights_only")
    }
    if flags.get(KEY) is not True:
        return None
    run_dir = next((each for each in _runs(sources, flags.get("run.dir")) if attempts_of(each)), None)
    if not run_dir:
        raise ConfigError(f"{KEY} needs a run that has trained. Name its directory with --config.")
    attempt = _attempt(run_dir, flags.get("ckpt_path"), command, trusted=flags.get("weights_only") is False)
    return required(run_dir, attempt)


def required(run_dir: RunDir, attempt: Attempt) -> SavedSource:
    if not (source := inputs.saved_by(run_dir, attempt)):
        raise ConfigError(f"{KEY}: attempt {attempt['number']} of {run_dir.name} has kept no source.")
    return source


def _runs(sources: Sequence[Source], flagged: Any) -> list[RunDir]:
    """The run of `run.dir` comes first: a branch has its own code, once it has started."""
    named = [each for each in reversed(sources) if not isinstance(files.inline(each), Mapping)]
    runs = [files.locate(os.fspath(each), Path(), "--config")[1] for each in named]  # type: ignore[arg-type]
    with suppress(ConfigError):  # a project's files may need its parser
        layers = Layers(sources, [])
        runs += [layers.run, layers.stated_run]
    return list(filter(None, [flagged and RunDir(places.locate_run(str(flagged), "run.dir")), *runs]))


def _attempt(run_dir: RunDir, name: Any, command: str, trusted: bool) -> Attempt:
    attempts = attempts_of(run_dir)
    if name and (step := step_in(str(name))) is not None:
        return trainer_of(attempts, step - 1)
    if name in ("best", "last", "final"):
        path: Path | None = run_dir.checkpoints / f"{name}.ckpt"
    else:
        path = places.locate(name, "ckpt_path") if name else None if command == "fit" else run_dir.trained_weights()
    saved = checkpoint_io.entries(checkpoint_io.peek(path, trusted)) if path and path.is_file() else {}
    if saved.get("run_id") == run_dir.read_summary().get("id") and saved.get("attempt", 1) <= len(attempts):
        return attempts[saved.get("attempt", 1) - 1]
    return next((each for each in reversed(attempts) if "inputs" in each), attempts[-1])
