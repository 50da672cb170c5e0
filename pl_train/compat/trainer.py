"""Lightning's Trainer with our loops and hooks in place."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.connectors.logger_connector import _LoggerConnector
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.optim import Optimizer

from pl_train.compat import loops
from pl_train.compat.patching import replaced
from pl_train.errors import ConfigError
from pl_train.hooks import Hooks, hooks

TRAINER_DEFAULTS = {name: each.default for name, each in inspect.signature(pl.Trainer).parameters.items()}
# Whether the Trainer is handing a row of `self.log`'s values to the loggers.
is_logging_a_row = ContextVar("is_logging_a_row", default=False)


class _NoSignals(_SignalConnector):
    """Leaves signals to us. Lightning's handlers run collectives in mid-step, and exit with 0 without saving."""

    def register_signal_handlers(self) -> None:
        pass


class _Checkpoints(_CheckpointConnector):
    """Calls `on_model_ready`, and our hooks for saving and loading."""

    _is_weights_only: bool | None = False

    def dump_checkpoint(self, weights_only: bool | None = None) -> dict[str, Any]:
        with replaced(self, "_is_weights_only", weights_only):
            return super().dump_checkpoint(weights_only)

    def _get_lightning_module_state_dict(self) -> dict[str, Tensor]:
        state = super()._get_lightning_module_state_dict()
        for hook in hooks(self.trainer, "on_save_weights") if self._is_weights_only else ():
            hook(self.trainer, state)
        return state

    def resume_start(self, checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
        self.trainer.announce_model()  # type: ignore[attr-defined]
        super().resume_start(checkpoint_path, weights_only)
        if self._loaded_checkpoint:
            for hook in hooks(self.trainer, "on_checkpoint_read"):
                hook(self.trainer, self._loaded_checkpoint)

    def restore_model(self) -> None:
        super().restore_model()
        for hook in hooks(self.trainer, "on_weights_loaded") if self._loaded_checkpoint else ():
            hook(self.trainer, self._loaded_checkpoint)

    def restore_callbacks(self) -> None:
        super().restore_callbacks()
        for hook in hooks(self.trainer, "on_checkpoint_loaded") if self._loaded_checkpoint else ():
            hook(self.trainer)


class _Logging(_LoggerConnector):
    """Calls `own_loggers`, `extra_metrics` and `on_row`."""

    def log_metrics(self, metrics: Any, step: int | None = None) -> None:
        trainer, extended = self.trainer, metrics
        if trainer.training:
            for hook in hooks(trainer, "extra_metrics"):
                extended = {**hook(trainer), **extended}
        if not extended:
            return
        ours = own_loggers(trainer)
        token = is_logging_a_row.set(True)
        try:
            for loggers, row in (([each for each in trainer.loggers if each not in ours], metrics), (ours, extended)):
                with replaced(trainer, "_loggers", loggers):
                    super().log_metrics(row, step)
        finally:
            is_logging_a_row.reset(token)
        for hook in hooks(trainer, "on_row"):
            hook(trainer, extended)

    def reset_results(self) -> None:
        self.trainer.announce_model()  # type: ignore[attr-defined]  # FSDP reads its checkpoint only later
        super().reset_results()


class Trainer(pl.Trainer):
    """Lightning's Trainer, with our subclasses in place of its loops and connectors."""

    fit_loop: loops.FitLoop
    callbacks: list[pl.Callback]
    # Called in place of fit, validate, test and predict, with the name, Lightning's method and its arguments.
    driver: Callable[[str, Callable[..., Any], dict[str, Any]], Any] | None = None
    has_run_command = False
    profiler: Any
    stand_in_checkpoint: Checkpoint | None = None  # the `checkpoint_callback` where there is no other
    stand_in_bar: ProgressBar | None = None
    _is_driven = False

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.take_over()
        self._announced: list[Any] = []
        plugin: Any = self.precision_plugin
        plugin.pre_backward = partial(
            _pre_backward, hooks(self, "on_loss"), hooks(self, "weigh_loss"), plugin.pre_backward
        )
        plugin._after_closure = partial(_before_clipping, hooks(self, "before_clipping"), plugin._after_closure)
        if (factors := hooks(self, "gradient_factor")) and not getattr(plugin, "hides_gradients", False):
            plugin._after_closure = partial(_scale_gradients, factors, plugin._after_closure)
        plugin._after_closure = partial(_after_closure, hooks(self, "on_gradients_ready"), plugin._after_closure)
        if type(self.profiler) is not pl.profilers.PassThroughProfiler:
            ours = tuple(f"[Callback]{each.state_key}." for each in self.callbacks if isinstance(each, Hooks))
            self.profiler.profile = partial(_profile, ours, self.profiler.profile)

    @staticmethod
    def adopt(trainer: Any, **arguments: Any) -> "Trainer":
        """Initialise a Trainer of Lightning's, or of a subclass, as one of ours. The subclass's methods come first."""
        cls = type(trainer)
        trainer.__class__ = Trainer if cls is pl.Trainer else _mixed(cls, Trainer)
        Trainer.__init__(trainer, **arguments)
        return trainer

    def take_over(self) -> None:
        # Changing the class of each part keeps all that its constructor has set on it.
        for part, cls in (
            (self.fit_loop, loops.FitLoop),
            (self.fit_loop.epoch_loop, loops.EpochLoop),
            (self.fit_loop.epoch_loop.val_loop, loops.EvaluationLoop),
            (self.validate_loop, loops.EvaluationLoop),
            (self.test_loop, loops.EvaluationLoop),
            (self.predict_loop, loops.PredictionLoop),
            (self._data_connector, loops.DataConnector),
            (self._checkpoint_connector, _Checkpoints),
            (self._logger_connector, _Logging),
            (self._signal_connector, _NoSignals),
        ):
            if type(part) is cls.__base__:
                part.__class__ = cls
            elif not isinstance(part, cls):
                # A loop that only evaluates has no state to resume, so ours can wrap it.
                if cls not in (loops.EvaluationLoop, loops.PredictionLoop) or not isinstance(part, cls.__bases__):
                    raise ConfigError(
                        f"cli: pl-train cannot carry this trainer_class: {type(self).__name__} replaces Lightning's "
                        f"{cls.__bases__[0].__name__} with {type(part).__name__}, and exact resume needs its own."
                    )
                part.__class__ = _mixed(cls, type(part))

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        return self._drive("fit", super().fit, args, kwargs)

    def validate(self, *args: Any, **kwargs: Any) -> Any:
        return self._drive("validate", super().validate, args, kwargs)

    def test(self, *args: Any, **kwargs: Any) -> Any:
        return self._drive("test", super().test, args, kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        return self._drive("predict", super().predict, args, kwargs)

    def _drive(self, name: str, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.driver is None or self._is_driven:
            return method(*args, **kwargs)
        with replaced(self, "_is_driven", True):
            return self.driver(name, method, dict(inspect.signature(method).bind(*args, **kwargs).arguments))

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if self.driver and not self._is_driven:
            raise ConfigError(
                f"cli: pl-train cannot carry this trainer_class: {type(self).__name__} does not run its commands "
                "through `super()`."
            )
        return super()._run(*args, **kwargs)

    @property
    def is_tuning(self) -> bool:
        """Whether the `fit` that begins is a Tuner's, which ends before it trains."""
        return any(getattr(each, "_early_exit", False) for each in self.callbacks)

    @property
    def checkpoint_callbacks(self) -> list[Checkpoint]:
        return super().checkpoint_callbacks or list(filter(None, [self.stand_in_checkpoint]))

    @property
    def progress_bar_callback(self) -> ProgressBar | None:
        return super().progress_bar_callback or self.stand_in_bar

    def set_callbacks(self, callbacks: list[pl.Callback]) -> None:
        self.callbacks = self._callback_connector._reorder_callbacks(callbacks)

    def announce_model(self) -> None:
        for hook in hooks(self, "on_model_ready"):
            if hook not in self._announced:
                self._announced.append(hook)
                hook(self)

    def load_model(self, model: pl.LightningModule, data: pl.LightningDataModule | None, ckpt_path: Any) -> None:
        """Build `model` and load its weights as `fit` would, and stop there."""
        self.state.fn, self.training = TrainerFn.FITTING, True
        self.strategy.connect(model)
        self._data_connector.attach_data(model, datamodule=data)
        self._data_connector.prepare_data()
        call._call_setup_hook(self)
        call._call_configure_model(self)
        self._checkpoint_connector.resume_start(ckpt_path)
        self._checkpoint_connector.restore_model()

    def _run_sanity_check(self) -> None:
        if not self.fit_loop.resume_at:
            super()._run_sanity_check()


def _mixed(first: type, second: type) -> type:
    """A class of both, under the name of the one that is not ours."""
    named = second if first.__module__.startswith("pl_train.") else first
    return type(named.__name__, (first, second), {"__module__": named.__module__})


def own_loggers(trainer: Any) -> list[Any]:
    """The loggers that get our metrics beside the user's. Some are not in `trainer.loggers`."""
    return list(dict.fromkeys(each for hook in hooks(trainer, "own_loggers") for each in hook(trainer)))


def _profile(left_out: tuple[str, ...], original: Callable[[str], Any], action: str) -> Any:
    return nullcontext() if action.startswith(left_out) else original(action)


def _pre_backward(
    listeners: list[Any], weighers: list[Any], original: Callable[..., Tensor], loss: Tensor, module: Any
) -> Tensor:
    for hook in listeners:
        hook(loss)
    for hook in weighers:
        loss = hook(loss)
    return original(loss, module)


def _scale_gradients(factors: list[Any], original: Callable[..., None], module: Any, optimizer: Optimizer) -> None:
    for hook in factors:
        if (factor := hook(module.trainer)) is not None:
            for parameter in (each for group in optimizer.param_groups for each in group["params"]):
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)
    original(module, optimizer)


def _before_clipping(listeners: list[Any], original: Callable[..., None], module: Any, optimizer: Optimizer) -> None:
    for hook in listeners:
        hook(module.trainer, optimizer)
    original(module, optimizer)


def _after_closure(listeners: list[Any], original: Callable[..., None], module: Any, optimizer: Optimizer) -> None:
    original(module, optimizer)
    for hook in listeners:
        hook(module.trainer, optimizer)
