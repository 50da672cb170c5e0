"""Finds the run and the checkpoint that a config names."""

from pathlib import Path
from typing import Any, NamedTuple

from pl_train.config import schema
from pl_train.config.checked import Config
from pl_train.errors import ConfigError
from pl_train.feature import Start
from pl_train.runtime.checkpoint_io import peek, step_of
from pl_train.runtime.files import is_same_file, local_path
from pl_train.runtime.remote import places, urls
from pl_train.runtime.remote.local_copy import fetched
from pl_train.runtime.remote.urls import shown
from pl_train.runtime.run_dir import RunDir, is_relative_name


class Origin(NamedTuple):
    """The checkpoint that `step:N` has come to mean."""

    path: Path
    run_dir: RunDir
    step: int
    is_temporary: bool
    is_replayed: bool


def runs_folder(config: Config) -> str:
    """Where runs go that have no `run.dir`."""
    root = config.values["trainer"]["default_root_dir"] or "."
    return urls.join(urls.checked(root, "trainer.default_root_dir"), "runs")


def folder_of_name(config: Config) -> str:
    return urls.join(runs_folder(config), local_path(config.name, "run.name"))


def new_run(config: Config) -> RunDir:
    return RunDir.new(folder_of_name(config))


def named_run(config: Config) -> RunDir | None:
    path = config.settings.run.dir
    return RunDir(places.locate_run(path, "run.dir")) if path else None


def written_config(run_dir: RunDir) -> dict[str, Any] | None:
    return run_dir.read_config() if run_dir.is_run() and run_dir.config.exists() else None


def began_with(run_dir: RunDir | None, name: str) -> bool:
    return bool(run_dir and name == schema.own(written_config(run_dir) or {}, "ckpt_path"))


def is_same_run(first: RunDir, second: RunDir | None) -> bool:
    return second is not None and first.path.resolve() == second.path.resolve()


def run_of_step(config: Config, command: str, own: RunDir | None, first: RunDir | None) -> RunDir | None:
    """The run that `step:N` is of, or None where that only says how the run in `run.dir` has begun.

    A `Run` has its `own` directory once it has trained, and the `first` if its config names one.
    """
    name, target = config.settings.ckpt_path, named_run(config)
    has_begun = bool(target and began_with(target, name) and target.read_summary().get("parent"))
    if command != "fit":
        if has_begun and ("ckpt_path",) not in config.flags:
            return None
        return run_to_open(config, own)
    others = [each for each in (first, config.layers.run, config.layers.stated_run, own) if each]
    source = next((each for each in others if not is_same_run(each, target) and each.is_run()), None)
    if target and has_begun and (target.last.exists() or target.parent_checkpoint.exists()):
        parent_id = target.read_summary()["parent"]["id"]
        if not source or source.read_summary().get("id") == parent_id:
            return None
    if target and target.last.exists():
        raise ConfigError(f"ckpt_path: {target.name} has checkpoints of its own. Set a new run.dir for {name}.")
    if not source:
        raise ConfigError(f"ckpt_path: {name} needs the run that it is of as --config, and a new run.dir.")
    return source


def run_to_open(config: Config, own: RunDir | None) -> RunDir:
    """The run whose steps an evaluation or `explain` means."""
    found = next((each for each in (own, config.layers.run, named_run(config)) if each and each.is_run()), None)
    if not (found := found or config.layers.stated_run) or not found.is_run():
        raise ConfigError("Only a run has steps and checkpoints. Name its directory with --config.")
    return found


def named_checkpoint(config: Config, run_dir: RunDir | None, is_flag: bool = False) -> Path | None:
    """Resolve `ckpt_path`. The checkpoint that this run was itself started from counts only if `is_flag`."""
    name = config.settings.ckpt_path
    if name is None or (run_dir and run_dir.last.exists() and began_with(run_dir, name) and not is_flag):
        return None
    path = places.locate(name, "ckpt_path")
    if is_relative_name(name):
        own = run_dir and (
            run_dir.parent_checkpoint if name.startswith("step:") else run_dir.checkpoints / f"{name}.ckpt"
        )
        path = own or path
    elif RunDir(path).is_run():
        path = RunDir(path).trained_weights() or RunDir(path).last
    if not path.exists():
        raise ConfigError(f"ckpt_path: there is no checkpoint at {shown(path)}.")
    return path


def all_checkpoints(config: Config, command: str, own: RunDir | None) -> list[Path] | None:
    """If `ckpt_path` is `all`, each file that the run or the user's ModelCheckpoint has kept in it, in order."""
    if config.settings.ckpt_path != "all" or Path("all").exists():
        return None
    if command not in ("validate", "test"):
        raise ConfigError(f"ckpt_path: all is for validate and test. {command} takes one checkpoint.")
    run_dir, trusted = run_to_open(config, own), config.settings.trusted
    named = [run_dir.best, run_dir.last, run_dir.final, *run_dir.kept_checkpoints(), *run_dir.history_checkpoints()]
    folders = (each for each in run_dir.path.iterdir() if each.name not in ("superseded", "eval"))
    theirs = (path for folder in folders for path in ([folder] if folder.is_file() else folder.rglob("*")))
    ours = (run_dir.next, run_dir.previous, run_dir.parent_checkpoint)
    named += sorted(path for path in theirs if path.suffix == ".ckpt" and path.is_file() and path not in ours)
    states: list[Path] = []
    for path in map(fetched, filter(Path.exists, named)):
        states += [] if any(is_same_file(path, each) for each in states) else [path]
    if not states:
        raise ConfigError(f"ckpt_path: {run_dir.name} has no checkpoint.")
    return sorted(states, key=lambda path: (path == run_dir.final, step_of(peek(path, trusted))))


def trace_back(start: Start, origin: Origin | None, saved: dict[str, Any]) -> None:
    """Find the run that the checkpoint is of. `saved` are its entries."""
    if origin:
        start.checkpoints_run, start.is_temporary = origin.run_dir, origin.is_temporary
        start.is_replayed = origin.is_replayed
    elif path := start.ckpt_path:
        stored = (schema.own(saved.get("config", {}), "run") or {}).get("dir")
        place, run_id = saved.get("replay_of") or (stored, saved.get("run_id"))
        holder = RunDir.holding(path)
        holder = start.run_dir if holder and is_same_run(holder, start.run_dir) else holder
        # What a checkpoint says may be anyone's, so it is not looked for at a URL.
        for run_dir in filter(None, [holder, RunDir(Path(place)) if place and "://" not in place else None]):
            is_parents = path.name == run_dir.parent_checkpoint.name and run_dir is holder
            if is_parents or (run_id and run_dir.read_any_summary().get("id") == run_id):
                start.checkpoints_run = run_dir
                return
