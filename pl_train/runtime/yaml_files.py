"""Reads and writes YAML, within limits, and remembers the line of each key."""

import re
from pathlib import Path
from typing import Any

import yaml

from pl_train.errors import ConfigError

MAX_BYTES = 1_000_000
MAX_DEPTH = 50
MAX_VALUES = 50_000

# What the line with a syntax error, or the last non-empty line before it, often holds.
HINTS = {
    b"\t": "Indent with spaces, not tabs.",
    b"${": 'Inside {...} or [...], put quotes around "${...}".',
    "\N{NO-BREAK SPACE}".encode(): "There is a non-breaking space here, as text copied from a web page has.",
    b"```": "Remove the ``` lines.",
}

Key = tuple[str, ...]


class _Loader(yaml.CSafeLoader):
    """YAML as people type it: `1e-3` is a number, and a date stays text."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


class _Dumper(yaml.SafeDumper):
    """Writes what `_Loader` reads back unchanged, without aliases."""

    yaml_implicit_resolvers = _Loader.yaml_implicit_resolvers  # so that the text "1e3" is written in quotes

    def ignore_aliases(self, data: Any) -> bool:
        return True


def to_yaml(values: Any) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def as_list(value: Any) -> list[Any]:
    """The items of a key that takes a list, one item, or null or a boolean for none."""
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def read(path: Path) -> tuple[dict[str, Any], dict[Key, str]]:
    """Return the file's mapping, and "file:line" for each key in it."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}.") from None
    values, origins = parse(content, str(path))
    if not isinstance(values, dict | None):
        raise ConfigError(f"{path}: a config is a mapping of `key: value` lines, not a {type(values).__name__}.")
    return values or {}, origins


def parse(content: bytes, source: str) -> tuple[Any, dict[Key, str]]:
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{source}: larger than the limit of {MAX_BYTES:,} bytes.")
    try:
        _check_limits(content, source)
        loader = _Loader(content)
        root = loader.get_single_node()
        if root is None:
            return None, {}
        origins: dict[Key, str] = {}
        _record_lines(root, (), source, origins)
        return loader.construct_document(root), origins
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # the parser looks ahead, and can meet its own limit first
            raise ConfigError(f"{source}: nested deeper than the limit of {MAX_DEPTH} levels.") from None
        line = error.problem_mark.line if error.problem_mark else 0
        text = b"".join([*filter(None, content.splitlines()[: line + 1])][-2:])
        hint = "".join(f" {advice}" for sign, advice in HINTS.items() if sign in text)
        raise ConfigError(f"{source}:{line + 1}: not valid YAML: {error.problem}.{hint}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{source}: not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise ConfigError(f"{source}: not valid YAML: {error}.") from None


def _check_limits(content: bytes, source: str) -> None:
    """Measure the document, aliases expanded, from its stream of events: nothing is built until it passes."""
    anchors: dict[str | None, tuple[int, int]] = {}  # the number of values in each, and its depth
    open_nodes: list[list[Any]] = [[None, 0, 0]]  # anchor, values before it, depth so far
    values = 0
    for event in yaml.parse(content, _Loader):
        depth = 0
        if isinstance(event, yaml.CollectionStartEvent):
            anchors.pop(event.anchor, None)
            open_nodes.append([event.anchor, values, 0])
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, depth = open_nodes.pop()
            depth += 1
            anchors[anchor] = values - before, depth
        elif isinstance(event, yaml.AliasEvent):
            if any(node[0] == event.anchor for node in open_nodes):
                raise ConfigError(f"{source}: the alias *{event.anchor} is inside its own anchor.")
            size, depth = anchors.get(event.anchor, (1, 0))
            values += size
        elif isinstance(event, yaml.ScalarEvent):
            size = 1 + len(event.value) // 1000
            anchors[event.anchor] = size, 0
            values += size
        open_nodes[-1][2] = max(open_nodes[-1][2], depth)
        if len(open_nodes) + depth - 1 > MAX_DEPTH:
            raise ConfigError(f"{source}: nested deeper than the limit of {MAX_DEPTH} levels.")
        if values > MAX_VALUES:
            raise ConfigError(f"{source}: more than the limit of {MAX_VALUES:,} keys and values, aliases expanded.")


def _record_lines(node: yaml.Node, at: Key, source: str, origins: dict[Key, str]) -> None:
    if isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            _record_lines(item, (*at, str(index)), source, origins)
    elif isinstance(node, yaml.MappingNode):
        for name, value in node.value:
            key, here = (*at, str(name.value)), f"{source}:{name.start_mark.line + 1}"
            if key in origins and name.value != "<<":
                raise ConfigError(f"{here}: the key {'.'.join(key)} is repeated; it was first set at {origins[key]}.")
            origins[key] = here
            _record_lines(value, key, source, origins)
