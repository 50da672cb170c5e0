"""Wrappers that yield just what a loader yields, and can tell and regain their place in it."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from pl_train.checkpoint.streams import State
from pl_train.checkpoint.tape import END, Pass, Tape, advance
from pl_train.internals.reentry import LoaderWrapper

Tick = Callable[[int], None]


class Resumable(LoaderWrapper):
    kind: str
    tape: Tape

    def __init__(self, source: Any) -> None:
        self.source = self.loader = source
        self.asleep = False  # Lightning starts a pass before a resume has had its turn
        self.taken = 0
        self._next_pass: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        if self.asleep:
            return itertools.repeat(None)
        if self._next_pass is not None:
            iterator, self._next_pass = self._next_pass, None
            return iterator
        return self._begin()

    def go_on(self, iterator: Iterator[Any], latest: Any, repeat_latest: bool) -> None:
        """Have the next `iter` continue `iterator`, after the batch that Lightning had prefetched."""
        self._next_pass = itertools.chain([latest] if repeat_latest and latest is not END else [], iterator)

    def skip_afresh(self, count: int, saved: State | None, tick: Tick) -> None:
        """Stand after `count` batches of a new pass, shuffled as the `saved` one was where that is possible."""
        if saved and saved["passes"]:
            marks = saved["passes"][-1]["marks"]
            self.tape.streams.set({**marks.get(1, {}), **marks.get(0, {})})
        iterator = self._begin()
        advance(iterator, count, tick)
        self.go_on(iterator, END, False)

    def _begin(self) -> Iterator[Any]:
        raise NotImplementedError

    def state(self, mid_pass: bool) -> State:
        raise NotImplementedError

    def restore(self, saved: State, prefetched: bool, replay: bool, tick: Tick) -> str | None:
        """Regain the place that `saved` describes. Returns the reason, if that could not be done exactly."""
        raise NotImplementedError


def lost_marks(passes: list[Pass]) -> str | None:
    if all(record["whole"] for record in passes):
        return None
    return "the loader shares a global random generator with the model; if it keeps a shuffle buffer, the order differs"
