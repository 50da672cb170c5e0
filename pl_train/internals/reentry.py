"""The pieces of loop, loader and DDP state that an exact resume must read and set."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.fabric.utilities.data import _set_sampler_epoch, sized_len
from lightning.pytorch import Trainer
from lightning.pytorch.trainer import call
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset


def is_indexed(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def changed_loader(loader: DataLoader[Any], **attributes: Any) -> DataLoader[Any]:
    """A copy of `loader`, also with those attributes changed that a DataLoader refuses to have set."""
    twin = copy.copy(loader)
    vars(twin).update(attributes, _iterator=None)
    return twin


def with_indices(loader: DataLoader[Any], indices: Any) -> DataLoader[Any]:
    """A copy of a map-style `loader`, with workers of its own, that loads what `indices` yields."""
    return changed_loader(loader, **{"sampler" if loader.batch_sampler is None else "batch_sampler": indices})


def without_workers(loader: Any) -> Any:
    if not isinstance(loader, DataLoader) or not loader.num_workers:
        return loader
    return changed_loader(loader, num_workers=0, persistent_workers=False, prefetch_factor=None, timeout=0)


def indices_of(loader: DataLoader[Any]) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def batch_size_of(loader: Any) -> int | None:
    """The samples in a full batch, where the loader tells. Of several loaders, the first's."""
    if isinstance(loader, dict | list | tuple):
        return batch_size_of(next(iter(loader.values() if isinstance(loader, dict) else loader), None))
    return getattr(loader, "batch_size", None) or getattr(getattr(loader, "batch_sampler", None), "batch_size", None)


class LoaderWrapper:
    """Stands in for `loader` wherever Lightning looks for a length, a sampler or workers to shut down."""

    loader: Any

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    @property
    def sampler(self) -> Any:
        return getattr(self.loader, "sampler", None)

    @property
    def batch_sampler(self) -> Any:
        return getattr(self.loader, "batch_sampler", None)

    @property
    def _iterator(self) -> Any:
        return self.loader._iterator

    @_iterator.setter
    def _iterator(self, iterator: Any) -> None:
        self.loader._iterator = iterator


@contextmanager
def at_epoch(trainer: Trainer, epoch: int) -> Iterator[None]:
    progress = trainer.fit_loop.epoch_progress.current
    now, progress.completed = progress.completed, epoch
    try:
        yield
    finally:
        progress.completed = now


def loop_state(trainer: Trainer) -> dict[str, Any]:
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
    """Attach the fetcher to loaders whose next `iter` goes on from the middle of the epoch."""
    fetcher = trainer.fit_loop._data_fetcher
    assert fetcher is not None
    iter(fetcher)
    fetcher.fetched = saved["fetched"]
    if saved["cycled"]:
        fetcher.combined_loader._iterator._consumed = list(saved["cycled"])  # type: ignore[union-attr]


def move_to_batch(trainer: Trainer, batches: int) -> None:
    """Go on as if `batches` of this epoch were done, after a change in how the epoch is divided."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    progress.reset_on_run()
    progress.current.increment_by(batches)
    progress.is_last_batch = batches >= trainer.num_training_batches
    ahead = sized_len(trainer.fit_loop._combined_loader) is None
    continue_fetching(trainer, {"fetched": batches + ahead, "cycled": []})


def rebuild_buckets(ddp: DistributedDataParallel, order: list[torch.nn.Parameter]) -> None:
    """Give a new DDP the buckets that it takes on after its first step, where gradients arrived in `order`.

    A gradient's place in its bucket decides the order in which three or more ranks sum it.
    """
    ddp.reducer.prepare_for_backward([])
    # Autograd runs the node that was made last first.
    torch.stack([parameter.flatten()[:0].sum().float() for parameter in reversed(order)]).sum().backward()
    ddp.reducer._rebuild_buckets()
    ddp._has_rebuilt_buckets = True
    ddp.zero_grad()
