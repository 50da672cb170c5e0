"""Every key with its type, default and meaning, read from the settings dataclasses and from the Trainer."""

import dataclasses
import inspect
import json
import re
import types
import typing
from dataclasses import dataclass, field
from typing import Any, Literal

import docstring_parser
from lightning.pytorch import Trainer

from pl_train import features
from pl_train.config.schema import CommandSettings, Settings

REQUIRED = dataclasses.MISSING


@dataclass
class Key:
    """One key, as help, completion and the reference show it."""

    name: str
    hint: Any
    default: Any
    meaning: str
    parts: list["Key"] = field(default_factory=list)  # the keys under it, or under each item of its list

    @property
    def is_list(self) -> bool:
        return typing.get_origin(self.hint) is list

    @property
    def default_text(self) -> str:
        return "required" if self.default is REQUIRED else json.dumps(self.default)

    def leaves(self) -> list["Key"]:
        """The keys that a flag can set."""
        return [leaf for part in self.parts for leaf in part.leaves()] if self.parts and not self.is_list else [self]

    def rows(self) -> list["Key"]:
        """The keys that the reference lists under this one."""
        return [row for part in self.parts for row in (part, *part.rows())]


def all_keys() -> list[Key]:
    return [trainer_key(), *our_keys()]


def our_keys(cls: Any = Settings, prefix: str = "") -> list[Key]:
    meanings = _meanings(CommandSettings) | features.keys() if cls is Settings else _meanings(cls)
    hints, keys = typing.get_type_hints(cls), []
    for each in dataclasses.fields(cls):
        hint = hints[each.name]
        default = each.default if each.default_factory is REQUIRED else each.default_factory()
        key = Key(prefix + each.name, hint, default, meanings.get(each.name, ""))
        if inner := next(filter(dataclasses.is_dataclass, (hint, *typing.get_args(hint))), None):
            key.parts = our_keys(inner, key.name + ("[]." if key.is_list else "."))
            about = " ".join((docstring_parser.parse(inner.__doc__ or "").description or "").split())
            key.meaning = key.meaning if prefix else about
        keys.append(key)
    return keys


def trainer_key() -> Key:
    meanings, hints = _meanings(Trainer.__init__), typing.get_type_hints(Trainer.__init__)
    parts = [
        Key(f"trainer.{name}", hints[name], parameter.default, _first_sentence(meanings.get(name, "")))
        for name, parameter in inspect.signature(Trainer).parameters.items()
    ]
    return Key("trainer", Trainer, {}, "The arguments of Lightning's Trainer.", parts)


def _first_sentence(text: str) -> str:
    return re.split(r"(?<=\.) (?=[A-Z])", re.sub(r":\w+:`~?(?:\w+\.)*(\w+)`", r"`\1`", text))[0]


def _meanings(documented: Any) -> dict[str, str]:
    parameters = docstring_parser.parse(documented.__doc__ or "", docstring_parser.DocstringStyle.GOOGLE).params
    return {each.arg_name: " ".join((each.description or "").replace("``", "`").split()) for each in parameters}


def alternatives(hint: Any) -> list[Any]:
    """The members of a union, and each value of a Literal as one of its own."""
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        return [each for member in typing.get_args(hint) for each in alternatives(member)]
    return [Literal[value] for value in typing.get_args(hint)] if typing.get_origin(hint) is Literal else [hint]


def type_text(hint: Any) -> str:
    def one(member: Any) -> str:
        origin = typing.get_origin(member) or member
        if origin is Literal:
            return str(typing.get_args(member)[0])
        if dataclasses.is_dataclass(origin):
            return "mapping"
        name = getattr(origin, "__name__", str(origin))
        return {"NoneType": "null", "dict": "mapping", "tuple": "list", "Iterable": "list"}.get(name, name)

    return " | ".join(dict.fromkeys(map(one, alternatives(hint))))
