"""Records the RNG state that an iterable finds, so that it can be run again to the same position."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from pl_train.runtime.rng import Generators, State, changed, counts_epochs
from pl_train.runtime.walk import Node, is_part, walk

MAX_MARKS = 2000  # of about 5 kB each
END = object()

# One pass through the iterable. "pulled" counts its `next` calls. "marks" maps a call's number, 0 for `iter`, to the
# prior state of the generators that it drew from. A generator that nothing else has used meanwhile needs no mark.
Pass = dict[str, Any]


class RngReplay:
    """Iterates `source` and records its passes. `replay` repeats a recorded pass."""

    def __init__(self, source: Iterable[Any], is_simple: bool = False) -> None:
        """A source `is_simple` if it draws only for its first item and keeps nothing from pass to pass."""
        self.source = source
        self.generators = Generators(source)
        self.passes: list[Pass] = []
        self.found: State = {}  # the state of all generators before the latest recorded call
        self._is_simple = is_simple
        self._first_fingerprint = None if is_simple else _fingerprint(source)
        self._last_seen: State = {}

    def __iter__(self) -> Iterator[Any]:
        if not self.carries_over:
            self.passes.clear()
        self._last_seen = {}
        record: Pass = {"pulled": 0, "marks": {}, "whole": True}
        self.passes.append(record)
        return self._pull(self._record(record, 0, iter, self.source), record, 0)

    @property
    def carries_over(self) -> bool:
        """Whether a pass leaves something to the next, such as a list shuffled in place or persistent workers."""
        return len(self.passes) > 1 or (not self._is_simple and _fingerprint(self.source) != self._first_fingerprint)

    def replay_finished(self, passes: list[Pass], tick: Callable[[int], None]) -> None:
        """Run `passes` again, from start to end."""
        for record in passes:
            advance(self.replay(record), record["pulled"], tick)

    def replay(self, saved: Pass, start: int = 0) -> Iterator[Any]:
        """Repeat the pass `saved`, from a source that has yielded `start` items. Past its end, record as usual."""
        record: Pass = copy.deepcopy(saved) | {"pulled": start}
        self.passes.append(record)
        self._last_seen = {}
        self.generators.set(record["marks"].get(0, {}))
        return self._pull(iter(self.source), record, saved["pulled"])

    def _pull(self, iterator: Iterator[Any], record: Pass, recorded: int) -> Iterator[Any]:
        marks = record["marks"]
        while not record.get("cut") or record["pulled"] < recorded:
            number = record["pulled"] = record["pulled"] + 1
            if number <= recorded:
                if number in marks:
                    self.generators.set(marks[number])
                item = next(iterator, END)
            elif self._is_simple and number > 1:
                item = next(iterator, END)
            else:
                item = self._record(record, number, next, iterator, END)
            if item is END:
                return
            yield item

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


def _fingerprint(source: Any) -> list[Any]:
    """Enough of the attributes of `source` to tell whether iterating has changed it."""

    def enters(node: Node) -> bool:
        return is_part(node) and (isinstance(node.value, IterableDataset) or not isinstance(node.value, Dataset))

    parts: list[Any] = []
    for value, _, path, owner, name, *_ in walk({"": source}, enters):
        if name is None:
            continue
        if isinstance(value, Iterator) or (isinstance(owner, DataLoader) and owner.persistent_workers):
            parts.append(object())  # what these hold cannot be seen, so it never counts as unchanged
        elif isinstance(value, int | float) and not counts_epochs(name):
            parts.append((path, repr(value)))
        elif isinstance(value, list):
            parts.append((path, len(value), [id(item) for item in itertools.islice(value, 32)]))
        elif isinstance(value, np.ndarray | torch.Tensor) and value.ndim:
            parts.append((path, repr(value[(slice(32), *[slice(1)] * (value.ndim - 1))].tolist())))
    return parts
