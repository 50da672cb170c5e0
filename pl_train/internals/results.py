"""The running sums behind `self.log` and torchmetrics, which Lightning keeps out of its checkpoints."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.fabric.utilities.apply_func import convert_tensors_to_scalars
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.connectors.logger_connector.result import (
    _Metadata,
    _ResultCollection,
    _ResultMetric,
    _Sync,
)
from torch import Tensor, nn
from torchmetrics import Metric

SUMS = ("value", "cumulated_batch_size")


class _Result(_ResultMetric):
    def to(self, device: torch.device) -> "_Result":  # type: ignore[override]
        # `self.log` calls this each time, and Lightning walks all the attributes to move nothing.
        if not (self.is_tensor and self.value.device == device):
            super().to(device)
        return self


class Results(_ResultCollection):
    def __setitem__(self, key: str, result: _ResultMetric) -> None:
        result.__class__ = _Result
        super().__setitem__(key, result)


def _collection(trainer: Trainer) -> _ResultCollection:
    assert trainer._results is not None
    return trainer._results


def _describe(result: _ResultMetric) -> dict[str, Any]:
    meta, sync = result.meta, result.meta.sync
    return {
        "meta": {field.name: getattr(meta, field.name) for field in fields(meta) if field.name != "_sync"}
        | {"reduce_fx": meta.reduce_fx.__name__},
        "sync": {"_should": sync.should, "rank_zero_only": sync.rank_zero_only},
        "is_tensor": result.is_tensor,
        "has_reset": result.has_reset,
        "sums": {
            name: getattr(result, name).detach().cpu() for name in SUMS if result.is_tensor and hasattr(result, name)
        },
        "latest": None if result._forward_cache is None else move_data_to_device(result._forward_cache, "cpu"),
    }


def _recreate(trainer: Trainer, saved: dict[str, Any]) -> _ResultMetric:
    meta = _Metadata(**saved["meta"])
    is_distributed = trainer._accelerator_connector.is_distributed
    meta.sync = _Sync(fn=trainer.strategy.reduce, **saved["sync"] | ({} if is_distributed else {"_should": False}))
    result = _ResultMetric(meta, saved["is_tensor"]).to(trainer.strategy.root_device)
    result._update_count = 1
    return result


def training_sums(trainer: Trainer) -> dict[str, Any]:
    connector = trainer._logger_connector
    results = _collection(trainer)
    return {
        # A value synced over a process group of the user's own cannot be described without that group.
        "results": {key: _describe(result) for key, result in results.items() if result.meta.sync.group is None},
        "metrics": move_data_to_device(metric_states(trainer.lightning_module), "cpu"),
        "callback_metrics": move_data_to_device(dict(connector._callback_metrics), "cpu"),
        "progress_bar_metrics": convert_tensors_to_scalars(dict(connector._progress_bar_metrics)),
        "first_batch": connector._first_loop_iter,
        "current_hook": connector._current_fx,
    }


def restore_training_sums(trainer: Trainer, saved: dict[str, Any]) -> None:
    module, connector, results = trainer.lightning_module, trainer._logger_connector, _collection(trainer)
    saved = move_data_to_device(saved, trainer.strategy.root_device)
    set_metric_states(module, saved["metrics"])
    results.clear()
    for key, each in saved["results"].items():
        result = _recreate(trainer, each)
        vars(result).update(each["sums"], _forward_cache=each["latest"], has_reset=each["has_reset"])
        if not each["is_tensor"]:
            attribute = each["meta"]["metric_attribute"]
            if attribute not in saved["metrics"]:
                continue
            result.value = module.get_submodule(attribute)
        results[key] = result
    connector._callback_metrics = saved["callback_metrics"]
    connector._progress_bar_metrics = saved["progress_bar_metrics"]
    connector._first_loop_iter, connector._current_fx = saved["first_batch"], saved["current_hook"]


def metric_states(module: nn.Module) -> dict[str, dict[str, Any]]:
    """A copy of what each torchmetrics Metric in `module` has accumulated."""
    return {
        name: {"_update_count": metric._update_count}
        | {
            state: value.detach().clone() if isinstance(value, Tensor) else list(value)
            for state, value in metric.metric_state.items()
        }
        for name, metric in module.named_modules()
        if isinstance(metric, Metric)
    }


def set_metric_states(module: nn.Module, states: dict[str, dict[str, Any]]) -> None:
    for name, metric in module.named_modules():
        if isinstance(metric, Metric) and name in states:
            for state, value in states[name].items():
                setattr(metric, state, value)
            metric._computed = None


@contextmanager
def discarding_logs(trainer: Trainer) -> Iterator[None]:
    """What is logged or added to a Metric in this block counts for nothing, though its keys remain."""
    results, module = _collection(trainer), trainer.lightning_module
    before = {
        key: {name: getattr(result, name) for name in SUMS if hasattr(result, name)}
        for key, result in results.items()
        if result.is_tensor and not result.has_reset
    }
    metrics = metric_states(module)
    yield
    for state in metrics.values():
        state["_update_count"] = max(1, state["_update_count"])  # or computing it warns
    set_metric_states(module, metrics)
    for key, result in results.items():
        if result.is_tensor:
            empty = {name: default.to(result.value.device, copy=True) for name, default in result._defaults.items()}
            vars(result).update(before.get(key, empty))


def epoch_sums(trainer: Trainer) -> dict[str, dict[str, Any]]:
    """This rank's share of each value that the current evaluation loader has logged for the epoch."""
    return {
        key: _describe(result)
        for key, result in _collection(trainer).valid_items()
        if result.is_tensor
        and result.meta.on_epoch
        and not result.meta.sync.rank_zero_only
        and result.meta.sync.group is None
    }


def set_epoch_value(trainer: Trainer, key: str, share: dict[str, Any], value: Tensor) -> None:
    """Fix the epoch's value of `key`, also on a rank that never logged it."""
    results = _collection(trainer)
    if key not in results:
        results[key] = _recreate(trainer, share)
    results[key].has_reset = False
    results[key]._computed = value.to(trainer.strategy.root_device)


def logs_training_epochs(trainer: Trainer) -> bool:
    return any(result.meta.on_epoch for result in trainer.fit_loop.epoch_loop._results.values())
