"""Turns a missing class or one of jsonargparse's errors into a few lines that name the file and the key."""

import re
from importlib import import_module
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser

from pl_train.compat import old_package
from pl_train.compat.cli_parser import Parser
from pl_train.config.interpolation import leaves
from pl_train.config.layers import Layers
from pl_train.errors import ConfigError, MayNeedCli, suggest
from pl_train.runtime.isolation import lasting
from pl_train.runtime.yaml_files import Key

HYDRA = " Hydra's keys have counterparts: see docs/migrating.md."


def import_class(path: str) -> Any:
    """Import the object at a dotted path. An exception inside the user's module keeps its traceback."""
    if not all(part.isidentifier() for part in path.split(".")):
        raise ConfigError(f"'{path}' is not an import path such as model.Net.")
    module_name, _, name = path.rpartition(".")
    try:
        owner = import_module(module_name)
    except ModuleNotFoundError as error:
        if not error.name or not f"{module_name}.".startswith(f"{error.name}."):
            raise
        if "." not in error.name:
            hint = suggest(error.name, [file.stem for file in Path().glob("*.py")])
            raise ConfigError(f"cannot import {path}: no module '{error.name}' here or installed.{hint}") from None
        owner = import_class(module_name)
    if not hasattr(owner, name):
        hint = suggest(name, [*dir(owner), *getattr(owner, "__all__", ())])
        raise ConfigError(f"cannot import {path}: {module_name} has no '{name}'.{hint}")
    return getattr(owner, name)


def refuse_old_package(cls: Any) -> None:
    if old_package.is_old(cls):
        raise ConfigError(f"{cls.__name__} {old_package.TOO_EARLY}")


def import_classes(values: dict[str, Any], layers: Layers) -> None:
    for key, path in leaves(values):
        if key and key[-1] == "class_path" and isinstance(path, str) and "." in path and "${" not in path:
            try:
                with lasting((Path.cwd(), path.rpartition(".")[0])):
                    refuse_old_package(import_class(path))
            except ConfigError as error:
                message = f"{layers.origin(key)}: {'.'.join(key)}: {error}"
                raise MayNeedCli(message, is_certain=path.startswith("__main__.")) from None


def unknown_key(key: Key, valid: list[str], layers: Layers) -> ConfigError:
    hint = suggest(key[-1], valid) or f" Valid here: {', '.join(valid[:20])}{', ...' if len(valid) > 20 else ''}."
    hint = HYDRA if key[-1] in ("_target_", "_partial_", "defaults") else hint if valid else ""
    message = f"{layers.origin(key)}: unknown key {'.'.join(key)}.{hint}"
    return ConfigError(message) if key[0] in ("model", "data", "trainer") else MayNeedCli(message)


def explain(message: str, layers: Layers, known: list[str], parser: Parser) -> tuple[Key, ConfigError]:
    """The key that jsonargparse's `message` is about, and the short error. `known` lists all dotted keys."""
    if subcommand := parser.subcommand:
        message = re.sub(rf"""(?<=["' ]){subcommand}\.(?=\w)""", "", message)
        message = re.sub(rf"Subcommand '{subcommand}' does not accept option ('[^']*')", r"Option \1", message)
    for name in ("model", "data"):
        if f'Parser key "{name}"' in message and _lacks_class(layers.values.get(name)) and name in parser.classes:
            problem = f"{layers.origin((name,))}: {name} has arguments, but no class_path."
            problem += HYDRA * any(key[-1] == "_target_" for key in layers.origins)
            return (name,), MayNeedCli(problem, is_certain=not problem.endswith(HYDRA))
    # The innermost complaint comes first; what follows it is about the other members of a union.
    unknown = re.search(r"(?:Group '([^']*)' does not accept option|Option) '([^']*)'(?: is not accepted)?", message)
    required = re.search(r"arguments are required: (.*)", message)
    found = unknown or required
    head = message[: found.start()] if found else message
    parts = [part for name in re.findall(r'Parser key "([^"]*)"', head) for part in name.split(".")]
    classes = re.findall(r"class_path '([^']*)'", head)

    if unknown:
        parts += [*filter(None, (unknown[1] or "").split(".")), *unknown[2].split(".")]
        parts = _up_to_first_unknown(parts, known) if not classes else parts
        prefix = "".join(f"{part}." for part in parts[:-1])
        siblings = [name.removeprefix(prefix).split(".")[0] for name in known if name.startswith(prefix)]
        key = _find(parts, layers)
        return key, unknown_key(key, arguments_of(classes[-1]) if classes else list(dict.fromkeys(siblings)), layers)
    key = _find(parts, layers)
    if required:
        problem = f"{classes[-1] + ' needs' if classes else 'missing'} a value for {required[1]}."
        if required[1] in ("params", "optimizer"):
            problem += " If your code passes it later, annotate the argument as OptimizerCallable."
    else:
        problem = _wrong_value(message[message.rfind("Parser key") :] if parts else message)
    origin, name = layers.origin(key), ".".join(key)
    text = ": ".join(filter(None, [origin, name * (origin != f"--{name}"), problem]))
    is_bare_name = problem.startswith("no class") and key[:1] in (("model",), ("data",))
    return key, MayNeedCli(text, is_certain=is_bare_name) if required or "no class" in problem else ConfigError(text)


def _lacks_class(spec: Any) -> bool:
    return isinstance(spec, dict) and "class_path" not in spec


def _up_to_first_unknown(parts: list[str], known: list[str]) -> list[str]:
    for length in range(1, len(parts)):
        if not any(f"{name}.".startswith(".".join(parts[:length]) + ".") for name in known):
            return parts[:length]
    return parts


def _wrong_value(message: str) -> str:
    if absent := re.search(r"Expected a dot import path string: (\S+)", message):
        return f"no class '{absent[1]}' is known. Give its whole import path, such as torch.optim.AdamW."
    if other := re.search(r"- ((?:Problem with given class_path|Import path).*(?:\n +[^-\s].*)?)", message):
        return " ".join(other[1].split())[:400]
    if several := re.search(r"Multiple subclasses with name.*", message):
        return several[0]
    wanted = re.search(r"Subtypes: \[(.*)\]", message) or re.search(r"Expected an? (.*?)\. Got value", message)
    given = re.search(r"(?:Given|Got) value: (.*)", message)
    if not (wanted and given):
        return " ".join(re.sub(r'Parser key "[^"]*":', "", message).split())[:400]
    types = re.sub(r"<class '([^']*)'>|(?:typing\.)?Literal\[([^]]*)\]", r"\1\2", wanted[1])
    types = re.sub(r"\b(?:[a-z_]+\.)+(?=[A-Za-z'])", "", types).replace("NoneType", "null")
    hint = suggest(given[1], re.findall(r"'([^']*)'", types))
    return f"expected {types}, but got {given[1][:80]!r}.{hint}"


def arguments_of(class_path: str) -> list[str]:
    added = ArgumentParser().add_class_arguments(import_class(class_path), fail_untyped=False)
    return list(dict.fromkeys(name.split(".")[0] for name in added))


def _find(parts: list[str], layers: Layers) -> Key:
    """The key as the user's config has it, given jsonargparse's name, which lacks `init_args` and list positions."""
    matches = [key for key in layers.origins if [p for p in key if p != "init_args" and not p.isdigit()] == parts]
    return next((key for key in matches if key[-1] != "init_args"), tuple(parts))
