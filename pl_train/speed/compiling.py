"""Runs the module's children compiled in training steps. `training_step` itself stays Python, so `self.log` works."""

import os
import shutil
import sysconfig
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torchmetrics import Metric, MetricCollection

from pl_train.internals.fast import compiled_graphs, compiler_settings
from pl_train.speed.wrapping import Forward, Wrapping

# Counted in batches that needed new code.
MOST_FOR_FIXED_SHAPES = 4
MOST_IN_ALL = 10


def compile_obstacle(module: LightningModule, device: torch.device) -> str | None:
    if device.type not in ("cpu", "cuda"):
        return "it takes a CPU or a CUDA GPU"
    if not _parts(module):
        return "no child of the module is more than a single layer"
    if device.type == "cuda" and not (find_spec("triton") and torch.cuda.get_device_capability(device) >= (7, 0)):
        return "it takes Triton, and a GPU from Volta on"
    if not any(map(shutil.which, [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++"])):
        return "there is no C++ compiler"
    if not (Path(sysconfig.get_path("include")) / "Python.h").exists():
        return "Python's header files are not installed"
    return None


def _parts(module: nn.Module) -> list[nn.Module]:
    """The outermost children that are called, less torch's single layers, in which there is nothing to fuse."""
    found = []
    for child in module.children():
        if isinstance(child, Metric | MetricCollection):
            continue
        if isinstance(child, LightningModule) or type(child).forward is nn.Module.forward:
            found += _parts(child)
        elif any(True for _ in child.parameters()):
            is_layer = type(child).__module__.startswith(("torch.", "bitsandbytes.", "pl_train.optim."))
            found += [] if is_layer and not any(True for _ in child.children()) else [child]
    return list(dict.fromkeys(found))


class Compiler(Wrapping):
    """Validation runs as plain Python, so it compiles nothing and agrees with the `validate` command."""

    def __init__(self) -> None:
        super().__init__()
        self.pauses = False
        self._compiled: dict[Forward, Callable[..., Any]] = {}
        self._mode: str | None = None
        self._graphs = self._slow_batches = 0

    def start(self, module: LightningModule, with_cuda_graphs: bool) -> None:
        self._mode = "reduce-overhead" if with_cuda_graphs else None
        self.undo.enter_context(compiler_settings())
        # With code for each shape, a batch's result does not depend on which came before, so a resume is exact.
        self._compile([self.wrap(child) for child in _parts(module)], dynamic=False)
        self.undo.callback(self._compile, [], None)

    def _compile(self, forwards: list[Forward], dynamic: bool | None) -> None:
        self._compiled = {each: torch.compile(each.__wrapped__, dynamic=dynamic, mode=self._mode) for each in forwards}

    def on_train_batch_start(self, *_: Any) -> None:
        self._graphs = compiled_graphs()
        if not self.pauses:
            if self._mode:
                torch.compiler.cudagraph_mark_step_begin()
            for forward, compiled in self._compiled.items():
                forward.run = compiled

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if type(exception).__module__.startswith(("torch._dynamo", "torch._inductor")):
            exception.add_note("This came up in compiling. `--speed.compile false` runs the model as plain Python.")
        self.teardown()

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if pl_module.automatic_optimization:
            self._run_plainly()  # before a callback can use the model for something else, such as sampling

    def _run_plainly(self) -> None:
        for forward in self._compiled:
            forward.run = forward.__wrapped__

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._run_plainly()
        if not self._compiled or compiled_graphs() == self._graphs:
            return
        self._slow_batches += 1
        if self._slow_batches == MOST_FOR_FIXED_SHAPES:
            self._compile(list(self._compiled), dynamic=None)
            print(
                f"By step {trainer.global_step}, {self._slow_batches} batches have each needed compiling. From here "
                "the model is compiled for any shape, and a resume may not be bit-exact."
            )
        elif self._slow_batches == MOST_IN_ALL:
            self._compile([], None)
            print(
                f"From step {trainer.global_step} the model runs without compile: it reads a Python value that keeps "
                "changing. TORCH_LOGS=recompiles shows which."
            )
