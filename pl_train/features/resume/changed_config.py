"""Makes a changed config apply on a resume, where restored optimizer and scheduler state would override it."""

import copy
import warnings
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch.optim.lr_scheduler import ChainedScheduler, LambdaLR, MultiplicativeLR

from pl_train.compat.torch import last_rates, steps_in
from pl_train.feature import Context, Feature
from pl_train.features.optimizer import Optimizers
from pl_train.runtime.checkpoint_io import entries, plain


class ChangedConfig(Feature):
    """Edits the optimizer and scheduler state in a checkpoint where they are now built differently."""

    requires = ("optimizer",)
    saves = {"built": "The `optimizers` and `schedulers` as they were built, before any step."}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.config_differs = bool(context.start.changes) or context.start.runs_longer
        self._built: dict[str, Any] = {}
        self._checkpoint: dict[str, Any] | None = None
        self._edits: dict[str, Any] = {}

    def on_checkpoint_read(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        for stopper in trainer.early_stopping_callbacks:
            if saved := checkpoint.get("callbacks", {}).get(stopper.state_key):
                saved["patience"] = stopper.patience  # a setting, which Lightning restores as if it were state
        if self._edits:
            checkpoint.update(self._edits)
        elif trainer.state.fn == "fit":
            self._checkpoint = checkpoint
            self._apply(trainer)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        schedulers = [
            {"class": type(scheduler).__name__, "interval": interval, "state": plain(scheduler.state_dict())}
            for scheduler, interval in ((each.scheduler, each.interval) for each in trainer.lr_scheduler_configs)
        ]
        self._built = copy.deepcopy({"optimizers": self.find(Optimizers).built, "schedulers": schedulers})
        self._apply(trainer)

    def on_train_batch_start(self, *_: Any) -> None:
        self._edits = {}  # they hold a whole optimizer state
        self.on_train_batch_start = None  # type: ignore[assignment, method-assign]

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        return {"built": self._built}

    def _apply(self, trainer: Trainer) -> None:
        checkpoint = self._checkpoint
        if checkpoint is None or not self._built:
            return
        self._checkpoint = None
        was = entries(checkpoint).get("built")
        if not was:
            self._drop_incompatible_state(checkpoint, trainer)
        elif self.config_differs or repr(was) != repr(self._built):
            states = checkpoint.get("optimizer_states", [])
            checkpoint["optimizer_states"] = [
                _optimizer_state(states[n], was["optimizers"][n], now) if n < len(states) else live.state_dict()
                for n, (now, live) in enumerate(zip(self._built["optimizers"], trainer.optimizers, strict=False))
            ]
            numbers = range(len(trainer.lr_scheduler_configs))
            checkpoint["lr_schedulers"] = [self._scheduler_state(trainer, checkpoint, was, n) for n in numbers]
        self._edits = {name: checkpoint[name] for name in ("optimizer_states", "lr_schedulers") if name in checkpoint}

    def _drop_incompatible_state(self, checkpoint: dict[str, Any], trainer: Trainer) -> None:
        """Drop 32-bit state for an 8-bit optimizer, and the reverse. It would load, and fail at the next step."""
        for state, built in zip(checkpoint.get("optimizer_states", []), self._built["optimizers"], strict=False):
            was_32bit = any("exp_avg" in each for each in state.get("state", {}).values())
            was_8bit = any(
                name == "state1" or "bnb" in name for each in state.get("state", {}).values() for name in each
            )
            if was_32bit if "8bit" in built["class"] else was_8bit:
                state.update(_regrouped({"state": {}, "param_groups": []}, [], built))
                print(f"The checkpoint's optimizer state is not {built['class']}'s, which starts with none.")

    def _scheduler_state(self, trainer: Trainer, checkpoint: dict[str, Any], was: dict[str, Any], n: int) -> Any:
        config, now = trainer.lr_scheduler_configs[n], self._built["schedulers"][n]
        scheduler: Any = config.scheduler
        before = was["schedulers"][n] if n < len(was["schedulers"]) else {}
        is_same_kind = (before.get("class"), before.get("interval")) == (now["class"], now["interval"])
        saved = checkpoint["lr_schedulers"][n] if is_same_kind else None
        is_same = saved and repr((before, was["optimizers"])) == repr((now, self._built["optimizers"]))
        # A lambda's shape is not in the scheduler's state.
        if saved and is_same and not isinstance(scheduler, LambdaLR | MultiplicativeLR):
            return saved
        if config.reduce_on_plateau or not (
            hasattr(scheduler, "last_epoch") or isinstance(scheduler, ChainedScheduler)
        ):
            return _merged(saved, before["state"], scheduler.state_dict()) if saved else scheduler.state_dict()

        steps = steps_in(saved) if saved else checkpoint["global_step" if config.interval == "step" else "epoch"]
        with warnings.catch_warnings(action="ignore"):
            for _ in range(steps):
                scheduler.step()
        groups = checkpoint["optimizer_states"][trainer.optimizers.index(scheduler.optimizer)]["param_groups"]
        old_rate = float(groups[0]["lr"])
        for group, live in zip(groups, scheduler.optimizer.param_groups, strict=False):
            group.update({name: live[name] for name in ("lr", "momentum", "betas") if name in live})
        if not is_same or float(groups[0]["lr"]) != old_rate:
            old_rate = float([*last_rates(saved or {}), old_rate][0])
            print(
                f"This reshapes the learning-rate schedule ({now['class']}): "
                f"the rate continues from {float(groups[0]['lr']):.3g}, where it was {old_rate:.3g}."
            )
        return scheduler.state_dict()


def _optimizer_state(saved: dict[str, Any], was: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    if was["class"] != now["class"]:
        print(f"The optimizer was {was['class']} and is now {now['class']}, which starts with no state.")
        return _regrouped({"state": {}, "param_groups": []}, [], now)
    if [group["params"] for group in was["groups"]] != [group["params"] for group in now["groups"]]:
        return _regrouped(saved, was["groups"], now)
    groups = list(saved["param_groups"])
    for n, (old, new) in enumerate(zip(was["groups"], now["groups"], strict=True)):
        merged = _merged(groups[n], old, new) | {"params": groups[n]["params"]}
        old_base, new_base = (group.get("initial_lr", group.get("lr")) for group in (old, new))
        if old_base and "lr" in merged and groups[n]["lr"] != old["lr"]:
            # What the module or a plateau scheduler has done to the rate since is kept, as a factor.
            merged["lr"] = groups[n]["lr"] * (new_base / old_base)
        groups[n] = merged
    return {**saved, "param_groups": groups}


def _merged(saved: dict[str, Any], was: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """`saved`, with the settings that differ between `was` and `now`."""
    return saved | {name: value for name, value in now.items() if repr(plain(value)) != repr(was.get(name))}


def _regrouped(saved: dict[str, Any], old_groups: list[dict[str, Any]], now: dict[str, Any]) -> dict[str, Any]:
    """State for the groups of `now`, in which each parameter keeps its own."""
    pairs = zip(old_groups, saved["param_groups"], strict=False)
    old_index = {name: n for old, live in pairs for name, n in zip(old["params"], live["params"], strict=False)}
    index = {name: n for n, name in enumerate(name for group in now["groups"] for name in group["params"])}
    state = {n: saved["state"][old_index[name]] for name, n in index.items() if old_index.get(name) in saved["state"]}
    groups = [group | {"params": [index[name] for name in group["params"]]} for group in now["groups"]]
    return {"state": state, "param_groups": groups}
