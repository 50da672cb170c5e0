"""`speed` and `activation_checkpointing`: both wrap the `forward` of modules, which leaves state-dict keys alone."""

import inspect
import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint
from torchmetrics import Metric, MetricCollection

from pl_train.errors import ConfigError, suggest
from pl_train.internals.hooks import Hooks


class ForwardWrapper(Hooks):
    def __init__(self) -> None:
        self._wrapped: list[tuple[nn.Module, Any]] = []

    def _wrap(self, module: nn.Module, wrapper: Callable[[Any], Any]) -> None:
        self._wrapped.append((module, vars(module).get("forward")))
        vars(module)["forward"] = wrapper(module.forward)

    def on_exception(self, *_: Any) -> None:
        self.teardown()

    def teardown(self, *_: Any, **__: Any) -> None:
        while self._wrapped:
            module, before = self._wrapped.pop()
            del vars(module)["forward"]
            if before is not None:
                vars(module)["forward"] = before


class ActivationCheckpointing(ForwardWrapper):
    def __init__(self, class_names: list[str], facts: dict[str, str]) -> None:
        super().__init__()
        self.class_names, self.facts = class_names, facts

    def on_model_ready(self, trainer: Trainer) -> None:
        children = list(trainer.lightning_module.modules())[1:]
        present = {type(child).__name__ for child in children}
        for name in self.class_names:
            if name not in present:
                hint = suggest(name, present) or f" It has {', '.join(sorted(present)[:12])}."
                raise ConfigError(f"activation_checkpointing: the model has no module of class {name}.{hint}")
        for child in children:
            if type(child).__name__ in self.class_names:
                self._wrap(child, lambda forward: partial(_recomputed, forward))
        self.facts["recomputed"] = f"the activations of {len(self._wrapped)} x {', '.join(self.class_names)}"


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


class Speed(ForwardWrapper):
    def __init__(self, settings: Any, cache: Path | None, has_zero: bool, facts: dict[str, str]) -> None:
        super().__init__()
        self.settings, self.cache, self.has_zero, self.facts = settings, cache, has_zero, facts
        self._outcomes: dict[str, str | None] = {}  # why each part that was wanted is off

    def _applies(self, part: str, obstacle: str | None) -> bool:
        wanted = getattr(self.settings, part)
        if wanted and obstacle:
            raise ConfigError(f"speed.{part} cannot apply: {obstacle}.")
        if wanted is not False:
            self._outcomes[part] = obstacle
            self.facts["speed"] = ", ".join(
                f"no {name} ({why})" if why else name for name, why in self._outcomes.items()
            )
        return wanted is not False and not obstacle

    def on_model_ready(self, trainer: Trainer) -> None:
        device, children = trainer.strategy.root_device, _computing_children(trainer.lightning_module)
        if self._applies("compile", self._compile_obstacle(device, children)):
            if self.cache:
                os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(self.cache.absolute())
            for child in children:
                self._wrap(child, torch.compile)
        has_tf32 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
        if self._applies("tf32", None if has_tf32 else "it takes an NVIDIA GPU from Ampere on"):
            torch.set_float32_matmul_precision("high")

    def _compile_obstacle(self, device: torch.device, children: list[nn.Module]) -> str | None:
        if self.has_zero:
            return "it does not combine with zero"
        if not children:
            return "the module has no child with parameters"
        if device.type == "cpu" and not shutil.which(os.environ.get("CXX", "g++")) and not shutil.which("clang++"):
            return "there is no C++ compiler"
        return None

    def edit_optimizers(self, module: LightningModule, optimizers: list[Optimizer], schedulers: list[Any]) -> None:
        fusable = [each for each in optimizers if "fused" in inspect.signature(type(each)).parameters]
        obstacle = None if fusable else f"{type(optimizers[0]).__name__} has no fused kernel"
        if any(getattr(child, "sparse", False) is True for child in module.modules()):
            obstacle = "the model has sparse gradients"
        if self._applies("fused", "it does not combine with zero" if self.has_zero else obstacle):
            for optimizer in fusable:
                for group in (optimizer.defaults, *optimizer.param_groups):
                    group.update(fused=True, foreach=None)
        if all(self._outcomes.values()):
            raise ConfigError(f"speed: nothing applies here: {self.facts.get('speed', 'every part is off')}.")


def _computing_children(module: nn.Module) -> list[nn.Module]:
    """The outermost children that are called. The module itself cannot be compiled, as `self.log` fails there."""
    found = []
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict | LightningModule) and not isinstance(
            child, MetricCollection
        ):
            found += _computing_children(child)
        elif not isinstance(child, Metric | nn.ParameterList | nn.ParameterDict) and any(
            True for _ in child.parameters()
        ):
            found.append(child)
    return found
