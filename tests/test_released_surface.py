"""Every released command, flag, key, default and exported name is still there. Additions are allowed."""

import json
from pathlib import Path

import pytest
from formats.surface import read_surface

RELEASED = {
    f"{path.parent.name}-{part}": (part, entries)
    for path in sorted(Path(__file__).with_name("formats").glob("*/surface.json"))
    for part, entries in json.loads(path.read_text()).items()
}
assert RELEASED
# Defaults that gave wrong results, as they are now. The old value still works when it is given.
CORRECTED = {"checkpoint.mode": None, "checkpoint.mode default": None}


@pytest.fixture(scope="module")
def surface(shared_cli):
    return read_surface(shared_cli)


@pytest.mark.parametrize(("part", "released"), RELEASED.values(), ids=RELEASED)
def test_what_was_released_is_unchanged(surface, part, released):
    corrected = {name: CORRECTED[name] for name in CORRECTED if released.get(name) == "min"}
    # Compared as JSON text, since Python takes 0 and False to be equal.
    current = {name: json.dumps(value, sort_keys=True) for name, value in surface[part].items() if name in released}
    assert current == {name: json.dumps(value, sort_keys=True) for name, value in (released | corrected).items()}
