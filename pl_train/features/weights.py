"""`weights`: Start from these weights, with a new optimizer."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelPruning
from torch import Tensor, nn

from pl_train.compat.callbacks import AVERAGERS
from pl_train.compat.quantized import Quantized
from pl_train.errors import ConfigError, abbreviate
from pl_train.feature import SHAPES_MODEL, Config, Feature, Section, Start
from pl_train.runtime import checkpoint_io
from pl_train.runtime.averaging import average
from pl_train.runtime.copies import copies_of
from pl_train.runtime.remote.local_copy import fetched
from pl_train.runtime.remote.places import locate
from pl_train.runtime.remote.urls import shown
from pl_train.runtime.run_dir import RunDir
from pl_train.runtime.tensors import source_checksum, tensors_of
from pl_train.runtime.walk import roots_of
from pl_train.runtime.yaml_files import as_list

# Other features renew the copies that these take in `setup`.
RENEWED = (ModelPruning, *AVERAGERS)


@dataclass
class Settings(Section):
    """Start from these weights, with a new optimizer. A checkpoint to resume from takes precedence.

    Args:
        path: A run directory (its best checkpoint, else its last), a checkpoint, a state dict or a safetensors file.
            It may be a URL. The weights of a list of these are averaged.
        strict: Refuse missing, unexpected and wrongly shaped keys. False loads what fits and lists the rest.
        strip_prefix: A prefix to remove from the file's keys.
        add_prefix: A prefix to add to the file's keys, after `strip_prefix` is removed.
    """

    path: str | list[str]
    strict: bool = True
    strip_prefix: str = ""
    add_prefix: str = ""

    is_optional, shorthand, free_on_resume, paths = True, "path", ("*",), ("path",)

    def check_start(self, config: Config, command: str, start: Start) -> None:
        checkpoint = checkpoint_io.peek(start.ckpt_path, config.settings.trusted) if start.ckpt_path else {}
        origin = (checkpoint_io.own_setting(checkpoint, "weights") or {}).get("path")
        # A checkpoint without the frozen weights needs the file that the run started from, which may have moved.
        is_base = bool(checkpoint_io.left_out(checkpoint) and (origin or command == "fit" or start.is_named))
        is_new = config.secrets.mask(self.path) != origin and not is_base
        is_flag = any(key[0] == "weights" for key in config.flags)
        if command != "fit":
            if start.is_named and is_new and is_flag:
                raise ConfigError("Both ckpt_path and weights.path say which weights to use. Give only one.")
            is_chosen = (is_new and is_flag) or (
                config.asks_for("weights") and config.secrets.mask(self.path) == origin
            )
            if not (start.is_named or start.keeps_weights) and (is_chosen or not checkpoint):
                start.ckpt_path, start.source = None, self.describe()
        elif is_base or not checkpoint:
            if not start.is_finished:
                self.files()  # refuses a missing one
        elif start.is_named:
            start.messages.append("`weights` are not loaded, as ckpt_path is given.")
        elif is_new:
            problem = f"{start.run_dir.name} has trained weights of its own, so {self.path} is not loaded."
            if is_flag:
                raise ConfigError(f"weights.path: {problem} To start from it, set another run.dir.")
            start.messages.append(problem)

    def __post_init__(self) -> None:
        if self.path == []:
            raise ConfigError("weights.path is an empty list.")

    def files(self) -> list[Path]:
        return list(map(_file, as_list(self.path)))

    def describe(self) -> str:
        names = list(map(shown, self.files()))
        return f"the average of {', '.join(names)}" if names[1:] else names[0]


def _file(given: str) -> Path:
    path = locate(given, "weights.path")
    found = RunDir(path).trained_weights() if path.is_dir() else path
    if found is None:
        raise ConfigError(f"weights.path: {shown(path)} is a folder, but not a run with a checkpoint.")
    if not found.exists():
        raise ConfigError(f"weights.path: there is no file or run directory {shown(path)}.")
    return fetched(found)


def _read_average(paths: list[Path], trusted: bool, without_ema: bool) -> tuple[dict[str, Tensor], dict[str, Any]]:
    read = [read_weights(path, trusted) for path in paths]
    for state, checkpoint in read if without_ema else ():
        state.update(checkpoint_io.unaveraged(checkpoint))
    if any(checkpoint_io.left_out(checkpoint) != checkpoint_io.left_out(read[0][1]) for _, checkpoint in read):
        raise ConfigError("weights.path: the checkpoints cannot be averaged, as their frozen weights differ.")
    return average([(shown(path), state) for path, (state, _) in zip(paths, read, strict=True)]), read[0][1]


def read_weights(path: Path, trusted: bool) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the state dict in `path`, and the checkpoint around it, if there is one."""
    if path.suffix.lower() == ".safetensors":
        try:
            return safetensors.torch.load_file(path), {}
        except (safetensors.SafetensorError, OSError) as error:
            raise ConfigError(f"{path} is damaged, or is not a safetensors file: {error}.") from None
    contents = checkpoint_io.load(path, trusted, lazily=True)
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
    before = {
        "TrainableOnly": "its checksums are of the loaded weights",
        "Pruning": "the lottery ticket resets to the loaded weights",
    }

    def is_enabled(self) -> bool:
        start = self.context.start
        return bool(
            self.settings and not start.keeps_weights and (not start.ckpt_path or self.context.saved.get("left_out"))
        )

    def on_model_ready(self, trainer: Trainer) -> None:
        module, settings, path = trainer.lightning_module, self.settings, self.settings.describe()
        config = self.context.config
        is_evaluated = self.context.command != "fit" and not self.context.start.ckpt_path  # and no base of others
        found, checkpoint = _read_average(
            settings.files(), config.settings.trusted, is_evaluated and config.turns_off("ema")
        )
        names = {name: settings.add_prefix + str(name).removeprefix(settings.strip_prefix) for name in found}
        if twice := [name for name, count in Counter(names.values()).items() if count > 1]:
            raise ConfigError(f"weights.strip_prefix gives two keys of {path} the same name: {abbreviate(twice)}.")
        offered = {names[name]: each for name, each in found.items()}
        wanted = module.state_dict(keep_vars=True)
        fitting = {name: each for name, each in offered.items() if name in wanted and _fits(each, wanted[name])}
        # A file may name one of two tied weights only, and a trainable-only checkpoint lacks the frozen base.
        filled = {id(wanted[name]) for name in fitting}
        base = checkpoint_io.left_out(checkpoint)
        absent = [name for name, each in wanted.items() if name not in offered and id(each) not in filled]
        problems = {
            "missing": [name for name in absent if name not in base or base[name] != source_checksum(wanted[name])],
            "unexpected": [name for name in offered if name not in wanted],
            "tied in the model, but different in the file": _untied(fitting, wanted),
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
        _warn_of_copies(trainer, fitting, wanted)
        module.load_state_dict(fitting, strict=False)
        self.lines["weights"] = "\n".join([f"{len(fitting)} tensors from {path}", *lines, *_altered(fitting, module)])


def _warn_of_copies(trainer: Trainer, offered: dict[str, Any], wanted: dict[str, Any]) -> None:
    roots = {name: each for name, each in roots_of(trainer).items() if not isinstance(each, RENEWED)}
    copies = copies_of(trainer.lightning_module, offered, roots)
    if stale := [place for place, name in copies if not _same(offered[name], wanted[name])]:
        print(
            f"Warning: `weights` load after `setup`, so a copy that was made before keeps the old ones: "
            f"{abbreviate(stale)}. Make it in `on_fit_start`."
        )


def _untied(offered: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    first: dict[int, str] = {}
    pairs = [(first.setdefault(id(wanted[name]), name), name) for name in offered if isinstance(wanted[name], Tensor)]
    return [f"{one} and {other}" for one, other in pairs if one != other and not _same(offered[one], offered[other])]


def _altered(offered: dict[str, Any], module: nn.Module) -> list[str]:
    """Name the tensors that the module does not hold as they were offered, and those that are not finite."""
    live, found = tensors_of(module), defaultdict(list)
    for name, tensor in offered.items():
        if type(tensor) not in (Tensor, nn.Parameter) or name not in live or type(live[name].data) is not Tensor:
            continue
        if isinstance(module.get_submodule(name.rpartition(".")[0]), Quantized):
            continue
        if not _same(tensor, live[name]):
            is_cast = tensor.dtype != live[name].dtype
            found[f"rounded from {tensor.dtype} to {live[name].dtype}" if is_cast else "changed while loading"].append(
                name
            )
        elif tensor.isnan().any():
            found["with NaN"].append(name)
    return [f"{kind.replace('torch.', '')} ({len(names)}): {abbreviate(names)}" for kind, names in found.items()]


def _same(first: Tensor, second: Tensor) -> bool:
    second = second.detach().cpu()
    return first.shape == second.shape and bool(((first == second) | (first.isnan() & second.isnan())).all())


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
