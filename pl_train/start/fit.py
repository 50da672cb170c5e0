"""Decides whether `fit` starts, resumes, branches or is finished."""

import os
import secrets
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pl_train.config import changes, schema
from pl_train.config.checked import Config
from pl_train.errors import ConfigError
from pl_train.feature import Start
from pl_train.runtime import checkpoint_io
from pl_train.runtime.checkpoint_io import peek, step_of
from pl_train.runtime.files import remove
from pl_train.runtime.remote import places, urls
from pl_train.runtime.remote.urls import shown
from pl_train.runtime.remote.writing import opened
from pl_train.runtime.run_dir import RunDir, is_relative_name, number_in
from pl_train.start.named import (
    Origin,
    began_with,
    folder_of_name,
    is_same_run,
    named_checkpoint,
    named_run,
    new_run,
    trace_back,
    written_config,
)
from pl_train.start.seeds import choose_seed, parent_seed


def for_fit(config: Config, claims: ExitStack, origin: Origin | None = None) -> Start:
    """Decide whether `fit` starts, resumes or is finished. The run directory stays locked until `claims` closes."""
    settings, messages = config.settings, []
    is_debug = schema.is_debug_run(config.values)
    run_dir = named_run(config) or _run_of_slurm_job(config) or new_run(config)
    found = {} if run_dir.is_unnamed else run_dir.read_summary()
    was_debug = found.get("debug", False)
    if is_debug and not was_debug and found.get("status", "untrained") != "untrained":
        messages.append(f"{run_dir.name} holds a real run, which this debug run leaves alone.")
        run_dir = new_run(config)
    is_fresh = is_debug or was_debug or run_dir.is_unnamed
    is_anew = not is_fresh and _goes_back_anew(config, run_dir)
    named = origin.path if origin else _branch_point(config, run_dir)
    if not named and settings.ckpt_path != "last":
        named = named_checkpoint(config, None if is_fresh else run_dir, is_anew)
    checkpoint = _resumable(named, settings.trusted) if named else {}
    saved = checkpoint_io.entries(checkpoint)
    uploader = claims.enter_context(opened(run_dir, "fit"))
    if run_dir.read_summary().get("debug"):
        for folder in (run_dir.checkpoints, run_dir.attempts, run_dir.source):
            remove(folder)
        run_dir.update_summary(status="untrained", debug=False, attempts=[])
    if is_debug:
        run_dir.update_summary(debug=True)

    summary, (newest, damaged) = run_dir.read_summary(), _newest_intact(run_dir, settings.trusted)
    own = checkpoint_io.entries(peek(newest, settings.trusted)) if newest else {}
    run_id = own.get("run_id") or summary.get("id") or secrets.token_hex(6)
    if named and newest and saved.get("run_id") != run_id:
        raise ConfigError(f"ckpt_path: {run_dir.name} has checkpoints of its own. Set a new run.dir for {named}.")
    is_finished = summary.get("status") == "finished" and not damaged and not named
    earlier = (saved if named else own).get("config") or (written_config(run_dir) if is_finished else None)
    start = Start(run_dir, run_id, choose_seed(config, earlier), named or newest, bool(named), messages=messages)
    start.parent_seed, start.uploader = parent_seed(saved if named else own), uploader
    start.ckpt_step = checkpoint_io.counted_step(checkpoint)
    trace_back(start, origin, saved if named else own)
    if earlier:
        start.changes, start.runs_longer = _changes(config, earlier), changes.runs_longer(earlier, config.masked)
        start.is_finished = is_finished and not start.runs_longer
        _check_changes(config, start, is_own=not named or saved.get("run_id") == run_id)
    if is_finished and start.runs_longer and not newest and summary.get("step"):
        raise ConfigError(f"{run_dir.name} is finished, and has no checkpoint to resume from. Set another run.dir.")
    for section in config.sections:
        section.check_start(config, "fit", start)
    if not start.is_finished and run_dir.checkpoints.exists() and not os.access(run_dir.checkpoints, os.W_OK):
        raise ConfigError(f"Cannot write in {run_dir.checkpoints}: Permission denied.")
    for path in damaged:
        path.replace(path.with_suffix(".damaged"))
        messages.append(f"{shown(path)} is damaged, so the run resumes from the checkpoint before it.")
    if not start.is_finished:
        _set_later_work_aside(start, newest, is_own=saved.get("run_id") == run_id, trusted=settings.trusted)
    return start


def for_replay(config: Config, claims: ExitStack, base: Path | None, is_branch: bool) -> Start:
    """Go on from `base` in the scratch folder, as the attempt did whose `config` it is."""
    claims.enter_context((run_dir := RunDir(Path(config.settings.run.dir))).claimed(exclusive=False))
    saved = checkpoint_io.entries(peek(base, config.settings.trusted)) if base else {}
    start = Start(run_dir, secrets.token_hex(6), choose_seed(config, None), base, is_branch, parent_seed(saved))
    if earlier := saved.get("config"):
        start.changes, start.runs_longer = _changes(config, earlier), changes.runs_longer(earlier, config.masked)
    return start


def _run_of_slurm_job(config: Config) -> RunDir | None:
    """Find the timestamped run that this job began before it was requeued. A job may start several in turn."""
    job, is_requeued = os.environ.get("SLURM_JOB_ID"), int(os.environ.get("SLURM_RESTART_COUNT", 0))
    for place in reversed(places.children(folder_of_name(config))) if job else ():
        run_dir = RunDir(places.locate_run(place, "run.name") if urls.URL.fullmatch(place) else Path(place))
        summary = run_dir.read_summary()
        if summary.get("slurm_job") == job and (is_requeued or summary["status"] != "finished") and run_dir.can_lock():
            earlier = written_config(run_dir)
            if earlier and not _changes(config, earlier):
                return run_dir
    return None


def _changes(config: Config, earlier: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    now = config.masked
    if now["seed_everything"] is True:
        now["seed_everything"] = earlier["seed_everything"]
    return changes.training_changes(config.secrets.mask(earlier), now, config.given)


def _check_changes(config: Config, start: Start, is_own: bool) -> None:
    if not start.changes:
        return
    listed = changes.describe(start.changes)
    if is_own and not config.settings.run.accept_changes:
        raise ConfigError(
            f"The config differs from the one that {start.run_dir.name} was trained with:\n{listed}\n"
            "Add `--run.accept_changes true` to resume with the new values, or set another run.dir."
        )
    if not start.is_finished:
        start.messages.append(f"Resuming with a changed config:\n{listed}")


def _branch_point(config: Config, run_dir: RunDir) -> Path | None:
    """What `best`, `last` or `step:N` means for a fit that is not resuming, if it is not the run's own."""
    name, source = config.settings.ckpt_path, config.layers.run
    if not name or not is_relative_name(name):
        return None
    if began_with(run_dir, name) and run_dir.last.exists():
        parent = (run_dir.read_summary().get("parent") or {}).get("id")
        if not (source and parent) or source.read_summary().get("id") in (parent, run_dir.read_summary().get("id")):
            return None
    is_inherited = bool(source and ("ckpt_path",) not in config.flags and began_with(source, name))
    if source and not (is_same_run(source, run_dir) or is_inherited or name.startswith("step:")):
        if not (path := source.checkpoints / f"{name}.ckpt").exists():
            raise ConfigError(f"ckpt_path: there is no checkpoint at {shown(path)}.")
        return path
    holder = source if source and is_inherited else run_dir
    return holder.parent_checkpoint if began_with(holder, name) and holder.parent_checkpoint.exists() else None


def _goes_back_anew(config: Config, run_dir: RunDir) -> bool:
    """Whether a flag names one of the run's own checkpoints, in a command that is no mere rerun of the last."""
    name, earlier = config.settings.ckpt_path, written_config(run_dir)
    if not (name and earlier and ("ckpt_path",) in config.flags):
        return False
    if config.layers.run and not is_same_run(run_dir, config.layers.run) and is_relative_name(name):
        return False  # it is that run's
    is_own = name in ("best", "final") or urls.is_inside(name, "ckpt_path", run_dir.path)
    return is_own and bool(_changes(config, earlier))


def _resumable(path: Path, trusted: bool) -> dict[str, Any]:
    checkpoint = peek(path, trusted)
    if "lr_schedulers" not in checkpoint:
        raise ConfigError(f"ckpt_path: {path} has no optimizer state to resume from. Give it as weights.path instead.")
    return checkpoint


def _newest_intact(run_dir: RunDir, trusted: bool) -> tuple[Path | None, list[Path]]:
    """Return the checkpoint to resume from, and the newer ones that are damaged."""
    # Without last.ckpt, a best checkpoint is only what a kill during the very first save has left.
    numbered = sorted([*run_dir.kept_checkpoints(), *run_dir.history_checkpoints()], key=number_in, reverse=True)
    candidates = [run_dir.last, run_dir.previous, *(numbered if run_dir.last.exists() else [])]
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
            f"{shown(damaged[0])} is damaged, and no earlier checkpoint is intact.\n"
            "Restore it from a backup, or remove the checkpoints folder to start over."
        )
    return None, []


def _set_later_work_aside(start: Start, newest: Path | None, is_own: bool, trusted: bool) -> None:
    """Keep what training is about to replace, if it starts from anywhere but the run's latest checkpoint."""
    run_dir, path = start.run_dir, start.ckpt_path
    if newest and path and path.samefile(newest):
        start.ckpt_path = newest  # whose name stays, unlike best.ckpt
    elif is_own or run_dir.kept_checkpoints() or run_dir.trained_weights():
        checkpoint = peek(path, trusted) if path and is_own else {}
        step = step_of(checkpoint)
        start.aside = run_dir.go_back(path if is_own else None, checkpoint.get("global_step", 0), step)
        start.ckpt_path = run_dir.last if is_own else path
        start.messages.append(
            f"The run goes back to step {step:,}. What it had until now is kept in {shown(start.aside)}."
        )
