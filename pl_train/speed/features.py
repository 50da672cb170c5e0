"""The `speed` key, and the callbacks that it turns on."""

from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from pl_train.distributed.ranks import DistributedSettings
from pl_train.distributed.team import Team
from pl_train.errors import ConfigError
from pl_train.internals.fast import CheapSteps
from pl_train.internals.hooks import Hooks, feature
from pl_train.internals.reentry import changed_loader
from pl_train.optim.guard import Guard
from pl_train.speed.compiling import Compiler, compile_obstacle
from pl_train.speed.flops import Utilisation
from pl_train.speed.graphs.feature import Graphs
from pl_train.speed.micro_batch import MicroBatch, shards_model

UNTRIED = "never run on a GPU by pl-train's tests. Compare a short run with one that has `speed: false`"


@dataclass
class SpeedSettings:
    """A part that is left unset is on wherever it applies; one that is set and cannot apply is an error.

    Args:
        compile: Run `training_step` through `torch.compile`, or else each child of the module.
        fused: Use the fused kernel of Adam or AdamW.
        tf32: Let float32 matrix products on a GPU use TensorFloat-32.
        pin_memory: Load batches into pinned memory, from which they are copied to a GPU without waiting.
        cuda_graph: Replay each step that can be as a CUDA graph. On only when it is named; never yet run on a GPU.
    """

    compile: bool | None = None
    fused: bool | None = None
    tf32: bool | None = None
    pin_memory: bool | None = None
    cuda_graph: bool = False


def speed_features(
    settings: SpeedSettings | None,
    distributed: DistributedSettings,
    has_zero: bool,
    saved: dict[str, Any],
    team: Team,
    facts: dict[str, str],
) -> list[Callback]:
    """`saved` is our part of the checkpoint that the run goes on from, if any."""
    callbacks: list[Callback] = [CheapSteps()]
    if distributed.auto_micro_batch and distributed.global_batch_size:
        callbacks.append(MicroBatch(distributed.global_batch_size, saved.get("micro_batch"), has_zero, team, facts))
    if settings:
        compiler = Compiler(saved, team)
        graphs = Graphs(compiler)
        callbacks += [Speed(settings, compiler, graphs, has_zero, facts), Utilisation(saved, facts)]
        callbacks += [graphs, compiler]  # in this order, the graphs capture a compiled step
    return callbacks


class Speed(Hooks):
    """Decides which parts apply, and says so."""

    def __init__(
        self, settings: SpeedSettings, compiler: Compiler, graphs: Graphs, has_zero: bool, facts: dict[str, str]
    ) -> None:
        self.settings, self.has_zero, self.facts = settings, has_zero, facts
        self.compiler, self.graphs = compiler, graphs
        self._on: list[str] = []
        self._off: dict[str, list[str]] = {}  # by reason

    def _applies(self, part: str, obstacle: str | None) -> bool:
        wanted = getattr(self.settings, part)
        if wanted and obstacle:
            raise ConfigError(f"speed.{part} cannot apply: {obstacle}.")
        if wanted is not False:
            (self._off.setdefault(obstacle, []) if obstacle else self._on).append(part)
        return part in self._on

    def _sharding(self, trainer: Trainer) -> str | None:
        if self.has_zero:
            return "it does not combine with zero"
        return f"it does not combine with {type(trainer.strategy).__name__}" if shards_model(trainer) else None

    def on_model_ready(self, trainer: Trainer) -> None:
        module, device = trainer.lightning_module, trainer.strategy.root_device
        no_gpu = None if device.type == "cuda" else "this is not a CUDA GPU"
        by_hand = None if module.automatic_optimization else "the module steps by hand"
        ungraphed = by_hand or self._sharding(trainer) or (None if runs_ahead(device) else no_gpu)
        self.graphs.is_on = self._applies("cuda_graph", ungraphed)
        if self._applies("compile", self._sharding(trainer) or compile_obstacle(module, device)):
            self.compiler.start(module)
        is_old = not no_gpu and torch.cuda.get_device_capability(device) < (8, 0)
        has_tf32 = self._applies("tf32", "it takes a GPU from Ampere on" if is_old else no_gpu)
        if has_tf32 and torch.get_float32_matmul_precision() == "highest":
            torch.set_float32_matmul_precision("high")
        self._applies("pin_memory", no_gpu)

    def choose_loader(self, loader: Any) -> Any:
        if "pin_memory" not in self._on:
            return loader
        if isinstance(loader, DataLoader):
            return loader if loader.pin_memory else changed_loader(loader, pin_memory=True)
        self._on.remove("pin_memory")
        self._applies("pin_memory", f"{type(loader).__name__} is not a DataLoader")
        self._report()
        return loader

    def edit_optimizers(self, module: LightningModule, optimizers: list[Optimizer], schedulers: list[Any]) -> None:
        obstacles = [_fusing_obstacle(optimizer) for optimizer in optimizers]
        obstacle = obstacles[0] if all(obstacles) else None
        if self._applies("fused", self._sharding(module.trainer) or obstacle):
            # Unlike the constructor's `fused=True`, this leaves the fp16 scaler to unscale before clipping and hooks.
            for optimizer, hindrance in zip(optimizers, obstacles, strict=True):
                if hindrance:
                    self._off.setdefault(hindrance, []).append("fused")
                    continue
                for group in (optimizer.defaults, *optimizer.param_groups):
                    group.update(fused=True, foreach=None)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._report()
        if not self._on:
            reasons = self.facts["speed"] or "every part is set to false"
            raise ConfigError(f"speed: none of its parts applies here. Set it to false.\n{reasons}")
        if trainer.strategy.root_device.type == "cuda":
            self.facts["untried"] = f"{', '.join(self._on)}: {UNTRIED}"
        if {"fused", "cuda_graph"} & {*self._on} and runs_ahead(trainer.strategy.root_device):
            feature(trainer, Guard).may_defer = True

    def _report(self) -> None:
        lines = [f"no {', '.join(dict.fromkeys(parts))}: {reason}" for reason, parts in self._off.items()]
        self.facts["speed"] = "\n".join(filter(None, [", ".join(self._on), *lines]))


def runs_ahead(device: torch.device) -> bool:
    """Whether the host only queues the device's work, and has to wait when it reads a result."""
    return device.type == "cuda"


def _fusing_obstacle(optimizer: Optimizer) -> str | None:
    # Fused SGD fails on a parameter whose first gradient comes later than the others'.
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        return f"{type(optimizer).__name__} is not torch's Adam or AdamW"
    if any(group["differentiable"] for group in optimizer.param_groups):
        return "the optimizer is differentiable"
    if not all(each.is_floating_point() for group in optimizer.param_groups for each in group["params"]):
        return "some parameters are not real numbers"
    return None
