"""The text of `${...}` references: escaping them, and keeping them valid when the keys that they name move."""

import re
from collections.abc import Callable
from typing import Any

from pl_train.runtime.yaml_files import Key

REFERENCE = re.compile(r"(?<!\\)\$\{\s*([\w.\[\]-]+)\s*\}")
_ABSENT = object()


def escape(text: str) -> str:
    """Escape `text`, so that interpolation turns it back into itself."""
    *heads, tail = text.split("${")
    return "".join(head + "\\" * (len(head) - len(head.rstrip("\\"))) + "\\${" for head in heads) + tail


def split(path: str) -> Key:
    return tuple(re.findall(r"[^.\[\]]+", path))


def with_texts(value: Any, change: Callable[[str], Any]) -> Any:
    """A copy of `value` with each string in it changed."""
    if isinstance(value, dict):
        return {name: with_texts(item, change) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [with_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def target(text: str, root: dict[str, Any]) -> Any:
    """The mapping or list in `root` that `text` is a reference to, if it is one."""
    match = REFERENCE.fullmatch(text)
    value = _follow(root, split(match[1]))[1] if match and not match[1].startswith(".") else None
    return value if isinstance(value, dict | list) else None


def moved_under(values: dict[str, Any], key: Key) -> dict[str, Any]:
    """`values`, with their references to each other adjusted for when they stand under `key`."""
    return _rewritten(values, lambda path: None if _follow(values, path)[1] is _ABSENT else (*key, *path))


def as_merged(root: dict[str, Any]) -> dict[str, Any]:
    """`root`, with `init_args` put into the references that leave it out, as merging does for keys."""
    return _rewritten(root, lambda path: whole if (whole := _follow(root, path)[0]) != path else None)


def _rewritten(values: dict[str, Any], rewrite: Callable[[Key], Key | None]) -> dict[str, Any]:
    def one(match: re.Match[str]) -> str:
        path = None if match[1].startswith(".") else rewrite(split(match[1]))
        return f"${{{'.'.join(path)}}}" if path else match[0]

    return with_texts(values, lambda text: REFERENCE.sub(one, text))


def _follow(value: Any, path: Key) -> tuple[Key, Any]:
    """The whole key that `path` is short for, and its value."""
    whole: list[str] = []
    for name in path:
        value = {str(n): each for n, each in enumerate(value)} if isinstance(value, list) else value
        if isinstance(value, dict) and name not in value and name in (value.get("init_args") or ()):
            whole, value = [*whole, "init_args"], value["init_args"]
        if not isinstance(value, dict) or name not in value:
            return path, _ABSENT
        whole, value = [*whole, name], value[name]
    return tuple(whole), value
