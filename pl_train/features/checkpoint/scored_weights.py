"""Keeps the weights that a validation has scored, where the user's hooks replace them before they are saved."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from pl_train.errors import abbreviate
from pl_train.feature import STAGES, Context, Feature
from pl_train.features import USER_CALLBACKS
from pl_train.hooks import LEAVE_WEIGHTS_ALONE, user_hook
from pl_train.runtime.checkpoint_io import KEY, entries, left_out
from pl_train.runtime.layout import shards_model
from pl_train.runtime.tensors import fingerprints, tensors_of


class ScoredWeights(Feature):
    """Puts the weights that were scored in a best checkpoint, and training's own beside them for a resume."""

    commands = STAGES
    before = {USER_CALLBACKS: "it must see the weights before they are swapped", "TrainedWeights": "it undoes less"}
    saves = {
        "unswapped": "Training's own values, where a best checkpoint's `state_dict` holds others that were scored."
    }

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._copies: dict[str, Tensor] = {}
        self._may_be_best: Callable[[Trainer], bool] | None = None
        self._before: dict[str, int] | None = None
        self._is_watching = self._has_warned = False

    def watch(self, trainer: Trainer, may_be_best: Callable[[Trainer], bool]) -> None:
        zero = self.context.config.settings.zero
        if trainer.is_global_zero and not (zero.stage == 3 if zero else shards_model(trainer)):
            self._may_be_best = may_be_best

    @contextmanager
    def evaluating(self, trainer: Trainer) -> Iterator[None]:
        module = trainer.lightning_module
        self._is_watching = bool(self._may_be_best) and trainer.state.fn == "fit" and not trainer.sanity_checking
        self._before, self._copies = None, {} if self._is_watching else self._copies
        # What a submodule does in `eval()`, such as merging an adapter, it does again once the checkpoint is loaded.
        if self._is_watching and (
            type(module).train is not nn.Module.train or user_hook(trainer, "on_validation_model_eval")
        ):
            self._before = fingerprints(module)
        yield

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        hooks = ("on_validation_start", "on_validation_epoch_start")
        if self._is_watching and not self._before and user_hook(trainer, *hooks, ignoring=LEAVE_WEIGHTS_ALONE):
            self._before = fingerprints(pl_module)

    def on_loader_evaluated(self, trainer: Trainer) -> None:
        if before := self._before:
            self._before, now = None, fingerprints(trainer.lightning_module)
            self._copy(trainer.lightning_module, lambda name, _: now[name] != before.get(name))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        later = ("on_validation_end", *(("on_train_epoch_end",) if trainer.is_last_batch else ()))
        may_change = self._is_watching and user_hook(trainer, *later, ignoring=LEAVE_WEIGHTS_ALONE)
        if may_change and self._may_be_best and self._may_be_best(trainer):
            self._copy(pl_module, lambda _, tensor: tensor.requires_grad or not isinstance(tensor, nn.Parameter))

    def _copy(self, module: LightningModule, is_wanted: Callable[[str, Tensor], bool]) -> None:
        for name, tensor in tensors_of(module).items():
            if name not in self._copies and is_wanted(name, tensor):
                self._copies[name] = tensor.detach().to("cpu", copy=True)

    def forget(self) -> None:
        self._copies = {}

    def changed(self, module: LightningModule) -> list[str]:
        """The tensors that are no longer as they were scored."""
        live = tensors_of(module) if self._copies else {}
        return [name for name, copy in self._copies.items() if name not in live or not _equal(live[name], copy)]

    def put_into(self, checkpoint: dict[str, Any], module: LightningModule) -> list[str]:
        """Return the names of the weights that this has replaced."""
        state, changed = checkpoint.get("state_dict", {}), self.changed(module)
        names = [name for name in changed if name in state and not _equal(state[name], self._copies[name])]
        if names:
            checkpoint.setdefault(KEY, {})["unswapped"] = {name: state[name] for name in names}
            state.update({name: self._copies[name] for name in names})
        absent = [name for name in changed if name not in state and name not in left_out(checkpoint)]
        if (
            lost := set(absent) & module.state_dict(keep_vars=True).keys() if absent else None
        ) and not self._has_warned:
            self._has_warned = True
            print(f"best.ckpt is not quite what was scored: a hook has changed {abbreviate(sorted(lost))} since.")
        return names

    def on_checkpoint_read(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        unswapped, state = entries(checkpoint).get("unswapped", {}), checkpoint.get("state_dict", {})
        if self.context.command == "fit" and trainer.state.fn == "fit":
            state.update(unswapped)
            return
        # The hooks that swapped them in will swap again, so they are put back before the first batch.
        self._to_score = {name: state[name] for name in unswapped}
        self._call_before_batches(self._put_back if unswapped else None)

    def _call_before_batches(self, hook: Callable[..., None] | None) -> None:
        for stage in ("validation", "test", "predict"):
            setattr(self, f"on_{stage}_batch_start", hook)

    @torch.no_grad()
    def _put_back(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self._call_before_batches(None)
        for name, tensor in tensors_of(pl_module).items():
            if name in self._to_score and tensor.shape == self._to_score[name].shape:
                tensor.copy_(self._to_score[name])


def _equal(tensor: Tensor, copy: Tensor) -> bool:
    return torch.equal(tensor.detach().to(copy), copy)
