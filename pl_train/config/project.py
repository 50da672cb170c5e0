"""Runs a project's entry point, once in a process, as far as its call of LightningCLI."""

import ast
import linecache
import sys
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from lightning.pytorch.cli import LightningCLI

from pl_train.compat import old_package
from pl_train.compat.cli import Call, capture
from pl_train.compat.patching import replaced
from pl_train.compat.strategies import launched_rank, set_rank
from pl_train.config.entry_point import EntryPoint
from pl_train.config.explain import import_class
from pl_train.errors import ConfigError
from pl_train.runtime import saved_source
from pl_train.runtime.isolation import lasting

_CALLS: dict[tuple[Any, ...], Call] = {}


def load(entry: EntryPoint) -> Call:
    """Return the call, with the process as the entry point has left it by then."""
    script = Path(entry.place).absolute() if entry.is_file else None
    key = (
        entry.text,
        Path.cwd(),
        script and script.stat().st_mtime_ns,
        getattr(saved_source.current(), "folder", None),
    )
    if script:
        sys.path.insert(0, str(script.parent))
    with lasting(key):
        if key not in _CALLS:
            sys.argv = [
                entry.place,
                entry.command,
                *(word for flag in (*entry.own_flags, *entry.flags) for word in flag),
            ]
            with _recording_flags() as taken:
                _CALLS[key] = _call_in(entry, script)
            _CALLS[key].given, _CALLS[key].taken = entry.flags, taken
    return _CALLS[key]


@contextmanager
def _recording_flags() -> Iterator[set[str]]:
    """Yield the flags of the command line that an argparse parser in the block takes for itself."""
    taken: set[str] = set()
    parse, words = ArgumentParser.parse_known_args, list(sys.argv)

    def record(parser: ArgumentParser, args: Any = None, namespace: Any = None) -> Any:
        seen = list(sys.argv if args is None else args)
        result = parse(parser, args, namespace)
        taken.update(word for word in words if word.startswith("--") and word in seen and word not in result[1])
        return result

    with replaced(ArgumentParser, "parse_known_args", record):
        yield taken


def _call_in(entry: EntryPoint, script: Path | None) -> Call:
    set_rank(launched_rank())
    folder = Path.cwd()
    try:
        call = _call_of_member(entry, script) if entry.member else capture(partial(_run_as_main, entry.place, script))
    except SystemExit as error:
        raise ConfigError(f"cli: {entry.name} exits ({error.code}) before it calls LightningCLI.") from None
    if call is None:
        raise ConfigError(
            f"cli: {entry.name} never calls LightningCLI. Name the script that does, or a module:function, or a "
            "module:Class that derives from it."
        )
    if (moved_to := Path.cwd()) != folder:
        raise ConfigError(f"cli: {entry.name} changes the working directory. Run pl-train in {moved_to}.")
    return call


def _call_of_member(entry: EntryPoint, script: Path | None) -> Call | None:
    found: list[Any] = []
    try:
        if capture(lambda: found.append(import_class(f"{script.stem if script else entry.place}.{entry.member}"))):
            raise ConfigError(f"importing {entry.place} already calls LightningCLI. Name it without :{entry.member}.")
    except ConfigError as error:
        raise ConfigError(f"cli: {error}") from None
    if old_package.is_old(member := found[0]):
        raise ConfigError(f"cli: {entry.name} {old_package.TOO_EARLY}")
    if not callable(member) or (isinstance(member, type) and not issubclass(member, LightningCLI)):
        raise ConfigError(f"cli: {entry.name} is neither a function nor a class that derives from LightningCLI.")
    return capture(member)


def _run_as_main(name: str, script: Path | None) -> None:
    """Do what `python SCRIPT` or `python -m NAME` does. Unlike with runpy, the module stays importable afterwards."""
    loader: Any
    if script:
        module, loader = ModuleType("__main__"), SourceFileLoader("__main__", str(script))
        module.__file__ = str(script)
        code = loader.source_to_code((file := saved_source.file_for(script)).read_bytes(), str(file))
    else:
        try:
            spec = find_spec(name)
            spec = find_spec(f"{name}.__main__") if spec and spec.submodule_search_locations else spec
        except (ImportError, ValueError):
            spec = None
        if spec is None:
            raise ConfigError(f"cli: there is no script or module '{name}'.")
        module, loader = module_from_spec(spec), spec.loader
        module.__name__, code = "__main__", loader.get_code(spec.name)
    sys.modules["__main__"] = module
    exec(code, vars(module))


def enclosing_blocks(call: Call) -> list[str]:
    """The places of the project's `with` blocks around the call. They have ended by the time that we make it."""
    places = []
    for file, line in call.frames[1:]:
        if Path(file).is_relative_to(Path(__file__).parents[1]):
            break
        for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
            if isinstance(node, ast.With) and node.lineno <= line <= (node.end_lineno or 0):
                places.append(f"{Path(file).name}:{node.lineno}")
    return places
