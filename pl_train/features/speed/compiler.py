"""`speed.compile`: chooses what is compiled, and uses the compiled code in training steps only."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer

from pl_train.compat.step import Step, around_each_step
from pl_train.compat.torch import CompileError, compiled_graphs, compiler_settings
from pl_train.errors import first_line
from pl_train.feature import Context, Feature
from pl_train.features.speed import Speed
from pl_train.features.speed.compiled_step import CompiledStep
from pl_train.features.speed.inspection.inspector import StepInspector
from pl_train.features.speed.requirements import compilable_submodules
from pl_train.runtime.forward import Forward, wrap_forward

# Counted in batches that needed new code.
MAX_STATIC_RECOMPILES = 4
MAX_RECOMPILES = 10


class Compiler(Feature):
    """Compiles all of `training_step` where that is safe, and else the module's submodules.

    The run's first batch is eager, and is inspected to decide. Validation is eager, and so agrees with `validate`.
    """

    saves = {"compiling": "For each rank: the `scope` that is compiled, and the `numbers` that it was compiled for."}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.versions: list[str | None] = []  # gets an item whenever other code takes over
        # A run that was begun without this entry has compiled its submodules.
        ranks = context.saved.get("compiling", [{"scope": "children" if context.saved else None, "numbers": {}}])
        own = ranks[self.ranks.rank % len(ranks)]
        self._scope: Literal["step", "children"] | None = own["scope"]
        self._numbers: dict[str, float] = dict(own["numbers"])
        self._is_on = False
        self._inspector: StepInspector | None = None
        self._step: CompiledStep | None = None
        self._forwards: list[Forward] = []
        self._compiled: dict[Forward, Callable[..., Any]] = {}
        # With code for each shape, a batch's result does not depend on which came before, so a resume is exact.
        self._dynamic: bool | None = False
        self._graphs = self._recompiles = 0

    def on_model_ready(self, trainer: Trainer) -> None:
        self._module, self._is_on = trainer.lightning_module, "compile" in self.find(Speed).active
        if self._is_on:
            cleanup = self.context.cleanup
            cleanup.enter_context(compiler_settings())
            self._forwards = [wrap_forward(child, cleanup) for child in compilable_submodules(self._module)]
            cleanup.callback(self._stop)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_on:
            self._training_step = pl_module.training_step
            self._compile()
            self._compiled_step = self._run_step  # one object for all steps, so that a snapshot sees no change
            around_each_step(trainer, self._take)

    def _take(self, step: Step) -> dict[str, Any]:
        if self._scope is None:
            self._inspector = StepInspector(self._module)
            return self._inspector.run(step)
        return step.run_with(self._compiled_step) if self._step else step.run()

    def _compile(self) -> None:
        self._stop()
        if self._scope == "step":
            self._step = CompiledStep(self._module, self._training_step, self._numbers, self._dynamic)
        elif self._scope == "children":
            self._compiled = {each: torch.compile(each.__wrapped__, dynamic=self._dynamic) for each in self._forwards}

    def _stop(self) -> None:
        self.run_eager()
        self._step, self._compiled = None, {}
        self.versions.append(self._scope)

    def _run_step(self, *arguments: Any) -> Any:
        assert self._step
        try:
            return self._step(*arguments)
        except CompileError as error:
            self._fall_back(f"torch could not compile it as one graph ({first_line(error)})")
        self.run_compiled()
        return self._training_step(*arguments)

    def _fall_back(self, reason: str) -> None:
        self._scope, self._recompiles = "children", 0
        self._compile()
        what = "only the submodules are" if self._forwards else "nothing is"
        print(f"From step {self._module.global_step + 1:,} {what} compiled, as training_step cannot be: {reason}.")

    def on_train_batch_start(self, *_: Any) -> None:
        self._graphs = compiled_graphs()
        self.run_compiled()

    def run_compiled(self) -> None:
        for forward, compiled in self._compiled.items():
            forward.run = compiled

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if pl_module.automatic_optimization:
            self.run_eager()  # before a callback can use the model for something else, such as sampling

    def run_eager(self) -> None:
        for forward in self._compiled:
            forward.run = forward.__wrapped__

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self.run_eager()
        if self._is_on and self._scope is None:
            self._choose_scope(pl_module)
        elif self._step and self._step.blocker:
            self._fall_back(self._step.blocker)
        elif (self._step or self._compiled) and compiled_graphs() != self._graphs:
            self._count_recompile(trainer.global_step)

    def _choose_scope(self, module: LightningModule) -> None:
        if not module.automatic_optimization:
            self._fall_back("the module uses manual optimization")
        elif self._inspector and (self._inspector.findings or self._inspector.has_fed_metric):
            self._fall_back([*self._inspector.findings, "the step feeds a torchmetrics metric"][0])
        elif self._inspector:
            self._scope = "step"
            self._compile()
        self._inspector = None

    def _count_recompile(self, step: int) -> None:
        self._recompiles += 1
        if self._recompiles == MAX_STATIC_RECOMPILES:
            self._dynamic = None
            self._compile()
            print(
                f"By step {step}, {self._recompiles} batches have each needed compiling. From here on "
                "the model is compiled for any shape, and a resume may not be bit-exact."
            )
        elif self._recompiles == MAX_RECOMPILES:
            self._stop()
            print(
                f"From step {step} the model runs without compile: it reads a Python value that keeps "
                "changing. TORCH_LOGS=recompiles shows which."
            )

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        return {"compiling": self.ranks.gather({"scope": self._scope, "numbers": dict(self._numbers)})}

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if type(exception).__module__.startswith(("torch._dynamo", "torch._inductor")):
            exception.add_note("This error is from torch.compile. `--speed.compile false` runs the model eagerly.")
        self._stop()
