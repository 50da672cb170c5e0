"""Writes one safetensors file that loads strictly into the plain module."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from pl_train.errors import ConfigError
from pl_train.runtime.files import atomic_path


def check_target(out: Path) -> None:
    if out.is_dir():
        raise ConfigError(f"--out: {out} is a folder. Name a file, such as {out / 'model.safetensors'}.")
    if out.exists() and out.suffix.lower() != ".safetensors":
        raise ConfigError(f"--out: {out} exists and is not a .safetensors file, so it is left alone.")


def write_safetensors(state: Mapping[str, Any], out: Path) -> None:
    if others := [name for name, value in state.items() if not isinstance(value, Tensor)]:
        raise ConfigError(f"safetensors holds tensors only, and the model's state has {', '.join(others[:3])}.")
    tensors, seen = {}, set()
    for name, tensor in state.items():
        # safetensors refuses shared memory, so a tied weight is written under each of its names.
        memory = tensor.untyped_storage().data_ptr()
        tensors[name] = (tensor.clone() if memory in seen else tensor).contiguous()
        seen.add(memory)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(out) as partial:
            safetensors.torch.save_file(tensors, partial, metadata={"format": "pt"})
    except (OSError, safetensors.SafetensorError) as error:
        raise ConfigError(f"--out: cannot write {out}: {error}.") from None
    print(f"Wrote {len(tensors)} tensors to {out}.")
