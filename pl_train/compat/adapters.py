"""peft's adapters, however they have come into a model: by `get_peft_model`, `add_adapter` or injection."""

import sys
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from pl_train.compat.quantized import plain
from pl_train.errors import ConfigError


def _peft(name: str) -> Any:
    """A class of peft's, for isinstance. Nothing is an instance before peft has been imported."""
    module, _, name = f"peft.{name}".rpartition(".")
    return getattr(sys.modules.get(module), name, ())


def base_of(model: Any) -> nn.Module:
    return model.get_base_model() if isinstance(model, _peft("peft_model.PeftModel")) else model


def has_adapter(model: nn.Module) -> bool:
    wrappers = _peft("peft_model.PeftModel"), _peft("mixed_model.PeftMixedModel")
    return isinstance(model, wrappers) or bool(vars(model).get("peft_config"))


def own_layers(model: nn.Module) -> set[nn.Module]:
    """Those that the adapters consist of, which peft freezes and unfreezes as it switches among them."""
    holders = _peft("tuners.tuners_utils.BaseTunerLayer"), _peft("utils.other.AuxiliaryTrainingWrapper")
    layers: list[Any] = [each for each in model.modules() if isinstance(each, holders)]
    tables = (table for each in layers for name, table in each.named_children() if name in each.adapter_layer_names)
    return {each for table in tables for each in table.modules()}


def inactive(model: nn.Module) -> list[str]:
    """The keys of the adapters that are switched off."""
    keys = []
    for prefix, layer in model.named_modules():
        if isinstance(layer, _peft("tuners.tuners_utils.BaseTunerLayer")):
            active = [] if layer.disable_adapters else layer.active_adapters
            for key in layer.state_dict(keep_vars=True):
                table, _, rest = key.partition(".")
                keys += [f"{prefix}.{key}"] * (table in layer.adapter_layer_names and rest.split(".")[0] not in active)
    return keys


def merge(model: Any) -> tuple[Any, int]:
    """Fold the active adapters into their layers, in place. Return the plain model, and the number of those layers."""
    count = 0

    def unwrapped(layer: Any) -> Any:
        nonlocal count
        if isinstance(layer, _peft("peft_model.PeftModel")):
            if layer.active_peft_config.is_prompt_learning or layer.active_peft_config.is_adaption_prompt:
                raise NotImplementedError("It is a prompt, and no change of weights.")
            layer = layer.get_base_model()
        is_tuner = isinstance(layer, _peft("tuners.tuners_utils.BaseTunerLayer"))
        if is_tuner or hasattr(layer, "unload_and_optionally_merge_module"):
            count += 1
            for each in layer.modules():  # or a merge into one of two tied weights would change both
                if type(weight := each._parameters.get("weight")) is nn.Parameter:
                    each._parameters["weight"] = nn.Parameter(weight.detach().clone(), weight.requires_grad)
            if hasattr(layer, "unload_and_optionally_merge_module"):
                layer = layer.unload_and_optionally_merge_module(not layer.disable_adapters, True, None)
            else:
                if not (layer.disable_adapters or layer.merged):
                    layer.merge(safe_merge=True)
                layer = layer.get_base_layer()
        for name, child in list(layer._modules.items()):
            layer._modules[name] = child if child is None else unwrapped(child)
        if vars(layer).pop("peft_config", None) and getattr(layer, "_hf_peft_config_loaded", False):
            # Or save_pretrained writes only an adapter, and gives each key an adapter's name.
            layer._hf_peft_config_loaded, layer._weight_conversions = False, None
        return layer

    return unwrapped(model), count


def ties(model: Any) -> list[tuple[str, str]]:
    """Those of the model's weights that `from_pretrained` would tie."""
    names = dict(model.named_parameters(remove_duplicate=False))
    pairs = model.get_expanded_tied_weights_keys(all_submodels=True).items()
    return [(one, other) for one, other in pairs if one in names and other in names]


def untie(model: Any) -> None:
    for one, _ in ties(model):
        owner, _, name = one.rpartition(".")
        model.get_submodule(owner)._parameters[name] = nn.Parameter(model.get_parameter(one).detach().clone())
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = False
    model.all_tied_weights_keys = {}


def _active(model: Any) -> str:
    if isinstance(model, _peft("mixed_model.PeftMixedModel")):
        raise ConfigError("--format adapter: peft has no folder for a mixed model. Use --format hf.")
    layers = [each for each in model.modules() if isinstance(each, _peft("tuners.tuners_utils.BaseTunerLayer"))]
    names = sorted({name for each in layers for name in each.active_adapters}) or model.active_adapters
    if len(names) != 1:
        raise ConfigError(f"--format adapter writes one adapter, and {', '.join(names)} are active. Use --format hf.")
    return names[0]


def save(model: Any, folder: Path) -> list[str]:
    """Write the active adapter as peft's folder, and return the model's keys that it holds."""
    from peft import get_peft_model_state_dict

    state, name = model.state_dict(), _active(model)
    wanted = set(map(id, get_peft_model_state_dict(model, dict(state), name).values()))
    state = {key: plain(each) if id(each) in wanted else each for key, each in state.items()}
    saved = get_peft_model_state_dict(model, dict(state), name)
    if isinstance(model, _peft("peft_model.PeftModel")):
        model.save_pretrained(str(folder), selected_adapters=[name], state_dict=dict(state))
        if name != "default":  # which peft puts in a subfolder, where from_pretrained does not look
            for path in (folder / name).iterdir():
                path.replace(folder / path.name)
            (folder / name).rmdir()
    else:
        tensors = {f"base_model.model.{key}": each.clone().contiguous() for key, each in saved.items()}
        safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
        model.peft_config[name].save_pretrained(str(folder))
    places = {each.data_ptr() for each in saved.values()}
    is_prompt = isinstance(model, _peft("peft_model.PeftModel")) and model.active_peft_config.is_prompt_learning
    return [
        key
        for key, each in state.items()
        if (each.data_ptr() and each.data_ptr() in places) or (is_prompt and key.startswith("prompt_encoder."))
    ]
