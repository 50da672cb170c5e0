"""`speed.compile`: chooses what is compiled, and runs that in training steps alone."""

import os
import shutil
import sysconfig
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torchmetrics import Metric, MetricCollection

from pl_train.checkpoint.storage import KEY
from pl_train.distributed.team import Team
from pl_train.errors import first_line
from pl_train.internals.fast import CompileError, compiled_graphs, compiler_settings
from pl_train.internals.stepping import Step, around_each_step
from pl_train.speed.compiled_step import CompiledStep
from pl_train.speed.watching.watch import Watch
from pl_train.speed.wrapping import Forward, Wrapping

# Counted in batches that needed new code.
MOST_FOR_FIXED_SHAPES = 4
MOST_IN_ALL = 10


def compile_obstacle(module: LightningModule, device: torch.device) -> str | None:
    if device.type not in ("cpu", "cuda"):
        return "it takes a CPU or a CUDA GPU"
    if not module.automatic_optimization and not _parts(module):
        return "the module steps by hand, and none of its children is more than a single layer"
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
    """The run's first batch is plain Python, and is watched. Its findings decide the scope of compiling: all of
    `training_step`, or only the module's children. Validation compiles nothing, and so agrees with `validate`."""

    def __init__(self, saved: dict[str, Any], team: Team) -> None:
        super().__init__()
        self.team = team
        self.versions: list[str | None] = []  # gets an item whenever other code takes over
        # A run that was begun without this record has compiled its children.
        ranks = saved.get("compiling", [{"scope": "children" if saved else None, "numbers": {}}])
        own = ranks[team.rank % len(ranks)]
        self._scope: Literal["step", "children"] | None = own["scope"]
        self._numbers: dict[str, float] = dict(own["numbers"])
        self._is_on = False
        self._watch: Watch | None = None
        self._step: CompiledStep | None = None
        self._forwards: list[Forward] = []
        self._children: dict[Forward, Callable[..., Any]] = {}
        # With code for each shape, a batch's result does not depend on which came before, so a resume is exact.
        self._dynamic: bool | None = False
        self._graphs = self._slow_batches = 0

    def start(self, module: LightningModule) -> None:
        self._module, self._is_on = module, True
        self.undo.enter_context(compiler_settings())
        self._forwards = [self.wrap(child) for child in _parts(module)]
        self.undo.callback(self._stop)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_on:
            self._training_step = pl_module.training_step
            self._compile()
            self._stand_in = self._run_step  # one object for all steps, so that a snapshot has no change to look into
            around_each_step(trainer, self._take)

    def _take(self, step: Step) -> dict[str, Any]:
        if self._scope is None:
            self._watch = Watch(self._module)
            return self._watch.run(step)
        return step.run_with(self._stand_in) if self._step else step.run()

    def _compile(self) -> None:
        self._stop()
        if self._scope == "step":
            self._step = CompiledStep(self._module, self._training_step, self._numbers, self._dynamic)
        elif self._scope == "children":
            self._children = {each: torch.compile(each.__wrapped__, dynamic=self._dynamic) for each in self._forwards}

    def _stop(self) -> None:
        self.run_plainly()
        self._step, self._children = None, {}
        self.versions.append(self._scope)

    def _run_step(self, *arguments: Any) -> Any:
        assert self._step
        try:
            return self._step(*arguments)
        except CompileError as error:
            self._narrow(f"torch could not compile it as one graph ({first_line(error)})")
        self.run_compiled()
        return self._training_step(*arguments)

    def _narrow(self, reason: str) -> None:
        self._scope, self._slow_batches = "children", 0
        self._compile()
        what = "only the module's children are" if self._forwards else "nothing is"
        print(f"From step {self._module.global_step + 1:,} {what} compiled, as training_step cannot be: {reason}.")

    def on_train_batch_start(self, *_: Any) -> None:
        self._graphs = compiled_graphs()
        self.run_compiled()

    def run_compiled(self) -> None:
        for forward, compiled in self._children.items():
            forward.run = compiled

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if pl_module.automatic_optimization:
            self.run_plainly()  # before a callback can use the model for something else, such as sampling

    def run_plainly(self) -> None:
        for forward in self._children:
            forward.run = forward.__wrapped__

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self.run_plainly()
        if self._is_on and self._scope is None:
            self._choose_scope(pl_module)
        elif self._step and self._step.obstacle:
            self._narrow(self._step.obstacle)
        elif (self._step or self._children) and compiled_graphs() != self._graphs:
            self._note_slow_batch(trainer.global_step)

    def _choose_scope(self, module: LightningModule) -> None:
        if not module.automatic_optimization:
            self._narrow("the module steps by hand")
        elif self._watch and (self._watch.findings or self._watch.has_fed_metric):
            self._narrow([*self._watch.findings, "the step feeds a torchmetrics metric"][0])
        elif self._watch:
            self._scope = "step"
            self._compile()
        self._watch = None

    def _note_slow_batch(self, step: int) -> None:
        self._slow_batches += 1
        if self._slow_batches == MOST_FOR_FIXED_SHAPES:
            self._dynamic = None
            self._compile()
            print(
                f"By step {step}, {self._slow_batches} batches have each needed compiling. From here "
                "the model is compiled for any shape, and a resume may not be bit-exact."
            )
        elif self._slow_batches == MOST_IN_ALL:
            self._stop()
            print(
                f"From step {step} the model runs without compile: it reads a Python value that keeps "
                "changing. TORCH_LOGS=recompiles shows which."
            )

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        own = {"scope": self._scope, "numbers": dict(self._numbers)}
        checkpoint.setdefault(KEY, {})["compiling"] = self.team.gather(own)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if type(exception).__module__.startswith(("torch._dynamo", "torch._inductor")):
            exception.add_note("This came up in compiling. `--speed.compile false` runs the model as plain Python.")
        self.teardown()
