"""Checkpoint files: written atomically, and read without running code."""

import dataclasses
import datetime
import enum
import errno
import os
import pickle
import re
import sys
import zipfile
import zlib
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PosixPath, PurePosixPath
from typing import IO, Any

import numpy as np
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from omegaconf import Container, OmegaConf

from pl_train.compat import loop_state, old_package
from pl_train.errors import ConfigError, TrainingError
from pl_train.runtime.files import atomic_path, remove, require_unmoved
from pl_train.runtime.remote.local_copy import fetched
from pl_train.runtime.remote.urls import shown
from pl_train.runtime.run_dir import refuse_newer
from pl_train.runtime.secrets import Secrets

KEY = "pl_train"  # everything that we add to a Lightning checkpoint is under it, as plain data
HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
# Types that hold data and nothing else, which modules and callbacks put in their own state.
DATA_TYPES: list[Any] = [
    *(np.ndarray, np.dtype, np.empty(0).__reduce__()[0], np.float64().__reduce__()[0]),
    *(getattr(np.dtypes, name) for name in np.dtypes.__all__ if name != "ObjectDType"),
    *(Path, PosixPath, PurePosixPath, Namespace, datetime.timedelta, datetime.datetime, datetime.date),
    *(range, slice, frozenset),
]
NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
PICKLED_NAME = re.compile(rb"c[\w.]+\n[\w.]+\n")  # matches each GLOBAL instruction, and perhaps some data
_DROPPED = object()


class DamagedError(ConfigError):
    """The file is truncated or corrupt."""


def entries(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """What the features have saved in `checkpoint`."""
    return checkpoint.get(KEY, {})


def step_of(checkpoint: dict[str, Any]) -> int:
    """The step that `checkpoint` is the state before."""
    position, global_step = entries(checkpoint).get("position"), checkpoint.get("global_step", 0)
    step = loop_state.next_step_in(checkpoint, position)
    # A ModelCheckpoint saves after the update, but before Lightning has counted the step.
    return global_step if position is None and global_step == step + 1 else step


def counted_step(checkpoint: dict[str, Any]) -> int | None:
    """`step_of`, or None if Lightning makes the counters up as it loads them, as for a checkpoint from before 1.6."""
    return step_of(checkpoint) if "loops" in checkpoint else None


def own_setting(checkpoint: Mapping[str, Any], key: str) -> Any:
    """The value that one of our keys had in the run that wrote `checkpoint`."""
    config = entries(checkpoint).get("config", {})
    return config[KEY][key] if key in (config.get(KEY) or {}) else config.get(key)


def left_out(checkpoint: Mapping[str, Any]) -> dict[str, int]:
    """The checksums, by name, of the frozen weights that the checkpoint's `state_dict` lacks."""
    return entries(checkpoint).get("left_out", {})


def unaveraged(checkpoint: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The trained weights, where `state_dict` holds their moving average."""
    return entries(checkpoint).get("trained", {})


def checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def peek(path: Path, trusted: bool) -> dict[str, Any]:
    """Open a Lightning checkpoint, and leave its tensors on disk."""
    checkpoint = load(path, trusted, lazily=True)
    if not isinstance(checkpoint, dict) or "pytorch-lightning_version" not in checkpoint:
        raise ConfigError(f"ckpt_path: {path} is not a Lightning checkpoint. For plain weights, use weights.path.")
    return checkpoint


def load(path: Path, trusted: bool, lazily: bool = False) -> Any:
    """Read `path`. `lazily` memory-maps its tensors."""
    if path.is_dir():
        path = path / "meta.pt"  # all but the tensors of a sharded checkpoint
    if not fetched(path).is_file():
        raise ConfigError(f"There is no checkpoint at {shown(path)}.")
    is_zip = zipfile.is_zipfile(path)
    try:
        enums, foreign = _foreign_types(path) if is_zip and not trusted else ([], [])
        if foreign:
            raise pickle.UnpicklingError(f"it holds {', '.join(foreign[:3])}")
        allowed = [kind for kind in (*DATA_TYPES, *enums) if kind not in torch.serialization.get_safe_globals()]
        with torch.serialization.safe_globals(allowed):
            contents = torch.load(path, map_location="cpu", weights_only=not trusted, mmap=lazily and is_zip)
    except PermissionError as error:
        raise ConfigError(f"{path}: {error.strerror}.") from None
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and (is_zip or "GLOBAL" in str(error)):
            reason = str(error) if str(error).startswith("it holds") else "it holds more than tensors and plain data"
            raise ConfigError(
                f"{path} could run code if it were loaded: {reason}.\n"
                "If you trust whoever made it, add `--weights_only false`."
            ) from None
        if trusted and isinstance(error, ImportError | AttributeError):
            raise ConfigError(f"{path} needs code that is not here: {error}.") from None
        raise DamagedError(f"{path} is damaged, or is not a checkpoint.") from error
    if isinstance(contents, dict) and KEY in contents:
        refuse_newer(contents[KEY].get("format", 1), path)
    return contents


def verify(path: Path) -> None:
    """Check each tensor's checksum, which `torch.load` does not."""
    fetched(path)
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():
                    raise zipfile.BadZipFile
    except PermissionError as error:
        raise ConfigError(f"{path}: {error.strerror}.") from None
    except Exception as error:
        raise DamagedError(f"{path} is damaged.") from error


def _foreign_types(path: Path) -> tuple[list[Any], list[str]]:
    """Return the types in the file that are not plain data: enums that are already imported, and the others' names."""
    known = {f"{kind.__module__}.{kind.__qualname__}" for kind in DATA_TYPES}
    enums, foreign = [], []
    for name in sorted(set(torch.serialization.get_unsafe_globals_in_checkpoint(path)) - known):
        module, _, attribute = name.rpartition(".")
        kind = vars(sys.modules[module]).get(attribute) if module in sys.modules else None
        if isinstance(kind, enum.EnumType) and len(kind):
            enums.append(kind)
        else:
            foreign.append(name)
    return enums, foreign


def plain(value: Any) -> Any:
    """Convert `value` to types that stock `weights_only` accepts. Other objects, such as modules, are dropped."""
    if isinstance(value, Container):
        return OmegaConf.to_container(value, resolve=False)
    if isinstance(value, enum.Enum):
        return value.name  # as a YAML file names it
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Namespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
        names = vars(value) if isinstance(value, Namespace) else [field.name for field in dataclasses.fields(value)]
        return plain({name: getattr(value, name) for name in names})
    if isinstance(value, Mapping):
        return {plain(name): kept for name, item in value.items() if (kept := plain(item)) is not _DROPPED}
    if isinstance(value, list | tuple | set | frozenset):
        items = [plain(item) for item in value]
        if any(item is _DROPPED for item in items):
            return _DROPPED
        return tuple(items) if isinstance(value, tuple) else items
    is_safe = type(value) in (str, int, float, bool, bytes, type(None), torch.Tensor, torch.dtype, torch.device)
    return value if is_safe else _DROPPED


class SafeCheckpointIO(TorchCheckpointIO):
    """Saves atomically and without secrets, and loads without running code unless `trusted`."""

    def __init__(self, secrets: Secrets, trusted: bool) -> None:
        super().__init__()
        self.secrets, self.trusted = secrets, trusted
        self._warned = trusted
        self._plain_names: set[bytes] = set()  # of the classes and functions in files that were found to be plain data
        self._diverted: dict[Path, Callable[[dict[str, Any]], None]] = {}

    @contextmanager
    def diverted(self, path: Path, take: Callable[[dict[str, Any]], None]) -> Iterator[None]:
        """In the block, a checkpoint for `path` goes to `take` instead."""
        self._diverted[path] = take
        try:
            yield
        finally:
            del self._diverted[path]

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        checkpoint = {name: value for name, value in checkpoint.items() if not name.endswith("hparams_type")}
        for name in HYPERPARAMETERS:
            if name in checkpoint:
                checkpoint[name] = old_package.loadable(self.secrets.mask_parts(plain(checkpoint[name])))
        if "://" in str(path):
            super().save_checkpoint(checkpoint, path, storage_options)
        elif take := self._diverted.get(Path(path)):
            take(checkpoint)
        else:
            self.write(Path(path), partial(torch.save, checkpoint))

    def write(
        self, path: Path, dump: Callable[[IO[bytes]], Any], pickled: bytes = b"", is_lasting: bool = True
    ) -> None:
        """Have `dump` write the file. Its `pickled` part, if that is at hand, saves reading it again."""
        try:
            if not path.parent.exists():
                require_unmoved(path)
                path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_path(path, is_lasting) as temporary, temporary.open("wb") as file:
                dump(file)
        except (OSError, RuntimeError) as error:
            # torch reports a failed write as a RuntimeError of its own, with the OSError as its context.
            cause = error if isinstance(error, OSError) else error.__context__
            if not isinstance(cause, OSError):
                raise
            raise cannot_write(path, cause) from None
        names = set(PICKLED_NAME.findall(pickled))
        if self._warned or (pickled and names <= self._plain_names):
            return
        self._plain_names |= names
        if foreign := _foreign_types(path)[1]:
            self._warned = True
            print(f"The checkpoint holds {', '.join(foreign[:3])}, so loading it will take `--weights_only false`.")

    def remove_checkpoint(self, path: Any) -> None:
        super().remove_checkpoint(path) if "://" in str(path) else remove(Path(path))

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        if "://" in str(path):
            return super().load_checkpoint(path, weights_only=not self.trusted)
        return load(Path(path), self.trusted or weights_only is False)


def cannot_write(path: Path | str, error: OSError) -> TrainingError:
    advice = "Free some space" if error.errno in NO_SPACE else "Fix the error"
    return TrainingError(f"Cannot write {path}: {error.strerror}. Earlier checkpoints are intact. {advice} and rerun.")
