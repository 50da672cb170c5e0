"""Decides which of the saved changes a resume makes, and names those that it leaves."""

import datetime
import inspect
import io
import os
import time
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import Any

from lightning.pytorch import LightningModule
from torch.utils.data import IterableDataset, Sampler

from pl_train.errors import abbreviate
from pl_train.feature import Context
from pl_train.features.resume.plain import ownership
from pl_train.features.resume.plain.codes import ITEMS, NOTHING, Code, holds, is_lost, texts_in
from pl_train.features.resume.plain.tracker import LAYER, Changes, Key, Tracker, checksum, names_of
from pl_train.runtime.console import print_block
from pl_train.runtime.members import assigned_in, users_classes
from pl_train.runtime.walk import Node, walk

# "changes"; "first": the checksum of what each changed member was at first; "given": for those that a start hook has
# set, its name, the checksum and whether it still is so; "blanks": how to make the objects that hooks have made;
# "hooks": `users_hooks`; "varying": the members that have differed between saves; "folder": a checksum of the run
# directory's path; "wall_clock": when that process began, and the stage was taken.
Stage = dict[str, Any]
EPOCH = "on_train_epoch_start"
ONCE = ("on_fit_start", "on_train_start")
CONFIGURED = ("model", "data", "trainer.callbacks")
LOAD_HOOKS = ("on_load_checkpoint", "load_state_dict", "set_extra_state")
CLOCKS = (time.time, time.monotonic, time.perf_counter)
UNSAVED = "{} cannot be saved, so the object that holds it is left as this start has made it"
LEFT_WITH_IT = "with it, these are left too: {}"
TURNED_OFF = "training changed {}, and checkpoint.attributes is false"
ANOTHER_START = "{} began with another value than before, and is left so"
SET_ANEW = "a start hook has set {} to another value than before"
ON_A_BRANCH = "a branch does not take over text, so {} is left as it starts"
MOVED = "the run directory has moved, so the path in {} is left as it starts"
HOOKS = "training has changed the hooks on {}. Flags are left as they start, so that your code may do that again"
DERIVED = "training set {} before the config or the run's length changed, and that value is restored"
POSITION = "{} is an iterator, whose position cannot be saved"


class Restorer:
    """Brings the objects to each saved stage in turn."""

    def __init__(self, context: Context, is_on: bool) -> None:
        self._context, self._is_on = context, is_on
        self._began = [clock() for clock in CLOCKS]
        self.given: dict[Key, tuple[str, Code]] = {}  # what the start hooks of this process have set
        self.loaded: set[tuple[str, Any]] | None = None  # what the user's load hooks have set, without layers
        self._set: Changes = {}  # by an earlier stage
        self.restored = ""

    def start(self, tracker: Tracker, module: LightningModule) -> None:
        self._tracker, self._module = tracker, module
        is_empty = {name: isinstance(each, list | dict) and not each for name, each in vars(module).items()}
        self._outputs = {f"self.{name}" for name in filter(is_empty.get, is_empty)}

    def circumstances(self) -> Stage:
        """What a stage records besides the objects' members."""
        folder = checksum(str(self._context.start.run_dir.path.resolve()))
        hooks, wall_clock = ownership.users_hooks(self._module), (self._began[0], time.time())
        return {"hooks": hooks, "folder": folder, "wall_clock": wall_clock}

    def note_loaded(self, roots: Mapping[str, Any], changes: Changes) -> None:
        self.loaded = {(name.partition(LAYER)[2], member) for name, member in changes}
        # A hook that sets an attribute to the value that it starts with changes nothing.
        for name, root in roots.items():
            hooks = [vars(kind).get(hook) for kind in users_classes(type(root)) for hook in LOAD_HOOKS]
            self.loaded |= {(name, attribute) for hook in hooks for attribute in assigned_in(hook)}

    def prepare(self, stage: Stage, remade: Collection[Key]) -> None:
        """Restore what a hook found, besides what it has `remade`, and paths, whose files it may have removed."""
        if not self._is_on:
            return
        wanted = self._choose(stage, {})
        lost = [key for key, code in wanted.items() if is_lost(code) and key not in remade]
        wanted = {key: code for key, code in wanted.items() if not any(os.sep in text for text in texts_in(code))}
        self._apply(wanted, self._tracker.values_for(wanted)[0], lost)

    def finish(self, stage: Stage) -> list[str]:
        """Restore the last stage, print the names, and return the reasons why the resume may not be exact."""
        tracker = self._tracker
        left: dict[str, list[Key]] = {}
        wanted = self._choose(stage, left)
        values, lost = tracker.values_for(wanted)
        if self._context.saved["position"] == "epoch":
            # The next epoch's hook opens its file again, unless a flag tells it that it has.
            by_hook = {key for key, (hook, _, is_as_given) in stage["given"].items() if hook == EPOCH and is_as_given}
            owners = tracker.owners(by_hook & {*lost})
            flags = {key for key in by_hook if values.get(key) is True and tracker.owners([key]) <= owners}
            values = {key: each for key, each in values.items() if key not in flags}
            lost = [key for key in lost if key not in by_hook]
        if self._is_on:
            self._apply(wanted, values, lost)
            left[UNSAVED], left[LEFT_WITH_IT] = lost, [key for key in values if key not in self._set]
            left[LEFT_WITH_IT] *= bool(tracker.users_names(lost))
            left[DERIVED] = [key for key in values if key in self._set and self._may_be_derived(stage, key)]
        else:
            left[TURNED_OFF] = [key for key in wanted if not stage["given"].get(key, [False])[-1]]
        now = tracker.changes()
        restored = [key for key, code in self._set.items() if key in stage["changes"] and code == now.get(key)]
        if names := tracker.short_names(restored):
            self.restored = abbreviate(names, 12)
            print_block({"restored": self.restored})
        self._set = {}
        named = {reason: tracker.users_names(keys) for reason, keys in left.items()}
        named[HOOKS] = self._other_hooks(stage)
        return [reason.format(abbreviate(names)) for reason, names in named.items() if names]

    def _choose(self, stage: Stage, left: dict[str, list[Key]]) -> Changes:
        """Return the changes to make. Add the others to `left` under their reason, if they are worth a warning."""
        tracker = self._tracker
        tracker.make_missing(stage["blanks"])
        now, wanted = tracker.changes(), {}
        has_other_hooks, has_moved = self._other_hooks(stage), stage["folder"] != self.circumstances()["folder"]
        for key, code in stage["changes"].items():
            present = tracker.code_of(key, now)
            if code == present or self._is_loaded(key) or self._is_the_time(present):
                continue
            # A flag may say that a hook is in place. A start time that is set on first use is set again.
            is_start_time = present in (None, 0) and type(code) is float and _is_within(code, stage["wall_clock"])
            if is_start_time or (has_other_hooks and type(code) is bool):
                continue
            reason = self._reason_to_leave(stage, key, present)
            if (
                reason is None
                and has_moved
                and any(os.sep in text for text in {*texts_in(code)} - {*texts_in(present)})
            ):
                reason = MOVED
            if reason is None:
                wanted[key] = code
            elif reason:
                left.setdefault(reason, []).append(key)
        # What has changed back since an earlier stage.
        gone = [key for key, code in self._set.items() if key not in stage["changes"] and now.get(key) == code]
        firsts = {key: tracker.code_of(key, {}) for key in gone}
        # What a hook has made has no first items. It is out of reach by now, or the stage would list them.
        return wanted | {key: code for key, code in firsts.items() if (key[1], code) != (ITEMS, NOTHING)}

    def _other_hooks(self, stage: Stage) -> list[str]:
        """The submodules and parameters that had more or fewer of the user's hooks than they have now."""
        then, now = stage["hooks"], ownership.users_hooks(self._module)
        return [name for name in then | now if then.get(name) != now.get(name)]

    @property
    def _is_changed(self) -> bool:
        start = self._context.start
        return start.runs_longer or any(each.startswith(CONFIGURED) for each in start.changes)

    def _may_be_derived(self, stage: Stage, key: Key) -> bool:
        """Whether it was set once, from nothing, under another config."""
        is_lazy = isinstance(key[1], str) and self._tracker.code_of(key, {}) in (None, NOTHING)
        return self._is_changed and is_lazy and key not in stage["given"] and key not in stage["varying"]

    def _reason_to_leave(self, stage: Stage, key: Key, present: Code) -> str | None:
        """None if the saved value is to be restored, and "" if leaving it needs no word."""
        context, code = self._context, stage["changes"][key]
        is_configured = any(each.startswith(CONFIGURED) for each in context.start.changes)
        is_configured |= len(context.saved["ranks"]) != context.ranks.size
        if key[0] not in self._tracker.watched:
            return "" if is_configured else None
        kind = type(self._tracker.watched[key[0]].value)
        if self._is_changed and isinstance(inspect.getattr_static(kind, str(key[1]), None), cached_property):
            return ""
        if self._tracker.first_checksum(key) != stage["first"][key]:
            return "" if is_configured else ANOTHER_START
        is_key_order = key[1] == ITEMS and isinstance(self._tracker.watched[key[0]].value, dict)
        if key in stage["given"] and key in self.given and not is_key_order:
            hook, given, is_as_given = stage["given"][key]
            if is_configured and given != checksum(self.given[key][1]) and (is_as_given or hook in ONCE):
                return ""
            if is_as_given and key[1] != ITEMS and any(texts_in(present)):
                return ""
            if (
                is_as_given
                and (any(texts_in(present)) or hook in ONCE)
                and not holds(present, "tensor", "array", "lost")
            ):
                return SET_ANEW
        texts = set() if is_key_order or context.saved_by_this_run else {*texts_in(code)} - {*texts_in(present)}
        if context.replay:  # which is the run itself, but must not write where that does
            texts = {each for each in texts if "/" in each or each == context.replay.run[0]}
        return ON_A_BRANCH if texts else None

    def _apply(self, wanted: Changes, values: dict[Key, Any], lost: list[Key]) -> None:
        # The module's lists of step outputs depend on nothing else, and an epoch's end may fail without them.
        outputs = self._outputs - {*names_of(lost)}
        chosen = {key: each for key, each in values.items() if names_of([key])[0] in outputs}
        chosen |= self._tracker.without_owners(values, lost)
        self._tracker.assign(chosen)
        self._set |= {key: wanted[key] for key in chosen}

    def _is_loaded(self, key: Key) -> bool:
        name, loaded = key[0].partition(LAYER)[2], self.loaded or set()
        holders = [f"{owner}.{member}" for owner, member in loaded if isinstance(member, str)]
        return (name, key[1]) in loaded or any(f"{name}.".startswith((f"{each}.", f"{each}[")) for each in holders)

    def _is_the_time(self, code: Code) -> bool:
        """Whether it is a reading of a clock that this process has taken."""
        if isinstance(code, tuple) and code[:2] == ("time", "datetime"):
            return abs(datetime.datetime.fromisoformat(code[2]).timestamp() - time.time()) < 86_400
        if type(code) not in (int, float) or (code < 1e9 and code == round(code, 4)):
            return False
        spans = [(began - 1, clock()) for began, clock in zip(self._began, CLOCKS, strict=True)]
        return any(first <= code / unit <= last for first, last in spans for unit in (1, 1e3, 1e9) if unit < code)


def _is_within(value: float, span: tuple[float, float]) -> bool:
    return span[0] <= value <= span[1]


def unsaved_positions(roots: Mapping[str, Any], replayed: list[Any]) -> list[str]:
    """Name the iterators that the user's objects hold, besides those that a replay of the loaders has advanced."""

    def enters(node: Node) -> bool:
        is_replayed = isinstance(node.value, IterableDataset | Sampler) or any(node.value is each for each in replayed)
        return ownership.is_entered(node) and not is_replayed

    names = [node.name for node in walk(roots, enters) if _is_users_iterator(node)]
    return [POSITION.format(abbreviate(names))] if names else []


def _is_users_iterator(node: Node) -> bool:
    value = node.value
    if not isinstance(value, Iterator) or isinstance(value, io.IOBase | IterableDataset) or users_classes(type(value)):
        return False
    is_spent = inspect.isgenerator(value) and inspect.getgeneratorstate(value) == inspect.GEN_CLOSED
    return not is_spent and ownership.may_lead_to_state(node) and not ownership.is_foreign(node.owner)
