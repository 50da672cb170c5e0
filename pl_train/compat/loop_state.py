"""The state of Lightning's loops that an exact resume must read and set."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.fabric.utilities.data import _set_sampler_epoch, sized_len
from lightning.pytorch import Trainer
from lightning.pytorch.trainer import call


@contextmanager
def at_epoch(trainer: Trainer, epoch: int) -> Iterator[None]:
    progress = trainer.fit_loop.epoch_progress.current
    now, progress.completed = progress.completed, epoch
    try:
        yield
    finally:
        progress.completed = now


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


def validates_in_lockstep(trainer: Any) -> bool:
    return trainer.fit_loop.epoch_loop.val_loop.is_in_lockstep


def set_sampler_epochs(trainer: Trainer) -> None:
    assert trainer.fit_loop._combined_loader is not None
    for loader in trainer.fit_loop._combined_loader.flattened:
        _set_sampler_epoch(loader, trainer.current_epoch)


def repeat_epoch_start(trainer: Trainer) -> None:
    call._call_callback_hooks(trainer, "on_train_epoch_start")
    call._call_lightning_module_hook(trainer, "on_train_epoch_start")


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
