"""Saves and restores the position in any iterable of batches."""

import copy
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from pl_train.features.resume.plain.rewinding import IsSecret
from pl_train.features.resume.resumable import ResumableLoader, Tick, lost_marks
from pl_train.features.resume.rng_replay import END, RngReplay, advance
from pl_train.runtime.rng import State
from pl_train.runtime.workers import protect_workers


class StreamedLoader(ResumableLoader):
    """Resumes by loading the consumed batches again, unless the loader has a `state_dict` of its own."""

    kind = "streamed"

    def __init__(self, source: Any, is_secret: IsSecret, rewinds: bool) -> None:
        super().__init__(source)
        if isinstance(source, DataLoader) and source.num_workers:
            protect_workers(source)
        self._has_state = all(hasattr(source, name) for name in ("state_dict", "load_state_dict"))
        self.rng_replay = RngReplay(source, is_secret, rewinds and not self._has_state)
        # A loader's state leaves out the RNG state of its workers.
        self._has_workers = bool(getattr(source, "num_workers", 0))
        self._anchor: tuple[int, Any] | None = None

    def _begin(self) -> Iterator[Any]:
        if self._uses_state:
            self.rng_replay.passes.clear()
        self.taken = 0
        return self._load(iter(self.rng_replay))

    @property
    def _uses_state(self) -> bool:
        return self._has_state and not getattr(self.source, "persistent_workers", False)

    def _load(self, iterator: Iterator[Any]) -> Iterator[Any]:
        while True:
            if self._uses_state and (self.taken == 0 or not self._has_workers):
                self._anchor = self.taken, copy.deepcopy(self.source.state_dict())
            batch = next(iterator, END)
            self.taken += 1
            if batch is END:
                return
            yield batch

    def state(self, mid_pass: bool) -> State:
        passes = self.rng_replay.passes if mid_pass or self._uses_state or self.rng_replay.carries_over else []
        saved = {"kind": self.kind, "mid_pass": mid_pass, "passes": passes, "anchor": self._anchor}
        if self._has_state and passes:
            saved |= {"latest": (self.taken, self.source.state_dict()), "found": self.rng_replay.found}
        return copy.deepcopy(saved)

    def restore(self, saved: State, prefetched: bool, replay: bool, tick: Tick) -> str | None:
        passes, mid_pass, anchor = saved["passes"], saved["mid_pass"], saved["anchor"]
        if not passes:
            return None
        is_quick = anchor is not None and not (self._has_workers and mid_pass)
        reason = None if replay or is_quick else "checkpoint.replay is false, so consumed batches are not loaded again"
        if reason and not self._has_state:
            return reason
        if self._has_workers and (reason or is_quick):
            anchor = saved["latest"]
        record = passes[-1]
        if anchor is None:
            self.rng_replay.replay_finished(passes[:-1], tick)
            self.taken = 0
        else:
            self.taken = anchor[0]
            self.source.load_state_dict(copy.deepcopy(anchor[1]))
        if self.taken:
            # A lazy loader shuffles again at its next call, but a prefetched batch must come out as it did.
            shuffle = {} if prefetched else record["marks"].get(1, {})
            record = record | {"marks": {**record["marks"], self.taken + 1: {**saved["found"], **shuffle}}}
        iterator = self._load(self.rng_replay.replay(record, self.taken))
        latest = advance(iterator, record["pulled"] - self.taken, tick)
        self._anchor = self._anchor or saved["anchor"]
        self.rng_replay.found = saved.get("found", {})
        if mid_pass:
            self.continue_from(iterator, latest, prefetched)
        return reason or (None if is_quick else lost_marks(passes))
