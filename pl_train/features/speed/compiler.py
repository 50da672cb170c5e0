"""`speed.compile`: chooses what is compiled, and uses the compiled code in training steps only."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer

from pl_train.compat.compiler import compiler_settings, watching_double_backward
from pl_train.compat.loop_state import current_step
from pl_train.compat.step import Step, around_each_step
from pl_train.feature import Context, Feature
from pl_train.features.speed import Speed
from pl_train.features.speed.compiled_step import CompiledStep
from pl_train.features.speed.compiled_submodules import CompiledSubmodules
from pl_train.features.speed.inspection.inspector import StepInspector, names_create_graph
from pl_train.features.speed.verdicts import EVERYTHING, STEP, Rejection, Verdicts, explain
from pl_train.features.speed.verified import Rejected
from pl_train.hooks import SafePoint

# Counted in batches that needed new code.
MAX_STATIC_RECOMPILES = 4
MAX_RECOMPILES = 10


class Compiler(Feature):
    """Compiles all of `training_step` where that is safe, and else the outermost submodules for which it is.

    The run's first batch is eager, and is inspected to decide. Validation is eager, and so agrees with `validate`.
    Code that one rank rejects is eager on that rank at once, and on the others from the next step.
    """

    before = {"Checkpointer": "the ranks share their verdicts before these are saved"}
    saves = {
        "compiling": "For each rank: the `scope` that is compiled, and the `numbers` that it was compiled for.",
        "compared": "For each rank: the `trusted` graphs, the `rejected` code, and the number of `recompiles`.",
    }

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.versions: list[str | None] = []  # gets an item whenever other code takes over
        # A run that was begun without this entry has compiled its submodules.
        compiling = self._saved("compiling", {"scope": "children" if context.saved else None, "numbers": {}})
        compared = self._saved("compared", {"trusted": {}, "rejected": [], "recompiles": 0})
        self._scope: Literal["step", "children"] | None = compiling["scope"]
        self._numbers: dict[str, float] = dict(compiling["numbers"])
        self.verdicts = Verdicts(dict(compared["trusted"]), list(compared["rejected"]))
        self._recompiles: int = compared["recompiles"]
        self._is_on = self._is_on_any_rank = False
        self._first_batch = ExitStack()
        self._double_backwards: list[bool] = []
        self._inspector: StepInspector | None = None
        self._step: CompiledStep | None = None
        self._training_step: Callable[..., Any] | None = None
        self._submodules: CompiledSubmodules | None = None

    def _saved(self, entry: str, default: dict[str, Any]) -> dict[str, Any]:
        ranks = self.context.saved.get(entry, [default])
        return ranks[self.ranks.rank % len(ranks)]

    def on_model_ready(self, trainer: Trainer) -> None:
        self._module, self._is_on = trainer.lightning_module, "compile" in self.find(Speed).active
        if self._is_on:
            cleanup = self.context.cleanup
            cleanup.enter_context(compiler_settings())
            self._submodules = CompiledSubmodules(trainer, self.verdicts, self._reject, cleanup)
            cleanup.callback(self._stop)
            cleanup.enter_context(self._first_batch)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_on_any_rank = self.ranks.any(self._is_on)  # a node may lack a C++ compiler
        if self._is_on:
            self._compile()
            around_each_step(trainer, self._take)

    def _take(self, step: Step) -> dict[str, Any]:
        if self._scope is None:
            self._inspector = StepInspector(self._module)
            return self._inspector.run(step)
        if not self._step:
            return step.run()
        if (training_step := self._module.training_step) != self._training_step:
            # One object for as long as it is the same step, so that CUDA graphs see no change.
            self._training_step, self._compiled_step = training_step, partial(self._run_step, training_step)
        return step.run_with(self._compiled_step)

    def _run_step(self, training_step: Callable[..., Any], *arguments: Any) -> Any:
        if self._step:
            try:
                return self._step.run(training_step, *arguments)
            except Rejected as rejected:
                self._reject(STEP, rejected)
            self.run_compiled()
        return training_step(*arguments)

    def _compile(self) -> None:
        """Make sure of code for the scope. What has not been rejected keeps the code that it has."""
        self.versions.append(self._scope)
        if self._submodules is None or self._recompiles >= MAX_RECOMPILES:
            return
        # With code for each shape, a batch's result does not depend on which came before, so a resume is exact.
        dynamic = False if self._recompiles < MAX_STATIC_RECOMPILES else None
        if self._scope == "step":
            self._step = self._step or CompiledStep(self._module.trainer, self.verdicts, self._numbers, dynamic)
        elif self._scope == "children":
            self._submodules.choose(dynamic)

    def _stop(self) -> None:
        self._step = None
        if self._submodules:
            self._submodules.clear()

    def _reject(self, name: str, why: Rejected) -> None:
        # A submodule's trial cannot show this, as the step differentiates the submodule's output later.
        if name == STEP and (any(self._double_backwards) or names_create_graph(self._module)):
            name, why = EVERYTHING, Rejected("the step uses `create_graph`, and compiled code has no double backward")
        self.verdicts.reject(Rejection(name, current_step(self._module.trainer), str(why), why.needs_equal_draws))
        self._fall_back(name)

    def _fall_back(self, name: str) -> None:
        if name in (STEP, EVERYTHING) and self._scope != "children":
            self._scope, self._step, self._recompiles = "children", None, 0
        self._compile()

    def on_safe_point(self, trainer: Trainer, point: SafePoint) -> None:
        if self._is_on_any_rank and (point.position or point.ends_epoch) and (news := self.verdicts.share(self.ranks)):
            for name in [each.name for each in news if each.name not in self.verdicts.rejected]:
                self.verdicts.rejected.append(name)
                self._fall_back(name)
            print(*explain(news, bool(self._submodules)), sep="\n")

    def on_train_batch_start(self, *_: Any) -> None:
        self.run_compiled()
        if self._is_on and self._scope is None:
            self._double_backwards = self._first_batch.enter_context(watching_double_backward())

    def run_compiled(self) -> None:
        if self._submodules:
            self._submodules.run_compiled()

    def run_eager(self) -> None:
        if self._submodules:
            self._submodules.run_eager()

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if pl_module.automatic_optimization:
            self.run_eager()  # before a callback can use the model for something else, such as sampling

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self.run_eager()
        if self._is_on and self._scope is None:
            self._first_batch.close()
            self._choose_scope(pl_module)
        elif self.verdicts.has_new_code:
            self._count_recompile(current_step(trainer) + 1)

    def _choose_scope(self, module: LightningModule) -> None:
        inspector, self._inspector = self._inspector, None
        if not module.automatic_optimization:
            self._reject(STEP, Rejected("the module uses manual optimization"))
        elif inspector and (inspector.findings or inspector.has_fed_metric or any(self._double_backwards)):
            self._reject(STEP, Rejected([*inspector.findings, "the step feeds a torchmetrics metric"][0]))
        elif inspector:
            self._scope = "step"
            self._compile()

    def _count_recompile(self, step: int) -> None:
        self._recompiles, self.verdicts.has_new_code = self._recompiles + 1, False
        if self._recompiles in (MAX_STATIC_RECOMPILES, MAX_RECOMPILES):
            self._stop()
            self._compile()
        if self._recompiles == MAX_STATIC_RECOMPILES:
            print(
                f"By step {step}, {self._recompiles} batches have each needed compiling. From here on "
                "the model is compiled for any shape, and a resume may not be bit-exact."
            )
        elif self._recompiles == MAX_RECOMPILES:
            self.verdicts.rejected.append(EVERYTHING)
            print(
                f"From step {step} the model runs without compile: it reads a Python value that keeps "
                "changing. TORCH_LOGS=recompiles shows which."
            )

    def why_inexact(self, trainer: Trainer) -> str | None:
        if (self._step or self._submodules) and self._recompiles >= MAX_STATIC_RECOMPILES:
            return "the model is compiled for any shape, and such code depends on the batches that came before"
        return None

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        trusted, rejected = dict(self.verdicts.trusted), list(self.verdicts.rejected)
        entries = {
            "compiling": {"scope": self._scope, "numbers": dict(self._numbers)},
            "compared": {"trusted": trusted, "rejected": rejected, "recompiles": self._recompiles},
        }
        ranks = self.ranks.gather(entries)
        return {name: [each[name] for each in ranks] for name in entries}

    def describe_result(self) -> dict[str, str]:
        lines = "\n".join(self.verdicts.describe())
        return {"speed": lines} if self._is_on and lines else {}

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, RuntimeError) and (self._step or self._submodules):
            exception.add_note("The model was compiled. `--speed.compile false` runs it eagerly.")
        self._stop()
