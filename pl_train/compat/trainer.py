"""Lightning's Trainer with our loops and hooks in place."""

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.utilities.rank_zero import rank_zero_only
from lightning.pytorch.core.optimizer import _configure_optimizers
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.connectors.logger_connector import _LoggerConnector
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero
from lightning_utilities.core import rank_zero as utilities_rank_zero
from torch import Tensor
from torch.distributed.constants import default_pg_timeout
from torch.optim import Optimizer

from pl_train.compat import loops
from pl_train.hooks import hooks


class _NoSignals(_SignalConnector):
    """Leaves signals to us. Lightning's handlers run collectives in mid-step, and exit with 0 without saving."""

    def register_signal_handlers(self) -> None:
        pass


class _Checkpoints(_CheckpointConnector):
    """Calls `on_model_ready` and `on_checkpoint_read`."""

    def resume_start(self, checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
        self.trainer.announce_model()  # type: ignore[attr-defined]
        super().resume_start(checkpoint_path, weights_only)
        if self._loaded_checkpoint:
            for hook in hooks(self.trainer, "on_checkpoint_read"):
                hook(self.trainer, self._loaded_checkpoint)


class _Logging(_LoggerConnector):
    """Calls `extra_metrics`."""

    def log_metrics(self, metrics: Any, step: int | None = None) -> None:
        if self.trainer.training:
            for hook in hooks(self.trainer, "extra_metrics"):
                metrics = {**hook(self.trainer), **metrics}
        super().log_metrics(metrics, step)

    def reset_results(self) -> None:
        self.trainer.announce_model()  # type: ignore[attr-defined]  # FSDP reads its checkpoint only later
        super().reset_results()


class Trainer(pl.Trainer):
    """Lightning's Trainer, with our subclasses in place of its loops and connectors."""

    fit_loop: loops.FitLoop
    callbacks: list[pl.Callback]

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        # Changing the class of each part keeps all that Lightning's constructor has set on it.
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
            part.__class__ = cls
        self._model_announced = False
        plugin: Any = self.precision_plugin
        plugin.pre_backward = partial(_pre_backward, hooks(self, "on_loss"), plugin.pre_backward)
        plugin._after_closure = partial(_after_closure, hooks(self, "on_gradients_ready"), plugin._after_closure)

    def announce_model(self) -> None:
        if not self._model_announced:
            self._model_announced = True
            for hook in hooks(self, "on_model_ready"):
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


def _pre_backward(listeners: list[Any], original: Callable[..., Tensor], loss: Tensor, module: Any) -> Tensor:
    for hook in listeners:
        hook(loss)
    return original(loss, module)


def _after_closure(listeners: list[Any], original: Callable[..., None], module: Any, optimizer: Optimizer) -> None:
    original(module, optimizer)
    for hook in listeners:
        hook(module.trainer, optimizer)


def without_launcher(strategy: Strategy) -> Strategy:
    """Return `strategy`, for ranks that are already running. It then works in a notebook too."""
    strategy._configure_launcher = type(None)  # type: ignore[method-assign]
    return strategy


def backend_of(strategy: Any) -> str:
    chosen = getattr(strategy, "_process_group_backend", None)
    return chosen or ("nccl" if strategy.root_device.type == "cuda" else "gloo")


def set_rank(rank: int) -> int:
    """Tell Lightning's `rank_zero_only` which rank this process is, and return what it thought before."""
    before = getattr(rank_zero_only, "rank", 0)
    rank_zero_only.rank = rank_zero.rank_zero_only.rank = utilities_rank_zero.rank_zero_only.rank = rank  # type: ignore[attr-defined]
    return before


def skip_distributed_sampler(trainer: Any) -> None:
    trainer._accelerator_connector.use_distributed_sampler = False


def sync_batchnorm(strategy: Any) -> None:
    """Apply `trainer.sync_batchnorm`, if it is set."""
    if strategy._layer_sync:
        strategy._layer_sync.apply(strategy.lightning_module)


def run_closure(plugin: Any, module: pl.LightningModule, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
    """Run the forward and backward passes, and then the hooks that precede an update."""
    return plugin._wrap_closure(module, optimizer, closure)


def logged_hyperparameters(trainer: Any) -> dict[str, Any] | None:
    """What Lightning would hand to each logger's `log_hyperparams`."""
    owners = [each for each in (trainer.datamodule, trainer.lightning_module) if each is not None]
    owners = [each for each in owners if each._log_hyperparams]
    merged = {name: value for each in owners for name, value in each.hparams_initial.items() if name != "_class_path"}
    return merged if owners else None


def unpack_optimizers(returned: Any) -> tuple[list[Any], list[dict[str, Any]]]:
    """The optimizers and the scheduler dicts in any of the shapes that `configure_optimizers` may return."""
    optimizers, schedulers, monitor = _configure_optimizers(returned)
    defaults = {"monitor": monitor} if monitor else {}
    configs = [dict(each) if isinstance(each, dict) else {"scheduler": each, **defaults} for each in schedulers]
    return optimizers, configs


def forget_trainer(given: Any) -> None:
    """Drop what a module or data module keeps from an earlier command, none of which holds in another process."""
    given.trainer = None
    if isinstance(given, pl.LightningModule):
        given._metric_attributes = None


def own_timeout(strategy: Any) -> timedelta | None:
    """The timeout that the user has given to the strategy, if any."""
    timeout = getattr(strategy, "_timeout", None)
    return None if timeout == default_pg_timeout else timeout
