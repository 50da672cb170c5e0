"""`params`: Freeze parameters; set learning rates and decay by group."""

import difflib
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.optim import Optimizer

from pl_train.compat.torch import PER_GROUP, inner_schedulers
from pl_train.errors import ConfigError, abbreviate
from pl_train.feature import SHAPES_MODEL, Context, Feature, Section

RATES = ("lr", "initial_lr", "max_lr", "min_lr")


@dataclass
class Group:
    """Parameters with settings of their own.

    Args:
        match: A regular expression, searched for in each parameter's name. The first group that matches wins.
        lr: The learning rate of these parameters.
        weight_decay: The weight decay of these parameters.
    """

    match: str
    lr: float | None = None
    weight_decay: float | None = None


@dataclass
class LayerDecay:
    """A learning rate that falls from the output towards the input.

    Args:
        rate: Each layer's learning rate, as a fraction of that of the layer above.
        layers: Regular expressions, from input to output. One that captures a number is a layer for each number.
    """

    rate: float
    layers: list[str]


@dataclass
class Settings(Section):
    """Which parameters train, and how.

    Args:
        freeze: Regular expressions. A parameter whose name matches one is frozen.
        groups: Parameters with their own learning rate or weight decay.
        decay_biases_and_norms: False exempts biases, norm layers and other 1-D parameters from weight decay.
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

    @property
    def regroups(self) -> bool:
        return bool(self.groups or self.layer_decay or not self.decay_biases_and_norms)

    def frozen_in(self, module: nn.Module) -> dict[str, nn.Parameter]:
        named = module.named_parameters(remove_duplicate=False)
        return {name: each for name, each in named if any(re.search(pattern, name) for pattern in self.freeze)}

    def patterns(self) -> Iterator[tuple[str, str]]:
        yield from (("params.freeze", pattern) for pattern in self.freeze)
        yield from (("params.groups", group.match) for group in self.groups)
        yield from (("params.layer_decay", each) for each in (self.layer_decay.layers if self.layer_decay else ()))


class Params(Feature):
    """Freezes parameters, and splits the optimizers' parameter groups."""

    commands = SHAPES_MODEL
    before = dict.fromkeys(("TrainableOnly", "EightBit", "StartupSummary"), "it reads `requires_grad`")
    before["Speed"] = "it fuses the final groups"

    def on_model_ready(self, trainer: Trainer) -> None:
        module = trainer.lightning_module
        parameters = dict(module.named_parameters(remove_duplicate=False))
        for key, pattern in self.settings.patterns():
            if not any(re.search(pattern, name) for name in parameters):
                nearest = difflib.get_close_matches(re.sub(r"[\\^$*]", "", pattern), parameters, n=4, cutoff=0)
                raise ConfigError(f"{key}: '{pattern}' matches no parameter. The nearest are {', '.join(nearest)}.")
        for parameter in self.settings.frozen_in(module).values():
            parameter.requires_grad_(False)
        if self.context.command == "fit":
            if self.settings.freeze and not any(parameter.requires_grad for parameter in parameters.values()):
                raise ConfigError("params.freeze leaves no parameter to train.")
            self._set_train_mode(module)

    def _set_train_mode(self, module: LightningModule) -> None:
        """Put Hugging Face models in train mode. They arrive in eval mode, and would train with dropout off."""
        base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
        switched = []
        for name, child in module.named_modules():
            if isinstance(child, base) and not child.training and any(p.requires_grad for p in child.parameters()):
                child.train()
                switched.append(name)
        if switched:
            self.lines["train mode"] = f"{', '.join(switched)} (came in eval mode; freeze a model to keep it there)"

    def edit_optimizers(self, module: LightningModule, optimizers: list[Optimizer], schedulers: list[Any]) -> None:
        settings = self.settings
        if not settings.regroups:
            return
        names: dict[int, list[str]] = {}
        for name, parameter in module.named_parameters(remove_duplicate=False):
            names.setdefault(id(parameter), []).append(name)
        every_name = [name for each in names.values() for name in each]
        depths, backwards = self._depths(every_name), reversed([*enumerate(settings.groups)])
        rules = {name: n for n, group in backwards for name in every_name if re.search(group.match, name)}
        norm_layers = [child for child in module.modules() if "Norm" in type(child).__name__]
        norms = {id(each) for layer in norm_layers for each in layer.parameters(recurse=False)}
        used, lines = set(), []
        for optimizer in optimizers:
            groups, origins = [], []
            for index, group in enumerate(optimizer.param_groups):
                members: dict[tuple[Any, ...], list[nn.Parameter]] = {}
                for parameter in group["params"]:
                    own = names.get(id(parameter), [])
                    rule = min((rules[name] for name in own if name in rules), default=None)
                    is_exempt = not settings.decay_biases_and_norms and (parameter.ndim < 2 or id(parameter) in norms)
                    depth = max((depths.get(name, 0) for name in own), default=0)
                    members.setdefault((rule, depth, is_exempt), []).append(parameter)
                    used |= {rule} if parameter.requires_grad else set()
                for kind, parameters in members.items():
                    new, scale, label = self._derive(group, parameters, *kind)
                    groups.append(new)
                    origins.append((index, scale))
                    if count := sum(each.numel() for each in parameters if each.requires_grad):
                        decay = f", decay {new['weight_decay']:g}" if "weight_decay" in new else ""
                        rate = f"lr {_base_rate(new):.3g}{decay}"
                        lines.append(f"{len(groups) - 1}: {label}, {count:,} parameters, {rate}")
            optimizer.param_groups[:] = groups
            for scheduler in schedulers:
                if scheduler.optimizer is optimizer:
                    _split_per_group_state(scheduler, origins)
        if idle := [group.match for n, group in enumerate(settings.groups) if n not in used]:
            raise ConfigError(
                f"params.groups: what '{idle[0]}' matches is frozen, in an earlier group or not optimized."
            )
        self.lines["groups"] = "\n".join(lines)

    def _depths(self, names: list[str]) -> dict[str, int]:
        """Count the layers above each name that `layer_decay` matches. Any other name is at the top."""
        layers = {}
        for order, pattern in enumerate(self.settings.layer_decay.layers if self.settings.layer_decay else ()):
            for name in names:
                if name not in layers and (found := re.search(pattern, name)):
                    layers[name] = (order, *(int(each) for each in found.groups() if each and each.isdigit()))
        ordered = sorted(set(layers.values()), reverse=True)
        return {name: ordered.index(layer) + 1 for name, layer in layers.items()}

    def _derive(
        self, group: dict[str, Any], parameters: list[nn.Parameter], rule: int | None, depth: int, is_exempt: bool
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
        if "weight_decay" in group and (is_exempt or own.weight_decay is not None):
            new["weight_decay"] = 0.0 if is_exempt else own.weight_decay
        label = f"{depth} below the top" if depth and rule is None else own.match
        return new, scale, label + (" (biases and norms)" if is_exempt else "")


class LateChanges(Feature):
    """Says when training unfreezes what `params` has frozen, or adds a group that `params` has not split."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._counts: dict[Optimizer, int] = {}  # of the groups that it has seen
        self._frozen: dict[str, nn.Parameter] = {}

    def is_enabled(self) -> bool:
        return bool(self.settings.freeze) or self.settings.regroups

    def edit_optimizers(self, module: LightningModule, optimizers: list[Optimizer], schedulers: list[Any]) -> None:
        self._counts = {each: len(each.param_groups) for each in optimizers if self.settings.regroups}
        self._frozen = self.settings.frozen_in(module)

    def after_start_hooks(self, trainer: Trainer) -> None:
        if thawed := [name for name, each in self._frozen.items() if each.requires_grad]:
            self._frozen = {name: each for name, each in self._frozen.items() if not each.requires_grad}
            print(f"params.freeze no longer holds for {abbreviate(thawed)}: a hook or callback has unfrozen them.")
        for optimizer, count in self._counts.items():
            self._counts[optimizer] = len(optimizer.param_groups)
            for group in optimizer.param_groups[count:]:
                added = set(map(id, group["params"]))
                names = [name for name, each in trainer.lightning_module.named_parameters() if id(each) in added]
                print(
                    f"Warning: `params` does not apply to a group that is added during training. {abbreviate(names)} "
                    f"have lr {float(group['lr']):.3g} and weight decay {group.get('weight_decay', 0):g}."
                )

    def on_training_ending(self, trainer: Trainer) -> None:
        self.after_start_hooks(trainer)


def _base_rate(group: dict[str, Any]) -> float:
    return float(group.get("max_lr", group.get("initial_lr", group["lr"])))


def _split_per_group_state(scheduler: Any, origins: list[tuple[int, float]]) -> None:
    """Give a scheduler one entry for each new group, from that of the group which it was split from."""
    for name, is_rate in PER_GROUP.items():
        if isinstance(values := getattr(scheduler, name, None), list):
            setattr(scheduler, name, [values[n] * scale if is_rate else values[n] for n, scale in origins])
    if getattr(scheduler, "eta_min", 0) and len({scale for _, scale in origins}) > 1:
        raise ConfigError(
            f"{type(scheduler).__name__}'s eta_min is one floor for all groups, which would undo their ratios. "
            "Set it to 0, or use pl_train.WarmupCosine with min_lr."
        )
    for inner in inner_schedulers(scheduler):
        _split_per_group_state(inner, origins)
