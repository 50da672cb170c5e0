"""Lightning's training step, as an object that can be run, replaced or counted."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.optim import Optimizer

from pl_train.compat.fast_step import HOOK
from pl_train.compat.patching import replaced


@dataclass(slots=True)
class Step:
    """What Lightning does with one batch: `training_step`, the backward pass and, when it is due, the update."""

    loop: Any
    inner: Callable[..., dict[str, Any]]
    optimizer: Optimizer
    batch_idx: int
    named_arguments: dict[str, Any]

    @property
    def arguments(self) -> tuple[Any, ...]:
        """Those of `training_step`: the batch, and its index if that is asked for."""
        return tuple(self.named_arguments.values())

    def run(self) -> dict[str, Any]:
        return self.inner(self.optimizer, self.batch_idx, self.named_arguments)

    def run_with(self, training_step: Callable[..., Any]) -> dict[str, Any]:
        attributes = vars(self.loop.trainer.lightning_module)
        before, attributes["training_step"] = attributes.get("training_step"), training_step
        try:
            return self.run()
        finally:
            if attributes.get("training_step") is training_step:  # else the step has replaced itself
                del attributes["training_step"]
                if before:
                    attributes["training_step"] = before

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        counts = self.loop.optim_progress.state_dict()
        try:
            yield
        finally:
            self.loop.optim_progress.load_state_dict(counts)

    def count(self) -> None:
        """Advance `global_step` and the related counters, as `run` does when it updates."""
        progress = self.loop.optim_progress.optimizer
        progress.zero_grad.increment_ready()
        progress.zero_grad.increment_started()
        progress.zero_grad.increment_completed()
        progress.step.increment_ready()
        progress.step.increment_completed()


def around_each_step(trainer: Trainer, take: Callable[[Step], dict[str, Any]]) -> None:
    """Have `take` run each step of automatic optimization. The last caller's is outermost."""
    loop = trainer.fit_loop.epoch_loop.automatic_optimization
    inner = loop.run
    vars(loop)["run"] = lambda *arguments: take(Step(loop, inner, *arguments))


@contextmanager
def as_in_training_step(module: LightningModule, with_precision: bool) -> Iterator[None]:
    precision = module.trainer.precision_plugin.train_step_context() if with_precision else nullcontext()
    with replaced(module, HOOK, "training_step"), precision:
        yield


def before_each_fetch(trainer: Trainer, listener: Callable[[], None]) -> None:
    loop = trainer.fit_loop.epoch_loop

    def announce() -> None:
        listener()
        type(loop)._on_before_fetch(loop)

    vars(loop)["_on_before_fetch"] = announce


def bare_training_step(trainer: Trainer, batch: Any) -> Any:
    """Call `training_step` on a batch from the loader, outside the loop and outside DDP."""
    module = trainer.lightning_module
    batch = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
    batch = trainer.strategy.batch_to_device(batch)
    index = [0] if is_param_in_hook_signature(module.training_step, "batch_idx", min_args=2) else []
    with trainer.precision_plugin.train_step_context():
        return module.training_step(batch, *index)
