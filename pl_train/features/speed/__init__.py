"""`speed`: true to compile the step, fuse the optimizer and more."""

from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from pl_train.compat.loaders import changed_loader
from pl_train.compat.torch import pinning_what_can_be
from pl_train.errors import ConfigError
from pl_train.feature import Config, Context, Feature, Section
from pl_train.features.speed.requirements import compile_blocker, fusing_blocker, version_blocker
from pl_train.runtime.layout import shards_model

UNTESTED = "never run on a GPU by pl-train's tests. Compare a short run with one that has `speed: false`"


@dataclass
class Settings(Section):
    """Compile the step, fuse the optimizer and, on a GPU, use TF32 and pinned memory.

    An unset option is on wherever it applies; a set one that cannot apply is an error.

    Args:
        compile: Run `training_step` through `torch.compile`, or else each submodule.
        fused: Use the fused kernel of Adam or AdamW.
        tf32: Let float32 matmuls on a GPU use TF32.
        pin_memory: Load batches into pinned memory, from which they are copied to a GPU asynchronously.
        cuda_graph: Capture steps as CUDA graphs and replay them, where that is safe. On only when it is set.
    """

    compile: bool | None = None
    fused: bool | None = None
    tf32: bool | None = None
    pin_memory: bool | None = None
    cuda_graph: bool = False

    is_optional = True

    def validate(self, config: Config, command: str, ranks: int) -> None:
        if command == "fit" and config.settings.zero and (self.compile or self.fused or self.cuda_graph):
            raise ConfigError("speed.compile, speed.fused and speed.cuda_graph do not combine with zero.")
        if command == "fit" and (self.compile or self.cuda_graph) and (blocker := version_blocker()):
            raise ConfigError(f"speed.{'compile' if self.compile else 'cuda_graph'} cannot apply: {blocker}.")

    def unusable_on_mps(self, command: str) -> list[str]:
        names = ("compile", "tf32", "pin_memory", "cuda_graph") if command == "fit" else ()
        return [f"speed.{name}" for name in names if getattr(self, name)]

    def redirect(self, lacks_gpu: bool, notes: list[str]) -> dict[str, Any]:
        named = [name for name in ("tf32", "pin_memory", "cuda_graph") if getattr(self, name) and lacks_gpu]
        if named:
            notes.append(f"There is no GPU here, so the dry run leaves out speed's {', '.join(named)}.")
        return dict.fromkeys(named, False)


class Speed(Feature):
    """Decides which options apply, fuses the optimizer, and turns on TF32 and pinned memory."""

    before = {"Compiler": "it asks whether `compile` applies"}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.active: list[str] = []
        self._off: dict[str, list[str]] = {}  # by reason

    def _applies(self, option: str, blocker: str | None) -> bool:
        wanted = getattr(self.settings, option)
        if wanted and blocker:
            raise ConfigError(f"speed.{option} cannot apply: {blocker}.")
        if wanted is not False:
            (self._off.setdefault(blocker, []) if blocker else self.active).append(option)
        return option in self.active

    def _sharding(self, trainer: Trainer) -> str | None:
        if self.context.config.settings.zero:
            return "it does not combine with zero"
        return f"it does not combine with {type(trainer.strategy).__name__}" if shards_model(trainer) else None

    def on_model_ready(self, trainer: Trainer) -> None:
        module, device = trainer.lightning_module, trainer.strategy.root_device
        no_gpu = None if device.type == "cuda" else "this is not a CUDA GPU"
        manual = None if module.automatic_optimization else "the module uses manual optimization"
        for_both = version_blocker() or self._sharding(trainer)
        self._applies("cuda_graph", manual or for_both or (None if is_asynchronous(device) else no_gpu))
        self._applies("compile", for_both or compile_blocker(module, device))
        is_old = not no_gpu and torch.cuda.get_device_capability(device) < (8, 0)
        has_tf32 = self._applies("tf32", "it needs an Ampere GPU or newer" if is_old else no_gpu)
        if has_tf32 and torch.get_float32_matmul_precision() == "highest":
            torch.set_float32_matmul_precision("high")
        if self._applies("pin_memory", no_gpu):
            self.context.cleanup.enter_context(pinning_what_can_be())

    def choose_loader(self, loader: Any) -> Any:
        if "pin_memory" not in self.active:
            return loader
        if isinstance(loader, DataLoader):
            return loader if loader.pin_memory else changed_loader(loader, pin_memory=True)
        self.active.remove("pin_memory")
        self._applies("pin_memory", f"{type(loader).__name__} is not a DataLoader")
        return loader

    def edit_optimizers(self, module: LightningModule, optimizers: list[Optimizer], schedulers: list[Any]) -> None:
        blockers = [fusing_blocker(optimizer) for optimizer in optimizers]
        blocker = blockers[0] if all(blockers) else None
        if self._applies("fused", self._sharding(module.trainer) or blocker):
            # Unlike the constructor's `fused=True`, this leaves the fp16 scaler to unscale before clipping and hooks.
            for optimizer, reason in zip(optimizers, blockers, strict=True):
                if reason:
                    self._off.setdefault(reason, []).append("fused")
                    continue
                for group in (optimizer.defaults, *optimizer.param_groups):
                    group.update(fused=True, foreach=None)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.active:
            reasons = self.describe()["speed"] or "every option is set to false"
            raise ConfigError(f"speed: none of its options applies here. Set it to false.\n{reasons}")

    def avoids_host_sync(self, trainer: Trainer) -> bool:
        return bool({"fused", "cuda_graph"} & {*self.active}) and is_asynchronous(trainer.strategy.root_device)

    def describe(self) -> dict[str, str]:
        active = ", ".join(self.active)
        off = [f"no {', '.join(dict.fromkeys(options))}: {reason}" for reason, options in self._off.items()]
        untested = {"untested": f"{active}: {UNTESTED}"} if self.context.model.device.type != "cpu" else {}
        return {"speed": "\n".join(filter(None, [active, *off]))} | untested


def is_asynchronous(device: torch.device) -> bool:
    """Whether the host only queues the device's work, so that reading a result is a host sync."""
    return device.type == "cuda"
