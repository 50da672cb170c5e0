"""`--format hf` and `--format adapter`: the Hugging Face model that a module holds, as `from_pretrained` loads it."""

import copy
import json
import sys
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from torch import Tensor, nn

from pl_train.compat import adapters
from pl_train.compat.pretrained import quietly
from pl_train.compat.quantized import Dequantized, lazy_state_dicts, quantized_layers
from pl_train.errors import ConfigError, abbreviate, first_line, suggest
from pl_train.export.folder import written
from pl_train.hooks import Hooks
from pl_train.runtime.console import print_block
from pl_train.runtime.tensors import source_checksum
from pl_train.runtime.walk import is_part, walk
from pl_train.runtime.yaml_files import as_list

FORMATS = ("hf", "adapter")


class AsBuilt(Hooks):
    """Notes the weights before any are loaded. Those that then differ are the run's own, trainable or not."""

    def __init__(self, precision: Any) -> None:
        self._checksums: dict[str, int] = {}
        self._dtype = {"bf16-true": torch.bfloat16, "16-true": torch.float16, "64-true": torch.float32}.get(precision)

    def _checksum(self, weight: Tensor) -> int:
        is_cast = self._dtype and weight.is_floating_point() and not isinstance(weight, Dequantized)
        return source_checksum(weight.to(self._dtype) if is_cast else weight)  # since a cast is no training

    def note(self, module: nn.Module) -> None:
        if not self._checksums and _pretrained_models(module):
            self._checksums = {name: self._checksum(each) for name, each in _weights(module).items()}

    def join(self, arguments: dict[str, Any]) -> None:
        arguments["callbacks"] = [*as_list(arguments["callbacks"]), self]

    def on_model_ready(self, trainer: Trainer) -> None:
        self.note(trainer.lightning_module)

    def trained(self, module: nn.Module) -> list[str]:
        def is_changed(name: str, weight: Tensor) -> bool:
            return name in self._checksums and self._checksum(weight) != self._checksums[name]

        return [name for name, each in _weights(module).items() if each.requires_grad or is_changed(name, each)]


def _weights(module: nn.Module) -> dict[str, Tensor]:
    state = module.state_dict(keep_vars=True).items()
    return {name: each for name, each in state if isinstance(each, Tensor) and not nn.parameter.is_lazy(each)}


def write_folder(
    module: LightningModule,
    data: LightningDataModule | None,
    trained: list[str],
    out: Path | str,
    format: str,
    name: str | None,
    is_users: bool,
) -> None:
    """`trained` names weights of `module`. One that `is_users` is left as it is."""
    name, model = _choose(module, format, name)
    state, own = _weights(module), _weights(model)
    prefix, lines = f"{name}." * bool(name), {}

    def not_among(keys: Collection[str]) -> list[str]:
        names, tied = {f"{prefix}{key}" for key in keys}, {id(own[key]) for key in keys if key in own}
        return [key for key in trained if key not in names and id(state[key]) not in tied]

    with written(out) as folder, quietly(hides_warnings=True):
        if format == "adapter":
            with lazy_state_dicts():
                outside = not_among(adapters.save(model, folder))
            lines["wrote"] = f"{out}: the adapter of {name or type(module).__name__}, for PeftModel.from_pretrained"
        else:
            outside = not_among(own.keys() - adapters.inactive(model))
            model, lines = _merged(copy.deepcopy(model) if is_users else model)
            extra, more = _save_checked(model, folder)
            outside += [f"{prefix}{key}" for key in extra]
            lines = {"wrote": f"{out}, for {type(model).__name__}.from_pretrained"} | lines | more
            lines["with"] = _save_preprocessors({"self": module, "datamodule": data}, model, folder)
    if outside:
        lines["not exported"] = f"{len(outside)} trained tensor{'s' * (len(outside) > 1)}: {abbreviate(outside, 20)}"
    print_block(lines)


def _pretrained_models(module: nn.Module) -> dict[str, Any]:
    pretrained = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return {key: each for key, each in module.named_modules() if isinstance(adapters.base_of(each), pretrained)}


def _choose(module: nn.Module, format: str, name: str | None) -> tuple[str, Any]:
    with_adapters = {key: each for key, each in module.named_modules() if adapters.has_adapter(each)}
    fitting = with_adapters if format == "adapter" else _pretrained_models(module)
    outermost = [key for key in fitting if not any(_is_under(key, other) for other in fitting)]
    kind = "model with a peft adapter" if format == "adapter" else "Hugging Face model"
    if not fitting:
        raise ConfigError(f"--format {format}: {type(module).__name__} holds no {kind}.")
    if name is None and outermost[1:]:
        raise ConfigError(f"--format {format}: choose a model with --module: {', '.join(outermost)}.")
    name = outermost[0] if name is None else name.removeprefix("self.")
    if name not in fitting:
        advice = suggest(name, fitting) or f" There is {', '.join(outermost)}."
        raise ConfigError(f"--module: {name} is not a {kind}.{advice}")
    return name, fitting[name]


def _is_under(name: str, other: str) -> bool:
    return name != other and (not other or name.startswith(f"{other}."))


def _merged(model: Any) -> tuple[Any, dict[str, str]]:
    """The plain model, with what was done to it."""
    lines = {}
    if layers := quantized_layers(model):
        lines["base"] = f"the {layers[0].label} values that the run has computed with, in {len(layers)} layers"
    for layer in layers:
        layer.restore()
    try:
        model, count = adapters.merge(model)
    except (RuntimeError, ValueError) as error:
        raise ConfigError(
            f"--format hf: the adapter cannot be merged. {first_line(error)} Use --format adapter."
        ) from None
    if getattr(model.config, "tie_word_embeddings", False):
        pairs = [(model.get_parameter(one), model.get_parameter(other)) for one, other in adapters.ties(model)]
        if not all(one.shape == other.shape and torch.equal(one, other) for one, other in pairs):
            adapters.untie(model)
            lines["untied"] = "the input and output embeddings, which differ"
    return model, ({"merged": f"the adapters of {count} layers"} if count else {}) | lines


def _save_checked(model: Any, folder: Path) -> tuple[list[str], dict[str, str]]:
    """Save it, and load it again. Return the weights that its class has no place for, and what else is to be said."""
    state, kind = model.state_dict(), type(model)
    _save(model, folder, state)
    try:
        loaded = kind.from_pretrained(folder, ignore_mismatched_sizes=True)
    except TypeError as error:  # a class of the user's, with arguments of its own
        return [], {"not checked": f"{kind.__name__}.from_pretrained: {first_line(error)}"}
    theirs = loaded.state_dict()
    missing = [key for key in theirs if key not in state]
    extra = [key for key in state if key not in theirs]
    wrong = [key for key in state if key in theirs and not _is_same(state[key], theirs[key])]
    ours = dict(model.named_modules(remove_duplicate=False))
    absent = [name for name, _ in loaded.named_modules() if name not in ours]
    is_shorter = any(isinstance(ours.get(name.rpartition(".")[0]), nn.ModuleList | nn.Sequential) for name in absent)
    lines = _other_layers(ours, loaded)
    if wrong or (missing and (extra or is_shorter)):
        raise ConfigError(
            f"--format hf: {kind.__name__}.from_pretrained would not build this model, whose layers are no longer "
            f"those of its config: {abbreviate(wrong or missing)}. Set them through the config, as with num_labels=, "
            "or export without --format."
        )
    if extra:
        del loaded, theirs  # which map the files
        _save(model, folder, {key: each for key, each in state.items() if key not in extra})
    made_up = f"{abbreviate(missing)}, which the model lacks and from_pretrained makes up"
    return extra, lines | ({"missing": made_up} if missing else {})


def _other_layers(ours: dict[str, nn.Module], loaded: nn.Module) -> dict[str, str]:
    """A replaced layer may compute the same, as a faster kernel does, so it is named and not refused."""
    kinds = {name: (type(ours.get(name, each)).__name__, type(each).__name__) for name, each in loaded.named_modules()}
    other = [f"{name} is a {theirs}, not your {own}" for name, (own, theirs) in kinds.items() if own != theirs]
    return {"warning": f"once loaded, {abbreviate(other, 3)}, so the outputs may differ"} if other else {}


def _save(model: Any, folder: Path, state: dict[str, Any]) -> None:
    try:
        model.save_pretrained(folder, state_dict=dict(state))
    except (RuntimeError, ValueError) as error:
        raise ConfigError(f"--format hf: transformers cannot save this model. {error!s:.500}") from None


def _is_same(ours: Any, theirs: Any) -> bool:
    if not isinstance(ours, Tensor):
        return True
    return ours.shape == theirs.shape and torch.equal(ours.to(theirs).nan_to_num(), theirs.nan_to_num())


def _save_preprocessors(roots: dict[str, Any], model: Any, folder: Path) -> str:
    """Save the tokenizer or processor that goes with `model`, and say which that is."""
    import transformers

    kinds = (
        *(transformers.ProcessorMixin, transformers.PreTrainedTokenizerBase),
        *(transformers.ImageProcessingMixin, transformers.FeatureExtractionMixin),
    )
    nodes = walk(roots, lambda node: is_part(node) and not isinstance(node.value, kinds))
    found = [(node.name, node.value) for node in nodes if isinstance(node.value, kinds)]
    said = []
    for kind in kinds:
        own = [(name, each) for name, each in found if isinstance(each, kind)]
        if len(_distinct(own)) > 1:
            own = [each for each in own if getattr(each[1], "name_or_path", None) == model.name_or_path] or own
        if len(own := _distinct(own)) > 1:
            said.append(f"none of {', '.join(name for name, _ in own)}, as it is unclear which is this model's")
        elif own:
            own[0][1].save_pretrained(folder)
            said.append(own[0][0])
            if kind is transformers.ProcessorMixin:  # which holds the others
                break
    return "; ".join(said) or "no tokenizer or processor, as the module and its data hold none"


def _distinct(named: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
    first: dict[str, tuple[str, Any]] = {}
    for name, each in named:
        content = [each.get_vocab(), each.chat_template] if hasattr(each, "get_vocab") else repr(each)
        first.setdefault(json.dumps(content, sort_keys=True), (name, each))
    return list(first.values())
