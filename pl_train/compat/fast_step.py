"""Patches that make Lightning's steps cheaper, with the same results. `PL_TRAIN_FAST_STEP=0` disables them."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from lightning.fabric.utilities.apply_func import convert_tensors_to_scalars
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.core import module as core_module
from lightning.pytorch.loops import evaluation_loop, training_epoch_loop
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.logger_connector import _LoggerConnector, result
from lightning.pytorch.trainer.states import RunningStage, TrainerFn
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor

from pl_train.compat.patching import replaced

HOOK = "_current_fx_name"  # tells `self.log` where it is called from
_NOTHING = nullcontext()
_SIGNATURES: WeakKeyDictionary[Any, dict[Any, bool]] = WeakKeyDictionary()
_MOVE_RESULT = result._ResultMetric.to


def fast_steps(trainer: Trainer) -> AbstractContextManager[None]:
    """A context for the batches of one epoch or evaluation. Nothing is patched outside it."""
    is_patched = result._ResultMetric.to is _move_result
    return _NOTHING if is_patched or os.environ.get("PL_TRAIN_FAST_STEP") == "0" else _patched(trainer)


@contextmanager
def _patched(trainer: Any) -> Iterator[None]:
    loop, connector = trainer.fit_loop.epoch_loop, trainer._logger_connector
    selector, source = trainer._data_connector._datahook_selector, loop.val_loop._data_source
    patches: list[tuple[Any, str, Any]] = [
        *((each, "is_param_in_hook_signature", _takes) for each in (core_module, training_epoch_loop, evaluation_loop)),
        (selector, "get_instance", lru_cache(selector.get_instance)),
        (source, "is_defined", lru_cache(source.is_defined)),
        (Trainer, "_results", property(_results)),
        (result._ResultMetric, "to", _move_result),
        (LightningModule, "log", _cached_log(trainer, LightningModule.log)),
        # A `prog_bar` value stays a tensor until it is shown, as reading it is a host sync.
        (result, "convert_tensors_to_scalars", lambda value: value),
        (_LoggerConnector, "progress_bar_metrics", property(partial(_as_numbers, _BAR_METRICS))),
    ]
    if type(trainer.precision_plugin) in (Precision, MixedPrecision):
        patches.append((LightningModule, "clip_gradients", _unless_off(LightningModule.clip_gradients)))
    if isinstance(trainer.profiler, PassThroughProfiler):
        patches += [
            (PassThroughProfiler, "profile", lambda *_: _NOTHING),  # entered some thirty times a step
            (call, "_call_lightning_module_hook", _module_hook),
            (call, "_call_strategy_hook", _strategy_hook),
            (call, "_call_callback_hooks", partial(_callback_hooks, call._call_callback_hooks)),
        ]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(replaced(*patch))
        yield
    connector._progress_bar_metrics = convert_tensors_to_scalars(connector._progress_bar_metrics)


_BAR_METRICS = vars(_LoggerConnector)["progress_bar_metrics"].fget
_RESULTS = vars(Trainer)["_results"].fget


def _results(trainer: Trainer) -> Any:
    # Lightning's enums compare as lower-case strings, which is slow.
    state = trainer.state
    if state.stage is RunningStage.TRAINING:
        return trainer.fit_loop.epoch_loop._results
    is_validating = state.stage is RunningStage.VALIDATING and state.fn is TrainerFn.FITTING
    return trainer.fit_loop.epoch_loop.val_loop._results if is_validating else _RESULTS(trainer)


def _takes(hook: Any, *args: Any, **kwargs: Any) -> bool:
    known = _SIGNATURES.setdefault(getattr(hook, "__func__", hook), {})
    if (key := (*args, *kwargs.items())) not in known:
        known[key] = is_param_in_hook_signature(hook, *args, **kwargs)
    return known[key]


def _unless_off(clip: Callable[..., None]) -> Callable[..., None]:
    def clip_gradients(self: Any, optimizer: Any, gradient_clip_val: Any = None, *args: Any, **kwargs: Any) -> None:
        if gradient_clip_val is not None or self.trainer.gradient_clip_val is not None:
            clip(self, optimizer, gradient_clip_val, *args, **kwargs)

    return clip_gradients


def _move_result(self: Any, *args: Any, **kwargs: Any) -> Any:
    # `self.log` calls this each time, and Lightning walks all the attributes to move nothing.
    return self if self.is_tensor and args == (self.value.device,) else _MOVE_RESULT(self, *args, **kwargs)


def _as_numbers(read: Callable[[Any], dict[str, Any]], connector: Any) -> dict[str, Any]:
    shown = read(connector)
    shown.update(convert_tensors_to_scalars(shown))
    return shown


# These three skip the idle profiler, and nn.Module's `__setattr__`, which Lightning goes through 44 times a step.


def _module_hook(trainer: Any, hook_name: str, *args: Any, pl_module: Any = None, **kwargs: Any) -> Any:
    module = trainer.lightning_module if pl_module is None else pl_module
    return _in_hook(module.__dict__, hook_name, getattr(module, hook_name), args, kwargs)


def _strategy_hook(trainer: Any, hook_name: str, *args: Any, **kwargs: Any) -> Any:
    return _in_hook(trainer.lightning_module.__dict__, hook_name, getattr(trainer.strategy, hook_name), args, kwargs)


def _callback_hooks(stock: Callable[..., None], trainer: Any, hook_name: str, *args: Any, **kwargs: Any) -> None:
    if kwargs:
        stock(trainer, hook_name, *args, **kwargs)
        return
    module = trainer.lightning_module
    for callback in trainer.callbacks:
        if (hook := getattr(callback, hook_name)) is not None:
            _in_hook(module.__dict__, hook_name, hook, (trainer, module, *args), kwargs)


def _in_hook(attributes: dict[str, Any], name: str, hook: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not callable(hook):
        return None
    outer, attributes[HOOK] = attributes[HOOK], name
    returned = hook(*args, **kwargs)
    attributes[HOOK] = outer
    return returned


def _cached_log(trainer: Any, stock: Callable[..., None]) -> Callable[..., None]:
    """Return a `self.log` that skips the checks for a call that Lightning has accepted in this epoch."""
    connector = trainer._logger_connector
    accepted: dict[str, Any] = {}

    def log(self: Any, name: str, value: Any, *args: Any, batch_size: int | None = None, **options: Any) -> None:
        is_usual = type(value) is Tensor and not value.ndim and not torch.compiler.is_compiling()
        results: Any = trainer._results if is_usual and self._trainer is trainer else None
        # With several loaders, Lightning adds the index to the key, or refuses a key that two of them share.
        is_usual = results is not None and results.dataloader_idx is None
        key, form = f"{self._current_fx_name}.{name}", (args, options, batch_size is None, id(results))
        if is_usual and connector._first_loop_iter is False and key in results and accepted.get(key) == form:
            sums = results[key].to(value.device)
            sums.update(value.detach(), results._extract_batch_size(sums, batch_size, sums.meta))
            sums.has_reset, connector._current_fx = False, self._current_fx_name
            return
        stock(self, name, value, *args, **options, **({} if batch_size is None else {"batch_size": batch_size}))
        if is_usual and len(args) < 10:  # the tenth would be the batch size
            accepted[key] = form

    return log
