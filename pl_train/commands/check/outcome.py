"""What a dry run leaves in its directory, in a form to compare two runs by: its last checkpoint and its logs."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch

from pl_train.commands.check import fingerprints
from pl_train.features.resume.step_record import is_measurement
from pl_train.runtime.checkpoint_io import checksum, load
from pl_train.runtime.run_dir import RunDir

Logs = dict[str, list[tuple[Any, Any]]]  # each name's steps and values


def saved(run_dir: RunDir) -> dict[str, int]:
    """A checksum of each entry of the `state_dict`, and of each kind of optimizer state.

    The files are read, not the live objects, so that sharded and averaged weights count as the user gets them.
    """
    found: dict[str, list[Any]] = {}
    for path in (run_dir.last, run_dir.final):
        checkpoint = load(path, trusted=True, lazily=True) if path.exists() else {}  # this process has written it
        for name, value in checkpoint.get("state_dict", {}).items():
            found.setdefault(f"self.{name}", []).append(value)
        for optimizer in checkpoint.get("optimizer_states", []):
            states = [each for _, each in _by_key(optimizer.get("state", {})) if isinstance(each, Mapping)]
            for each in (*states, *optimizer.get("param_groups", [])):
                for name, value in each.items():
                    found.setdefault(f"the optimizer's {name}", []).append(value)
    return {name: _checksum(values) for name, values in found.items()}


def logs(run_dir: RunDir) -> Logs:
    found: Logs = {}
    for row in run_dir.read_metrics():
        for name, value in row.items():
            if name not in ("step", "epoch") and not is_measurement(name):
                found.setdefault(name, []).append((row.get("step"), value))
    return found


def _by_key(mapping: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
    return sorted(mapping.items(), key=lambda item: str(item[0]))  # loading may reorder them


def _checksum(value: Any) -> int:
    if isinstance(value, Mapping):
        value = _by_key(value)
    if isinstance(value, list | tuple):
        return zlib.crc32(repr([*map(_checksum, value)]).encode())
    if type(value) is torch.Tensor and value.is_sparse:
        return _checksum([value.coalesce().indices(), value.coalesce().values()])
    if type(value) is torch.Tensor and value.layout == torch.strided and not (value.is_quantized or value.is_meta):
        return checksum(value.flatten().clone() if value.numel() < 2 else value)  # whose strides may be anything
    return fingerprints.of(value)
