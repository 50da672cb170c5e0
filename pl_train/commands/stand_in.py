"""The config that `check` rehearses: the user's own, with all that it would write turned into a scratch folder."""

import copy
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch.accelerators import CUDAAccelerator

from pl_train.building import as_list
from pl_train.config.checked import Config
from pl_train.distributed.ranks import find_layout
from pl_train.errors import ConfigError

OUTPUT_ARGUMENTS = ("dirpath", "save_dir", "log_dir", "output_dir", "out_dir", "dir")
GPU_PARTS = ("tf32", "pin_memory", "cuda_graph")
LOCAL_LOGGERS = ("lightning.pytorch.loggers.CSVLogger", "lightning.pytorch.loggers.TensorBoardLogger")


@dataclass
class StandIn:
    file: Path
    real: dict[str, Any]  # the values of the user's own config
    ranks: int  # as many as that asks for
    notes: list[str]


def write(config: Config, scratch: Path) -> StandIn:
    values, notes = copy.deepcopy(config.values), []
    trainer, real_run = values["trainer"], config.settings.run.dir
    ranks = _fit_to_this_machine(
        trainer, {key[1] for key in config.layers.flags if key[:1] == ("trainer",) and key[1:]}
    )
    for key in ("model", "data", "trainer"):
        values[key] = _redirect(values[key], key == "trainer", Path(real_run) if real_run else None, scratch)
    trainer = values["trainer"]
    if loggers := as_list(trainer["logger"]):
        trainer["logger"] = [_harmless_logger(each, scratch) for each in loggers]
    trainer |= {"default_root_dir": str(scratch), "fast_dev_run": False, "callbacks": as_list(trainer["callbacks"])}
    if values["wandb"] and values["wandb"]["mode"] != "disabled":
        values["wandb"]["mode"] = "offline"
    values["run"] |= {"dir": None, "debug": False, "quiet": True}
    values["prediction"] |= {"dir": None, "shard": None, "range": None}
    values["evaluation"]["test_after_fit"] = False
    values["checkpoint"]["keep_best"] = 0
    speed = values["speed"] or {}
    named = [part for part in GPU_PARTS if speed.get(part)]
    if named and trainer["accelerator"] != "cpu" and find_layout(trainer).is_cpu:
        speed |= dict.fromkeys(named, False)
        notes.append(f"There is no GPU here, so the rehearsal leaves out speed's {', '.join(named)}.")
    if values["ckpt_path"]:
        notes.append("The rehearsal starts from step 0, and leaves ckpt_path alone.")
    if values["seed_everything"] is False:
        notes.append("The rehearsal is seeded. With seed_everything false, what is drawn in setup differs on a resume.")
    if isinstance(values["seed_everything"], bool):
        values["seed_everything"] = 0
    file = scratch / "rehearsal.yaml"
    file.write_text(config.to_yaml(values | {"ckpt_path": None}), encoding="utf-8")
    return StandIn(file, config.values, ranks, notes)


def _fit_to_this_machine(trainer: dict[str, Any], flagged: set[str]) -> int:
    """One device of those that are here, unless a flag says otherwise. Returns the ranks that were asked for."""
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


def _redirect(value: Any, in_trainer: bool, real_run: Path | None, scratch: Path, name: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _redirect(item, in_trainer, real_run, scratch, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_redirect(item, in_trainer, real_run, scratch, name) for item in value]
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
    twin = _made(scratch / "output") / path.relative_to(run)
    _made(twin if path.is_dir() else twin.parent)
    if path.is_file():  # it may be read, not written
        shutil.copyfile(path, twin)
    return str(twin)


def _made(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _harmless_logger(spec: dict[str, Any], scratch: Path) -> dict[str, Any]:
    if spec["class_path"] in LOCAL_LOGGERS:
        return spec
    if spec["class_path"].endswith(".WandbLogger"):
        return {"class_path": spec["class_path"], "init_args": {"save_dir": str(scratch), "offline": True}}
    return {"class_path": "lightning.pytorch.loggers.logger.DummyLogger"}  # any other may talk to a server
