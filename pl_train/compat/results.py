"""The running sums behind `self.log` and torchmetrics, which Lightning keeps out of its checkpoints."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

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
# The arguments of a `self.log` call that a checkpoint stores. The list is ours, and does not follow Lightning's.
LOG_FIELDS = ["fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "reduce_fx", "enable_graph"]
LOG_FIELDS += ["add_dataloader_idx", "dataloader_idx", "metric_attribute"]


def _collection(trainer: Trainer) -> _ResultCollection:
    assert trainer._results is not None
    return trainer._results


def _sums(result: _ResultMetric) -> dict[str, Tensor]:
    return {name: getattr(result, name) for name in SUMS if result.is_tensor and hasattr(result, name)}


def _describe(result: _ResultMetric) -> dict[str, Any]:
    meta, sync = result.meta, result.meta.sync
    return {
        "meta": {name: getattr(meta, name) for name in LOG_FIELDS} | {"reduce_fx": meta.reduce_fx.__name__},
        "sync": {"_should": sync.should, "rank_zero_only": sync.rank_zero_only},
        "is_tensor": result.is_tensor,
        "has_reset": result.has_reset,
        "sums": {name: each.detach().cpu() for name, each in _sums(result).items()},
        "latest": move_data_to_device(result._forward_cache, "cpu"),
    }


def _recreate(trainer: Trainer, saved: dict[str, Any]) -> _ResultMetric:
    meta = _Metadata(**{name: saved["meta"][name] for name in LOG_FIELDS})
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
    states: dict[str, dict[str, Any]] = {}
    for name, metric in module.named_modules():
        if isinstance(metric, Metric):
            sums = metric.metric_state.items()
            states[name] = {
                key: each.detach().clone() if isinstance(each, Tensor) else list(each) for key, each in sums
            }
            states[name]["_update_count"] = metric._update_count
    return states


def set_metric_states(module: nn.Module, states: dict[str, dict[str, Any]]) -> None:
    for name, metric in module.named_modules():
        if isinstance(metric, Metric) and name in states:
            for state, value in states[name].items():
                setattr(metric, state, value)
            metric._computed = None


def update_mark(metric: Metric) -> tuple[int, bool]:
    """Something that changes when `metric` is updated, also as a member of a MetricCollection."""
    return metric._update_count, metric._computed is None


def mark_updated(metric: Metric) -> None:
    """Have `metric` act as after an update, which some rank has made. A cached value would skip the next sync."""
    metric._update_count, metric._computed = max(1, metric._update_count), None


def metrics_in_use(trainer: Trainer) -> list[Metric]:
    """The Metrics that are submodules, or have been logged."""
    logged = [each.value for each in _collection(trainer).values()]
    return [each for each in (*trainer.lightning_module.modules(), *logged) if isinstance(each, Metric)]


def self_reducing_keys(trainer: Trainer) -> set[str]:
    """The epoch's values that are not in `epoch_sums`. Each rank must have logged them, to join their reduction."""
    per_epoch = [(key, each) for key, each in _collection(trainer).items() if each.meta.on_epoch and not each.has_reset]
    return {key for key, each in per_epoch if not each.is_tensor or each.meta.sync.group}


@contextmanager
def discarding_logs(trainer: Trainer) -> Iterator[None]:
    """Discard what the block logs, though the keys remain."""
    results = _collection(trainer)
    before = {key: _sums(result) for key, result in results.items() if result.is_tensor and not result.has_reset}
    yield
    for key, result in results.items():
        if result.is_tensor:
            empty = {name: default.to(result.value.device, copy=True) for name, default in result._defaults.items()}
            vars(result).update(before.get(key, empty))


def epoch_sums(trainer: Trainer) -> dict[str, dict[str, Any]]:
    """This rank's partial sums for each value that the current evaluation loader has logged for the epoch."""
    per_epoch = [
        (key, each) for key, each in _collection(trainer).valid_items() if each.is_tensor and each.meta.on_epoch
    ]
    return {
        key: _describe(each) for key, each in per_epoch if not (each.meta.sync.rank_zero_only or each.meta.sync.group)
    }


def set_epoch_value(trainer: Trainer, key: str, share: dict[str, Any], value: Tensor) -> None:
    """Set the epoch's value of `key`, also on a rank that never logged it."""
    results = _collection(trainer)
    if key not in results:
        results[key] = _recreate(trainer, share)
    results[key].has_reset = False
    results[key]._computed = value.to(trainer.strategy.root_device)


def logged_metric_objects(trainer: Trainer) -> dict[str, Any]:
    """The torchmetrics Metrics that `fit` has logged as objects, by name."""
    loop = trainer.fit_loop.epoch_loop
    logged = [*loop._results.values(), *loop.val_loop._results.values()]
    return {each.meta.name: each.value for each in logged if not each.is_tensor}


def logged_in_training(trainer: Trainer) -> list[str]:
    """The names that `self.log` has been called with, also of values that wait for the epoch's end."""
    return [result.meta.name for result in trainer.fit_loop.epoch_loop._results.values()]


def logs_training_epochs(trainer: Trainer) -> bool:
    return any(result.meta.on_epoch for result in trainer.fit_loop.epoch_loop._results.values())
