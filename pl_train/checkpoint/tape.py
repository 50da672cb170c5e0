"""Records the random state that an iterable finds, so that it can be run again to the same place."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from pl_train.checkpoint.streams import State, Streams, attributes, changed, counts_epochs

MAX_MARKS = 2000  # of about 5 kB each
END = object()

# One run through the iterable. "pulled" counts its `next` calls. "marks" maps a call's number, 0 for `iter`, to the
# streams that the call drew from, as it found them; a stream that nobody else had touched meanwhile needs no mark.
Pass = dict[str, Any]


class Tape:
    def __init__(self, source: Iterable[Any], is_simple: bool = False) -> None:
        """A source `is_simple` if it draws only for its first item and keeps nothing from pass to pass."""
        self.source = source
        self.streams = Streams(source)
        self.passes: list[Pass] = []
        self.found: State = {}  # all the streams, as the latest watched call found them
        self._is_simple = is_simple
        self._first_look = None if is_simple else _look(source)
        self._left: State = {}

    def __iter__(self) -> Iterator[Any]:
        if not self.carries_over:
            self.passes.clear()
        self._left = {}
        record: Pass = {"pulled": 0, "marks": {}, "whole": True}
        self.passes.append(record)
        return self._pull(self._watch(record, 0, iter, self.source), record, 0)

    @property
    def carries_over(self) -> bool:
        """Whether a pass leaves something to the next, such as a list shuffled in place or living workers."""
        return len(self.passes) > 1 or (not self._is_simple and _look(self.source) != self._first_look)

    def replay_finished(self, passes: list[Pass], tick: Callable[[int], None]) -> None:
        """Run `passes` again, from start to end."""
        for record in passes:
            advance(self.replay(record), record["pulled"], tick)

    def replay(self, saved: Pass, start: int = 0) -> Iterator[Any]:
        """The pass that `saved` describes, from a source that stands after `start` items. Then it goes on live."""
        record: Pass = copy.deepcopy(saved) | {"pulled": start}
        self.passes.append(record)
        self._left = {}
        self.streams.set(record["marks"].get(0, {}))
        return self._pull(iter(self.source), record, saved["pulled"])

    def _pull(self, iterator: Iterator[Any], record: Pass, recorded: int) -> Iterator[Any]:
        marks = record["marks"]
        while not record.get("cut") or record["pulled"] < recorded:
            number = record["pulled"] = record["pulled"] + 1
            if number <= recorded:
                if number in marks:
                    self.streams.set(marks[number])
                item = next(iterator, END)
            elif self._is_simple and number > 1:
                item = next(iterator, END)
            else:
                item = self._watch(record, number, next, iterator, END)
            if item is END:
                return
            yield item

    def _watch(self, record: Pass, number: int, function: Callable[..., Any], *args: Any) -> Any:
        before = self.found = self.streams.get()
        result = function(*args)
        after = self.streams.get()
        drawn = changed(before, after)
        marked = [path for path in drawn if self._left.get(path) != before.get(path)]
        if number <= 1:
            marked += self.streams.counters
        self._left |= {path: after[path] for path in drawn}
        marks = record["marks"]
        if mark := {path: before[path] for path in marked if path in before}:
            marks[number] = mark
        if len(marks) > MAX_MARKS:
            del marks[next(old for old in marks if old > 1)]
            record["whole"] = False
        return result


def advance(iterator: Iterator[Any], count: int, tick: Callable[[int], None]) -> Any:
    """Pass over `count` items and return the last, or END if they ran out."""
    item = END
    for left in range(count, 0, -1):
        item = next(iterator, END)
        tick(left)
    return item


def _look(source: Any) -> list[Any]:
    """Enough of the attributes of `source` to tell whether iterating has changed it."""
    look: list[Any] = []
    for path, owner, name in attributes(source, into_datasets=False):
        value = vars(owner)[name]
        if isinstance(value, Iterator) or (isinstance(owner, DataLoader) and owner.persistent_workers):
            look.append(object())  # what these hold cannot be seen, so it never counts as unchanged
        elif isinstance(value, int | float) and not counts_epochs(name):
            look.append((path, repr(value)))
        elif isinstance(value, list):
            look.append((path, len(value), [id(item) for item in itertools.islice(value, 32)]))
        elif isinstance(value, np.ndarray | torch.Tensor) and value.ndim:
            look.append((path, repr(value[(slice(32), *[slice(1)] * (value.ndim - 1))].tolist())))
    return look
