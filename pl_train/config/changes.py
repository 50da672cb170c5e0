"""Compares a run's config with the one that it is resumed with."""

import math
import re
from collections.abc import Iterator
from typing import Any

from pl_train.compat.cli_parser import COMMAND_ARGUMENTS
from pl_train.config import schema
from pl_train.config.layers import OURS
from pl_train.runtime.yaml_files import as_list

# Keys that leave the arithmetic of training alone, or that a resume accounts for by itself.
OURS_FREE = {*schema.section_keys("free_on_resume"), *COMMAND_ARGUMENTS, "cli"}
FREE = {
    *(f"{OURS}.{key}" for key in OURS_FREE),
    *(f"trainer.{name}" for name in ("max_epochs", "max_steps", "max_time", "min_epochs", "min_steps")),
    *(f"trainer.{name}" for name in ("accelerator", "devices", "num_nodes", "strategy", "default_root_dir")),
    *(f"trainer.{name}" for name in ("logger", "log_every_n_steps", "profiler", "detect_anomaly", "inference_mode")),
    *(f"trainer.enable_{name}" for name in ("checkpointing", "progress_bar", "model_summary", "autolog_hparams")),
    *(f"trainer.{name}" for name in ("num_sanity_val_steps", "limit_test_batches", "limit_predict_batches")),
}
COUNT_OR_FRACTION = re.compile(r"trainer\.(limit_\w+_batches|val_check_interval|overfit_batches)")  # 1 is not 1.0
PASSIVE_CALLBACKS = ("ModelCheckpoint", "ProgressBar", "ModelSummary", "LearningRateMonitor", "DeviceStatsMonitor")


def training_changes(old: dict[str, Any], new: dict[str, Any], given: set[str]) -> dict[str, tuple[Any, Any]]:
    """The dotted keys whose change alters training, with both values.

    A key that `old` lacks is an argument added since. It counts only if the user has `given` it a value.
    """
    free = FREE | {key for key in OURS_FREE if key.partition(".")[0] not in new.get(OURS, ())}
    return {key: (was, now) for key, was, now in _differences(old, new, "", given, free)}


def evaluation_changes(old: dict[str, Any], new: dict[str, Any], given: set[str]) -> dict[str, tuple[Any, Any]]:
    """The dotted keys that an evaluation has changed, but for those that only say what to evaluate and where to."""
    ours = ("run", "wandb", "prediction", "checkpoint", "guard", "cli", *COMMAND_ARGUMENTS)
    free = {f"{OURS}.{key}" for key in ours} | {key for key in ours if key not in new.get(OURS, ())}
    return {key: (was, now) for key, was, now in _differences(old, new, "", given, free)} | _of(old, new, "run.debug")


def trial_changes(old: dict[str, Any], new: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Those that alter training, and those that a resume allows but which decide a trial's score."""
    limits = (f"trainer.{name}" for name in ("max_epochs", "max_steps", "max_time", "min_epochs", "min_steps"))
    others = ("weights", "ckpt_path", "checkpoint.monitor", "checkpoint.mode", "run.debug")
    return training_changes(old, new, set()) | _of(old, new, *limits, *others)


def _of(old: dict[str, Any], new: dict[str, Any], *keys: str) -> dict[str, tuple[Any, Any]]:
    def value(config: dict[str, Any], key: str) -> Any:
        section, _, name = key.partition(".")
        found = config[section] if section == "trainer" else schema.own(config, section)
        return (found or {}).get(name) if name else found

    pairs = {key: (value(old, key), value(new, key)) for key in keys}
    return {key: (was, now) for key, (was, now) in pairs.items() if (was or None) != (now or None)}


def _differences(old: Any, new: Any, at: str, given: set[str], free: set[str]) -> Iterator[tuple[str, Any, Any]]:
    if (
        at in ("cli", f"{OURS}.cli")
        and (flags := [str(each).partition(" --")[2] for each in (old, new)])[0] != flags[1]
    ):
        yield at, old, new  # a script may move, but its own flags are part of the config
    if at == "trainer.callbacks":
        old, new = _active_callbacks(old), _active_callbacks(new)
    if at == "lr_scheduler.init_args.mode" and (old, new) == ("min", None):
        return  # the class's default, which runs of an earlier release have stored
    if at in free or repr(old) == repr(new):  # NaN differs from itself
        return
    if old == new and not isinstance(old, dict) and not (old == 1 and COUNT_OR_FRACTION.fullmatch(at)):
        return
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new) and isinstance(old[0], dict):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if not (isinstance(old, dict) and isinstance(new, dict)):
        yield at, old, new
    elif old.get("class_path") != new.get("class_path"):
        yield f"{at}.class_path", old.get("class_path"), new.get("class_path")
    else:
        for name in {**old, **new}:
            key = f"{at}.{name}".lstrip(".")
            if name in old or key in given:
                yield from _differences(old.get(name), new.get(name), key, given, free)


def _active_callbacks(callbacks: Any) -> list[Any]:
    return [callback for callback in as_list(callbacks) if not callback["class_path"].endswith(PASSIVE_CALLBACKS)]


def runs_longer(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Whether `new` lifts a limit that `old` had set."""

    def limit(config: dict[str, Any], name: str) -> float:
        value = config["trainer"].get(name)
        return math.inf if value in (None, -1) else value

    longer = any(limit(new, name) > limit(old, name) for name in ("max_epochs", "max_steps"))
    unset_epochs = old["trainer"].get("max_epochs") is None and limit(old, "max_steps") == math.inf
    raised_default = unset_epochs and limit(new, "max_epochs") > 1000 and new["trainer"].get("max_epochs") is not None
    return longer or raised_default or old["trainer"].get("max_time") != new["trainer"].get("max_time")


def describe(changes: dict[str, tuple[Any, Any]], most: int = 8) -> str:
    lines = [f"  {key}: {str(old)[:60]} -> {str(new)[:60]}" for key, (old, new) in changes.items()]
    return "\n".join([*lines[:most], *([f"  and {len(lines) - most} more"] if len(lines) > most else [])])
