"""Decides for each step whether it is run, watched, captured or replayed."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from pl_train.internals.hooks import Hooks, feature
from pl_train.internals.stepping import Step, around_each_step, module_hooks, optimizer_hooks
from pl_train.optim.guard import Guard
from pl_train.speed.compiling import Compiler
from pl_train.speed.graphs import cuda, obstacles
from pl_train.speed.graphs.rates import Rates
from pl_train.speed.graphs.recordings import Passes, Recording, WholeStep
from pl_train.speed.watching import Unsafe
from pl_train.speed.watching.forms import form_of
from pl_train.speed.watching.snapshot import Snapshot
from pl_train.speed.watching.watch import Watch

MOST_GRAPHS = 8
MOST_SETBACKS = 5  # times that the graphs are thrown away, without enough replays between to pay for them
ENOUGH_REPLAYS = 30
MOST_MISSES = 200  # batches in a row that find no graph
MOST_FORMS = 2000


class Graphs(Hooks):
    """A form of batch is run once as ever, then once watched, and is captured when it comes a third time.

    The watched step has shown that it depends only on its batch and the snapshot, and changes neither. So the same
    Python would run again until the snapshot changes, and then all starts anew.
    """

    def __init__(self, compiler: Compiler) -> None:
        self.is_on = False  # `Speed` sets it
        self._compiler = compiler
        self._snapshot: Snapshot | None = None
        self._rates: Rates | None = None
        self._update_obstacle: str | None = None
        self._sightings: Counter[Hashable] = Counter()
        self._recordings: dict[Hashable, Recording] = {}
        self._batches = self._replays = self._replays_at_setback = self._setbacks = self._misses = 0
        self._settings: dict[str, Any] = {}
        self._said = ""
        self._update: ExitStack | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.is_on:
            self._trainer, self._recorder = trainer, cuda.Recorder(pl_module.device)
            self._guard = feature(trainer, Guard)
            around_each_step(trainer, self._take)

    def _take(self, step: Step) -> dict[str, Any]:
        if not self._batches and not obstacles.to_a_graphed_update(self._trainer, step.optimizer):
            self._rates = Rates(self._trainer.lightning_module.device)
        self._batches += 1
        run = step.run
        try:
            run = self._choose(step) if self.is_on else run
        except Unsafe as reason:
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
        form = form_of(step.arguments[0], tensors)
        sightings = self._sightings[form]
        if form not in self._recordings and sightings == 2 and len(self._recordings) < MOST_GRAPHS:
            self._recordings[form] = self._capture(step, snapshot)
        if form in self._recordings:
            self._replays, self._misses = self._replays + 1, 0
            return partial(self._replay, step, self._recordings[form], tensors)

        self._misses += 1
        if self._misses == MOST_MISSES:
            raise Unsafe("the batches seldom repeat their shapes, and their values other than tensors")
        if self._recordings and self._recorder.is_crowded():
            self._set_back("the GPU has no room for both a graph and the steps that run without one")
        if sightings == 0 and len(self._sightings) < MOST_FORMS:
            self._sightings[form] = 1
        elif sightings == 1 and len(self._recordings) < MOST_GRAPHS:
            if obstacle := obstacles.to_any_graph(self._trainer):
                raise Unsafe(obstacle)
            self._sightings[form] = 2
            return partial(self._watch, step)
        return step.run

    def _look_for_changes(self, step: Step) -> Snapshot:
        trainer, optimizer = self._trainer, step.optimizer
        if self._snapshot is None or (path := self._snapshot.change()):
            if self._snapshot:
                self._set_back(obstacles.to_any_graph(trainer) or f"`{path}` keeps changing")
            self._sightings.clear()
            roots = {"self": trainer.lightning_module, "the hooks of all modules": module_hooks()}
            roots["the compiled code"] = self._compiler.versions
            if self._rates:
                roots["optimizer.state"], roots["the optimizer's hooks"] = optimizer.state, optimizer_hooks(optimizer)
                roots["the optimizer's parameters"] = [group["params"] for group in optimizer.param_groups]
            self._snapshot, self._settings = Snapshot(roots, trainer.lightning_module.device), {}
        if self._rates and not self._update_obstacle:
            before, self._settings = self._settings, _update_settings(trainer, optimizer)
            if changed := [name for name in before if before[name] != self._settings.get(name)]:
                self._update_obstacle = f"{changed[0]} changes"
                self._drop_graphs()
        return self._snapshot

    def _why_not_whole(self, step: Step) -> str | None:
        return (
            self._update_obstacle
            or obstacles.to_a_graphed_update(self._trainer, step.optimizer)
            or obstacles.to_a_whole_step(self._trainer, step.optimizer)
            or (None if self._rates else "the optimizer has changed")
        )

    def _watch(self, step: Step) -> dict[str, Any]:
        watch = Watch(self._trainer.lightning_module)
        # Passes need no other stream: they are captured with parameters that no earlier step has touched.
        with nullcontext() if self._why_not_whole(step) else self._recorder.warming():
            outputs = watch.run(step)
        if watch.findings:
            self._give_up(watch.findings[0])
        return outputs

    def _capture(self, step: Step, snapshot: Snapshot) -> Recording:
        module, why_not_whole = self._trainer.lightning_module, self._why_not_whole(step)
        if self._rates and not why_not_whole:
            try:
                whole = WholeStep(module, step, snapshot).capture(step, self._recorder, self._rates, self._guard)
                self._say("a CUDA graph replays the whole step")
                return whole
            except Unsafe as reason:
                why_not_whole = self._update_obstacle = str(reason)
            finally:
                self._compiler.run_compiled()
            self._drop_graphs()
        passes = Passes(module, step, snapshot).capture(self._recorder)
        self._say(f"CUDA graphs replay the forward and backward passes, but not the update: {why_not_whole}")
        return passes

    def _replay(self, step: Step, recording: Recording, tensors: list[Tensor]) -> dict[str, Any]:
        self._compiler.run_plainly()  # for a callback that uses the model
        return recording.replay(step, tensors)

    @contextmanager
    def evaluating(self, trainer: Trainer) -> Iterator[None]:
        if self._recordings and self._recorder.is_crowded():
            self._drop_graphs()
        yield

    def _set_back(self, reason: str) -> None:
        has_paid = self._replays - self._replays_at_setback >= ENOUGH_REPLAYS
        self._setbacks, self._replays_at_setback = 1 if has_paid else self._setbacks + 1, self._replays
        if self._setbacks == MOST_SETBACKS:
            raise Unsafe(reason)
        if self._recordings:
            self._drop_graphs()

    def _drop_graphs(self) -> None:
        self._recordings.clear()
        self._recorder.release()

    def _give_up(self, reason: str) -> None:
        self._say(f"no CUDA graph is used: {reason}")
        self.is_on, self._snapshot = False, None
        self._drop_graphs()

    def _say(self, news: str) -> None:
        if news != self._said:
            self._said = news
            print(f"From step {self._trainer.global_step + 1:,} {news}.")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._batches:
            print(f"CUDA graphs replayed {self._replays:,} of {self._batches:,} batches.")

    def teardown(self, *_: Any, **__: Any) -> None:
        self._recordings.clear()
        self._snapshot = None

    on_exception = teardown


def _update_settings(trainer: Trainer, optimizer: Optimizer) -> dict[str, Any]:
    """The numbers that a graph of the update keeps as they were."""
    names = ("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm")
    settings = {f"trainer.{name}": getattr(trainer, name) for name in names}
    settings["the optimizer"] = (
        optimizer,
        id(optimizer.state),
        [id(group["params"]) for group in optimizer.param_groups],
    )
    for name in optimizer.defaults.keys() - {"lr"}:
        settings[f"the optimizer's `{name}`"] = [group[name] for group in optimizer.param_groups]
    return settings
