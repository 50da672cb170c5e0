"""Refuses numbers and paths that have the right type, but would fail deep inside Lightning or the file system."""

import math
import sys
from typing import Any

from pl_train.config import schema
from pl_train.errors import ConfigError
from pl_train.runtime.files import local_path
from pl_train.runtime.remote import urls

HIGHEST = {f"limit_{stage}_batches": sys.maxsize for stage in ("train", "val", "test", "predict")}
HIGHEST |= {"accumulate_grad_batches": sys.maxsize, "devices": 1024}
LARGEST_FLOAT32 = 3.4e38
TAKE_URLS = ("ckpt_path", "run.dir", "weights.path")


def check_trainer(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if isinstance(value, float) and math.isnan(value):
            raise ConfigError(f"trainer.{name} must be a number, and is NaN.")
        if isinstance(value, int | float) and value > HIGHEST.get(name, math.inf):
            raise ConfigError(f"trainer.{name} can be {HIGHEST[name]:,} at most, and is {value!s:.60}.")
        is_interval = name in ("check_val_every_n_epoch", "val_check_interval") and arguments["limit_val_batches"] != 0
        if is_interval and type(value) is int and value == 0:
            raise ConfigError(f"trainer.{name} cannot be 0. For no validation, set trainer.limit_val_batches to 0.")
    if isinstance(count := arguments["accumulate_grad_batches"], int) and count < 1:
        raise ConfigError(f"trainer.accumulate_grad_batches must be at least 1, and is {count}.")
    if isinstance(root := arguments["default_root_dir"], str) and root and "://" not in root:
        local_path(root, "trainer.default_root_dir")


def check_optimizer(spec: Any) -> None:
    arguments = spec.get("init_args", spec) if isinstance(spec, dict) else {}
    for name in ("lr", "weight_decay"):
        if isinstance(value := arguments.get(name), float) and not abs(value) < LARGEST_FLOAT32:
            raise ConfigError(f"optimizer.{name} must be a finite number in 32 bits, and is {value}.")


def check_paths(settings: Any) -> None:
    for key in ("ckpt_path", *schema.section_keys("paths")):
        value = settings
        for name in key.split("."):
            value = getattr(value, name, None)
        for each in value if isinstance(value, list) else [value]:
            if each or (each == "" and key in ("run.dir", "weights.path")):
                (urls.checked if key in TAKE_URLS else local_path)(each, key)
