"""The state of Lightning's loops that an exact resume must read and set."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning.fabric.utilities.data import _set_sampler_epoch, sized_len
from lightning.pytorch import Trainer
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.states import RunningStage

from pl_train.compat.patching import replaced
from pl_train.hooks import hooks

METRICS = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")


@contextmanager
def at_epoch(trainer: Trainer, epoch: int) -> Iterator[None]:
    progress = trainer.fit_loop.epoch_progress.current
    now, progress.completed = progress.completed, epoch
    try:
        yield
    finally:
        progress.completed = now


def current_step(trainer: Trainer) -> int:
    """The `step` of this batch's row of metrics. Unlike `global_step`, it counts a batch with two optimizers once."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def next_step(trainer: Trainer, position: str | None) -> int:
    """The step that follows a safe point. Lightning counts one as done only after its validation."""
    return current_step(trainer) + (position == "validation")


def next_step_in(checkpoint: dict[str, Any], position: str | None) -> int:
    """The first step of a fit that resumes from `checkpoint`."""
    counts = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.state_dict", {})
    return counts.get("_batches_that_stepped", checkpoint.get("global_step", 0)) + (position == "validation")


def read(trainer: Trainer) -> dict[str, Any]:
    epoch_loop, fetcher = trainer.fit_loop.epoch_loop, trainer.fit_loop._data_fetcher
    assert fetcher is not None
    return {
        "batches": epoch_loop.batch_progress.current.ready,
        "is_last_batch": epoch_loop._num_ready_batches_reached(),
        "fetched": fetcher.fetched,
        "prefetched": len(getattr(fetcher, "batches", ())),
        "cycled": list(getattr(fetcher.combined_loader._iterator, "_consumed", ())),
        "validation_steps": dict(epoch_loop.val_loop._seen_batches_per_dataloader),
    }


def remake_validation_loaders(trainer: Trainer, were_made: bool, saved: dict[str, Any]) -> None:
    val_loop = trainer.fit_loop.epoch_loop.val_loop
    if not were_made:
        val_loop._combined_loader = None
    elif val_loop._combined_loader is None:
        trainer.validating = True
        val_loop.setup_data()
        trainer.training = True
    val_loop._seen_batches_per_dataloader.update(saved["validation_steps"])


def validate_again(trainer: Trainer) -> tuple[dict[str, Any], dict[str, Any]]:
    """Validate after the last epoch, and leave Lightning's counters, metrics and loggers as they were.

    Return the row that would have been logged, and the callback metrics that are new.
    """
    connector, epoch_loop = trainer._logger_connector, trainer.fit_loop.epoch_loop
    loop, epoch, before = epoch_loop.val_loop, max(0, trainer.current_epoch - 1), dict(trainer.callback_metrics)
    with ExitStack() as stack:
        for owner, names in ((connector, METRICS), (loop, ("batch_progress", "_seen_batches_per_dataloader"))):
            for name in names:
                copied = copy.copy if owner is connector else copy.deepcopy
                stack.enter_context(replaced(owner, name, copied(getattr(owner, name))))
        stack.enter_context(replaced(connector, "log_metrics", lambda *_, **__: None))
        stack.enter_context(replaced(trainer.state, "stage", RunningStage.VALIDATING))
        stack.enter_context(at_epoch(trainer, epoch))
        logged = {name: value for each in loop.run() for name, value in each.items()}
        new = {name: value for name, value in trainer.callback_metrics.items() if value is not before.get(name)}
    return {"step": max(0, epoch_loop._batches_that_stepped - 1), "epoch": epoch} | logged, new


def predict_batch(trainer: Trainer, batch: Any, batch_idx: int, loader: int) -> Any:
    """Call `predict_step` as the loop would, without its hooks."""
    loop = trainer.predict_loop
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=loader)
    batch = trainer.strategy.batch_to_device(batch, dataloader_idx=loader)
    arguments = loop._build_kwargs(batch, batch_idx, loader if loop.num_dataloaders > 1 else None)
    return trainer.strategy.predict_step(*loop._build_step_args_from_hook_kwargs(arguments, "predict_step"))


def validates_in_lockstep(trainer: Any) -> bool:
    return trainer.fit_loop.epoch_loop.val_loop.is_in_lockstep


def set_sampler_epochs(trainer: Trainer) -> None:
    assert trainer.fit_loop._combined_loader is not None
    for loader in trainer.fit_loop._combined_loader.flattened:
        _set_sampler_epoch(loader, trainer.current_epoch)


def repeat_epoch_start(trainer: Trainer) -> None:
    call._call_callback_hooks(trainer, "on_train_epoch_start")
    call._call_lightning_module_hook(trainer, "on_train_epoch_start")
    for hook in hooks(trainer, "after_start_hooks"):
        hook(trainer)


def load_checkpoint_again(trainer: Trainer) -> None:
    trainer._checkpoint_connector.restore(trainer.ckpt_path)


def continue_fetching(trainer: Trainer, saved: dict[str, Any]) -> None:
    """Attach the fetcher to loaders whose next `iter` continues in the middle of the epoch."""
    fetcher = trainer.fit_loop._data_fetcher
    assert fetcher is not None
    iter(fetcher)
    fetcher.fetched = saved["fetched"]
    if saved["cycled"]:
        fetcher.combined_loader._iterator._consumed = list(saved["cycled"])  # type: ignore[union-attr]


def move_to_batch(trainer: Trainer, batches: int) -> None:
    """Continue as if `batches` of this epoch were done, after a change in how the epoch is divided."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    progress.reset_on_run()
    progress.current.increment_by(batches)
    progress.is_last_batch = batches >= trainer.num_training_batches
    ahead = sized_len(trainer.fit_loop._combined_loader) is None
    continue_fetching(trainer, {"fetched": batches + ahead, "cycled": []})
