"""Records the RNG state and the attributes that an iterable finds, so that it can be run again to the same position."""

import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from pl_train.features.resume.plain.codes import ITEMS
from pl_train.features.resume.plain.rewinding import IsSecret, Rewinder, Snapshot, lost_in
from pl_train.features.resume.plain.tracker import Limits
from pl_train.runtime.members import users_classes
from pl_train.runtime.rng import Generators, State, changed, counts_epochs

MAX_MARKS = 2000  # in one pass, and in all earlier ones together
MARK_SIZE = 5000  # about, in bytes
END = object()

# One pass through the iterable. "pulled" counts its `next` calls. "marks" maps a call's number, 0 for `iter`, to the
# prior state of the generators that it drew from. A generator that nothing else has used meanwhile needs no mark.
# "attributes" maps 0 and 1 to snapshots of the iterable.
Pass = dict[str, Any]


class RngReplay:
    """Iterates `source` and records its passes. `replay` repeats a recorded pass."""

    def __init__(
        self, source: Iterable[Any], is_secret: IsSecret, rewinds: bool, is_simple: bool = False, besides: Any = None
    ) -> None:
        """A source `is_simple` if it draws only for its first item and keeps nothing from pass to pass.

        If it `rewinds`, a pass starts from a snapshot of the source's attributes, `besides` those of a dataset.
        """
        self.source = source
        self.generators = Generators(source)
        self.attributes = Rewinder({"loader": source}, is_secret, Limits(), besides)
        self.passes: list[Pass] = []
        self.found: State = {}  # the state of all generators before the latest recorded call
        self._is_simple, self._rewinds = is_simple, rewinds
        watched = self.attributes.watched.items()
        self._heads = {name: _head(each.value) for name, each in watched if each.is_large}
        self._is_opaque = getattr(source, "persistent_workers", False) or any(
            _is_iterator(each.value) for _, each in watched
        )
        self._last_seen: State = {}
        self._is_first_pass = True

    def __iter__(self) -> Iterator[Any]:
        snapshot = self.attributes.snapshot()
        if not self._carries_over(snapshot):
            self.passes.clear()
        elif sum(map(_size, self.passes)) > MAX_MARKS or not all(each["whole"] for each in self.passes):
            self.passes = [{"pulled": 0, "marks": {}, "whole": False}]
        self._last_seen = {}
        record: Pass = {"pulled": 0, "marks": {}, "whole": True, "attributes": {}}
        if self._rewinds:
            record["attributes"][0] = snapshot
            record["size"] = len(repr(snapshot)) / MARK_SIZE if self.passes else 0
        self.passes.append(record)
        return self._pull(self._record(record, 0, iter, self.source), record, 0)

    @property
    def carries_over(self) -> bool:
        """Whether a pass leaves something to the next that cannot be saved, such as persistent workers."""
        return self._carries_over(self.attributes.snapshot())

    def _carries_over(self, snapshot: Snapshot) -> bool:
        if self._is_simple:
            return False
        unsaved = lost_in(snapshot) if self._rewinds else [key for key in snapshot if not counts_epochs(str(key[1]))]
        unseen = {name: head for name, head in self._heads.items() if (name, ITEMS) not in snapshot}
        is_moved = any(_head(self.attributes.watched[name].value) != head for name, head in unseen.items())
        return len(self.passes) > 1 or self._is_opaque or is_moved or bool(unsaved)

    def replay_finished(self, passes: list[Pass], tick: Callable[[int], None]) -> None:
        """Run `passes` again, from start to end."""
        for record in passes:
            advance(self.replay(record), record["pulled"], tick)

    def replay(self, saved: Pass, start: int = 0) -> Iterator[Any]:
        """Repeat the pass `saved`, from a source that has yielded `start` items. Past its end, record as usual."""
        record: Pass = copy.deepcopy(saved) | {"pulled": start}
        self.passes.append(record)
        self._last_seen = {}
        self._go_back(record, 0)
        return self._pull(iter(self.source), record, saved["pulled"])

    def _pull(self, iterator: Iterator[Any], record: Pass, recorded: int) -> Iterator[Any]:
        while not record.get("cut") or record["pulled"] < recorded:
            number = record["pulled"] = record["pulled"] + 1
            if number <= recorded:
                self._go_back(record, number)
                item = next(iterator, END)
            elif self._is_simple and number > 1:
                item = next(iterator, END)
            else:
                if self._is_first_pass and self._rewinds and number == 1 and "attributes" in record:
                    record["attributes"][1] = self.attributes.snapshot()  # the start hooks have run since `iter`
                self._is_first_pass = False
                item = self._record(record, number, next, iterator, END)
            if item is END:
                return
            yield item

    def _go_back(self, record: Pass, number: int) -> None:
        if self._rewinds and number in record.get("attributes", ()):
            self.attributes.rewind(record["attributes"][number])
        if number in record["marks"]:
            self.generators.set(record["marks"][number])

    def _record(self, record: Pass, number: int, function: Callable[..., Any], *args: Any) -> Any:
        before = self.found = self.generators.get()
        result = function(*args)
        after = self.generators.get()
        drawn = changed(before, after)
        marked = [path for path in drawn if self._last_seen.get(path) != before.get(path)]
        if number <= 1:
            marked += self.generators.counters
        self._last_seen |= {path: after[path] for path in drawn}
        marks = record["marks"]
        if mark := {path: before[path] for path in marked if path in before}:
            marks[number] = mark
        if len(marks) > MAX_MARKS:
            del marks[next(old for old in marks if old > 1)]
            record["whole"] = False
        return result


def advance(iterator: Iterator[Any], count: int, tick: Callable[[int], None]) -> Any:
    """Skip `count` items and return the last, or END if they ran out."""
    item = END
    for left in range(count, 0, -1):
        item = next(iterator, END)
        tick(left)
    return item


def _size(record: Pass) -> float:
    return len(record["marks"]) + record.get("size", 0)


def _is_iterator(value: Any) -> bool:
    return isinstance(value, Iterator) and not users_classes(type(value))


def _head(large: Any, depth: int = 2) -> Any:
    """Enough of a long list or a large array to tell whether it has been shuffled."""
    if isinstance(large, np.ndarray):
        return repr(large.flat[:32].tolist())
    is_entered = depth and isinstance(large, list | deque)
    return [_head(each, depth - 1) for each in itertools.islice(large, 32)] if is_entered else id(large)
