"""Keeps the schedulers in step with the run, where Lightning would not step them or could not."""

import math
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from pl_train.compat.torch import steps_taken
from pl_train.errors import ConfigError, suggest
from pl_train.feature import Context, Feature
from pl_train.features.checkpoint.monitor import BEST, Monitor, as_logged
from pl_train.features.optimizer import Optimizers
from pl_train.features.optimizer.schedules import Warmup
from pl_train.runtime.checkpoint_io import entries
from pl_train.runtime.run_length import fraction_done


class SchedulerStepping(Feature):
    """Steps schedulers in manual optimization, and gives a plateau scheduler the run's metric once it is there."""

    requires = ("checkpoint",)
    saves = {
        "plateau": "Whether a plateau scheduler `waits` for validations and one `is_new`, its `metric`, "
        "and in manual optimization the latest `epoch` with its `steps` at that time.",
        "began": "In manual optimization, how far the run was when each of our schedules took its first step.",
    }

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._state: dict[str, Any] = {"waits": False, "is_new": False, "metric": None, "epoch": 0, "steps": 0}
        self._warmups: list[Warmup] = []
        self._plateaus: list[Any] = []  # the config's
        self._manual: list[dict[str, Any]] = []
        self._began: dict[int, float] = {}
        self._has_warned = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        optimizers = self.find(Optimizers)
        schedulers = [each["scheduler"] for each in optimizers.schedulers]
        self._warmups = [each for each in schedulers if isinstance(each, Warmup)]
        self._plateaus = [
            each for each in schedulers if isinstance(each, ReduceLROnPlateau) and optimizers.has_scheduled
        ]
        if not pl_module.automatic_optimization:
            self._manual = [
                each for each in optimizers.schedulers if optimizers.scheduler or each["scheduler"] in self._warmups
            ]
        for each in self._manual:
            each["scheduler"].optimizer.register_step_post_hook(partial(_note_step, each))
        self.on_train_batch_start = self._before_batch if self._warmups or self._manual else None  # type: ignore[assignment, method-assign]
        self.on_train_batch_end = self._after_batch if self._manual else None  # type: ignore[assignment, method-assign]

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._state["is_new"] |= not trainer.sanity_checking

    def allows_plateau_step(self, trainer: Trainer, interval: str) -> bool:
        configs = [each for each in trainer.lr_scheduler_configs if each.scheduler in self._plateaus]
        if not configs or configs[0].interval != interval or self._manual:
            return True
        metric = self._due_metric(trainer)
        for config in configs:
            config.monitor = metric or config.monitor
        return metric is not None

    def _due_metric(self, trainer: Trainer) -> str | None:
        """The metric to step the plateau schedulers on now, or None to wait for a validation.

        They step whenever Lightning would. Where that would fail for lack of a value, each value counts once.
        """
        monitor, state, logged = self.find(Monitor), self._state, trainer.callback_metrics
        own = getattr(self._plateaus[0], "monitor", None)
        metric = (
            as_logged(own, logged)
            if own
            else as_logged(monitor.choice.name, logged)
            if monitor.settle(trainer)
            else None
        )
        is_new, state["is_new"] = state["is_new"], False
        if metric is None and (is_new or not trainer.enable_validation):
            name = own or monitor.choice.name
            raise ConfigError(
                f"lr_scheduler follows '{name}', which is never logged.{suggest(name, logged)}\n"
                f"Logged so far: {', '.join(logged) or 'nothing'}."
                + " Set checkpoint.monitor to one of these."
                * (not own)
            )
        state["waits"] |= metric is None
        if metric is None or (state["waits"] and not is_new):
            return None
        if not own:
            self._follow(monitor, is_other_metric=state["metric"] not in (None, metric))
        state["metric"] = metric
        return metric

    def _follow(self, monitor: Monitor, is_other_metric: bool) -> None:
        choice, given = monitor.choice, self.context.config.values["lr_scheduler"] or {}
        is_left_to_run = given.get("init_args", {}).get("mode", "") is None
        for scheduler in self._plateaus:
            mode = choice.mode if is_left_to_run else scheduler.mode
            if mode != scheduler.mode or is_other_metric:
                scheduler.mode, scheduler.num_bad_epochs = mode, 0
                scheduler.best = scheduler.mode_worse = math.inf if mode == "min" else -math.inf
            if mode != choice.mode and choice.source and not self._has_warned:
                self._has_warned = True
                print(f"Warning: lr_scheduler.mode is {mode}, but the {BEST[choice.mode]} {choice.name} is best.")

    def _before_batch(self, trainer: Trainer, *_: Any) -> None:
        if self._manual:
            self._done_before = fraction_done(trainer, trainer.global_step, trainer.fit_loop.total_batch_idx)
        for scheduler in self._warmups:
            scheduler.adopt_rates()
        for each in self._manual:
            each["stepped"], each["was"] = False, steps_taken(each["scheduler"])

    # In manual optimization Lightning steps no scheduler. These two hooks do, unless the module has.

    def _after_batch(self, trainer: Trainer, *_: Any) -> None:
        stepped = [each for each in self._manual if each.get("interval") == "step" and each["stepped"]]
        due = [each["scheduler"] for each in stepped if steps_taken(each["scheduler"]) == each["was"]]
        # Only the module knows how often each optimizer steps, so the length is extrapolated from the steps so far.
        done = fraction_done(trainer, trainer.global_step, trainer.fit_loop.total_batch_idx + 1)
        for each in (each for each in stepped if each["scheduler"] in self._warmups):
            scheduler = each["scheduler"]
            began = self._began.setdefault(self._warmups.index(scheduler), 0.0 if each["was"] else self._done_before)
            if done > began:
                scheduler.end_at(round((scheduler.last_epoch + (scheduler in due)) * (1 - began) / (done - began)))
        self._step(trainer, due)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        by_epoch, state = [each["scheduler"] for each in self._manual if each.get("interval") != "step"], self._state
        plateaus = [each for each in by_epoch if each in self._plateaus]
        self._step(
            trainer,
            [each for each in by_epoch if each not in plateaus and steps_taken(each) == trainer.current_epoch - 1],
        )
        if plateaus and state["epoch"] != trainer.current_epoch:  # a resume repeats this hook
            self._step(trainer, [each for each in plateaus if steps_taken(each) == state["steps"]])
            state.update(epoch=trainer.current_epoch, steps=steps_taken(plateaus[0]))

    def _step(self, trainer: Trainer, schedulers: list[Any]) -> None:
        metric = self._due_metric(trainer) if any(each in self._plateaus for each in schedulers) else None
        for scheduler in schedulers:
            if scheduler not in self._plateaus:
                scheduler.step()
            elif metric:
                scheduler.step(trainer.callback_metrics[metric])

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        saved: dict[str, Any] = {"plateau": self._state if self._plateaus else {}, "began": self._began}
        return {name: dict(each) for name, each in saved.items() if each}

    def on_checkpoint_read(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        self._began = dict(entries(checkpoint).get("began", {}))
        epoch = checkpoint["epoch"] - (entries(checkpoint).get("position") == "epoch")
        self._state |= entries(checkpoint).get("plateau", {"epoch": epoch, "steps": epoch})


def _note_step(config: dict[str, Any], *_: Any) -> None:
    config["stepped"] = True
