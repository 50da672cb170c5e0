"""Freezes parameters and gives them their own learning rate and decay, by name."""

import difflib
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.optim import Optimizer

from pl_train.errors import ConfigError
from pl_train.internals.hooks import Hooks

RATES = ("lr", "initial_lr", "max_lr", "min_lr")
# What torch's schedulers keep for each group, and whether it is a rate.
PER_GROUP = {"base_lrs": True, "max_lrs": True, "min_lrs": True, "_last_lr": True, "lr_lambdas": False}
PER_GROUP |= {"base_momentums": False, "max_momentums": False}


@dataclass
class Group:
    """Parameters with settings of their own.

    Args:
        match: A regular expression, searched for in each parameter's name. The first group that matches wins.
        lr: Their learning rate.
        weight_decay: Their weight decay.
    """

    match: str
    lr: float | None = None
    weight_decay: float | None = None


@dataclass
class LayerDecay:
    """A learning rate that falls from the output towards the input.

    Args:
        rate: Each layer's learning rate, as a share of that of the layer above.
        layers: Regular expressions, from input to output. One that captures a number is a layer for each number.
    """

    rate: float
    layers: list[str]


@dataclass
class ParamsSettings:
    """Which parameters train, and how.

    Args:
        freeze: Regular expressions. A parameter in whose name one is found does not train.
        groups: Parameters with their own learning rate or weight decay.
        decay_biases_and_norms: False takes weight decay off biases, norm layers and other one-dimensional parameters.
        layer_decay: A learning rate that falls from the output towards the input.
    """

    freeze: list[str] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    decay_biases_and_norms: bool = True
    layer_decay: LayerDecay | None = None

    def __post_init__(self) -> None:
        for key, pattern in self.patterns():
            try:
                re.compile(pattern)
            except re.error as error:
                raise ConfigError(f"{key}: '{pattern}' is not a regular expression: {error}.") from None
        if self.layer_decay and not 0 < self.layer_decay.rate <= 1:
            raise ConfigError("params.layer_decay.rate must be above 0 and at most 1.")
        if any(min(group.lr or 0, group.weight_decay or 0) < 0 for group in self.groups):
            raise ConfigError("params.groups: lr and weight_decay cannot be negative.")

    def patterns(self) -> Iterator[tuple[str, str]]:
        yield from (("params.freeze", pattern) for pattern in self.freeze)
        yield from (("params.groups", group.match) for group in self.groups)
        yield from (("params.layer_decay", each) for each in (self.layer_decay.layers if self.layer_decay else ()))


class Params(Hooks):
    def __init__(self, settings: ParamsSettings, is_training: bool, facts: dict[str, str]) -> None:
        self.settings, self.is_training, self.facts = settings, is_training, facts

    def on_model_ready(self, trainer: Trainer) -> None:
        module = trainer.lightning_module
        parameters = dict(module.named_parameters(remove_duplicate=False))
        for key, pattern in self.settings.patterns():
            if not any(re.search(pattern, name) for name in parameters):
                nearest = difflib.get_close_matches(re.sub(r"[\\^$*]", "", pattern), parameters, n=4, cutoff=0)
                raise ConfigError(f"{key}: '{pattern}' matches no parameter. The nearest are {', '.join(nearest)}.")
        for name, parameter in parameters.items():
            if any(re.search(pattern, name) for pattern in self.settings.freeze):
                parameter.requires_grad_(False)
        if self.is_training:
            if self.settings.freeze and not any(parameter.requires_grad for parameter in parameters.values()):
                raise ConfigError("params.freeze leaves no parameter to train.")
            self._wake_pretrained(module)

    def _wake_pretrained(self, module: LightningModule) -> None:
        """Hugging Face models arrive in eval mode, and would train with dropout off."""
        base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
        woken = []
        for name, child in module.named_modules():
            if (
                isinstance(child, base)
                and not child.training
                and any(each.requires_grad for each in child.parameters())
            ):
                child.train()
                woken.append(name)
        if woken:
            self.facts["train mode"] = f"{', '.join(woken)} (came in eval mode; freeze a model to keep it there)"

    def edit_optimizers(self, module: LightningModule, optimizers: list[Optimizer], schedulers: list[Any]) -> None:
        settings = self.settings
        if not (settings.groups or settings.layer_decay or not settings.decay_biases_and_norms):
            return
        names: dict[int, list[str]] = {}
        for name, parameter in module.named_parameters(remove_duplicate=False):
            names.setdefault(id(parameter), []).append(name)
        depths = self._depths([name for each in names.values() for name in each])
        norms = {
            id(each) for child in module.modules() if "Norm" in type(child).__name__ for each in child.parameters(False)
        }
        used, lines = set(), []
        for optimizer in optimizers:
            groups, origins = [], []
            for index, group in enumerate(optimizer.param_groups):
                members: dict[tuple[Any, ...], list[nn.Parameter]] = {}
                for parameter in group["params"]:
                    own = names.get(id(parameter), [])
                    rule = next(
                        (
                            n
                            for n, each in enumerate(settings.groups)
                            if any(re.search(each.match, name) for name in own)
                        ),
                        None,
                    )
                    spared = not settings.decay_biases_and_norms and (parameter.ndim < 2 or id(parameter) in norms)
                    depth = max((depths.get(name, 0) for name in own), default=0)
                    members.setdefault((rule, depth, spared), []).append(parameter)
                    used |= {rule} if parameter.requires_grad else set()
                for kind, parameters in members.items():
                    new, scale, label = self._derive(group, parameters, *kind)
                    groups.append(new)
                    origins.append((index, scale))
                    if count := sum(each.numel() for each in parameters if each.requires_grad):
                        decay = f", decay {new['weight_decay']:g}" if "weight_decay" in new else ""
                        lines.append(
                            f"{len(groups) - 1}: {label}, {count:,} parameters, lr {_base_rate(new):.3g}{decay}"
                        )
            optimizer.param_groups[:] = groups
            for scheduler in schedulers:
                if scheduler.optimizer is optimizer:
                    _spread(scheduler, origins)
        if idle := [group.match for n, group in enumerate(settings.groups) if n not in used]:
            raise ConfigError(
                f"params.groups: what '{idle[0]}' matches is frozen, in an earlier group or in no optimizer."
            )
        self.facts["groups"] = "\n".join(lines)

    def _depths(self, names: list[str]) -> dict[str, int]:
        """How many layers lie above each name that `layer_decay` places. The rest is the top."""
        layers = {}
        for order, pattern in enumerate(self.settings.layer_decay.layers if self.settings.layer_decay else ()):
            for name in names:
                if name not in layers and (found := re.search(pattern, name)):
                    layers[name] = (order, *(int(each) for each in found.groups() if each and each.isdigit()))
        ordered = sorted(set(layers.values()), reverse=True)
        return {name: ordered.index(layer) + 1 for name, layer in layers.items()}

    def _derive(
        self, group: dict[str, Any], parameters: list[nn.Parameter], rule: int | None, depth: int, spared: bool
    ) -> tuple[dict[str, Any], float, str]:
        own = self.settings.groups[rule] if rule is not None else Group("the rest")
        if own.lr is not None and not _base_rate(group):
            raise ConfigError("params.groups needs an optimizer whose own learning rate is above 0.")
        scale = 1.0 if own.lr is None else own.lr / _base_rate(group)
        scale *= self.settings.layer_decay.rate**depth if self.settings.layer_decay else 1
        new = group | {"params": parameters} | {name: group[name] * scale for name in RATES if name in group}
        if "param_names" in group:
            titles = dict(zip(map(id, group["params"]), group["param_names"], strict=True))
            new["param_names"] = [titles[id(parameter)] for parameter in parameters]
        if own.weight_decay is not None and "weight_decay" not in group:
            raise ConfigError("params.groups: this optimizer has no weight_decay.")
        if "weight_decay" in group and (spared or own.weight_decay is not None):
            new["weight_decay"] = 0.0 if spared else own.weight_decay
        label = f"{depth} below the top" if depth and rule is None else own.match
        return new, scale, label + (" (biases and norms)" if spared else "")


def _base_rate(group: dict[str, Any]) -> float:
    return float(group.get("max_lr", group.get("initial_lr", group["lr"])))


def _spread(scheduler: Any, origins: list[tuple[int, float]]) -> None:
    """Give a scheduler one entry for each new group, from that of the group which it was split from."""
    for name, is_rate in PER_GROUP.items():
        if isinstance(values := getattr(scheduler, name, None), list):
            setattr(scheduler, name, [values[n] * scale if is_rate else values[n] for n, scale in origins])
    if getattr(scheduler, "eta_min", 0) and len({scale for _, scale in origins}) > 1:
        raise ConfigError(
            f"{type(scheduler).__name__}'s eta_min is one floor for all groups, which would undo their ratios. "
            "Set it to 0, or use pl_train.WarmupCosine with min_lr."
        )
    for inner in getattr(scheduler, "_schedulers", ()):
        _spread(inner, origins)
