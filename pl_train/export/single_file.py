"""Writes one safetensors file that loads strictly into the plain module."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from pl_train.errors import ConfigError
from pl_train.runtime.files import atomic_path
from pl_train.runtime.remote.storage import Folder
from pl_train.runtime.remote.urls import checked


def checked_target(given: str | Path) -> Path | str:
    """Return the path to write, or as a string the URL."""
    if isinstance(out := checked(given, "--out"), str):
        if str(given).endswith("/"):
            raise ConfigError(f"--out: {given} is a folder. Name a file, such as {out}/model.safetensors.")
        if not out.lower().endswith(".safetensors") and (Folder(out).version() or Folder(out).names()):
            raise ConfigError(f"--out: {out} exists and is not a .safetensors file, so it is left alone.")
        return out
    if out.is_dir():
        raise ConfigError(f"--out: {out} is a folder. Name a file, such as {out / 'model.safetensors'}.")
    if out.exists() and out.suffix.lower() != ".safetensors":
        raise ConfigError(f"--out: {out} exists and is not a .safetensors file, so it is left alone.")
    return out


@contextmanager
def _written(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(path) as partial:
        yield partial


@contextmanager
def _uploaded(url: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="pl-train-") as folder:
        yield (path := Path(folder, "weights.safetensors"))
        with path.open("rb") as file:
            Folder(url).upload("", file)


def write_safetensors(state: Mapping[str, Any], out: Path | str) -> None:
    if others := [name for name, value in state.items() if not isinstance(value, Tensor)]:
        raise ConfigError(f"safetensors holds tensors only, and the model's state has {', '.join(others[:3])}.")
    tensors, seen = {}, set()
    for name, tensor in state.items():
        # safetensors refuses shared memory, so a tied weight is written under each of its names.
        memory = tensor.untyped_storage().data_ptr()
        tensors[name] = (tensor.clone() if memory in seen else tensor).contiguous()
        seen.add(memory)
    try:
        with _uploaded(out) if isinstance(out, str) else _written(out) as partial:
            partial.touch()
            mode = partial.stat().st_mode  # by the umask, which safetensors ignores
            safetensors.torch.save_file(tensors, partial, metadata={"format": "pt"})
            partial.chmod(mode)
    except (OSError, safetensors.SafetensorError) as error:
        raise ConfigError(f"--out: cannot write {out}: {error}.") from None
    print(f"Wrote {len(tensors)} tensors to {out}.")
