"""`--search KEY=loguniform(A,B)` flags, read without importing anything heavy."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from pl_train.commands import grid
from pl_train.errors import ConfigError

FORMS = "uniform(LOW,HIGH), loguniform(LOW,HIGH), int(LOW,HIGH) or choice(A,B,...)"


class Range(NamedTuple):
    """Its `values` are the choices as typed, or else the two ends, which are included."""

    kind: str
    values: list[Any]


def read(texts: Sequence[str], fixed: Sequence[str]) -> dict[str, Range]:
    """Each key's range. `fixed` lists the keys that other flags set."""
    space: dict[str, Range] = {}
    for text in texts:
        key, _, form = (part.strip() for part in text.partition("="))
        found = re.fullmatch(r"(uniform|loguniform|int|choice) *\((.*)\)", form, re.DOTALL)
        if not (grid.KEY.fullmatch(key) and found and (values := grid.split(found[2]))):
            raise ConfigError(f"--search takes KEY= and one of {FORMS}, and got '{text}'.")
        grid.refuse_repeats(f"--search {key}", key, [*space, *fixed], values if found[1] == "choice" else [])
        space[key] = Range(found[1], values if found[1] == "choice" else _ends(key, found[1], values))
    return space


def _ends(key: str, kind: str, texts: list[str]) -> list[Any]:
    try:
        low, high = (int(each) if kind == "int" else float(each) for each in texts)
        is_valid = low < high and math.isfinite(high - low) and (low > 0 or kind != "loguniform")
    except (ValueError, OverflowError):
        is_valid = False
    if not is_valid:
        numbers = {"int": "two integers", "loguniform": "two numbers above 0"}.get(kind, "two numbers")
        raise ConfigError(f"--search {key}: {kind} takes {numbers}, the lower first, and got {', '.join(texts):.60}.")
    return [low, high]


def read_trials(texts: list[str]) -> int:
    if not (texts and re.fullmatch("[0-9]{1,9}", texts[-1]) and 0 < int(texts[-1]) <= grid.MAX_POINTS):
        raise ConfigError(f"--search needs `--trials N`, with N from 1 to {grid.MAX_POINTS:,}.")
    return int(texts[-1])
