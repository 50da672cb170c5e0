"""Shortcuts through Lightning's work on each step, and the other private parts that the speed features need."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
from lightning.fabric.utilities.apply_func import convert_tensors_to_scalars
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.core import module as core_module
from lightning.pytorch.loops import training_epoch_loop
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.logger_connector import _LoggerConnector, result
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor
from torch._dynamo.exc import TorchDynamoException
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from pl_train.internals.hooks import Hooks

CompileError = TorchDynamoException
HOOK = "_current_fx_name"  # tells `self.log` where it is called from


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    was_own, before = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if was_own:
            setattr(owner, name, before)
        else:
            delattr(owner, name)


class CheapSteps(Hooks):
    """Has each epoch's batches run with the shortcuts in place. Nothing is patched outside that call."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loop = trainer.fit_loop.epoch_loop
        vars(loop)["run"] = partial(_run_epoch, trainer)


def _run_epoch(trainer: Any, *args: Any) -> None:
    loop, connector = trainer.fit_loop.epoch_loop, trainer._logger_connector
    selector, signatures = trainer._data_connector._datahook_selector, lru_cache(is_param_in_hook_signature)
    source = loop.val_loop._data_source
    patches: list[tuple[Any, str, Any]] = [
        (core_module, "is_param_in_hook_signature", signatures),
        (training_epoch_loop, "is_param_in_hook_signature", signatures),
        (selector, "get_instance", lru_cache(selector.get_instance)),
        (source, "is_defined", lru_cache(source.is_defined)),
        (Trainer, "_results", property(_results)),
        (LightningModule, "log", _remembering(trainer, LightningModule.log)),
        # A `prog_bar` value stays a tensor until it is shown, as reading it makes the host wait for the device.
        (result, "convert_tensors_to_scalars", lambda value: value),
        (_LoggerConnector, "progress_bar_metrics", property(partial(_as_numbers, _BAR_METRICS))),
    ]
    if isinstance(trainer.profiler, PassThroughProfiler):
        patches += [
            (call, "_call_lightning_module_hook", _module_hook),
            (call, "_call_strategy_hook", _strategy_hook),
            (call, "_call_callback_hooks", partial(_callback_hooks, call._call_callback_hooks)),
        ]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(replaced(*patch))
        type(loop).run(loop, *args)
    connector._progress_bar_metrics = convert_tensors_to_scalars(connector._progress_bar_metrics)


_BAR_METRICS = vars(_LoggerConnector)["progress_bar_metrics"].fget
_RESULTS = vars(Trainer)["_results"].fget


def _results(trainer: Trainer) -> Any:
    # Lightning's enums compare as lower-case strings, which is slow.
    is_training = trainer.state.stage is RunningStage.TRAINING
    return trainer.fit_loop.epoch_loop._results if is_training else _RESULTS(trainer)


def _as_numbers(read: Callable[[Any], dict[str, Any]], connector: Any) -> dict[str, Any]:
    shown = read(connector)
    shown.update(convert_tensors_to_scalars(shown))
    return shown


# These three leave out the idle profiler, and nn.Module's `__setattr__`, which Lightning goes through 44 times a step.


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


def _remembering(trainer: Any, stock: Callable[..., None]) -> Callable[..., None]:
    """`self.log`, without checking again a call that Lightning has accepted in this epoch."""
    connector, results, state = trainer._logger_connector, trainer.fit_loop.epoch_loop._results, trainer.state
    accepted: dict[str, Any] = {}

    def log(self: Any, name: str, value: Any, *args: Any, batch_size: int | None = None, **options: Any) -> None:
        is_usual = type(value) is Tensor and not value.ndim and not torch.compiler.is_compiling()
        is_usual = is_usual and self._trainer is trainer and state.stage is RunningStage.TRAINING
        key, form = f"{self._current_fx_name}.{name}", (args, options, batch_size is None)
        if is_usual and connector._first_loop_iter is False and key in results and accepted.get(key) == form:
            sums = results[key].to(value.device)
            sums.update(value.detach(), results._extract_batch_size(sums, batch_size, sums.meta))
            sums.has_reset, connector._current_fx = False, self._current_fx_name
            return
        stock(self, name, value, *args, **options, **({} if batch_size is None else {"batch_size": batch_size}))
        if is_usual and len(args) < 10:  # the tenth would be the batch size
            accepted[key] = form

    return log


def before_each_fetch(trainer: Trainer, listener: Callable[[], None]) -> None:
    loop = trainer.fit_loop.epoch_loop

    def announce() -> None:
        listener()
        type(loop)._on_before_fetch(loop)

    vars(loop)["_on_before_fetch"] = announce


def bare_training_step(trainer: Trainer, batch: Any) -> Any:
    """What `training_step` returns for a batch from the loader, apart from the loop and from DDP."""
    module = trainer.lightning_module
    batch = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
    batch = trainer.strategy.batch_to_device(batch)
    index = [0] if is_param_in_hook_signature(module.training_step, "batch_idx", min_args=2) else []
    with trainer.precision_plugin.train_step_context():
        return module.training_step(batch, *index)


def compiled_graphs() -> int:
    """How many this process has compiled, or taken from the cache on disk."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def compiler_settings() -> Any:
    """A context in which compiled code does what the Python would have done."""
    return torch._dynamo.config.patch(
        skip_nnmodule_hook_guards=False,  # or a hook that is added later is never called
        use_numpy_random_stream=True,  # or NumPy's draws come from torch's generator
        recompile_limit=64,  # all children of one class share it
    )


class FlopCount(TorchDispatchMode):
    """Counts the products that run. Unlike torch's FlopCounterMode, it neither decomposes them nor adds hooks."""

    total = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned = func(*args, **kwargs or {})
        formula = flop_registry.get(getattr(func, "overloadpacket", None))
        is_recomputed = torch._C._current_graph_task_id() >= 0 and torch.is_grad_enabled()
        if formula and not is_recomputed:
            try:
                self.total += formula(*args, **kwargs or {}, out_val=returned)
            except (AssertionError, NotImplementedError):  # shapes that torch has no formula for
                self.total = float("nan")
        return returned
