"""Completion of keys: a script for the shell, and a JSON Schema for editors."""

import typing
from typing import Any, Literal

import shtab
from jsonargparse import ArgumentParser

from pl_train.commands.help import CLASS_TOPICS, COMMANDS, OWN_FLAGS
from pl_train.config import keys
from pl_train.config.schema import SHORTHANDS, SWITCHES, section_keys
from pl_train.errors import ConfigError

JSON_TYPES: dict[Any, str] = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}
JSON_TYPES |= {list: "array", tuple: "array", dict: "object"}
PATHS = ("ckpt_path", "trainer.default_root_dir", *section_keys("paths"))
CLASS = {
    "type": ["object", "string", "null"],
    "properties": {
        "class_path": {"type": "string", "description": "The import path of a class, such as model.Net."},
        "init_args": {"type": ["object", "null"], "description": "The arguments of its constructor."},
    },
}


def shell_script(shell: str) -> str:
    if (shell := shell.removeprefix("shtab-")) not in shtab.SUPPORTED_SHELLS:
        raise ConfigError(f"--print_completion takes one of {', '.join(shtab.SUPPORTED_SHELLS)}.")
    parser = ArgumentParser(prog="pl-train")
    for flag in ("--version", "--print_completion"):
        parser.add_argument(flag, action="store_true")
    commands, tops = parser.add_subcommands(), keys.all_keys()
    for command, about in COMMANDS.items():
        inner = ArgumentParser()
        if command in ("report", "init"):
            inner.add_argument("folder").complete = shtab.DIRECTORY
        else:
            _add_keys(inner, tops)
        for flag in ["--out", "--metrics", "--over"] if command == "report" else OWN_FLAGS.get(command, ()):
            inner.add_argument(flag.lstrip("[").partition(" ")[0]).complete = shtab.FILE
        commands.add_subcommand(command, inner, help=about)
    return parser.get_completion_script(f"shtab-{shell}")


def _add_keys(parser: ArgumentParser, tops: list[keys.Key]) -> None:
    """Add each key with its choices only. Given the Trainer's types, jsonargparse lists every subclass's options."""
    parser.add_argument("--config").complete = shtab.FILE
    parser.add_argument("--print_config", action="store_true")
    sections = [*CLASS_TOPICS, *(top.name for top in tops if top.parts)]
    for name in ("seed_everything", *CLASS_TOPICS, *(f"{section}.help" for section in sections)):
        parser.add_argument(f"--{name}")
    for name in SWITCHES:
        parser.add_argument(f"--{name}", choices=["true", "false"])
    for key in (leaf for top in tops for leaf in top.leaves()):
        members = keys.alternatives(key.hint)
        choices = [str(typing.get_args(each)[0]) for each in members if typing.get_origin(each) is Literal]
        choices += ["true", "false"] * (bool in members)
        action = parser.add_argument(f"--{key.name}")
        action.choices = list(dict.fromkeys(choices)) or None
        if key.name in PATHS:
            action.complete = shtab.FILE


def json_schema() -> dict[str, Any]:
    """Build the schema. jsonargparse's own fails on the Trainer, and would reject `${...}` and `key: true`."""
    interval = {"interval": {"enum": ["step", "epoch", None], "description": "When the schedule steps."}}
    properties: dict[str, Any] = {
        "base": {"type": ["string", "array"], "description": "Files, run directories or recipes to build on."},
        "seed_everything": {"type": ["integer", "boolean", "string"], "description": "true picks a random seed."},
        **dict.fromkeys(CLASS_TOPICS, CLASS),
        "lr_scheduler": CLASS | {"properties": {**CLASS["properties"], **interval}},  # type: ignore[dict-item]
    }
    properties |= {key.name: _schema(key) for key in keys.all_keys()}
    return {"$schema": "http://json-schema.org/draft-07/schema#", **_mapping(properties)}


def _mapping(properties: dict[str, Any]) -> dict[str, Any]:
    # A dotted key, and `key+` that appends to a list, are left for pl-train to check.
    others = {"patternProperties": {r"\.|\+$": {}}, "additionalProperties": False}
    return {"type": "object", "properties": properties, **others}


def _schema(key: keys.Key) -> dict[str, Any]:
    options: list[dict[str, Any]] = [{"type": "string", "pattern": r"\$\{"}]
    if key.parts:
        mapping = _mapping({part.name.rpartition(".")[2]: _schema(part) for part in key.parts})
        options += [{"type": "array", "items": mapping} if key.is_list else mapping, {"type": "null"}]
        options += [{"type": "boolean"}] * (key.name in SWITCHES)
        options += [{"type": "string"}] * (key.name in (*SHORTHANDS, "trainer"))
    else:
        options += map(_type_schema, keys.alternatives(key.hint))
    has_default = key.default is not keys.REQUIRED and not key.parts
    return {"description": key.meaning, "anyOf": options} | ({"default": key.default} if has_default else {})


def _type_schema(hint: Any) -> dict[str, Any]:
    origin = typing.get_origin(hint) or hint
    if origin is Literal:
        return {"const": typing.get_args(hint)[0]}
    if origin in JSON_TYPES:
        return {"type": JSON_TYPES[origin]}
    return CLASS | {"type": ["object", "string", "array"]}
