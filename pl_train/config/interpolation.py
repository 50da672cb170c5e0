"""Resolves `${...}`, once, after everything is merged."""

import os
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pl_train.config.layers import Layers
from pl_train.errors import ConfigError, first_line, suggest
from pl_train.runtime.secrets import Secrets, looks_secret
from pl_train.runtime.yaml_files import MAX_BYTES, Key

REFERENCE = re.compile(r"(?<!\\)\$\{\s*([\w.\[\]-]+)\s*\}")
VARIABLE = re.compile(r"oc\.env\s*:\s*['\"]?(\w+)")


def leaves(value: Any, at: Key = ()) -> Iterator[tuple[Key, Any]]:
    if isinstance(value, dict | list) and value:
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*at, str(name)))
    else:
        yield at, value


def resolve(layers: Layers) -> tuple[dict[str, Any], Secrets]:
    """The values with every `${...}` filled in, and the secrets that went into them."""
    flat = dict(leaves(layers.values))
    texts = {key: value for key, value in flat.items() if isinstance(value, str) and "${" in value}
    if not texts:
        return layers.values, Secrets({})
    names = {name for text in texts.values() for name in VARIABLE.findall(text)}
    secrets = Secrets({name: os.environ[name] for name in names if looks_secret(name) and os.environ.get(name)})
    try:
        _check_growth(flat, texts, layers)
        values = OmegaConf.to_container(OmegaConf.create(layers.values), resolve=True)
    except OmegaConfBaseException as error:
        key = _split(str(error.full_key))
        problem = first_line(error).rpartition("resolving interpolation: ")[2].strip('"')
        missing = re.search(r"Interpolation key '(.*)' not found", problem)
        hint = suggest(missing[1], map(".".join, layers.origins)) if missing else ""
        raise ConfigError(f"{layers.origin(key)}: {'.'.join(key)}: {problem}.{hint}") from None
    assert isinstance(values, dict)
    return {str(name): value for name, value in values.items()}, secrets


def _split(path: str) -> Key:
    return tuple(re.findall(r"[^.\[\]]+", path))


def _check_growth(flat: dict[Key, Any], texts: dict[Key, str], layers: Layers) -> None:
    """Refuse references that expand past the size limit. Like aliases, they can double at each level."""

    @cache
    def size(prefix: Key) -> int:
        total = 0
        for key in [prefix] if prefix in flat else [key for key in flat if key[: len(prefix)] == prefix]:
            total += len(str(flat[key])) + 1
            for target in REFERENCE.findall(texts.get(key, "")):
                dots = len(target) - len(target.lstrip("."))
                total += 100 + size((*(key[:-dots] if dots else ()), *_split(target)))
        return total

    total = 0
    for key in texts:
        where = f"{layers.origin(key)}: {'.'.join(key)}"
        try:
            total += size(key)
        except RecursionError:
            raise ConfigError(f"{where}: its ${{...}} leads back to itself.") from None
        if total > MAX_BYTES:
            raise ConfigError(f"{where}: ${{...}} expands past the limit of {MAX_BYTES:,} bytes.")
