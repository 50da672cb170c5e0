"""Saves and restores the position in a DataLoader over a map-style dataset, and its workers' state."""

import copy
import pickle
from collections import deque
from collections.abc import Iterator
from typing import Any

from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.utils import data
from torch.utils.data import DataLoader

from pl_train.compat.loaders import indices_of, with_indices
from pl_train.errors import abbreviate
from pl_train.features.resume.plain.rewinding import IsSecret, Rewinder, Snapshot, lost_in
from pl_train.features.resume.plain.tracker import PER_BATCH, Limits
from pl_train.features.resume.resumable import ResumableLoader, Tick, lost_marks
from pl_train.features.resume.rng_replay import END, Pass, RngReplay, advance
from pl_train.runtime.checkpoint_io import plain
from pl_train.runtime.rng import Generators, State, changed
from pl_train.runtime.workers import protect_workers

ATTRIBUTES = "attributes"  # in a worker's state, beside its generators
SIMPLE_SAMPLERS = (
    *(data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler),
    *(data.WeightedRandomSampler, data.DistributedSampler),
)


class _Workers:
    """Runs in each worker. It sets the worker's state at the start, and reports it with each batch."""

    def __init__(self, loader: DataLoader[Any], is_secret: IsSecret, rewinds: bool) -> None:
        self.is_secret, self.rewinds = is_secret, rewinds
        self.collate_fn, self.worker_init_fn = loader.collate_fn, loader.worker_init_fn
        self.start_from: dict[int, State] = {}

    def start(self, worker: int) -> None:
        if self.worker_init_fn:
            self.worker_init_fn(worker)
        info = data.get_worker_info()
        assert info is not None
        saved = self.start_from.get(worker, {})
        self.attributes = Rewinder(_loading(info.dataset, self.collate_fn), self.is_secret, PER_BATCH)
        if self.rewinds:
            self.attributes.rewind(saved.get(ATTRIBUTES, {}))
        self.generators = Generators(info.dataset, self.collate_fn)
        self.generators.set(saved)
        self.reported = self.generators.get()
        # Persistent workers do not see later `set_epoch` calls, so their epoch counters are always reported.
        self.reported = {path: value for path, value in self.reported.items() if path not in self.generators.counters}

    def collate(self, samples: Any) -> tuple[Any, bytes]:
        batch = self.collate_fn(samples)
        before, self.reported = self.reported, self.generators.get() | {ATTRIBUTES: self.attributes.snapshot()}
        # As bytes, since pinning a batch walks through it and may turn tuples into lists.
        return batch, pickle.dumps({path: self.reported[path] for path in changed(before, self.reported)})


def _loading(dataset: Any, collate_fn: Any) -> dict[str, Any]:
    return {"dataset": dataset, "collate_fn": collate_fn}


class _Indices:
    """The sampler that the DataLoader sees."""

    def __init__(self, rng_replay: RngReplay, generators: Generators) -> None:
        self.rng_replay, self.generators = rng_replay, generators
        self.restored: Iterator[Any] | None = None
        self.seeding: State | None = None  # the RNG state just before the DataLoader drew its workers' seed
        self.pending: deque[Any] | None = None  # if they are noted, the indices of the batches that are yet to come

    def __len__(self) -> int:
        return len(self.rng_replay.source)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["rng_replay"].source, name)

    def __iter__(self) -> Iterator[Any]:
        iterator = self.restored or iter(self.rng_replay)
        self.seeding = self.seeding or self.generators.get()
        if self.pending is None:
            return iterator
        self.pending = deque()
        return _noting(iterator, self.pending)


def _noting(iterator: Iterator[Any], noted: deque[Any]) -> Iterator[Any]:
    for indices in iterator:
        noted.append(plain(apply_to_collection(indices, Tensor, Tensor.tolist)))
        yield indices


def _holds(whole: Any, part: Any) -> bool:
    """Whether `part` is `whole`, or one of the batches that a CombinedLoader has put together in it."""
    items = whole.values() if isinstance(whole, dict) else whole if isinstance(whole, list | tuple) else ()
    return whole is part or any(_holds(each, part) for each in items)


class IndexedLoader(ResumableLoader):
    """Resumes by skipping the consumed batches' indices, without loading them."""

    kind = "indexed"

    def __init__(self, source: DataLoader[Any], is_prefetched: bool, is_secret: IsSecret, rewinds: bool) -> None:
        super().__init__(source)
        sampler = indices_of(source)
        inner = sampler.sampler if type(sampler) is data.BatchSampler else sampler
        self.rng_replay = RngReplay(sampler, is_secret, rewinds, type(inner) in SIMPLE_SAMPLERS, source.dataset)
        self._generators = Generators(source)
        self._indices = _Indices(self.rng_replay, self._generators)
        self.loader = with_indices(source, self._indices)
        self._is_prefetched = is_prefetched
        self._workers = _Workers(source, is_secret, rewinds)
        # What the workers are given as they start, or else what a batch that is loaded ahead finds.
        loading = _loading(source.dataset, source.collate_fn) if source.num_workers or is_prefetched else {}
        self._attributes = Rewinder(loading, is_secret, Limits() if source.num_workers else PER_BATCH)
        self._forked: Snapshot | None = None
        if source.num_workers:
            self.loader.collate_fn, self.loader.worker_init_fn = self._workers.collate, self._workers.start
            protect_workers(self.loader)
        self._batches: Iterator[Any] = iter(())
        self._states: dict[int, State] = {}  # each worker's, after the last batch that it has delivered
        # The latest position from which loading can start: a whole round of workers, with their states there.
        self._anchor: tuple[int, dict[int, State]] = (0, {})
        self._delivered: deque[tuple[Any, Any]] = deque(maxlen=2)  # Lightning may hold one batch ahead

    def note_indices(self) -> None:
        if self._indices.pending is None and self.source.in_order:
            self._indices.pending = deque()

    def indices_in(self, batch: Any) -> tuple[Any, Any]:
        """This loader's part of the batch that Lightning has just fetched, and its indices, if they are noted."""
        return next((each for each in self._delivered if _holds(batch, each[0])), (None, None))

    def _begin(self) -> Iterator[Any]:
        if self.source.persistent_workers:
            self._drain()
        else:
            self._states, self._indices.seeding, self._workers.start_from, self._forked = {}, None, {}, None
        if self._forked is None and self.source.num_workers and self._workers.rewinds:
            self._forked = self._attributes.snapshot()
        return self._start(0)

    def _start(self, taken: int) -> Iterator[Any]:
        self.taken, self._anchor = taken, (taken, dict(self._states))
        batches = self._load(iter(self.loader))
        if self.source.persistent_workers:  # other workers must end as soon as Lightning drops the iterator
            self._batches = batches
        return batches

    def _load(self, iterator: Iterator[Any]) -> Iterator[Any]:
        workers = self.source.num_workers
        while True:
            if workers and self.taken % workers == 0:
                self._anchor = self.taken, dict(self._states)
            elif not workers and self._is_prefetched:
                self._anchor = self.taken, {0: self._generators.get() | {ATTRIBUTES: self._attributes.snapshot()}}
            batch: Any = next(iterator, END)
            self.taken += 1
            if batch is END:
                return
            if workers:
                batch, changes = batch
                worker = (self.taken - 1) % workers
                self._states[worker] = {**self._states.get(worker, {}), **pickle.loads(changes)}
            if self._indices.pending:
                self._delivered.append((batch, self._indices.pending.popleft()))
            yield batch

    def _drain(self) -> None:
        """Consume the batches that persistent workers have prefetched, to learn the RNG state that they end in."""
        if self.rng_replay.passes:
            self.rng_replay.passes[-1]["cut"] = True
        for _ in self._batches:
            pass

    def state(self, mid_pass: bool) -> State:
        if not mid_pass and self.source.persistent_workers:
            self._drain()
        anchor, states = self._anchor if mid_pass else (0, self._states)
        if not self.source.num_workers and not self._is_prefetched:
            anchor = self.taken
        passes = self.rng_replay.passes if mid_pass or self.rng_replay.carries_over else []
        position = {"taken": self.taken, "anchor": anchor, "workers": states, "seeding": self._indices.seeding}
        return copy.deepcopy(
            {"kind": self.kind, "mid_pass": mid_pass, "passes": passes, "forked": self._forked, **position}
        )

    def skip_ahead(self, count: int, saved: State | None, tick: Tick) -> None:
        marks = saved["passes"][-1]["marks"] if saved and saved["passes"] else {}
        first = {"pulled": 1, "marks": {number: marks[number] for number in (0, 1) if number in marks}, "whole": True}
        anchor = count - count % max(1, self.source.num_workers)
        position = {"taken": count, "anchor": anchor, "workers": {}, "seeding": self._generators.get()}
        self.restore({"mid_pass": True, "passes": [first], **position}, False, True, tick)

    def restore(self, saved: State, prefetched: bool, replay: bool, tick: Tick) -> str | None:
        passes, mid_pass, workers = saved["passes"], saved["mid_pass"], self.source.num_workers
        self.rng_replay.replay_finished(passes[:-1] if mid_pass else passes, tick)
        if not mid_pass and not (self.source.persistent_workers and saved["seeding"]):
            return None
        self._indices.restored = self._skip_indices(passes[-1], saved["anchor"], tick) if mid_pass else iter(())
        self._indices.seeding = saved["seeding"]
        self._forked = saved.get("forked")
        start = self._forked if workers else saved["workers"].get(0, {}).get(ATTRIBUTES)
        if start is not None and self._workers.rewinds:
            self._attributes.rewind(start)
        self._generators.set(saved["seeding"])
        self._states = dict(saved["workers"]) if workers else {}
        self._workers.start_from = dict(self._states)
        iterator = self._start(saved["anchor"])
        self._indices.restored = None
        if mid_pass:
            if not workers:
                self._generators.set(saved["workers"].get(0, {}))
            self.continue_from(iterator, advance(iterator, saved["taken"] - saved["anchor"], tick), prefetched)
        if workers and not self.source.in_order:
            return "a DataLoader with in_order=False yields its batches in no fixed order"
        snapshots = [each.get(ATTRIBUTES, {}) for each in saved["workers"].values()] if workers else []
        lost = [key for each in snapshots for key in (lost_in(each) if self._workers.rewinds else each)]
        if names := self._attributes.users_names(lost):
            return f"the loader's workers changed {abbreviate(names)}, which is not restored"
        return lost_marks(passes)

    def release(self) -> None:
        self._attributes.release()
        super().release()

    def _skip_indices(self, record: Pass, count: int, tick: Tick) -> Iterator[Any]:
        indices = self.rng_replay.replay(record)
        advance(indices, count, tick)
        if count < record["pulled"] and self.source.num_workers:
            # Seeding the workers comes between this index and the next, and must not change the order.
            marks = self.rng_replay.passes[-1]["marks"]
            marks[count + 1] = {**self.rng_replay.generators.get(), **marks.get(count + 1, {})}
        return indices
