"""Builds the optimizers and schedulers, from the config or from the module, and lets other features edit them."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import instantiate_class
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from pl_train.compat.optimizers import unpack_optimizers
from pl_train.compat.patching import replaced
from pl_train.compat.torch import unscale_before_clipping
from pl_train.errors import ConfigError
from pl_train.feature import Context, Feature
from pl_train.features.optimizer.schedules import Warmup, end_schedules_at, follows_run, scheduling_for
from pl_train.hooks import hooks
from pl_train.runtime.checkpoint_io import entries, plain
from pl_train.runtime.run_length import fraction_done, planned_epochs, planned_steps

Spec = dict[str, Any]  # class_path and init_args


class Optimizers(Feature):
    """Stands in for `configure_optimizers`, and logs the learning rates."""

    saves = {"rates": "The learning rates of the latest batch, for the next row of metrics."}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.built: list[dict[str, Any]] = []  # each optimizer's class and groups, before any state is restored
        self._rates: dict[str, Any] = {}
        self.schedulers: list[dict[str, Any]] = []
        self.has_scheduled = False  # whether those are the config's, arranged by us

    def before_trainer(self, arguments: dict[str, Any]) -> None:
        self.optimizer, self.scheduler = self._spec("optimizer"), self._spec("lr_scheduler")
        self._first_model = id(self.context.model)

    def before_run(self, trainer: Trainer) -> None:
        module = self.context.model
        if self.optimizer and id(module) != self._first_model:
            raise ConfigError(
                "cli: the config's optimizer is for the model that the CLI builds, but the CLI's code trains another."
            )
        own = module.configure_optimizers if is_overridden("configure_optimizers", module) else None
        if own is None and self.optimizer is None:
            name = type(module).__name__
            raise ConfigError(f"{name} has no configure_optimizers, so the config needs an `optimizer`.")
        configure = partial(Optimizers._configure, self, module, own)  # a partial, so that the module still pickles
        self.context.cleanup.enter_context(replaced(module, "configure_optimizers", configure))

    def _spec(self, key: str) -> Spec | None:
        """The class's arguments as objects, with our keys that the parser does not see."""
        spec, values = self.context.built.get(key), self.context.config.values[key]
        if not spec or not isinstance(values, dict) or "class_path" not in values:
            return spec
        inner = {name: each for name, each in values.get("init_args", {}).items() if name == "schedulers"}
        return spec | {"interval": values.get("interval"), "init_args": spec["init_args"] | inner}

    def _configure(self, module: LightningModule, own: Callable[[], Any] | None) -> Any:
        arranges = self.optimizer and self.context.built.get("configure_optimizers")  # the CLI's override
        with scheduling_for(module.trainer):
            if self.optimizer:
                parameters = [each for each in module.parameters() if each.is_floating_point() or each.is_complex()]
                returned = _build("optimizer", parameters, self.optimizer)
            elif own is None or (returned := own()) is None:
                return None
            if arranges:
                scheduler = self.scheduler and self._schedule(returned, self.scheduler)["scheduler"]
                returned = arranges(module, optimizer=returned, lr_scheduler=scheduler)
            optimizers, schedulers = unpack_optimizers(returned)
            replaces = bool(schedulers and self.scheduler)
            if self.scheduler and not arranges:
                schedulers = [self._schedule(optimizer, self.scheduler) for optimizer in optimizers]
        for each in schedulers:
            if self.scheduler and self.scheduler.get("interval"):
                each["interval"] = self.scheduler["interval"]
            timing = each
            if isinstance(each["scheduler"], Warmup):
                each.setdefault("interval", "step")
            elif not (module.automatic_optimization or self.scheduler):
                timing = each | {"interval": "step"}  # the module steps it, whatever its interval says
            if follows_run(each["scheduler"]):
                _fit_length(timing, module, len(optimizers))
        self.schedulers, self.has_scheduled = schedulers, bool(self.scheduler and not arranges)
        for edit in hooks(module.trainer, "edit_optimizers"):
            edit(module, optimizers, [each["scheduler"] for each in schedulers])
        trainer = module.trainer
        if getattr(trainer.precision_plugin, "scaler", None) and trainer.gradient_clip_val:
            for optimizer in optimizers:
                unscale_before_clipping(optimizer)
        if not module.automatic_optimization:
            schedulers = [{name: each[name] for name in each if name != "monitor"} for each in schedulers]

        names = {id(parameter): name for name, parameter in module.named_parameters()}
        self.built = [_describe(optimizer, names) for optimizer in optimizers]
        parts = [type(optimizer).__name__ for optimizer in optimizers]
        parts += [f"{type(each['scheduler']).__name__} per {each.get('interval', 'epoch')}" for each in schedulers]
        lost = "configure_optimizers" if self.optimizer and own else "scheduler" if replaces else None
        self.lines["optimizer"] = ", ".join(parts) + (f" (in place of the module's {lost})" if lost else "")
        return list(optimizers), schedulers

    def _schedule(self, optimizer: Optimizer, spec: Spec) -> dict[str, Any]:
        for group in optimizer.param_groups:
            group["lr"] = group.pop("initial_lr", group["lr"])  # undo a scheduler that this one replaces
        arguments = dict(spec.get("init_args") or {})
        if "schedulers" in arguments:
            arguments["schedulers"] = [_build("lr_scheduler", optimizer, inner) for inner in arguments["schedulers"]]
        scheduler = _build("lr_scheduler", optimizer, spec | {"init_args": arguments})
        config = {"scheduler": scheduler}
        if isinstance(scheduler, ReduceLROnPlateau):
            config["monitor"] = getattr(scheduler, "monitor", "val_loss")  # until SchedulerStepping knows
        return config

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        groups = [group for each in trainer.optimizers for group in each.param_groups if group.get("lr") is not None]
        if len(groups) == 1:
            self._rates = {"lr": groups[0]["lr"]}
        else:
            self._rates = {f"lr/{n}": group["lr"] for n, group in enumerate(groups)}
            self._rates |= {"lr": groups[0]["lr"]} if groups else {}

    def extra_metrics(self, trainer: Trainer) -> dict[str, float]:
        return {name: float(rate) for name, rate in self._rates.items()}

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        return {"rates": self.extra_metrics(trainer)}

    def on_checkpoint_read(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        self._rates = entries(checkpoint).get("rates", {})


def _fit_length(config: dict[str, Any], module: LightningModule, optimizers: int) -> None:
    """Tell our schedules how often they will be stepped, which need not be once for each of the run's steps."""
    trainer, frequency = module.trainer, config.get("frequency", 1)
    if config.get("interval", "epoch") == "epoch":
        total = planned_epochs(trainer)
    elif module.automatic_optimization:
        total = planned_steps(trainer)
    elif optimizers == 1:
        total, frequency = planned_steps(trainer), 1
    else:  # Lightning counts each optimizer's steps
        total = round(1 / done) if (done := fraction_done(trainer, optimizers, 1)) else None
    if total:
        end_schedules_at(config["scheduler"], total // frequency)


def _build(key: str, first: Any, spec: Spec) -> Any:
    arguments = {**(spec.get("init_args") or {}), **(spec.get("dict_kwargs") or {})}
    try:
        if "schedulers" in arguments:  # ChainedScheduler takes its optimizer second
            return instantiate_class((), spec | {"init_args": arguments | {"optimizer": first}})
        return instantiate_class(first, spec | {"init_args": arguments})
    except (ValueError, TypeError, RuntimeError) as error:
        if not inspect.trace()[-1].frame.f_globals["__name__"].startswith(("torch.", "lightning.", "bitsandbytes.")):
            raise
        raise ConfigError(f"{key}: {error}") from None


def _describe(optimizer: Optimizer, names: dict[int, str]) -> dict[str, Any]:
    groups = [
        plain({name: value for name, value in group.items() if name != "params"})
        | {"params": [names.get(id(parameter), f"{n}.{m}") for m, parameter in enumerate(group["params"])]}
        for n, group in enumerate(optimizer.param_groups)
    ]
    return {"class": type(optimizer).__name__, "groups": groups}
