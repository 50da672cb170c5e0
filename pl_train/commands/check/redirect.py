"""The config of a dry run: the user's own, with all that it would write redirected to a scratch folder."""

import copy
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch.accelerators import CUDAAccelerator

from pl_train.config.checked import Config
from pl_train.config.schema import SECTIONS
from pl_train.errors import ConfigError
from pl_train.runtime.layout import find_layout
from pl_train.runtime.yaml_files import as_list

OUTPUT_ARGUMENTS = ("dirpath", "save_dir", "log_dir", "output_dir", "out_dir", "dir")
LOCAL_LOGGERS = ("lightning.pytorch.loggers.CSVLogger", "lightning.pytorch.loggers.TensorBoardLogger")


@dataclass
class RedirectedConfig:
    """The file that a dry run uses, and how it differs from the user's config."""

    file: Path
    real: dict[str, Any]  # the values of the user's own config
    ranks: int  # as many as that asks for
    notes: list[str]


def redirect(config: Config, scratch: Path) -> RedirectedConfig:
    values = copy.deepcopy(config.values)
    trainer, real_run = values["trainer"], config.settings.run.dir
    ranks = _fit_to_this_machine(trainer, {key[1] for key in config.flags if key[:1] == ("trainer",) and key[1:]})
    for key in ("model", "data", "trainer"):
        values[key] = _redirect_paths(values[key], key == "trainer", Path(real_run) if real_run else None, scratch)
    trainer = values["trainer"]
    if loggers := as_list(trainer["logger"]):
        trainer["logger"] = [_harmless_logger(each, scratch) for each in loggers]
    trainer |= {"default_root_dir": str(scratch), "fast_dev_run": False, "callbacks": as_list(trainer["callbacks"])}
    notes: list[str] = []
    lacks_gpu = trainer["accelerator"] != "cpu" and find_layout(trainer).is_cpu
    for key in SECTIONS:
        if section := getattr(config.settings, key):
            values[key] |= section.redirect(lacks_gpu, notes)
    if values["ckpt_path"]:
        notes.append("The dry run starts from step 0, and leaves ckpt_path alone.")
    if values["seed_everything"] is False:
        notes.append("The dry run is seeded. With seed_everything false, what is drawn in setup differs on a resume.")
    if isinstance(values["seed_everything"], bool):
        values["seed_everything"] = 0
    file = scratch / "dry_run.yaml"
    file.write_text(config.to_yaml(values | {"ckpt_path": None}), encoding="utf-8")
    return RedirectedConfig(file, config.values, ranks, notes)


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


def _redirect_paths(value: Any, in_trainer: bool, real_run: Path | None, scratch: Path, name: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _redirect_paths(item, in_trainer, real_run, scratch, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_redirect_paths(item, in_trainer, real_run, scratch, name) for item in value]
    if not isinstance(value, str) or name == "class_path":
        return value
    if in_trainer and name in OUTPUT_ARGUMENTS:
        return str(_made(scratch / "output"))
    try:
        path, run = Path(value).expanduser().resolve(), real_run and real_run.expanduser().resolve()
    except (OSError, ValueError, RuntimeError):  # text that is no path
        return value
    # `run.dir: .` would make every word a path in the run.
    if not run or not path.is_relative_to(run) or Path.cwd().is_relative_to(run):
        return value
    redirected = _made(scratch / "output") / path.relative_to(run)
    _made(redirected if path.is_dir() else redirected.parent)
    if path.is_file():  # it may be read, not written
        shutil.copyfile(path, redirected)
    return str(redirected)


def _made(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _harmless_logger(spec: dict[str, Any], scratch: Path) -> dict[str, Any]:
    if spec["class_path"] in LOCAL_LOGGERS:
        return spec
    if spec["class_path"].endswith(".WandbLogger"):
        return {"class_path": spec["class_path"], "init_args": {"save_dir": str(scratch), "offline": True}}
    return {"class_path": "lightning.pytorch.loggers.logger.DummyLogger"}  # any other may talk to a server
