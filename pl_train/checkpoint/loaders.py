"""Wrappers that yield just what a loader yields, and can tell and regain their place in it."""

import copy
import itertools
import pickle
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils import data
from torch.utils.data import DataLoader

from pl_train.checkpoint.signals import ShieldedInit
from pl_train.checkpoint.streams import State, Streams, changed
from pl_train.checkpoint.tape import END, Pass, Tape, advance
from pl_train.internals.reentry import LoaderWrapper, indices_of, is_indexed, with_indices

Tick = Callable[[int], None]
SIMPLE_SAMPLERS = (
    *(data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler),
    *(data.WeightedRandomSampler, data.DistributedSampler),
)


def resumable(loader: Any, is_prefetched: bool) -> "Resumable":
    """`is_prefetched` says that Lightning may hold a batch that it has not yet trained on."""
    if is_indexed(loader) and type(loader).__iter__ is DataLoader.__iter__:
        return Indexed(loader, is_prefetched)
    return Streamed(loader)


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
    """A DataLoader over a map-style data set. Its consumed batches are passed over as indices, without loading."""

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
        return _lost_marks(passes)

    def _skip_indices(self, record: Pass, count: int, tick: Tick) -> Iterator[Any]:
        indices = self.tape.replay(record)
        advance(indices, count, tick)
        if count < record["pulled"] and self.source.num_workers:
            # Seeding the workers comes between this index and the next, and must not show.
            marks = self.tape.passes[-1]["marks"]
            marks[count + 1] = {**self.tape.streams.get(), **marks.get(count + 1, {})}
        return indices


class Streamed(Resumable):
    """Any other iterable. Its consumed batches are loaded again, unless it keeps a `state_dict` of its own."""

    kind = "streamed"

    def __init__(self, source: Any) -> None:
        super().__init__(source)
        if (
            isinstance(source, DataLoader)
            and source.num_workers
            and not isinstance(source.worker_init_fn, ShieldedInit)
        ):
            source.worker_init_fn = ShieldedInit(source.worker_init_fn)
        self.tape = Tape(source)
        self._has_state = all(hasattr(source, name) for name in ("state_dict", "load_state_dict"))
        # A loader's state leaves out the random state of its workers.
        self._has_workers = bool(getattr(source, "num_workers", 0))
        self._anchor: tuple[int, Any] | None = None

    def _begin(self) -> Iterator[Any]:
        if self._uses_state:
            self.tape.passes.clear()
        self.taken = 0
        return self._load(iter(self.tape))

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
        passes = self.tape.passes if mid_pass or self._uses_state or self.tape.carries_over else []
        saved = {"kind": self.kind, "mid_pass": mid_pass, "passes": passes, "anchor": self._anchor}
        if self._has_state and passes:
            saved |= {"latest": (self.taken, self.source.state_dict()), "found": self.tape.found}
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
            self.tape.replay_finished(passes[:-1], tick)
            self.taken = 0
        else:
            self.taken = anchor[0]
            self.source.load_state_dict(copy.deepcopy(anchor[1]))
        if self.taken:
            # A lazy loader shuffles again at its next call, but a prefetched batch must come out as it did.
            shuffle = {} if prefetched else record["marks"].get(1, {})
            record = record | {"marks": {**record["marks"], self.taken + 1: {**saved["found"], **shuffle}}}
        iterator = self._load(self.tape.replay(record, self.taken))
        latest = advance(iterator, record["pulled"] - self.taken, tick)
        self._anchor = self._anchor or saved["anchor"]
        self.tape.found = saved.get("found", {})
        if mid_pass:
            self.go_on(iterator, latest, prefetched)
        return reason or (None if is_quick else _lost_marks(passes))


def _lost_marks(passes: list[Pass]) -> str | None:
    if all(record["whole"] for record in passes):
        return None
    return "the loader shares a global random generator with the model; if it keeps a shuffle buffer, the order differs"
