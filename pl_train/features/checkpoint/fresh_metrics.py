"""Tells the metrics of the current weights from those that Lightning has kept from earlier ones."""

import math
from contextlib import suppress
from typing import Any

Metrics = dict[str, Any]


class FreshMetrics:
    """Lightning keeps the very object of a metric until it is logged again, so a new object is a new value."""

    def __init__(self) -> None:
        self.is_from_validation = False  # whether a validation has ever logged the monitor
        self.is_stale = False  # whether the latest one has left the monitor as an earlier one logged it
        self._at_validation_start: Metrics = {}
        self._at_score: Metrics = {}

    def validation_started(self, metrics: Metrics) -> None:
        self._at_validation_start = dict(metrics)

    def validation_ended(self, metrics: Metrics, monitor: str) -> None:
        is_new = monitor in _logged_since(self._at_validation_start, metrics)
        self.is_stale = self.is_from_validation and not is_new
        self.is_from_validation |= is_new

    def scored(self, metrics: Metrics) -> None:
        self._at_score = dict(metrics)

    def since_score(self, metrics: Metrics) -> dict[str, float | None]:
        return {name: _number(metrics[name]) for name in self.names_since_score(metrics)}

    def names_since_score(self, metrics: Metrics) -> list[str]:
        return _logged_since(self._at_score, metrics)


def _logged_since(before: Metrics, now: Metrics) -> list[str]:
    return [name for name, each in now.items() if each is not before.get(name)]


def _number(value: Any) -> float | None:
    """None unless it is one finite number. The user's code may put anything among the metrics."""
    with suppress(TypeError, ValueError, RuntimeError):
        if math.isfinite(number := float(value)):
            return number
    return None
