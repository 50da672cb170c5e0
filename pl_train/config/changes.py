"""Compares a run's config with the one that it is resumed with."""

import math
from collections.abc import Iterator
from typing import Any

from pl_train.config import schema
from pl_train.runtime.yaml_files import as_list

# Keys that leave the arithmetic of training alone, or that a resume accounts for by itself.
FREE = {
    *schema.section_keys("free_on_resume"),
    *("ckpt_path", "weights_only", "verbose", "return_predictions"),
    *(f"trainer.{name}" for name in ("max_epochs", "max_steps", "max_time", "min_epochs", "min_steps")),
    *(f"trainer.{name}" for name in ("accelerator", "devices", "num_nodes", "strategy", "default_root_dir")),
    *(f"trainer.{name}" for name in ("logger", "log_every_n_steps", "profiler", "detect_anomaly", "inference_mode")),
    *(f"trainer.enable_{name}" for name in ("checkpointing", "progress_bar", "model_summary", "autolog_hparams")),
    *(f"trainer.{name}" for name in ("num_sanity_val_steps", "limit_test_batches", "limit_predict_batches")),
}
PASSIVE_CALLBACKS = ("ModelCheckpoint", "ProgressBar", "ModelSummary", "LearningRateMonitor", "DeviceStatsMonitor")


def training_changes(old: dict[str, Any], new: dict[str, Any], given: set[str]) -> dict[str, tuple[Any, Any]]:
    """The dotted keys whose change alters training, with both values.

    A key that `old` lacks is an argument added since. It counts only if the user has `given` it a value.
    """
    return {key: (was, now) for key, was, now in _differences(old, new, "", given)}


def _differences(old: Any, new: Any, at: str, given: set[str]) -> Iterator[tuple[str, Any, Any]]:
    if at == "trainer.callbacks":
        old, new = _active_callbacks(old), _active_callbacks(new)
    if at in FREE or old == new or repr(old) == repr(new):  # NaN differs from itself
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
                yield from _differences(old.get(name), new.get(name), key, given)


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
