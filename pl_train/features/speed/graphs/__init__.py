"""`speed.cuda_graph`: decides for each step whether it is run, inspected, captured or replayed."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from pl_train.compat.loop_state import current_step
from pl_train.compat.step import Step, around_each_step
from pl_train.compat.torch import module_hooks, optimizer_hooks
from pl_train.feature import Context, Feature
from pl_train.features.guard import Guard
from pl_train.features.speed.compiler import Compiler
from pl_train.features.speed.graphs import blockers, cuda
from pl_train.features.speed.graphs.captures import Capture, Passes, WholeStep
from pl_train.features.speed.graphs.inputs import Rates
from pl_train.features.speed.inspection import NeedsPython
from pl_train.features.speed.inspection.inspector import StepInspector
from pl_train.features.speed.inspection.signature import signature_of
from pl_train.features.speed.inspection.snapshot import Snapshot

MAX_GRAPHS = 8
MAX_INVALIDATIONS = 5  # times that the graphs are thrown away, without enough replays between to pay for them
ENOUGH_REPLAYS = 30
MAX_MISSES = 200  # batches in a row that find no graph
MAX_SIGNATURES = 2000


class Graphs(Feature):
    """Replays steps as CUDA graphs, one for each batch signature.

    A signature's first batch is run, its second is inspected, and its third is captured. The inspected step has shown
    that it depends only on its batch and the snapshot, and changes neither. A change in the snapshot drops the graphs.
    """

    before = {"Compiler": "their step wrappers nest, so that a graph captures the compiled step"}
    requires = ("guard",)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._is_on = True
        self._snapshot: Snapshot | None = None
        self._training_step: Callable[..., Any] | None = None
        self._rates: Rates | None = None
        skips_spikes = context.config.settings.guard.skip_spikes
        self._update_blocker = "guard.skip_spikes decides on each step" if skips_spikes else None
        self._times_seen: Counter[Hashable] = Counter()
        self._captures: dict[Hashable, Capture] = {}
        self._batches = self._replays = self._replays_at_invalidation = self._invalidations = self._misses = 0
        self._settings: dict[str, Any] = {}
        self._last_message = ""
        self._update: ExitStack | None = None

    def is_enabled(self) -> bool:
        return bool(self.settings and self.settings.cuda_graph)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trainer, self._capturer = trainer, cuda.Capturer(pl_module.device)
        self._guard, self._compiler = self.find(Guard), self.find(Compiler)
        around_each_step(trainer, self._take)

    def _take(self, step: Step) -> dict[str, Any]:
        if not (self._batches or self._update_blocker or blockers.for_update(self._trainer, step.optimizer)):
            self._rates = Rates(self._trainer.lightning_module.device)
        self._batches += 1
        run = step.run
        try:
            run = self._choose(step) if self._is_on else run
        except NeedsPython as reason:
            self._give_up(str(reason))
        with ExitStack() as self._update:
            outputs = run()
        self._update = None
        return outputs

    def on_gradients_ready(self, trainer: Trainer, optimizer: Optimizer) -> None:
        if self._rates and self._update:
            self._rates.load(optimizer)
            self._update.enter_context(self._rates.used_by(optimizer))

    def _choose(self, step: Step) -> Callable[[], dict[str, Any]]:
        snapshot = self._look_for_changes(step)
        tensors: list[Tensor] = []
        signature = signature_of(step.arguments[0], tensors)
        times_seen = self._times_seen[signature]
        if signature not in self._captures and times_seen == 2 and len(self._captures) < MAX_GRAPHS:
            self._captures[signature] = self._capture(step, snapshot)
        if signature in self._captures:
            self._replays, self._misses = self._replays + 1, 0
            return partial(self._replay, step, self._captures[signature], tensors)

        self._misses += 1
        if self._misses == MAX_MISSES:
            raise NeedsPython("the batches seldom repeat their shapes, and their values other than tensors")
        if self._captures and self._capturer.is_short_of_memory():
            self._invalidate("the GPU has no room for both a graph and the steps that run without one")
        if times_seen == 0 and len(self._times_seen) < MAX_SIGNATURES:
            self._times_seen[signature] = 1
        elif times_seen == 1 and len(self._captures) < MAX_GRAPHS:
            if blocker := blockers.for_any_graph(self._trainer):
                raise NeedsPython(blocker)
            self._times_seen[signature] = 2
            return partial(self._inspect, step)
        return step.run

    def _look_for_changes(self, step: Step) -> Snapshot:
        trainer, optimizer = self._trainer, step.optimizer
        previous, self._training_step = self._training_step, trainer.lightning_module.training_step
        path = "self.training_step" if previous != self._training_step else None
        if self._snapshot is None or (path := path or self._snapshot.change()):
            if self._snapshot:
                self._invalidate(blockers.for_any_graph(trainer) or f"`{path}` keeps changing")
            self._times_seen.clear()
            roots = {"self": trainer.lightning_module, "the hooks of all modules": module_hooks()}
            roots["the compiled code"] = self._compiler.versions
            if self._rates:
                roots["optimizer.state"], roots["the optimizer's hooks"] = optimizer.state, optimizer_hooks(optimizer)
                roots["the optimizer's parameters"] = [group["params"] for group in optimizer.param_groups]
            self._snapshot, self._settings = Snapshot(roots, trainer.lightning_module.device), {}
        if self._rates and not self._update_blocker:
            before, self._settings = self._settings, _update_settings(trainer, optimizer)
            if changed := [name for name in before if before[name] != self._settings.get(name)]:
                self._update_blocker = f"{changed[0]} changes"
                self._drop_graphs()
        return self._snapshot

    def _why_not_whole(self, step: Step) -> str | None:
        return (
            self._update_blocker
            or blockers.for_update(self._trainer, step.optimizer)
            or blockers.for_whole_step(self._trainer, step.optimizer)
            or (None if self._rates else "the optimizer has changed")
        )

    def _inspect(self, step: Step) -> dict[str, Any]:
        inspector = StepInspector(self._trainer.lightning_module)
        # Passes need no other stream: they are captured with parameters that no earlier step has touched.
        with nullcontext() if self._why_not_whole(step) else self._capturer.warming():
            outputs = inspector.run(step)
        if inspector.findings:
            self._give_up(inspector.findings[0])
        return outputs

    def _capture(self, step: Step, snapshot: Snapshot) -> Capture:
        module, why_not_whole = self._trainer.lightning_module, self._why_not_whole(step)
        if self._rates and not why_not_whole:
            try:
                whole = WholeStep(module, step, snapshot).capture(step, self._capturer, self._rates, self._guard)
                self._announce("a CUDA graph replays the whole step")
                return whole
            except NeedsPython as reason:
                why_not_whole = self._update_blocker = str(reason)
            finally:
                self._compiler.run_compiled()
            self._drop_graphs()
        passes = Passes(module, step, snapshot).capture(self._capturer)
        self._announce(f"CUDA graphs replay the forward and backward passes, but not the update: {why_not_whole}")
        return passes

    def _replay(self, step: Step, capture: Capture, tensors: list[Tensor]) -> dict[str, Any]:
        self._compiler.run_eager()  # for a callback that uses the model
        return capture.replay(step, tensors)

    @contextmanager
    def evaluating(self, trainer: Trainer) -> Iterator[None]:
        if self._captures and self._capturer.is_short_of_memory():
            self._drop_graphs()
        yield

    def _invalidate(self, reason: str) -> None:
        has_paid = self._replays - self._replays_at_invalidation >= ENOUGH_REPLAYS
        self._invalidations, self._replays_at_invalidation = 1 if has_paid else self._invalidations + 1, self._replays
        if self._invalidations == MAX_INVALIDATIONS:
            raise NeedsPython(reason)
        if self._captures:
            self._drop_graphs()

    def _drop_graphs(self) -> None:
        self._captures.clear()
        self._capturer.release()

    def _give_up(self, reason: str) -> None:
        self._announce(f"no CUDA graph is used: {reason}")
        self._is_on, self._snapshot = False, None
        self._drop_graphs()

    def _announce(self, message: str) -> None:
        if message != self._last_message:
            self._last_message = message
            print(f"From step {current_step(self._trainer):,} {message}.")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._batches:
            print(f"CUDA graphs replayed {self._replays:,} of {self._batches:,} batches.")

    def teardown(self, *_: Any, **__: Any) -> None:
        self._captures.clear()
        self._snapshot = None

    on_exception = teardown


def _update_settings(trainer: Trainer, optimizer: Optimizer) -> dict[str, Any]:
    """The values that a graph of the update freezes."""
    names = ("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm")
    settings = {f"trainer.{name}": getattr(trainer, name) for name in names}
    settings["the optimizer"] = optimizer, id(optimizer.state), [id(each["params"]) for each in optimizer.param_groups]
    for name in optimizer.defaults.keys() - {"lr"}:
        settings[f"the optimizer's `{name}`"] = [group[name] for group in optimizer.param_groups]
    return settings
