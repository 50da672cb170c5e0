"""Keeps the place in a DataLoader over a map-style data set, and in its workers' random streams."""

import copy
import pickle
from collections.abc import Iterator
from typing import Any

from torch.utils import data
from torch.utils.data import DataLoader

from pl_train.checkpoint.resumable import Resumable, Tick, lost_marks
from pl_train.checkpoint.signals import ShieldedInit
from pl_train.checkpoint.streams import State, Streams, changed
from pl_train.checkpoint.tape import END, Pass, Tape, advance
from pl_train.internals.reentry import indices_of, with_indices

SIMPLE_SAMPLERS = (
    *(data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler),
    *(data.WeightedRandomSampler, data.DistributedSampler),
)


class _Workers:
    """Runs in each worker. It reports the worker's random state along with each batch, and sets it at the start."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.collate_fn, self.worker_init_fn = loader.collate_fn, ShieldedInit(loader.worker_init_fn)
        self.start_from: dict[int, State] = {}

    def start(self, worker: int) -> None:
        self.worker_init_fn(worker)
        info = data.get_worker_info()
        assert info is not None
        self.streams = Streams(info.dataset, self.collate_fn)
        self.streams.set(self.start_from.get(worker, {}))
        self.reported = self.streams.get()
        # A living worker keeps the epoch that it was born in, whatever the main process's copy says by now.
        self.reported = {path: value for path, value in self.reported.items() if path not in self.streams.counters}

    def collate(self, samples: Any) -> tuple[Any, bytes]:
        batch = self.collate_fn(samples)
        before, self.reported = self.reported, self.streams.get()
        # As bytes, since pinning a batch walks through it and may turn tuples into lists.
        return batch, pickle.dumps({path: self.reported[path] for path in changed(before, self.reported)})


class _Indices:
    """What the DataLoader takes for its sampler."""

    def __init__(self, tape: Tape, streams: Streams) -> None:
        self.tape, self.streams = tape, streams
        self.handed: Iterator[Any] | None = None
        self.seeding: State | None = None  # the streams just before the DataLoader drew its workers' seed

    def __len__(self) -> int:
        return len(self.tape.source)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["tape"].source, name)

    def __iter__(self) -> Iterator[Any]:
        iterator = self.handed or iter(self.tape)
        self.seeding = self.seeding or self.streams.get()
        return iterator


class Indexed(Resumable):
    """Its consumed batches are passed over as indices, without loading."""

    kind = "indexed"

    def __init__(self, source: DataLoader[Any], is_prefetched: bool) -> None:
        super().__init__(source)
        sampler = indices_of(source)
        inner = sampler.sampler if type(sampler) is data.BatchSampler else sampler
        self.tape = Tape(sampler, is_simple=type(inner) in SIMPLE_SAMPLERS)
        self._streams = Streams(source)
        self._indices = _Indices(self.tape, self._streams)
        self.loader = with_indices(source, self._indices)
        self._is_prefetched = is_prefetched
        self._workers = _Workers(source)
        if source.num_workers:
            self.loader.collate_fn, self.loader.worker_init_fn = self._workers.collate, self._workers.start
        self._batches: Iterator[Any] = iter(())
        self._states: dict[int, State] = {}  # each worker's, after the last batch that it has handed in
        # The latest place from which loading can start: a whole round of workers, with their states there.
        self._anchor: tuple[int, dict[int, State]] = (0, {})

    def _begin(self) -> Iterator[Any]:
        if self.source.persistent_workers:
            self._drain()
        else:
            self._states, self._indices.seeding, self._workers.start_from = {}, None, {}
        return self._start(0)

    def _start(self, taken: int) -> Iterator[Any]:
        self._batches = iter(())  # the old workers end before the new ones begin
        self.taken, self._anchor = taken, (taken, dict(self._states))
        self._batches = self._load(iter(self.loader))
        return self._batches

    def _load(self, iterator: Iterator[Any]) -> Iterator[Any]:
        workers = self.source.num_workers
        while True:
            if workers and self.taken % workers == 0:
                self._anchor = self.taken, dict(self._states)
            elif not workers and self._is_prefetched:
                self._anchor = self.taken, {0: self._streams.get()}
            batch: Any = next(iterator, END)
            self.taken += 1
            if batch is END:
                return
            if workers:
                batch, news = batch
                worker = (self.taken - 1) % workers
                self._states[worker] = {**self._states.get(worker, {}), **pickle.loads(news)}
            yield batch

    def _drain(self) -> None:
        """Living workers finish the batches that they were given, wanted or not. Learn where that leaves them."""
        if self.tape.passes:
            self.tape.passes[-1]["cut"] = True
        for _ in self._batches:
            pass

    def state(self, mid_pass: bool) -> State:
        if not mid_pass and self.source.persistent_workers:
            self._drain()
        anchor, states = self._anchor if mid_pass else (0, self._states)
        if not self.source.num_workers and not self._is_prefetched:
            anchor = self.taken
        passes = self.tape.passes if mid_pass or self.tape.carries_over else []
        position = {"taken": self.taken, "anchor": anchor, "workers": states, "seeding": self._indices.seeding}
        return copy.deepcopy({"kind": self.kind, "mid_pass": mid_pass, "passes": passes, **position})

    def skip_afresh(self, count: int, saved: State | None, tick: Tick) -> None:
        marks = saved["passes"][-1]["marks"] if saved and saved["passes"] else {}
        first = {"pulled": 1, "marks": {number: marks[number] for number in (0, 1) if number in marks}, "whole": True}
        anchor = count - count % max(1, self.source.num_workers)
        place = {"taken": count, "anchor": anchor, "workers": {}, "seeding": self._streams.get()}
        self.restore({"mid_pass": True, "passes": [first], **place}, False, True, tick)

    def restore(self, saved: State, prefetched: bool, replay: bool, tick: Tick) -> str | None:
        passes, mid_pass, workers = saved["passes"], saved["mid_pass"], self.source.num_workers
        self.tape.replay_finished(passes[:-1] if mid_pass else passes, tick)
        if not mid_pass and not (self.source.persistent_workers and saved["seeding"]):
            return None
        self._indices.handed = self._skip_indices(passes[-1], saved["anchor"], tick) if mid_pass else iter(())
        self._indices.seeding = saved["seeding"]
        self._streams.set(saved["seeding"])
        self._states = dict(saved["workers"]) if workers else {}
        self._workers.start_from = dict(self._states)
        iterator = self._start(saved["anchor"])
        self._indices.handed = None
        if mid_pass:
            if not workers:
                self._streams.set(saved["workers"].get(0, {}))
            self.go_on(iterator, advance(iterator, saved["taken"] - saved["anchor"], tick), prefetched)
        if workers and not self.source.in_order:
            return "a DataLoader with in_order=False yields its batches in no fixed order"
        return lost_marks(passes)

    def _skip_indices(self, record: Pass, count: int, tick: Tick) -> Iterator[Any]:
        indices = self.tape.replay(record)
        advance(indices, count, tick)
        if count < record["pulled"] and self.source.num_workers:
            # Seeding the workers comes between this index and the next, and must not show.
            marks = self.tape.passes[-1]["marks"]
            marks[count + 1] = {**self.tape.streams.get(), **marks.get(count + 1, {})}
        return indices
