"""Chooses the run directory and the checkpoint that a command starts from, before anything is built."""

import os
import secrets
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pl_train.config import changes
from pl_train.config.checked import Config
from pl_train.errors import ConfigError
from pl_train.feature import Start
from pl_train.runtime import checkpoint_io
from pl_train.runtime.checkpoint_io import peek
from pl_train.runtime.files import write_text
from pl_train.runtime.run_dir import RunDir


def _seed(config: Config, earlier: dict[str, Any] | None) -> int | None:
    seed = config.values["seed_everything"]
    if seed is True:
        seed = earlier["seed_everything"] if earlier else secrets.randbelow(2**32)
    if not 0 <= seed < 2**32:
        raise ConfigError(f"seed_everything must be between 0 and {2**32 - 1}, and is {seed}.")
    return None if seed is False else seed


def _new_run(config: Config) -> RunDir:
    return RunDir.new(Path(config.values["trainer"]["default_root_dir"] or ".").expanduser() / "runs" / config.name)


def _named_run(config: Config) -> RunDir | None:
    path = config.settings.run.dir
    if path is not None and (not path or "://" in path):
        raise ConfigError(f"run.dir must be a folder on a file system, and is '{path}'.")
    return RunDir(Path(path).expanduser()) if path else None


def _written_config(run_dir: RunDir) -> dict[str, Any] | None:
    return run_dir.read_config() if run_dir.is_run() and run_dir.config.exists() else None


def _run_of_slurm_job(config: Config) -> RunDir | None:
    """Find the timestamped run that this job began before it was requeued. A job may start several in turn."""
    job, is_requeued = os.environ.get("SLURM_JOB_ID"), int(os.environ.get("SLURM_RESTART_COUNT", 0))
    for run_dir in map(RunDir, sorted(_new_run(config).path.parent.glob("*"), reverse=True) if job else ()):
        summary = run_dir.read_summary()
        if summary.get("slurm_job") == job and (is_requeued or summary["status"] != "finished") and run_dir.can_lock():
            earlier = _written_config(run_dir)
            if earlier and not _changes(config, earlier):
                return run_dir
    return None


def _changes(config: Config, earlier: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    now = config.masked
    if now["seed_everything"] is True:
        now["seed_everything"] = earlier["seed_everything"]
    return changes.training_changes(earlier, now, config.given)


def _named_checkpoint(config: Config, run_dir: RunDir | None, is_flag: bool = False) -> Path | None:
    """Resolve `ckpt_path`. The checkpoint that this run was itself started from counts only if `is_flag`."""
    name = config.settings.ckpt_path
    is_origin = run_dir and run_dir.last.exists() and name == (_written_config(run_dir) or {}).get("ckpt_path")
    if name is None or (is_origin and not is_flag):
        return None
    path = Path(name).expanduser()
    if name in ("best", "last", "final") and not path.exists():
        path = run_dir.checkpoints / f"{name}.ckpt" if run_dir else path
    elif RunDir(path).is_run():
        path = RunDir(path).trained_weights() or RunDir(path).last
    if not path.exists():
        raise ConfigError(f"ckpt_path: there is no checkpoint at {path}.")
    return path


def _resumable_entries(path: Path, trusted: bool) -> dict[str, Any]:
    checkpoint = peek(path, trusted)
    if "lr_schedulers" not in checkpoint:
        raise ConfigError(f"ckpt_path: {path} has no optimizer state to resume from. Give it as weights.path instead.")
    return checkpoint_io.entries(checkpoint)


def _newest_intact(run_dir: RunDir, trusted: bool) -> tuple[Path | None, list[Path]]:
    """Return the checkpoint to resume from, and the newer ones that are damaged."""
    kept = sorted(run_dir.checkpoints.glob("step-*.ckpt"), key=lambda path: (-len(path.name), path.name))
    # Without last.ckpt, a best checkpoint is only what a kill during the very first save has left.
    candidates = [run_dir.last, run_dir.previous, *(kept if run_dir.last.exists() else [])]
    damaged: list[Path] = []
    for path in filter(Path.exists, candidates):
        try:
            checkpoint_io.verify(path)
            peek(path, trusted)
            return path, damaged
        except checkpoint_io.DamagedError:
            damaged.append(path)
    if damaged:
        raise ConfigError(
            f"{damaged[0]} is damaged, and no earlier checkpoint is intact.\n"
            "Restore it from a backup, or remove the checkpoints folder to start over."
        )
    return None, []


def for_fit(config: Config, claims: ExitStack) -> Start:
    """Decide whether `fit` starts, resumes or is finished. The run directory stays locked until `claims` closes."""
    settings, messages = config.settings, []
    is_debug = settings.run.debug or bool(config.values["trainer"]["fast_dev_run"])
    run_dir = _named_run(config) or _run_of_slurm_job(config) or _new_run(config)
    found = {} if run_dir.is_unnamed else run_dir.read_summary()
    was_debug = found.get("debug", False)
    if is_debug and not was_debug and found.get("status", "untrained") != "untrained":
        messages.append(f"{run_dir.path} holds a real run, which this debug run leaves alone.")
        run_dir = _new_run(config)
    is_fresh = is_debug or was_debug or run_dir.is_unnamed
    named = None if settings.ckpt_path == "last" else _named_checkpoint(config, None if is_fresh else run_dir)
    saved = _resumable_entries(named, settings.trusted) if named else {}
    claims.enter_context(run_dir.claimed(exclusive=True))
    if run_dir.read_summary().get("debug"):
        shutil.rmtree(run_dir.checkpoints, ignore_errors=True)
        run_dir.update_summary(status="untrained", debug=False)
    if is_debug:
        run_dir.update_summary(debug=True)

    summary, (newest, damaged) = run_dir.read_summary(), _newest_intact(run_dir, settings.trusted)
    own = checkpoint_io.entries(peek(newest, settings.trusted)) if newest else {}
    run_id = own.get("run_id") or summary.get("id") or secrets.token_hex(6)
    if named and newest and saved.get("run_id") != run_id:
        raise ConfigError(f"ckpt_path: {run_dir.path} has checkpoints of its own. Set a new run.dir for {named}.")
    is_finished = summary.get("status") == "finished" and not damaged and not named
    earlier = (saved if named else own).get("config") or (_written_config(run_dir) if is_finished else None)
    start = Start(run_dir, run_id, _seed(config, earlier), named or newest, bool(named), messages=messages)
    if earlier:
        start.changes, start.runs_longer = _changes(config, earlier), changes.runs_longer(earlier, config.masked)
        start.is_finished = is_finished and not start.runs_longer
        _check_changes(config, start, is_own=not named or saved.get("run_id") == run_id)
    if is_finished and start.runs_longer and not newest and summary.get("step"):
        raise ConfigError(f"{run_dir.path} is finished, and has no checkpoint to resume from. Set another run.dir.")
    for section in config.sections:
        section.check_start(config, "fit", start)
    if not start.is_finished and run_dir.checkpoints.exists() and not os.access(run_dir.checkpoints, os.W_OK):
        raise ConfigError(f"Cannot write in {run_dir.checkpoints}: Permission denied.")
    for path in damaged:
        path.replace(path.with_suffix(".damaged"))
        messages.append(f"{path} is damaged, so the run resumes from the checkpoint before it.")
    return start


def _check_changes(config: Config, start: Start, is_own: bool) -> None:
    if not start.changes:
        return
    listed = changes.describe(start.changes)
    if is_own and not config.settings.run.accept_changes:
        raise ConfigError(
            f"The config differs from the one that {start.run_dir.path} was trained with:\n{listed}\n"
            "Add `--run.accept_changes true` to resume with the new values, or set another run.dir."
        )
    if not start.is_finished:
        start.messages.append(f"Resuming with a changed config:\n{listed}")


def for_evaluation(config: Config, command: str, claims: ExitStack | None = None) -> Start:
    """Choose the weights to evaluate, and the folder for the results. Without `claims` no folder is made."""
    run_dir = _named_run(config)
    named = _named_checkpoint(config, run_dir, ("ckpt_path",) in config.flags)
    ckpt_path = named or (run_dir.trained_weights() if run_dir else None)
    if ckpt_path:
        peek(ckpt_path, config.settings.trusted)
        checkpoint_io.verify(ckpt_path)
    run_dir = run_dir or (RunDir.holding(ckpt_path) if ckpt_path else None) or _new_run(config)
    earlier = None if run_dir.is_unnamed else _written_config(run_dir)
    start = Start(run_dir, "", _seed(config, earlier), ckpt_path)
    start.source = str(ckpt_path or "the model as built: there is no checkpoint, and no `weights`")
    for section in config.sections:
        section.check_start(config, command, start)
    if claims is not None:
        claims.enter_context(run_dir.claimed(exclusive=False))
        try:
            run_dir.eval.mkdir(exist_ok=True)
        except OSError as error:
            raise ConfigError(f"Cannot write in {run_dir.path}: {error.strerror}. Set another run.dir.") from None
        if earlier is None:
            write_text(run_dir.config, config.to_yaml(config.for_run(start)))
    return start
