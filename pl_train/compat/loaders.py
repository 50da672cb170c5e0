"""Copies and wrappers of torch's DataLoader."""

import copy
from typing import Any

from torch.utils.data import DataLoader, IterableDataset


def is_indexed(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def changed_loader(loader: DataLoader[Any], **attributes: Any) -> DataLoader[Any]:
    """A copy of `loader`, also with those attributes changed that a DataLoader refuses to have set."""
    changed = copy.copy(loader)
    vars(changed).update(attributes, _iterator=None)
    return changed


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
    """The size of a full batch, if the loader has one. Of several loaders, the first's."""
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
