"""Redirects all that a config would write to a scratch folder, for a dry run or a replay."""

import os
import re
import shutil
import sys
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger
from lightning.pytorch.loggers.logger import DummyLogger

from pl_train.config.checked import Config
from pl_train.config.schema import SECTIONS, own
from pl_train.runtime.layout import find_layout
from pl_train.runtime.yaml_files import as_list

OUTPUT_ARGUMENTS = ("dirpath", "save_dir", "log_dir", "output_dir", "out_dir", "dir")
NAMES_A_PLACE = re.compile(r"dir|path|folder|root|file|out|save|log|dest", re.IGNORECASE)
NAMES_AN_OUTPUT = re.compile(r"(.*_)?(out|output|save|log|export|result)s?_?(dir|path|folder|file)", re.IGNORECASE)
LOCAL_LOGGERS = ("lightning.pytorch.loggers.CSVLogger", "lightning.pytorch.loggers.TensorBoardLogger")


def confine_to(scratch: Path) -> None:
    """Keep this process from writing elsewhere."""
    sys.dont_write_bytecode = True
    os.environ.update(PYTHONDONTWRITEBYTECODE="1", WANDB_MODE="offline", WANDB_SILENT="true")
    os.environ.update({f"WANDB_{name}": str(scratch) for name in ("DIR", "CACHE_DIR", "DATA_DIR")})
    os.environ.pop("SLURM_JOB_ID", None)  # so that it is never requeued


def redirect_values(config: Config, values: dict[str, Any], scratch: Path) -> list[str]:
    """Edit `values`, a copy of the config's. Return notes on what that leaves out."""
    real_run = config.settings.run.dir
    for key in dict.fromkeys(("model", "data", "trainer", *config.project_keys)):
        if key in values:
            values[key] = _redirect_paths(values[key], key, Path(real_run) if real_run else None, scratch)
    trainer = values["trainer"]
    if (loggers := as_list(trainer["logger"])) and not config.settings.cli:  # whose hooks may expect the real ones
        trainer["logger"] = [_harmless_logger(each, scratch) for each in loggers]
    trainer |= {"default_root_dir": str(scratch), "fast_dev_run": False}
    notes: list[str] = []
    lacks_gpu = trainer["accelerator"] != "cpu" and find_layout(trainer).is_cpu
    for key in SECTIONS:
        if section := getattr(config.settings, key):
            own(values, key).update(section.redirect(lacks_gpu, notes))
    return notes


def redirect_objects(arguments: dict[str, Any], scratch: Path) -> None:
    """Redirect the Trainer's loggers and callbacks, which a project's CLI may have made or changed in code."""
    arguments |= {"default_root_dir": str(scratch), "fast_dev_run": False}
    if loggers := as_list(arguments["logger"]):
        arguments["logger"] = [_harmless_object(each, scratch) for each in loggers]
    for each in (*as_list(arguments["callbacks"]), arguments["profiler"]):
        for name in OUTPUT_ARGUMENTS:
            if (path := getattr(each, "__dict__", {}).get(name)) and not Path(str(path)).is_relative_to(scratch):
                setattr(each, name, (Path if isinstance(path, Path) else str)(_made(scratch / "output")))


def _harmless_object(logger: Logger, scratch: Path) -> Logger:
    if isinstance(logger, WandbLogger):
        return WandbLogger(save_dir=scratch, offline=True)
    kind = next((kind for kind in (CSVLogger, TensorBoardLogger) if isinstance(logger, kind)), None)
    return kind(_made(scratch / "output")) if kind else DummyLogger()


def _redirect_paths(value: Any, top: str, real_run: Path | None, scratch: Path, name: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _redirect_paths(item, top, real_run, scratch, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_redirect_paths(item, top, real_run, scratch, name) for item in value]
    if not isinstance(value, str) or name == "class_path":
        return value
    if top == "trainer" and name in OUTPUT_ARGUMENTS:
        return str(_made(scratch / "output"))
    if "/" not in value and not NAMES_A_PLACE.search(str(name or top)):
        return value  # such as `dataset: mnist` in a run that is called mnist
    try:
        path, run = Path(value).expanduser().resolve(), real_run and real_run.expanduser().resolve()
    except (OSError, ValueError, RuntimeError):  # text that is no path
        return value
    # `run.dir: .` would make every word a path in the run.
    if run and path.is_relative_to(run) and not Path.cwd().is_relative_to(run):
        redirected = _made(scratch / "output") / path.relative_to(run)
    elif top != "data" and value and NAMES_AN_OUTPUT.fullmatch(str(name or top)):  # that of data is a cache
        redirected = scratch / "elsewhere" / path.relative_to(path.anchor)
    else:
        return value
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
