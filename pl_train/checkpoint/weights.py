"""Starts a model from weights: a run's, a checkpoint's, a state dict or a safetensors file."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from pl_train.checkpoint import storage
from pl_train.checkpoint.trainable import checksum
from pl_train.errors import ConfigError
from pl_train.internals.hooks import Hooks
from pl_train.rundir import RunDir


@dataclass
class WeightsSettings:
    """Start from these weights, with a new optimizer. A resume wins over them.

    Args:
        path: A run directory (its best checkpoint, else its last), a checkpoint, a state dict or a safetensors file.
        strict: Refuse missing, unexpected and wrongly shaped keys. False loads what fits and lists the rest.
        strip_prefix: Taken off the file's keys that begin with it.
        add_prefix: Put before the file's keys, after `strip_prefix` is taken off.
    """

    path: str
    strict: bool = True
    strip_prefix: str = ""
    add_prefix: str = ""

    def file(self) -> Path:
        path = Path(self.path).expanduser()
        found = RunDir(path).trained_weights() if path.is_dir() else path
        if found is None:
            raise ConfigError(f"weights.path: {path} is a folder, but not a run with a checkpoint.")
        if not found.exists():
            raise ConfigError(f"weights.path: there is no file or run directory {path}.")
        return found


def read_weights(path: Path, trusted: bool) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The state dict in `path`, and the checkpoint around it, if there is one."""
    if path.suffix.lower() == ".safetensors":
        try:
            return safetensors.torch.load_file(path), {}
        except (safetensors.SafetensorError, OSError) as error:
            raise ConfigError(f"{path} is damaged, or is not a safetensors file: {error}.") from None
    contents = storage.load(path, trusted)
    if isinstance(contents, nn.Module):
        return contents.state_dict(), {}
    if isinstance(contents, Mapping):
        for name in ("state_dict", "model_state_dict", "model"):
            if isinstance(contents.get(name), Mapping):
                return dict(contents[name]), dict(contents)
        if any(isinstance(value, Tensor) for value in contents.values()):
            return dict(contents), {}
    raise ConfigError(f"weights.path: {path} holds no state dict.")


class StartingWeights(Hooks):
    def __init__(self, settings: WeightsSettings, trusted: bool, facts: dict[str, str]) -> None:
        self.settings, self.trusted, self.facts = settings, trusted, facts

    def on_model_ready(self, trainer: Trainer) -> None:
        module, settings, path = trainer.lightning_module, self.settings, self.settings.file()
        found, checkpoint = read_weights(path, self.trusted)
        offered = {settings.add_prefix + name.removeprefix(settings.strip_prefix): each for name, each in found.items()}
        wanted = module.state_dict(keep_vars=True)
        fitting = {name: each for name, each in offered.items() if name in wanted and _fits(each, wanted[name])}
        # A file may name one of two tied weights only, and a trainable-only checkpoint lacks the frozen base.
        filled = {id(wanted[name]) for name in fitting}
        base = storage.ours(checkpoint).get("left_out", {})
        absent = [name for name, each in wanted.items() if name not in offered and id(each) not in filled]
        problems = {
            "missing": [name for name in absent if name not in base or base[name] != checksum(wanted[name])],
            "unexpected": [name for name in offered if name not in wanted],
            "wrong shape": [
                f"{name} ({list(each.shape)}, wanted {list(wanted[name].shape)})"
                for name, each in offered.items()
                if name in wanted and name not in fitting
            ],
        }
        lines = [f"{kind} ({len(names)}): {_some(names)}" for kind, names in problems.items() if names]
        if not fitting or (settings.strict and lines):
            advice = _prefix_advice(list(found), list(wanted), len(fitting))
            advice += ["Set weights.strict to false to load what fits."] if fitting else []
            verdict = "does not match the model" if fitting else "holds nothing that fits the model"
            raise ConfigError(
                "\n".join([f"weights.path: {path} {verdict}.", *(f"  {line}" for line in lines), *advice])
            )
        module.load_state_dict(fitting, strict=False)
        self.facts["weights"] = "\n".join([f"{len(fitting)} tensors from {path}", *lines])


def _fits(offered: Any, wanted: Any) -> bool:
    is_shaped = isinstance(offered, Tensor) and isinstance(wanted, Tensor) and not nn.parameter.is_lazy(wanted)
    return not is_shaped or offered.shape == wanted.shape


def _some(names: list[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _prefix_advice(offered: list[str], wanted: list[str], fitting: int) -> list[str]:
    """The prefixes to strip and to add under which most of the file's keys would be the model's."""

    def splits(name: str) -> list[tuple[str, str]]:
        cuts = [0, *(at + 1 for at, character in enumerate(name) if character == ".")]
        return [(name[:cut], name[cut:]) for cut in cuts[:4]]

    heads: dict[str, list[str]] = {}
    for name in wanted:
        for head, tail in splits(name):
            heads.setdefault(tail, []).append(head)
    votes = Counter(
        (strip, add) for name in offered for strip, tail in splits(name) for add in heads.get(tail, [])[:50]
    )
    best = max(votes, key=lambda pair: (votes[pair], -len("".join(pair))), default=None)
    if best is None or votes[best] <= fitting:
        return []
    keys = [
        f"weights.{key}: '{value}'" for key, value in zip(("strip_prefix", "add_prefix"), best, strict=True) if value
    ]
    return [f"With {' and '.join(keys) or 'no prefix'}, {votes[best]} of its {len(offered)} keys would match."]
