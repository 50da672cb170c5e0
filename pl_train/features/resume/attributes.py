"""Saves the plain attributes that training changes, and restores those that it can without doing harm."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from pl_train.feature import Context, Feature
from pl_train.features import USER_CALLBACKS
from pl_train.features.resume.plain import ownership, restoring
from pl_train.features.resume.plain.codes import is_dense, is_text
from pl_train.features.resume.plain.restoring import EPOCH, ONCE, Stage
from pl_train.features.resume.plain.tracker import Changes, Key, Limits, Tracker, checksum
from pl_train.hooks import user_hook
from pl_train.runtime.secrets import secret_test
from pl_train.runtime.walk import roots_of, unused_name, walk

STEPS_OF_DOUBT = 100  # after a resume, in which an error may come from a restored flag, such as "the folder is made"
LOADERS = {True: "train_dataloader", False: "val_dataloader"}


class Attributes(Feature):
    """Keeps the state that the loaders and the epoch's start hooks found, as a resume runs them again."""

    before = {USER_CALLBACKS: "it looks at the objects before the start hooks change them"}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.is_restoring = context.config.settings.checkpoint.attributes
        self.is_secret = secret_test(context.config.secrets)
        ranks = context.saved.get("ranks") if context.saved.get("position") else None
        self._saved: dict[str, Stage] = ranks[self.ranks.rank % len(ranks)].get("plain", {}) if ranks else {}
        self._stages: dict[str, Stage] = dict(self._saved)  # by the hook that each came before
        self._loaders: dict[str, list[Any]] = {}
        # The hook that is running, with the changes and the unsavable objects that it found.
        self._open: tuple[str, Changes, dict[Key, tuple[Any, ...]]] | None = None
        self._restorer = restoring.Restorer(context, self.is_restoring)
        self._loading: Tracker | None = None
        self._at_last_save: Changes = self._saved.get("now", {}).get("changes", {})
        self._varying: set[Key] = set(self._saved.get("now", {}).get("varying", ()))
        self._has_begun = False
        self._after_hook: Changes = {}

    def on_checkpoint_read(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        if self._saved and self._restorer.loaded is None:
            self._loading = Tracker(self.is_secret, Limits(), trainer.lightning_module)
            self._loading.watch(roots_of(trainer))

    def on_checkpoint_loaded(self, trainer: Trainer) -> None:
        if self._loading:
            self._restorer.note_loaded(roots_of(trainer), self._loading.changes())
            self._loading = None

    @cached_property
    def _tracker(self) -> Tracker:
        """Made when the fit starts, or earlier if `configure_optimizers` needs a loader for the run's length."""
        trainer = self.context.trainer
        assert trainer
        tracker = Tracker(self.is_secret, Limits(), trainer.lightning_module)
        tracker.watch(self._roots(trainer))
        self._restorer.start(tracker, trainer.lightning_module)
        return tracker

    def begin_watching(self, trainer: Trainer) -> None:
        """Take the objects as they are now for those that every start makes. Only the first call counts."""
        if not self._has_begun:
            self._has_begun = True
            self._tracker.watch(self._roots(trainer))
            self._tracker.take_as_first(besides=self._after_hook)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.begin_watching(trainer)
        self._enter("on_fit_start")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._tracker.forget("on_train_start")  # blanks, which the loaders' stage has made
        self._enter("on_train_start")

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if user_hook(trainer, EPOCH):
            self._begin(EPOCH)

    @contextmanager
    def making_loaders(self, trainer: Trainer, is_training: bool) -> Iterator[None]:
        self.after_start_hooks(trainer)
        self._begin(LOADERS[is_training])
        yield
        if not self._has_begun:  # what its first `iter` has changed, such as a sampler's order, a resume does not
            self._after_hook = self._tracker.changes()

    def wrap_loaders(self, trainer: Trainer, loaders: list[Any], is_training: bool) -> list[Any]:
        self._loaders[LOADERS[is_training]] = loaders
        self.after_start_hooks(trainer)
        return loaders

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.after_start_hooks(trainer)

    def _begin(self, hook: str) -> None:
        """From here on, what an earlier call of `hook` has made is like anything else that training has made."""
        self._tracker.forget(hook)
        self._restorer.given = {key: each for key, each in self._restorer.given.items() if each[0] != hook}
        if hook in self._saved:
            self._restorer.prepare(self._saved[hook], remade=self._saved["now"]["given"])
        changes = self._enter(hook)
        if hook not in self._saved:
            self._stages[hook] = self._stage(changes)

    def _enter(self, hook: str) -> Changes:
        changes = self._tracker.changes()
        self._open = hook, changes, self._tracker.unsavable_objects(changes)
        return changes

    def after_start_hooks(self, trainer: Trainer) -> None:
        if self._open is None:
            return
        (hook, before, unsavable), self._open = self._open, None
        # These get a name now, and so another code, but are not of the hook's making.
        older = {key for key, objects in unsavable.items() if self._tracker.still_holds(key, objects)}
        if hook in LOADERS.values():
            self._tracker.watch(self._loader_roots(hook), hook)
        else:
            self._tracker.watch(self._roots(trainer), hook, as_made=False)
        self._after_hook = after = self._tracker.changes()
        given = [key for key, code in after.items() if code != before.get(key, ...) and key not in older]
        self._restorer.given |= {key: (hook, after[key]) for key in given}

    def _roots(self, trainer: Trainer) -> dict[str, Any]:
        roots = roots_of(trainer)
        ownership.note_optimizers(trainer)
        for optimizer in trainer.optimizers:
            roots[unused_name("optimizer", roots)] = optimizer
        return roots | {name: each for hook in LOADERS.values() for name, each in self._loader_roots(hook).items()}

    def _loader_roots(self, hook: str) -> dict[str, Any]:
        loaders = self._loaders.get(hook, [])
        return {f"{hook}()" + f"[{n}]" * (len(loaders) > 1): each for n, each in enumerate(loaders)}

    def _stage(self, changes: Changes) -> Stage:
        given = {key: each for key, each in self._restorer.given.items() if key in changes}
        as_given = {key for key, (_, code) in given.items() if code == changes[key]}
        texts = [key for key in as_given if given[key][0] in ONCE and is_text(changes[key])]  # which may be tokens
        unsaved = texts if self.is_restoring else [*changes]
        return self._restorer.circumstances() | {
            "changes": changes | dict.fromkeys(unsaved, ("lost", "unsaved", None)),
            "first": {key: self._tracker.first_checksum(key) for key in changes},
            "given": {key: (hook, checksum(code), key in as_given) for key, (hook, code) in given.items()},
            "blanks": self._tracker.blanks(changes) if self.is_restoring else {},
        }

    def state(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Stage]:
        saved = walk({"": [checkpoint.get("callbacks"), checkpoint.get("state_dict")]}, _is_container, float("inf"))
        addresses = {each.data_ptr() for each, *_ in saved if isinstance(each, torch.Tensor) and is_dense(each)}
        before = self._at_last_save
        now = self._at_last_save = self._tracker.reachable_changes(self._roots(trainer), before, addresses)
        self._varying = {key for key, code in now.items() if key in self._varying or code != before.get(key, code)}
        for changes in (stage["changes"] for stage in self._stages.values()):  # one object is pickled once
            changes |= {key: now[key] for key, code in changes.items() if key in now and now[key] == code}
        return self._stages | {"now": self._stage(now) | {"varying": [key for key in now if key in self._varying]}}

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._restorer.restored and trainer.global_step <= self.context.first_step + STEPS_OF_DOUBT:
            exception.add_note(
                f"This resume restored {self._restorer.restored}. `--checkpoint.attributes false` does not."
            )

    def restore(self, trainer: Trainer, replayed: list[Any]) -> list[str]:
        """Restore the state at the save, and return the reasons why that may not be exact."""
        saved, self._saved = self._saved, {}
        if not saved:
            return []
        return self._restorer.finish(saved["now"]) + restoring.unsaved_positions(self._roots(trainer), replayed)


def _is_container(node: Any) -> bool:
    return isinstance(node.value, dict | list | tuple)
