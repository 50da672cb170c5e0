"""Resolves `${...}`, once, after everything is merged."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pl_train.compat.patching import replaced
from pl_train.config.layers import Layers
from pl_train.config.references import REFERENCE, as_merged, escape, split
from pl_train.errors import ConfigError, MayNeedCli, first_line, suggest
from pl_train.runtime.remote.places import locate_run
from pl_train.runtime.run_dir import RunDir
from pl_train.runtime.secrets import Secrets, looks_secret
from pl_train.runtime.yaml_files import MAX_BYTES, Key

VARIABLE = re.compile(r"oc\.env\s*:\s*['\"]?(\w+)")
OWN_RESOLVER = re.compile(r"\$\{\s*(?!oc\.)[\w.]+:")
OUTPUTS = ("default_root_dir", "save_dir", "name", "version", "sub_dir", "dirpath", "filename")
SHORTEST_PARSED = 4  # a shorter number is too likely to be another key's value as well


def leaves(value: Any, at: Key = ()) -> Iterator[tuple[Key, Any]]:
    if isinstance(value, dict | list) and value:
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*at, str(name)))
    else:
        yield at, value


def resolve(layers: Layers, sections: dict[str, Any], left_alone: Collection[str]) -> tuple[dict[str, Any], Secrets]:
    """The values with every `${...}` filled in, and the secrets that went into them.

    A reference may also start with a command that `sections` has the values of. The keys in `left_alone` stay as is.
    """
    root = as_merged(layers.values | sections)
    flat = dict(leaves(root))
    texts = {key: value for key, value in flat.items() if isinstance(value, str) and "${" in value}
    names = {name for text in texts.values() for name in VARIABLE.findall(text)}
    wanted = {key[0] for key in texts if key[0] in layers.values and key[0] not in left_alone}
    if not wanted:
        return layers.values, _secrets(names)
    try:
        _check_growth(flat, texts, layers)
        container = OmegaConf.create(root)
        with _recording_variables(names):
            values = layers.values | {name: _resolved(container[name]) for name in wanted}
    except OmegaConfBaseException as error:
        key = split(str(error.full_key))
        problem = first_line(error).rpartition("resolving interpolation: ")[2].strip('"')
        missing = re.search(r"Interpolation key '(.*)' not found", problem)
        hint = suggest(missing[1], map(".".join, layers.origins)) if missing else ""
        message = _secrets(names).hide(f"{layers.origin(key)}: {'.'.join(key)}: {problem}.{hint}")
        raise (MayNeedCli(message) if "Unsupported interpolation" in problem else ConfigError(message)) from None
    return values, _secrets(names)


def pin_output_paths(layers: Layers, run: Any) -> bool:
    """Give the Trainer's folders that a resolver such as `${now:...}` names the values that the run began with.

    Return whether there are any. Otherwise a resume would start new logs, and forget the user's best checkpoint.
    """
    calls = [
        key for key, text in leaves(layers.values) if key[-1:] and key[-1] in OUTPUTS and OWN_RESOLVER.search(str(text))
    ]
    folder = run.get("dir") if calls and isinstance(run, dict) else None
    if not isinstance(folder, str) or not (run_dir := RunDir(locate_run(folder, "run.dir"))).last.exists():
        return False
    stored = dict(leaves(run_dir.read_config()))
    for key in calls:
        if key[0] == "trainer" or key[-1] == "dirpath":
            put(layers.values, key, stored.get(key) or dict(leaves(layers.values))[key])
    return True


def put(values: Any, key: Key, value: Any) -> None:
    for name in key[:-1]:
        values = values[int(name) if isinstance(values, list) else name]
    values[int(key[-1]) if isinstance(values, list) else key[-1]] = value


def _secrets(names: set[str]) -> Secrets:
    return Secrets({name: os.environ[name] for name in sorted(names) if looks_secret(name) and os.environ.get(name)})


def _recording_variables(names: set[str]) -> AbstractContextManager[None]:
    """A context that adds the environment variables that are read in it to `names`, by whatever resolver."""
    read = type(os.environ).__getitem__

    def record(environment: Any, name: str) -> str:
        names.add(name)
        return read(environment, name)

    return replaced(type(os.environ), "__getitem__", record)


def note_parsed_secrets(secrets: Secrets, written: Any, resolved: Any, parsed: Any) -> None:
    """Record what became of each value that holds a secret, from the config as `written` to the parser's result."""
    if isinstance(written, dict | list) and isinstance(parsed, dict | list):
        written, resolved, parsed = (
            dict(enumerate(each)) if isinstance(each, list) else each for each in (written, resolved, parsed)
        )
        for name in written.keys() & resolved.keys() & parsed.keys():
            note_parsed_secrets(secrets, written[name], resolved[name], parsed[name])
    elif isinstance(written, str) and "${" in written:
        masked: str = secrets.mask(resolved, escape) if isinstance(resolved, str) else ""
        is_whole = isinstance(resolved, str) and masked != escape(resolved)
        is_derived = any(name in written for name in secrets.values) or secrets.hide(resolved) != resolved
        is_telling = not isinstance(parsed, bool | None) and len(str(parsed)) >= SHORTEST_PARSED
        is_section = isinstance(resolved, dict | list) and REFERENCE.fullmatch(written)
        if is_telling and not is_section and (parsed != resolved if is_whole else is_derived):
            secrets.parsed.append((parsed, masked if is_whole else written))


def _resolved(value: Any) -> Any:
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _check_growth(flat: dict[Key, Any], texts: dict[Key, str], layers: Layers) -> None:
    """Refuse references that expand past the size limit. Like aliases, they can double at each level."""

    @cache
    def size(prefix: Key) -> int:
        total = 0
        for key in [prefix] if prefix in flat else [key for key in flat if key[: len(prefix)] == prefix]:
            total += len(str(flat[key])) + 1
            for target in REFERENCE.findall(texts.get(key, "")):
                dots = len(target) - len(target.lstrip("."))
                total += 100 + size((*(key[:-dots] if dots else ()), *split(target)))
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
