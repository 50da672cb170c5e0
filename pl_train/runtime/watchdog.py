"""Ends a run whose ranks wait in different collectives, and tells of ranks that wait long for a slow one.

Time alone never ends a run. Ranks that run the same program start the same collectives in the same order, so the
evidence is two ranks that have not.
"""

import os
import pickle
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from pl_train.compat import collectives
from pl_train.compat.collectives import Collective
from pl_train.errors import TrainingError
from pl_train.runtime.console import duration
from pl_train.runtime.rank_group import RankGroup
from pl_train.runtime.whereabouts import by_rank, mismatch

POLL_SECONDS = 0.5
STALL_SECONDS = 2.0
NOTICE_SECONDS = 120.0
ABORT_DELAY_SECONDS = 30.0
POLLS_FOR_LATE_REPORTS = 6
HISTORY = 64


@dataclass
class Stall:
    """A rank that has not started a collective for some seconds."""

    counts: dict[str, int]
    latest: dict[tuple[str, int], Collective]
    place: str
    progress: list[Any]  # at which `latest` was read

    @property
    def waits_in(self) -> Collective | None:
        return next((each for each in self.latest.values() if not each.is_finished), None)


class Watchdog:
    """A thread on each rank that reports its stalls through the store. That of rank 0 compares the reports."""

    def __init__(self, ranks: RankGroup) -> None:
        self._ranks, self._store, self._own_group = ranks, ranks.store("watchdog"), ranks.group_name
        self._has_nccl = "nccl" in dist.get_backend()
        self._main_thread = threading.get_ident()
        self._is_over = threading.Event()
        self._is_aborting, self._mismatched_polls = False, 0
        self._counts: dict[str, int] = {}
        self._since = time.monotonic()
        self._reported: Stall | None = None
        self._noticed_at: dict[str, int] | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        thread = threading.Thread(target=self._watch, name="pl-train watchdog", daemon=True)
        self._report(None)
        with nullcontext() if self._has_nccl else collectives.before_abort(self._delay_abort):
            thread.start()
            try:
                yield
            finally:
                if not self._is_aborting:
                    self._is_over.set()
                thread.join()

    def _delay_abort(self) -> None:
        """Leave time to find a mismatch, which ends the process with its cause."""
        self._is_aborting = True
        time.sleep(ABORT_DELAY_SECONDS)
        self._ranks.report_failure(TrainingError(f"Rank {self._ranks.rank} is aborted by a C++ exception."))

    def _watch(self) -> None:
        while not self._is_over.wait(POLL_SECONDS) and not self._ranks.failure:
            with suppress(RuntimeError):  # the store has gone with rank 0, or a backend keeps no counts
                self._poll()

    def _poll(self) -> None:
        if (counts := collectives.collective_counts()) != self._counts:
            self._counts, self._since = counts, time.monotonic()
        stall = self._stall() if time.monotonic() - self._since > STALL_SECONDS else None
        if stall != self._reported:
            self._report(stall)
        if stall and self._ranks.rank == 0:
            self._judge()
        elif stall and self._store.check(["mismatch"]):
            os._exit(1)  # rank 0 has the error to report, and stops waiting when this rank is gone

    def _stall(self) -> Stall:
        before, progress = self._reported, collectives.collective_progress()
        latest = before.latest if before and before.progress == progress else collectives.latest_collectives(HISTORY)
        return Stall(self._counts, latest, self._ranks.place(collectives.current_frame(self._main_thread)), progress)

    def _report(self, stall: Stall | None) -> None:
        self._reported = stall
        self._store.set(str(self._ranks.rank), pickle.dumps(stall))  # type: ignore[arg-type]

    def _judge(self) -> None:
        keys = [str(rank) for rank in range(self._ranks.size)]
        reports = [pickle.loads(each) for each in self._store.multi_get(keys)] if self._store.check(keys) else []
        stalls = list(filter(None, reports))
        is_mismatched = _have_crossed(stalls, self._own_group) or _have_other_arguments(stalls)
        self._mismatched_polls = self._mismatched_polls + 1 if is_mismatched else 0
        if is_mismatched and (all(reports) or self._mismatched_polls > POLLS_FOR_LATE_REPORTS):
            self._end(mismatch(map(_place, reports)))
        elif any(each.waits_in for each in stalls):
            self._give_notice(by_rank(map(_place, reports)))

    def _give_notice(self, places: str) -> None:
        waited, timeout = time.monotonic() - self._since, self._ranks.layout.timeout.total_seconds()
        if waited > min(NOTICE_SECONDS, timeout / 2) and self._noticed_at != self._counts:
            self._noticed_at = self._counts
            print(
                f"Ranks have waited {duration(waited)} for another, and give up after {duration(timeout)} "
                f"(distributed.timeout_minutes).\n{places}",
                flush=True,
            )

    def _end(self, error: TrainingError) -> None:
        """Have the main thread raise `error` where that is possible, as the process may be a notebook's."""
        ranks = self._ranks
        ranks.failure = error
        # A launcher kills rank 0 as soon as another rank exits.
        can_raise = not (ranks.layout.launcher or ranks.layout.nodes > 1 or self._is_aborting)
        if not can_raise:
            ranks.report_failure(error)
        self._store.set("mismatch", "")
        if not can_raise:
            time.sleep(3 * POLL_SECONDS)  # the store ends with this process
            os._exit(1)
        ranks.release_waiting()


def _place(stall: Stall | None) -> str:
    if stall is None:
        return "does not answer"
    if not (waits_in := stall.waits_in):
        return stall.place
    return f"{stall.place}, waiting in {waits_in.kind}" + (f" of {waits_in.size:,} bytes" if waits_in.size else "")


def _have_crossed(stalls: list[Stall], own_group: str) -> bool:
    """Whether a rank waits in one of our collectives for a rank that waits for it in another group's."""
    most = max((each.counts[own_group] for each in stalls), default=0)
    ahead = [each for each in stalls if each.counts[own_group] == most]
    behind = [each for each in stalls if each.counts[own_group] < most and each.waits_in]
    groups = {group for each in ahead for group in each.counts}
    fewest = {group: min(each.counts[group] for each in ahead if group in each.counts) for group in groups}
    return any(count > fewest.get(group, count) for each in behind for group, count in each.counts.items())


def _have_other_arguments(stalls: list[Stall]) -> bool:
    """Whether the ranks differ in the kind or size of a collective that has not finished."""
    unfinished = {key: each for stall in stalls for key, each in stall.latest.items() if not each.is_finished}
    pairs = ((each, unfinished.get(key, each)) for stall in stalls for key, each in stall.latest.items())
    return any((one.kind, one.size) != (other.kind, other.size) for one, other in pairs)
