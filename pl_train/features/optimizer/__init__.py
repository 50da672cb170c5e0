"""Builds the optimizers and schedulers, from the config or from the module, and lets other features edit them."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import instantiate_class
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from pl_train.compat.patching import replaced
from pl_train.compat.torch import steps_taken, unscale_before_clipping
from pl_train.compat.trainer import unpack_optimizers
from pl_train.errors import ConfigError
from pl_train.feature import Context, Feature
from pl_train.features.optimizer.schedules import Warmup, scheduling_for
from pl_train.hooks import hooks
from pl_train.runtime.checkpoint_io import entries, plain

Spec = dict[str, Any]  # class_path and init_args


class Optimizers(Feature):
    """Stands in for `configure_optimizers`, logs the learning rates, and steps schedulers in manual optimization."""

    saves = {"rates": "The learning rates of the latest batch, for the next row of metrics."}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.built: list[dict[str, Any]] = []  # each optimizer's class and groups, before any state is restored
        self._rates: dict[str, Any] = {}
        self._unstepped: list[dict[str, Any]] = []

    def before_trainer(self, arguments: dict[str, Any]) -> None:
        module = self.context.model
        self.optimizer, self.scheduler = self._spec("optimizer"), self._spec("lr_scheduler")
        own = module.configure_optimizers if is_overridden("configure_optimizers", module) else None
        if own is None and self.optimizer is None:
            name = type(module).__name__
            raise ConfigError(f"{name} has no configure_optimizers, so the config needs an `optimizer`.")
        configure = partial(Optimizers._configure, self, module, own)  # a partial, so that the module still pickles
        self.context.cleanup.enter_context(replaced(module, "configure_optimizers", configure))

    def _spec(self, key: str) -> Spec | None:
        """The class's arguments as objects, with our keys that the parser does not see."""
        built, values = self.context.built.get(key), self.context.config.values[key]
        if not built or not values:
            return None
        inner = {name: each for name, each in values.get("init_args", {}).items() if name == "schedulers"}
        return values | {"init_args": vars(built.get("init_args", Namespace())) | inner}

    def _configure(self, module: LightningModule, own: Callable[[], Any] | None) -> Any:
        with scheduling_for(module.trainer):
            if self.optimizer:
                parameters = [each for each in module.parameters() if each.is_floating_point() or each.is_complex()]
                returned = _build("optimizer", parameters, self.optimizer)
            elif own is None or (returned := own()) is None:
                return None
            optimizers, schedulers = unpack_optimizers(returned)
            replaces = bool(schedulers and self.scheduler)
            if self.scheduler:
                schedulers = [self._schedule(optimizer, self.scheduler) for optimizer in optimizers]
        for each in schedulers:
            if isinstance(each["scheduler"], Warmup):
                each.setdefault("interval", "step")
        for edit in hooks(module.trainer, "edit_optimizers"):
            edit(module, optimizers, [each["scheduler"] for each in schedulers])
        trainer = module.trainer
        if getattr(trainer.precision_plugin, "scaler", None) and trainer.gradient_clip_val:
            for optimizer in optimizers:
                unscale_before_clipping(optimizer)
        if not module.automatic_optimization:
            self._unstepped = [each for each in schedulers if self.scheduler or isinstance(each["scheduler"], Warmup)]
            for each in self._unstepped:
                each["scheduler"].optimizer.register_step_post_hook(partial(_note_step, each))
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
        config = {"scheduler": scheduler} | ({"interval": spec["interval"]} if spec.get("interval") else {})
        if isinstance(scheduler, ReduceLROnPlateau):
            config["monitor"] = getattr(scheduler, "monitor", self.context.config.settings.checkpoint.metric)
        return config

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        groups = [group for each in trainer.optimizers for group in each.param_groups if group.get("lr") is not None]
        if len(groups) == 1:
            self._rates = {"lr": groups[0]["lr"]}
        else:
            self._rates = {f"lr/{n}": group["lr"] for n, group in enumerate(groups)}
            self._rates |= {"lr": groups[0]["lr"]} if groups else {}
        for each in self._unstepped:
            each["stepped"], each["was"] = False, steps_taken(each["scheduler"])

    def extra_metrics(self, trainer: Trainer) -> dict[str, float]:
        return {name: float(rate) for name, rate in self._rates.items()}

    # In manual optimization Lightning steps no scheduler. These two hooks do, unless the module has.

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        for each in self._unstepped:
            if each.get("interval") == "step" and each["stepped"] and steps_taken(each["scheduler"]) == each["was"]:
                _step(trainer, each)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for each in self._unstepped:
            if each.get("interval") != "step" and steps_taken(each["scheduler"]) == trainer.current_epoch - 1:
                _step(trainer, each)

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        return {"rates": self.extra_metrics(trainer)}

    def on_checkpoint_read(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        self._rates = entries(checkpoint).get("rates", {})


def _note_step(config: dict[str, Any], *_: Any) -> None:
    config["stepped"] = True


def _step(trainer: Trainer, config: dict[str, Any]) -> None:
    if "monitor" not in config:
        config["scheduler"].step()
    elif config["monitor"] in trainer.callback_metrics:
        config["scheduler"].step(trainer.callback_metrics[config["monitor"]])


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
