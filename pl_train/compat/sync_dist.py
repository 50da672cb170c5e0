"""The collectives behind `self.log(sync_dist=True)`, which Lightning pairs across ranks by their order alone."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection, _ResultMetric
from torch import Tensor

from pl_train.compat.patching import replaced
from pl_train.compat.results import _collection, _describe, _recreate

Share = dict[str, Any]  # how a value is logged, and this rank's part of it


def _is_synced(result: _ResultMetric) -> bool:
    sync = result.meta.sync
    if result.is_tensor:
        return sync.should and not sync.rank_zero_only and sync.group is None
    return result.value.sync_on_compute and not sync.rank_zero_only and result.value.process_group is None


def _name(result: _ResultMetric) -> str:
    return f"{result.meta.fx}.{result.meta.name}"


@contextmanager
def routing_step_values(
    trainer: Trainer, reduce: Callable[[str, str, Tensor], Tensor], on_batch_end: Callable[[int | None], None]
) -> Iterator[None]:
    """Call `reduce(name, operation, value)` in place of Lightning's all-reduce of a value that is logged `on_step`.

    `on_batch_end` gets the loader's index after the batch's last hook, before its values go to the loggers.
    """
    connector = trainer._logger_connector
    stock_update, stock_end = _ResultMetric.update, connector.on_batch_end

    def update(self: _ResultMetric, value: Any, batch_size: int) -> None:
        if not (self.meta.on_step and self.is_tensor and _is_synced(self)):
            stock_update(self, value, batch_size)
            return
        with replaced(self.meta.sync, "_fn", partial(reduce, _name(self), self.meta.reduce_fx.__name__)):
            stock_update(self, value, batch_size)

    def end_batch() -> None:
        on_batch_end(_collection(trainer).dataloader_idx)
        stock_end()

    with replaced(_ResultMetric, "update", update), replaced(connector, "on_batch_end", end_batch):
        yield


@contextmanager
def routing_epoch_values(trainer: Trainer, settle: Callable[[bool], None]) -> Iterator[None]:
    """Call `settle(True)` before a read would compute synced values, and `settle(False)` after epoch-end hooks."""
    connector = trainer._logger_connector
    stock_metrics, stock_hook = _ResultCollection.metrics, call._call_lightning_module_hook
    stock_end = connector.on_epoch_end

    def metrics(self: _ResultCollection, on_step: bool) -> Any:
        if not on_step and self is trainer._results and uncomputed(trainer):
            settle(True)
        return stock_metrics(self, on_step)

    def module_hook(caller: Trainer, hook_name: str, *args: Any, **kwargs: Any) -> Any:
        returned = stock_hook(caller, hook_name, *args, **kwargs)
        if hook_name == "on_train_epoch_end" and caller is trainer:  # the callbacks that monitor a value come next
            settle(False)
        return returned

    def end_epoch() -> None:
        settle(False)
        stock_end()

    with (
        replaced(_ResultCollection, "metrics", metrics),
        replaced(call, "_call_lightning_module_hook", module_hook),
        replaced(connector, "on_epoch_end", end_epoch),
    ):
        yield


def step_shares(trainer: Trainer, names: Collection[str]) -> dict[str, Share]:
    return {key: _describe(each) for key, each in _collection(trainer).valid_items() if _name(each) in names}


def set_step_value(trainer: Trainer, key: str, share: Share, value: Tensor) -> None:
    result = _result(trainer, key, share)
    result._forward_cache = value.to(trainer.strategy.root_device)


def _epoch_results(trainer: Trainer) -> dict[str, _ResultMetric]:
    return {key: each for key, each in _collection(trainer).valid_items() if each.meta.on_epoch and _is_synced(each)}


def uncomputed(trainer: Trainer) -> list[str]:
    """The keys of the epoch's values whose next read needs the other ranks."""
    results = _epoch_results(trainer).items()
    return [key for key, each in results if each._computed is None and (each.is_tensor or each.value._computed is None)]


def epoch_shares(trainer: Trainer) -> dict[str, Share]:
    return {key: _describe(each) for key, each in _epoch_results(trainer).items()}


def compute_together(trainer: Trainer, key: str, share: Share) -> None:
    """Compute an epoch's value as Lightning does, which all ranks must do at once."""
    result = _result(trainer, key, share)
    result._computed = None
    result.compute()


def _result(trainer: Trainer, key: str, share: Share) -> _ResultMetric:
    """This rank's record of `key`, which is made if only other ranks have logged it."""
    results = _collection(trainer)
    if key not in results:
        results[key] = _recreate(trainer, share)
        if not share["is_tensor"]:
            results[key].value = trainer.lightning_module.get_submodule(share["meta"]["metric_attribute"])
    results[key].has_reset = False
    return results[key]
