"""The base of the wrappers that yield exactly what a loader yields, and can save and restore their position."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from pl_train.compat.loaders import LoaderWrapper
from pl_train.features.resume.rng_replay import END, Pass, RngReplay, advance
from pl_train.runtime.rng import State

Tick = Callable[[int], None]


class ResumableLoader(LoaderWrapper):
    """A loader whose position can be saved. Checkpoints store its `kind`."""

    kind: str
    rng_replay: RngReplay

    def __init__(self, source: Any) -> None:
        self.source = self.loader = source
        self.is_paused = False  # Lightning starts a pass before the position is restored
        self.taken = 0
        self._next_pass: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        if self.is_paused:
            return itertools.repeat(None)
        if self._next_pass is not None:
            iterator, self._next_pass = self._next_pass, None
            return iterator
        return self._begin()

    def continue_from(self, iterator: Iterator[Any], latest: Any, repeat_latest: bool) -> None:
        """Have the next `iter` continue `iterator`, after the batch that Lightning had prefetched."""
        self._next_pass = itertools.chain([latest] if repeat_latest and latest is not END else [], iterator)

    def skip_ahead(self, count: int, saved: State | None, tick: Tick) -> None:
        """Skip `count` batches of a new pass, shuffled as the `saved` one was where that is possible."""
        if saved and saved["passes"]:
            marks = saved["passes"][-1]["marks"]
            self.rng_replay.generators.set({**marks.get(1, {}), **marks.get(0, {})})
        iterator = self._begin()
        advance(iterator, count, tick)
        self.continue_from(iterator, END, False)

    def release(self) -> None:
        """End a `restore`, which may have set attributes to what they were earlier in the epoch."""
        self.rng_replay.attributes.release()

    def _begin(self) -> Iterator[Any]:
        raise NotImplementedError

    def state(self, mid_pass: bool) -> State:
        raise NotImplementedError

    def restore(self, saved: State, prefetched: bool, replay: bool, tick: Tick) -> str | None:
        """Restore the position that `saved` describes. Return the reason if that could not be done exactly."""
        raise NotImplementedError


def lost_marks(passes: list[Pass]) -> str | None:
    if all(record["whole"] for record in passes):
        return None
    return (
        "the loader shares a global random generator with the model; if it keeps a shuffle buffer or other state "
        "that cannot be saved, the order differs"
    )
