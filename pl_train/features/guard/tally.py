"""Counts and reports the skipped steps and the spikes."""

import bisect
import math
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

from pl_train.errors import Diverged

SPIKE_RATIO, WINDOW, SHORTEST_WINDOW = 10, 100, 10
REPORTED_ONE_BY_ONE = 20
RECENT_STEPS = 6
Verdict = Literal["made", "left out", "spike", "not finite"]
VERDICTS: tuple[Verdict, ...] = ("not finite", "spike", "left out", "made")  # a step has the first of its updates'


class Update(NamedTuple):
    """One step of one optimizer."""

    optimizer: int
    norm: float
    loss: float
    verdict: Verdict


class Step(NamedTuple):
    """A step, which in manual optimization may have several updates."""

    number: int
    loss: float
    norm: float
    verdict: Verdict

    @classmethod
    def of(cls, number: int, updates: list[Update]) -> "Step":
        if len(updates) == 1:
            return cls(number, updates[0].loss, updates[0].norm, updates[0].verdict)
        _, norms, losses, verdicts = zip(*updates, strict=True)
        return cls(number, sum(losses), math.hypot(*norms), min(verdicts, key=VERDICTS.index))

    @property
    def is_skipped(self) -> bool:
        return self.verdict in ("not finite", "spike")


class Window:
    """The gradient norms of an optimizer's latest updates."""

    def __init__(self, norms: Iterable[float] = ()) -> None:
        self.norms = deque(norms)
        self._sorted = sorted(self.norms)

    def add(self, norm: float) -> None:
        if 0 < norm < math.inf:
            self.norms.append(norm)
            bisect.insort(self._sorted, norm)
            if len(self.norms) > WINDOW:
                del self._sorted[bisect.bisect_left(self._sorted, self.norms.popleft())]

    def ratio(self, norm: float) -> float:
        """Relative to the upper quartile, which a few spikes do not move. 0 until there are enough to compare with."""
        count = len(self._sorted)
        return norm / self._sorted[count * 3 // 4] if count >= SHORTEST_WINDOW and norm > 0 else 0.0


class Tally:
    """What the guard remembers. It ends the run after `limit` skipped steps in a row."""

    def __init__(self, limit: int, global_step: int, how_to_explain: Callable[[int], str]) -> None:
        self._limit, self._how_to_explain = limit, how_to_explain
        self.skipped = self.in_a_row = self.spikes = 0
        self.first_skipped: int | None = None
        self.largest_spike: dict[str, Any] | None = None
        self.recent: deque[Step] = deque(maxlen=RECENT_STEPS)
        self.reports = 0  # in this process
        self.went_on: bool | None = None  # whether the first step since `start_watching` was finite
        self._watched_step = global_step
        self._windows: defaultdict[int, Window] = defaultdict(Window)
        self._latest_spike: int | None = None
        self._row_began = 0

    def is_spike(self, optimizer: int, norm: float) -> bool:
        return self._windows[optimizer].ratio(norm) > SPIKE_RATIO

    def count(self, number: int, updates: list[Update]) -> None:
        self.recent.append(step := Step.of(number, updates))
        ratio = max([self._windows[each.optimizer].ratio(each.norm) for each in updates])
        for each in updates:
            if each.verdict == "made":
                self._windows[each.optimizer].add(each.norm)
        if step.verdict in ("made", "spike") and ratio > (self.largest_spike["ratio"] if self.largest_spike else 0):
            finite = min(ratio, sys.float_info.max)  # JSON has no inf
            self.largest_spike = {"step": number, "ratio": finite, "is_reported": ratio > SPIKE_RATIO}
        if step.verdict == "made":
            self.in_a_row, self.went_on = 0, self.went_on is not False
            if ratio > SPIKE_RATIO:
                self._count_spike(number, ratio)
        elif step.is_skipped:
            self._count_skip(step, ratio)

    def _count_spike(self, number: int, ratio: float) -> None:
        is_new, self._latest_spike = self._latest_spike != number - 1, number
        self.spikes += is_new
        if is_new:
            self._report(f"Step {number:,} is a spike: {_times(ratio)}", number, self.spikes)

    def _count_skip(self, step: Step, ratio: float) -> None:
        self.went_on, self._row_began = bool(self.went_on), self._row_began if self.in_a_row else step.number
        self.first_skipped = step.number if self.first_skipped is None else self.first_skipped
        self.skipped += 1
        self.in_a_row += 1
        if self.in_a_row >= self._limit:
            what = "gradient norm spiked" if step.verdict == "spike" else "loss or a gradient was not finite"
            raise Diverged(
                f"The {what} in {self.in_a_row} steps in a row, up to step {step.number:,}. They were skipped; "
                "guard.max_skipped_in_a_row sets this limit.\n"
                f"Look at the data and the learning rate. To see why: {self._how_to_explain(self._row_began)}"
            )
        why = _times(ratio) if step.verdict == "spike" else "its loss or a gradient is not finite"
        self._report(f"Skipped step {step.number:,}: {why}", step.number, self.skipped)

    def _report(self, text: str, number: int, count: int) -> None:
        if count <= REPORTED_ONE_BY_ONE or count % 100 == 0:
            self.reports += 1
            print(f"{text} ({count} so far). To see why: {self._how_to_explain(number)}")

    def start_watching(self, global_step: int) -> bool:
        """Return whether the weights at the previous call have proved good, by a finite step, and watch these."""
        has_proved = self.went_on is not False and global_step > self._watched_step
        self.went_on, self._watched_step = None, global_step
        return has_proved

    def state(self) -> dict[str, Any]:
        return {
            **{"skipped": self.skipped, "in_a_row": self.in_a_row, "row_began": self._row_began},
            **{"spikes": self.spikes, "latest_spike": self._latest_spike},
            **{"first_skipped": self.first_skipped, "largest_spike": self.largest_spike},
            "norms": {optimizer: list(window.norms) for optimizer, window in self._windows.items()},
            "recent": list(map(tuple, self.recent)),
        }

    def restore(self, saved: dict[str, Any], is_own: bool) -> None:
        """A branch has its parent's counts and norms, but the steps that it names are its own."""
        self.skipped, self.in_a_row, self._row_began = saved["skipped"], saved["in_a_row"], saved.get("row_began", 0)
        self.spikes, self._latest_spike = saved.get("spikes", 0), saved.get("latest_spike")
        self._windows = defaultdict(Window, {index: Window(norms) for index, norms in saved.get("norms", {}).items()})
        self.recent = deque((Step(*each) for each in saved.get("recent", ())), RECENT_STEPS)
        if is_own:
            self.first_skipped, self.largest_spike = saved.get("first_skipped"), saved.get("largest_spike")


def _times(ratio: float) -> str:
    return f"its gradient norm is {ratio:,.0f} times the recent ones" if ratio < 1e9 else "its gradient norm is huge"
