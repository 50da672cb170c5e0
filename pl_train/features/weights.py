"""`weights`: Start from these weights, with a new optimizer."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from pl_train.errors import ConfigError, abbreviate
from pl_train.feature import SHAPES_MODEL, Config, Feature, Section, Start
from pl_train.runtime import checkpoint_io
from pl_train.runtime.checkpoint_io import checksum
from pl_train.runtime.run_dir import RunDir


@dataclass
class Settings(Section):
    """Start from these weights, with a new optimizer. A checkpoint to resume from takes precedence.

    Args:
        path: A run directory (its best checkpoint, else its last), a checkpoint, a state dict or a safetensors file.
        strict: Refuse missing, unexpected and wrongly shaped keys. False loads what fits and lists the rest.
        strip_prefix: A prefix to remove from the file's keys.
        add_prefix: A prefix to add to the file's keys, after `strip_prefix` is removed.
    """

    path: str
    strict: bool = True
    strip_prefix: str = ""
    add_prefix: str = ""

    is_optional, shorthand, free_on_resume, paths = True, "path", ("*",), ("path",)

    def check_start(self, config: Config, command: str, start: Start) -> None:
        if command != "fit":
            start.source = start.source if start.ckpt_path else str(self.file())
        elif not start.is_finished:
            checkpoint = checkpoint_io.peek(start.ckpt_path, config.settings.trusted) if start.ckpt_path else {}
            if not checkpoint or checkpoint_io.left_out(checkpoint):
                self.file()  # refuses a missing one
            elif start.is_named:
                start.messages.append("`weights` are not loaded, as ckpt_path is given.")

    def file(self) -> Path:
        path = Path(self.path).expanduser()
        found = RunDir(path).trained_weights() if path.is_dir() else path
        if found is None:
            raise ConfigError(f"weights.path: {path} is a folder, but not a run with a checkpoint.")
        if not found.exists():
            raise ConfigError(f"weights.path: there is no file or run directory {path}.")
        return found


def read_weights(path: Path, trusted: bool) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the state dict in `path`, and the checkpoint around it, if there is one."""
    if path.suffix.lower() == ".safetensors":
        try:
            return safetensors.torch.load_file(path), {}
        except (safetensors.SafetensorError, OSError) as error:
            raise ConfigError(f"{path} is damaged, or is not a safetensors file: {error}.") from None
    contents = checkpoint_io.load(path, trusted)
    if isinstance(contents, nn.Module):
        return contents.state_dict(), {}
    if isinstance(contents, Mapping):
        for name in ("state_dict", "model_state_dict", "model"):
            if isinstance(contents.get(name), Mapping):
                return dict(contents[name]), dict(contents)
        if any(isinstance(value, Tensor) for value in contents.values()):
            return dict(contents), {}
    raise ConfigError(f"weights.path: {path} holds no state dict.")


class StartingWeights(Feature):
    """Loads `weights`, unless the command's checkpoint has all the weights itself."""

    commands = SHAPES_MODEL
    before = {"TrainableOnly": "its checksums are of the loaded weights"}

    def is_enabled(self) -> bool:
        return bool(self.settings and (not self.context.start.ckpt_path or self.context.saved.get("left_out")))

    def on_model_ready(self, trainer: Trainer) -> None:
        module, settings, path = trainer.lightning_module, self.settings, self.settings.file()
        found, checkpoint = read_weights(path, self.context.config.settings.trusted)
        offered = {settings.add_prefix + name.removeprefix(settings.strip_prefix): each for name, each in found.items()}
        wanted = module.state_dict(keep_vars=True)
        fitting = {name: each for name, each in offered.items() if name in wanted and _fits(each, wanted[name])}
        # A file may name one of two tied weights only, and a trainable-only checkpoint lacks the frozen base.
        filled = {id(wanted[name]) for name in fitting}
        base = checkpoint_io.left_out(checkpoint)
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
        lines = [f"{kind} ({len(names)}): {abbreviate(names)}" for kind, names in problems.items() if names]
        if not fitting or (settings.strict and lines):
            advice = _prefix_advice(list(found), list(wanted), len(fitting))
            advice += ["Set weights.strict to false to load what fits."] if fitting else []
            verdict = "does not match the model" if fitting else "holds nothing that fits the model"
            raise ConfigError("\n".join(["\n  ".join([f"weights.path: {path} {verdict}.", *lines]), *advice]))
        module.load_state_dict(fitting, strict=False)
        self.lines["weights"] = "\n".join([f"{len(fitting)} tensors from {path}", *lines])


def _fits(offered: Any, wanted: Any) -> bool:
    is_shaped = isinstance(offered, Tensor) and isinstance(wanted, Tensor) and not nn.parameter.is_lazy(wanted)
    return not is_shaped or offered.shape == wanted.shape


def _prefix_advice(offered: list[str], wanted: list[str], fitting: int) -> list[str]:
    """Suggest the prefixes to strip and to add under which most of the file's keys would match the model's."""

    def splits(name: str) -> list[tuple[str, str]]:
        cuts = [0, *(at + 1 for at, character in enumerate(name) if character == ".")]
        return [(name[:cut], name[cut:]) for cut in cuts[:4]]

    heads: dict[str, list[str]] = {}
    for name in wanted:
        for head, tail in splits(name):
            heads.setdefault(tail, []).append(head)
    votes = Counter((strip, add) for key in offered for strip, tail in splits(key) for add in heads.get(tail, [])[:50])
    best = max(votes, key=lambda pair: (votes[pair], -len("".join(pair))), default=None)
    if best is None or votes[best] <= fitting:
        return []
    keys = [f"weights.{verb}_prefix: '{prefix}'" for verb, prefix in zip(("strip", "add"), best, strict=True) if prefix]
    return [f"With {' and '.join(keys) or 'no prefix'}, {votes[best]} of its {len(offered)} keys would match."]
