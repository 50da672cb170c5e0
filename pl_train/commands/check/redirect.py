"""The config of a dry run: the user's own on one device, redirected to a scratch folder."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch.accelerators import CUDAAccelerator

from pl_train.config.checked import Config
from pl_train.config.layers import OURS
from pl_train.config.redirect import redirect_values
from pl_train.config.schema import holder
from pl_train.errors import ConfigError
from pl_train.runtime.layout import find_layout


@dataclass
class RedirectedConfig:
    """The file that a dry run uses, and how it differs from the user's config."""

    file: Path
    real: dict[str, Any]  # the values of the user's own config, with all of our keys at the top
    ranks: int  # as many as that asks for
    notes: list[str]


def redirect(config: Config, scratch: Path) -> RedirectedConfig:
    if config.saved_source:
        raise ConfigError("check tries your code as it is now, so it takes no --run.use_saved_source.")
    values = copy.deepcopy(config.values)
    flagged = {key[1] for key in config.flags if key[:1] == ("trainer",) and key[1:]}
    ranks = _fit_to_this_machine(values["trainer"], flagged)
    notes = redirect_values(config, values, scratch)
    if config.settings.ckpt_path:
        notes.append("The dry run starts from step 0, and leaves ckpt_path alone.")
    if config.settings.cli:
        notes.append(f"What {config.settings.cli} writes by itself, outside the Trainer's folders, is not redirected.")
    if values["seed_everything"] is False:
        notes.append("The dry run is seeded. With seed_everything false, what is drawn in setup differs on a resume.")
    if isinstance(values["seed_everything"], bool):
        values["seed_everything"] = 0
    holder(values, "ckpt_path")["ckpt_path"] = None
    file = scratch / "dry_run.yaml"
    file.write_text(config.to_yaml(values), encoding="utf-8")
    real = config.values | config.values.get(OURS, {})
    return RedirectedConfig(file, real, ranks, [*config.notes, *notes])


def _fit_to_this_machine(trainer: dict[str, Any], flagged: set[str]) -> int:
    """Use one local device, unless a flag says otherwise. Return the number of ranks that were asked for."""
    devices, nodes = trainer["devices"], trainer["num_nodes"]
    if str(devices) in ("auto", "-1"):
        count = 1 if trainer["accelerator"] == "cpu" else max(1, CUDAAccelerator.auto_device_count())
    elif isinstance(devices, str) and "," in devices:
        count = len([each for each in devices.split(",") if each.strip()])
    else:
        count = len(devices) if isinstance(devices, list) else int(devices) if str(devices).isdigit() else 0
    trainer["num_nodes"] = 1
    if "accelerator" not in flagged and trainer["accelerator"] in ("gpu", "cuda", "mps", "tpu"):
        try:
            find_layout(trainer | {"devices": 1})
        except ConfigError:
            trainer["accelerator"] = "auto"
    if "devices" not in flagged and count:
        try:  # the first of the devices that are named, since the others may be someone else's
            layout = find_layout(trainer)
            trainer["devices"] = layout.devices[:1] if isinstance(layout.devices, list) else 1
        except ConfigError:
            trainer["devices"] = 1
        trainer["strategy"] = trainer["strategy"] if "strategy" in flagged or not _is_parallel(trainer) else "auto"
    if not find_layout(trainer).is_cpu and trainer["deterministic"] is None:
        trainer["deterministic"] = "warn"  # or no two runs could be compared
    return count * nodes


def _is_parallel(trainer: dict[str, Any]) -> bool:
    strategy = trainer["strategy"]
    return any(word in str(strategy).lower() for word in ("ddp", "fsdp"))
