"""`--grid KEY=A,B` flags, turned into named points."""

import itertools
import math
import re
import zlib
from collections.abc import Sequence

from pl_train.config.layers import Flag
from pl_train.errors import ConfigError

MAX_POINTS = 10_000
LONGEST_VALUE = 32
LONGEST_NAME = 200
KEY = re.compile(r"[\w.+]+")
CONFIG = "config"  # the key whose values are config files
RANGE = re.compile(r"range\( *(-?[0-9]{1,18}(?: *, *-?[0-9]{1,18}){0,2}) *\)")

Point = list[tuple[str, Flag]]


def read(texts: Sequence[str], fixed: Sequence[str]) -> dict[str, list[str]]:
    """Each key's values. `fixed` lists the keys that other flags set."""
    if not texts:
        raise ConfigError("sweep needs a grid, such as `--grid optimizer.lr=1e-3,1e-2`, or a --search.")
    grid: dict[str, list[str]] = {}
    for text in texts:
        key, _, listed = (part.strip() for part in text.partition("="))
        values = _range(key, listed) if listed.startswith("range(") else split(listed)
        if not KEY.fullmatch(key) or not values:
            raise ConfigError(f"--grid takes KEY=A,B,... with closed quotes and brackets, and got '{text}'.")
        refuse_repeats(f"--grid {key}", key, [*grid, *fixed], values)
        grid[key] = values
    if (size := math.prod(map(len, grid.values()))) > MAX_POINTS:
        raise ConfigError(f"The grid has {size:,} points, more than the limit of {MAX_POINTS:,}.")
    return grid


def refuse_repeats(flag: str, key: str, other_keys: Sequence[str], values: list[str]) -> None:
    if _short(key) in map(_short, other_keys):
        raise ConfigError(f"{flag}: the key is given twice.")
    if len(set(values)) < len(values):
        raise ConfigError(f"{flag}: a value is given twice.")


def _range(key: str, text: str) -> list[str]:
    numbers = list(map(int, found[1].split(","))) if (found := RANGE.fullmatch(text)) else []
    values = range(*numbers) if numbers and numbers[2:] != [0] else range(0)
    if not 0 < len(values) <= MAX_POINTS:
        raise ConfigError(f"--grid {key}: {text:.60} must be a range of 1 to {MAX_POINTS:,} integers, as in Python.")
    return list(map(str, values))


def points(grid: dict[str, list[str]]) -> dict[str, Point]:
    """Each point's flags, by a name for its folder that stays the same when values are added to the grid."""
    ends = [key.rpartition(".")[2] for key in grid]
    labels = [end if ends.count(end) == 1 else _short(key) for key, end in zip(grid, ends, strict=True)]
    named = {}
    for values in itertools.product(*grid.values()):
        name = ",".join(f"{label}={_for_folder(value)}" for label, value in zip(labels, values, strict=True))
        name = name if len(name) <= LONGEST_NAME else f"{name[:LONGEST_NAME]}~{_checksum(name)}"
        named[name] = [(key, Flag(value)) for key, value in zip(grid, values, strict=True)]
    return named


def split(text: str) -> list[str] | None:
    """Split at the commas outside quotes and brackets. Return None if a value is empty or left open."""
    values, depth = [""], 0
    for token in re.findall(r"""(?<![^,\[{: ])(?:"[^"]*"|'[^']*')|.""", text, re.DOTALL):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    values = [value.strip() for value in values]
    if depth or not all(values) or any(each[0] in "'\"" and each[1:][-1:] != each[0] for each in values):
        return None
    return [value[1:-1] if value[0] in "'\"" else value for value in values]


def _short(key: str) -> str:
    return key.replace(".init_args.", ".")


def _for_folder(value: str) -> str:
    plain = re.sub(r"[^\w.+-]+", "_", value, flags=re.ASCII)[-LONGEST_VALUE:]
    return value if plain == value else f"{plain.strip('_')}~{_checksum(value)}"


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='backslashreplace')):08x}"
