"""Subclasses of Lightning's loops that call our hooks and can resume in the middle of an epoch."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.loops import _EvaluationLoop, _FitLoop, _Loop, _PredictionLoop, _TrainingEpochLoop
from lightning.pytorch.overrides.distributed import _IndexBatchSamplerWrapper
from lightning.pytorch.trainer.connectors.data_connector import _DataConnector, _parse_num_batches
from lightning.pytorch.trainer.states import RunningStage, TrainerFn
from lightning.pytorch.utilities.combined_loader import CombinedLoader
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.utils.data import DataLoader

from pl_train.compat.fast_step import fast_steps
from pl_train.compat.loaders import with_indices
from pl_train.hooks import Position, SafePoint, UnevenBatch, hooks


@contextmanager
def _inside(trainer: Trainer, name: str, *args: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for hook in hooks(trainer, name):
            stack.enter_context(hook(trainer, *args))
        yield


def _pass_through(trainer: Trainer, combined: CombinedLoader, name: str, *args: Any) -> None:
    for hook in hooks(trainer, name):
        combined._flattened = hook(trainer, combined._flattened, *args)


def _unwrap(combined: CombinedLoader | None) -> None:
    """Take our wrappers off, as the user may return the same CombinedLoader again."""
    if combined is not None:
        combined._flattened = CombinedLoader(combined.iterables).flattened


def _shards_itself(trainer: Trainer) -> bool:
    return bool(hooks(trainer, "shard_loaders"))


class DataConnector(_DataConnector):
    """Lets features replace loaders, and shard them in place of Lightning."""

    def _prepare_dataloader(self, dataloader: object, shuffle: bool, mode: RunningStage) -> object:
        if mode == RunningStage.TRAINING or not _shards_itself(self.trainer):
            given, dataloader = dataloader, super()._prepare_dataloader(dataloader, shuffle, mode)
            if mode == RunningStage.TRAINING and dataloader is not given:
                for hook in hooks(self.trainer, "on_training_loader_sharded"):
                    hook(self.trainer, given, dataloader)
        for hook in hooks(self.trainer, "choose_loader"):
            dataloader = hook(dataloader)
        return dataloader


class FitLoop(_FitLoop):
    """Can start at a safe point, `resume_at`."""

    epoch_loop: "EpochLoop"
    resume_at: Position | None = None

    @property
    def done(self) -> bool:
        return self.resume_at not in ("batch", "validation") and super().done

    @property
    def skip(self) -> bool:
        return self.resume_at is None and super().skip

    def load_state_dict(self, state_dict: dict[str, Any], prefix: str = "") -> None:
        super().load_state_dict(state_dict, prefix)
        if self.resume_at:
            # The counters are right as they were saved. Lightning's repairs for a restart would make them drift.
            _clear_restart_flags(self)

    def setup_data(self) -> None:
        if self._combined_loader is None or self._should_reload_train_dl:
            _unwrap(self._combined_loader)
            with _inside(self.trainer, "making_loaders", True):
                super().setup_data()

    def _load_combined_loader_states(self) -> None:
        # The only call between the making of the loaders and their first `iter`.
        if not self.resume_at:
            super()._load_combined_loader_states()
        assert self._combined_loader is not None
        _pass_through(self.trainer, self._combined_loader, "wrap_loaders", True)

    def on_save_checkpoint(self) -> dict[str, Any]:
        combined = self._combined_loader
        states = [] if combined is None else CombinedLoader(combined.iterables)._state_dicts()
        return {"combined_loader": states} if states else {}

    def on_run_start(self) -> None:
        super().on_run_start()
        for hook in hooks(self.trainer, "after_start_hooks"):
            hook(self.trainer)
        if self.resume_at:
            for hook in hooks(self.trainer, "on_resume"):
                hook(self.trainer)
        if self.resume_at == "epoch":
            self.resume_at = None

    def on_advance_start(self) -> None:
        if not self.resume_at:
            super().on_advance_start()
            for hook in hooks(self.trainer, "after_start_hooks"):
                hook(self.trainer)

    def on_advance_end(self) -> None:
        # An epoch that a limit cut short resumes where it was cut, should the limit be raised.
        was_cut = self.epoch_loop.ended_at_safe_point
        super().on_advance_end()
        self.epoch_loop.reach(SafePoint(None if was_cut else "epoch", ends_epoch=True, ends_run=self.done))

    def on_run_end(self) -> None:
        for hook in hooks(self.trainer, "on_training_ending"):
            hook(self.trainer)
        super().on_run_end()
        for hook in hooks(self.trainer, "on_training_ended"):
            hook(self.trainer)

    def teardown(self) -> None:
        super().teardown()
        _unwrap(self._combined_loader)


def _clear_restart_flags(loop: _Loop) -> None:
    loop.on_iteration_done()
    for inner in vars(loop).values():
        if isinstance(inner, _Loop):
            _clear_restart_flags(inner)


class EpochLoop(_TrainingEpochLoop):
    """Announces the safe points, and can start at one."""

    ended_at_safe_point = False
    on_safe_point: list[Any]
    allows_plateau_step: list[Any]

    @property
    def _resume_at(self) -> Position | None:
        return self.trainer.fit_loop.resume_at  # type: ignore[attr-defined]

    def reach(self, point: SafePoint) -> None:
        for hook in self.on_safe_point:
            hook(self.trainer, point)

    def run(self, data_fetcher: Any) -> None:
        # For each epoch, as a tuner's own run in between has other callbacks.
        self.on_safe_point = hooks(self.trainer, "on_safe_point")
        self.allows_plateau_step = hooks(self.trainer, "allows_plateau_step")
        with fast_steps(self.trainer):
            super().run(data_fetcher)

    def reset(self) -> None:
        self.ended_at_safe_point = self._resume_at == "batch" and self.done
        if not self._resume_at:
            super().reset()

    def on_run_start(self, data_fetcher: Any) -> None:
        position = self._resume_at
        if not position:
            super().on_run_start(data_fetcher)
            return
        self.trainer.fit_loop.resume_at = None  # type: ignore[attr-defined]
        data_fetcher._start_profiler, data_fetcher._stop_profiler = self._on_before_fetch, self._on_after_fetch
        if position == "validation":
            self._finish_batch(data_fetcher)

    def on_advance_end(self, data_fetcher: Any) -> None:
        if self._should_check_val_fx(data_fetcher) and not self._should_accumulate():
            self.reach(SafePoint("validation"))
        self._finish_batch(data_fetcher)

    def _finish_batch(self, data_fetcher: Any) -> None:
        super().on_advance_end(data_fetcher)
        if not self._num_ready_batches_reached():
            done, accumulating = self.done, self._should_accumulate()
            self.ended_at_safe_point = done and not accumulating
            self.reach(SafePoint(None if accumulating else "batch", ends_run=done))

    def _update_learning_rates(self, interval: str, update_plateau_schedulers: bool) -> None:
        trainer = self.trainer
        is_asked = update_plateau_schedulers and trainer.lr_scheduler_configs
        if not is_asked or all(hook(trainer, interval) for hook in self.allows_plateau_step):
            super()._update_learning_rates(interval, update_plateau_schedulers)

    def _broadcast_sigterm_tensor(self) -> None:
        """Do nothing: the ranks agree on a stop at each safe point, without a host sync."""


class EvaluationLoop(_EvaluationLoop):
    """Lets features shard and wrap the loaders, and decide on the steps for which some rank has no batch."""

    is_in_lockstep = False  # whether all ranks run equally many batches
    on_batch_evaluated: list[Any]

    def run(self) -> Any:
        self.on_batch_evaluated = hooks(self.trainer, "on_batch_evaluated")
        with _inside(self.trainer, "evaluating"), fast_steps(self.trainer):
            return super().run()

    def setup_data(self) -> None:
        in_fit = self._trainer_fn == TrainerFn.FITTING
        if in_fit and self._combined_loader is not None and not self._should_reload_val_dl:
            return
        trainer, module = self.trainer, self.trainer.lightning_module
        _unwrap(self._combined_loader)
        self._combined_loader = None
        with ExitStack() as stack:
            if in_fit:
                stack.enter_context(_inside(trainer, "making_loaders", False))
            if _shards_itself(trainer):
                allowance = "allow_zero_length_dataloader_with_multiple_devices"
                stack.callback(setattr, module, allowance, getattr(module, allowance))
                setattr(module, allowance, True)
            super().setup_data()
        if self._combined_loader is not None:
            self._wrap(self._combined_loader, in_fit)

    def _wrap(self, combined: CombinedLoader, in_fit: bool) -> None:
        trainer = self.trainer
        step = getattr(trainer.lightning_module, "test_step" if trainer.testing else "validation_step")
        # A filler batch can stand in only for a whole batch that Lightning itself fetches.
        takes_fillers = self._is_sequential and not is_param_in_hook_signature(step, "dataloader_iter", explicit=True)
        _pass_through(trainer, combined, "choose_evaluation_loaders")
        if takes_fillers:
            _pass_through(trainer, combined, "shard_loaders")
        elif _shards_itself(trainer):
            pad = partial(_DataConnector._prepare_dataloader, trainer._data_connector)
            combined._flattened = [pad(each, False, self._stage) for each in combined.flattened]
        if in_fit:
            _pass_through(trainer, combined, "wrap_loaders", False)
        if takes_fillers:
            _pass_through(trainer, combined, "align_loaders")
            self.is_in_lockstep = bool(hooks(trainer, "align_loaders"))
        self._max_batches = _limited_lengths(trainer, combined, self._stage)

    def _evaluation_step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        if isinstance(batch, UnevenBatch):
            step = partial(super()._evaluation_step, batch.batch, batch_idx, dataloader_idx, dataloader_iter)
            (run_uneven_step,) = hooks(self.trainer, "run_uneven_step")
            if not run_uneven_step(self.trainer, step, batch.is_filler):
                self._count_skipped_step(dataloader_idx)
        else:
            super()._evaluation_step(batch, batch_idx, dataloader_idx, dataloader_iter)
        for hook in self.on_batch_evaluated:
            hook(self.trainer)

    def _count_skipped_step(self, dataloader_idx: int) -> None:
        """Keep Lightning's counters equal to those of the other ranks."""
        self.trainer._logger_connector.on_batch_start(None, dataloader_idx if self.num_dataloaders > 1 else None)
        self.batch_progress.increment_by(1, self.batch_progress.is_last_batch)
        if not self.trainer.sanity_checking:
            self._has_run = True
            self._seen_batches_per_dataloader[dataloader_idx] += 1

    def _store_dataloader_outputs(self) -> None:
        for hook in hooks(self.trainer, "on_loader_evaluated"):
            hook(self.trainer)
        super()._store_dataloader_outputs()

    def teardown(self) -> None:
        super().teardown()
        _unwrap(self._combined_loader)


class PredictionLoop(_PredictionLoop):
    """Lets features shard the loaders."""

    def setup_data(self) -> None:
        super().setup_data()
        if self._combined_loader is not None and _shards_itself(self.trainer):
            _pass_through(self.trainer, self._combined_loader, "shard_loaders")
            if any(isinstance(each, BasePredictionWriter) for each in self.trainer.callbacks):  # type: ignore[attr-defined]
                self._combined_loader._flattened = list(map(_recording_indices, self._combined_loader.flattened))
            # The shards apply `limit_predict_batches` themselves.
            lengths = map(sized_len, self._combined_loader.flattened)
            self.max_batches = [float("inf") if length is None else length for length in lengths]

    def teardown(self) -> None:
        super().teardown()
        _unwrap(self._combined_loader)


def _recording_indices(loader: Any) -> Any:
    """Record each batch's indices for a BasePredictionWriter. Lightning keeps them for the whole run."""
    if not isinstance(loader, DataLoader) or loader.batch_sampler is None:
        return loader
    return with_indices(loader, _IndexBatchSamplerWrapper(loader.batch_sampler))  # type: ignore[arg-type]


def _limited_lengths(trainer: Trainer, combined: CombinedLoader, stage: RunningStage) -> list[int | float]:
    limit = getattr(trainer, f"limit_{stage.dataloader_prefix}_batches")
    lengths = map(sized_len, combined.flattened)
    return [_parse_num_batches(stage, float("inf") if length is None else length, limit) for length in lengths]
