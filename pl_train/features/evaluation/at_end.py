"""Validates the final weights of a run that ends between validations, apart from its training."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping
from lightning.pytorch.utilities.model_helpers import is_overridden

from pl_train.compat import loop_state
from pl_train.compat.patching import replaced
from pl_train.errors import Stopped
from pl_train.feature import Context, Feature
from pl_train.features.checkpoint import is_saving
from pl_train.features.checkpoint.checkpointer import Checkpointer
from pl_train.features.logging.loggers import Loggers
from pl_train.hooks import user_callbacks
from pl_train.runtime.side_effects import undone

START_HOOKS = ("on_validation_start", "on_validation_epoch_start")


class EndValidation(Feature):
    """Validates the final weights after the last save, so that a run that is continued knows nothing of it."""

    requires = ("checkpoint", "logging")
    saves = {"validated_step": "The step of the latest validation."}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._validated_step = context.saved_by_this_run.get("validated_step")

    def is_enabled(self) -> bool:
        return self.settings.at_end and is_saving(self.context.built["trainer"])

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._validated_step = trainer.global_step

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        return {"validated_step": self._validated_step}

    def on_training_ending(self, trainer: Trainer) -> None:
        if not trainer.enable_validation or self._validated_step == trainer.global_step:
            return
        try:
            with _unseen(trainer), undone(trainer):
                row, metrics = loop_state.validate_again(trainer)
        except BaseException as error:
            if not isinstance(error, Stopped):
                error.add_note("This is the validation of the final weights. `evaluation.at_end: false` skips it.")
            raise
        if metrics:
            self.find(Loggers).metrics_file.log_metrics(row, row.pop("step"))
        self.find(Checkpointer).offer_final_weights(trainer, metrics)


@contextmanager
def _unseen(trainer: Trainer) -> Iterator[None]:
    """Keep a validation from saving, stopping or scheduling anything."""
    schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
    states = [copy.deepcopy(each.state_dict()) for each in schedulers]
    rates = [(group, group["lr"]) for each in trainer.optimizers for group in each.param_groups if "lr" in group]
    with ExitStack() as stack:
        stack.enter_context(replaced(trainer, "save_checkpoint", lambda *_, **__: None))
        stack.enter_context(replaced(trainer, "should_stop", trainer.should_stop))
        # This hook is where results are acted on. It is needed only to undo what a start hook has done.
        for owner in (trainer.lightning_module, *user_callbacks(trainer)):
            parent = LightningModule if isinstance(owner, LightningModule) else Callback
            if isinstance(owner, Checkpoint | EarlyStopping) or not any(
                is_overridden(name, owner, parent) for name in START_HOOKS
            ):
                stack.enter_context(replaced(owner, "on_validation_end", None))
        yield
    for scheduler, state in zip(schedulers, states, strict=True):
        scheduler.load_state_dict(state)
    for group, rate in rates:
        group["lr"] = rate
