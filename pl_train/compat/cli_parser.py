"""What a LightningCLI's parser takes, and a way to hand it a merged config as if that were one file."""

import argparse
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jsonargparse
import yaml
from jsonargparse import ActionConfigFile, Namespace, _typehints
from jsonargparse._actions import _ActionConfigLoad, filter_non_parsing_actions
from jsonargparse._loaders_dumpers import dump_yaml_kwargs, dumpers, yaml_dump, yaml_load
from jsonargparse._typehints import ActionTypeHint
from jsonargparse.typing import Path as ParsedPath

from pl_train.compat.patching import replaced
from pl_train.errors import ConfigError

# The arguments of Lightning's commands. They are settings of ours, which the CLI is then told.
COMMAND_ARGUMENTS = ("ckpt_path", "weights_only", "verbose", "return_predictions")
# Stand-ins for a config file, as jsonargparse also takes a config's text.
OURS, THEIRS = '{"pl-train": "config"}', '{"pl-train": "args"}'
NOT_SERIALIZED = "Unable to serialize instance"


class _Defaults(BaseException):
    """Carries the namespace that our config would be merged into."""


@dataclass
class Parsed:
    """A parser's result."""

    whole: Namespace
    subcommand: str | None
    ckpt_path: str | None = None

    @property
    def own(self) -> Namespace:
        """The part for the command."""
        return self.whole[self.subcommand] if self.subcommand else self.whole

    def at(self, key: Sequence[str]) -> Any:
        value: Any = self.own
        for name in key:
            value = vars(value) if isinstance(value, Namespace) else value
            value = {str(n): each for n, each in enumerate(value)} if isinstance(value, list) else value
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def is_path(self, key: Sequence[str]) -> bool:
        """Whether the parser took the text at `key` for the name of a file or folder."""
        value = self.at(key)
        return isinstance(value, ParsedPath) or (isinstance(value, Namespace | dict) and "__path__" in value)

    def telling(self, seed: int | None, arguments: Mapping[str, Any]) -> "Parsed":
        """A copy with the run's seed and the command's arguments."""
        told = Parsed(self.whole.clone(), self.subcommand, arguments["ckpt_path"])
        told.own["seed_everything"] = False if seed is None else seed
        for name in arguments if self.subcommand else ():
            if name in told.own:
                told.own[name] = arguments[name]
        return told


class _QuotingDumper(yaml.SafeDumper):
    """Quotes all text that begins like a number."""


_QuotingDumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile("."), list("-+.0123456789"))
# jsonargparse passes a default through if it is of the hinted type, such as an Enum that is also a `str`.
_QuotingDumper.add_multi_representer(object, lambda dumper, _: dumper.represent_str(NOT_SERIALIZED))


@contextmanager
def keeping_text() -> Iterator[None]:
    """jsonargparse dumps the text "12e3" without quotes, and then reads that as a number.

    It also loses a plain value of an argument such as `activation: Callable | str`.
    """
    stock = dict(dumpers)
    quoting = partial(yaml.dump, Dumper=_QuotingDumper, **dump_yaml_kwargs)
    dumpers.update({name: quoting for name, each in stock.items() if each is yaml_dump})
    as_path = _typehints.serialize_as_import_path

    def unless_plain(value: Any) -> Any:
        return value if type(value) in (str, int, float, bool, list, tuple, dict) else as_path(value)

    try:
        with replaced(_typehints, "serialize_as_import_path", unless_plain):
            yield
    finally:
        dumpers.update(stock)


def automatic_keys(cli: Any, parser: Any) -> dict[str, tuple[str, Any]]:
    """The key and the classes of the "optimizer" and the "lr_scheduler" that the CLI builds for the module."""
    found: dict[str, tuple[str, Any]] = {}
    for name, added in (("optimizer", parser._optimizers), ("lr_scheduler", parser._lr_schedulers)):
        keys = [key for key, (_, link) in added.items() if link == "AUTOMATIC" and cli.auto_configure_optimizers]
        if not keys and not found:
            break
        if len(keys) > 1:
            raise ConfigError(f"cli: LightningCLI builds one {name} at most, but {' and '.join(keys)} have no link.")
        if keys:
            found[name] = keys[0], added[keys[0]][0]
    return found


class Parser:
    """The parser of one command of a CLI that is about to parse `arguments`."""

    def __init__(self, cli: Any, command: str, arguments: Any, given: list[list[str]]) -> None:
        """`given` are the flags among `arguments` that came from us, and that our config replaces."""
        subparsers = getattr(cli, "_subcommand_parsers", {})
        if subparsers and command not in subparsers:
            raise ConfigError(f"cli: {type(cli).__name__} has no command {command}, only {', '.join(subparsers)}.")
        self.commands, self.subcommand = list(subparsers), command if subparsers else None
        self._main, self._parser = cli.parser, subparsers.get(command, cli.parser)
        self._arguments: Any = sys.argv[1:] if arguments is None else arguments
        self._given = given
        self._actions = {each.dest: each for each in filter_non_parsing_actions(self._parser._actions)}
        self._config = next((each for each in self._actions.values() if isinstance(each, ActionConfigFile)), None)
        if self._config is None:
            raise ConfigError(f"cli: the parser of {type(cli).__name__} takes no config file.")
        not_keys = {self._config.dest, *(COMMAND_ARGUMENTS if subparsers else ())}
        self.mode: str = self._parser.parser_mode
        self.keys = _top_keys(self._parser, not_keys)
        self.keys_of_other_commands = {key for each in subparsers.values() for key in _top_keys(each, not_keys)}
        self.keys_of_other_commands -= set(self.keys)
        self.dotted_keys = [dest for dest in self._actions if dest not in not_keys]
        self.unlisted_keys = [dest for dest in self.dotted_keys if self._actions[dest].help == argparse.SUPPRESS]
        self.classes = [dest for dest, each in self._actions.items() if ActionTypeHint.is_subclass_typehint(each)]
        self.groups = [dest for dest, each in self._actions.items() if isinstance(each, _ActionConfigLoad)]
        self.optimizers, self.schedulers = list(self._parser._optimizers), list(self._parser._lr_schedulers)
        self.builds_scheduler = automatic_keys(cli, self._parser).get("lr_scheduler", [None])[0] == "lr_scheduler"
        links = getattr(self._parser, "_links_group", None)
        self.link_targets = [each.target[0] for each in links._group_actions] if links else []

    @property
    def loader(self) -> Callable[[str], Any] | None:
        """What reads a file's text, unless that is plain YAML."""
        is_yaml = self.mode in ("omegaconf", "omegaconf+") or jsonargparse.get_loader(self.mode) is yaml_load
        return None if is_yaml else jsonargparse.get_loader(self.mode)

    def key_of(self, flag: str) -> tuple[str | None, bool]:
        """The key that `--flag VALUE` sets, and whether to VALUE as text. None if only the parser can read it."""
        action = self._parser._option_string_actions.get(f"--{flag}")
        if action is None or flag.endswith("+") or isinstance(action, _ActionConfigLoad):
            return flag, False
        if action.nargs is not None or not isinstance(action, ActionTypeHint | argparse._StoreAction):
            return None, False
        return action.dest, not isinstance(action, ActionTypeHint)

    def default(self, key: Sequence[str]) -> Any:
        """The value of the argument `key` without our config, as plain data."""
        if not isinstance(self._actions.get(".".join(key)), ActionTypeHint):
            return None
        value = self._defaults
        for name in key:
            value = (value or {}).get(name)
        return value

    @cached_property
    def _defaults(self) -> Any:
        try:
            self.parse(None, [], [])
        except _Defaults as found:
            return self.dump(found.args[0], with_links=False)

    def parse(
        self,
        values: dict[str, Any] | None,
        words: list[str],
        files: Sequence[Path],
        appended: Iterable[Sequence[str]] = (),
    ) -> Parsed:
        """Parse `values`, which came from `files`, and then the flags in `words`. Raises `ArgumentError`."""
        parser, stock_load = self._parser, self._parser._load_config_parser_mode
        assert self._config

        def load(text: str, *args: Any, **kwargs: Any) -> Namespace:
            if text not in (OURS, THEIRS):
                return stock_load(text, *args, **kwargs)
            before = kwargs["prev_cfg"] if "prev_cfg" in kwargs else args[-1]
            if text == OURS and values is None:
                raise _Defaults(before)
            for dest in (".".join(key) for key in appended if text == OURS):
                if dest in self._actions and before and dest in before:
                    before[dest] = None  # the list has that default already, and its other items must not inherit it
            return parser._apply_actions(values if text == OURS else self._their_mapping(), prev_cfg=before)

        def parse_string(*args: Any, **kwargs: Any) -> Namespace:
            text, args = (args[0], args[1:]) if args else (kwargs.pop("content"), args)
            text = yaml.dump(values, Dumper=_QuotingDumper, sort_keys=False) if text == OURS and values else text
            return type(parser).parse_string(parser, text, *args, **kwargs)

        with ExitStack() as stack:
            stack.enter_context(replaced(parser, "_load_config_parser_mode", load))
            # These two may edit the text.
            if self.mode == "omegaconf+" or type(parser).parse_string is not jsonargparse.ArgumentParser.parse_string:
                stack.enter_context(replaced(parser, "parse_string", parse_string))
            for each in (self._main, parser):
                stack.enter_context(replaced(each, "exit_on_error", False))
            parsed = Parsed(self._main.parse_args(self._command_line(words)), self.subcommand)
        # Projects name their runs after the config file.
        theirs = [each for each in parsed.own.get(self._config.dest) or () if each]
        parsed.own[self._config.dest] = [*theirs, *(ParsedPath(str(file)) for file in files)] or None
        return parsed

    def _their_mapping(self) -> Any:
        mapping: Any = self._arguments.as_dict() if isinstance(self._arguments, Namespace) else self._arguments
        return Namespace(mapping.get(self.subcommand, mapping.get("fit", {})) if self.subcommand else mapping).clone()

    def _command_line(self, words: list[str]) -> list[str]:
        """What the script passes, with our config in place of the flags that we gave it."""
        assert self._config
        flag = self._config.option_strings[-1]
        theirs = [flag, THEIRS] if isinstance(self._arguments, dict | Namespace) else list(self._arguments)
        after: list[str] = []
        for given in self._given:
            with suppress(StopIteration):
                at = next(n for n in range(len(theirs)) if theirs[n : n + len(given)] == given)
                theirs, after = theirs[:at] + theirs[at + len(given) :], theirs[at + len(given) :]
        before = theirs[: len(theirs) - len(after)]
        commands = self.commands or ["fit", "validate", "test", "predict"]
        named = next((n for n, word in enumerate(before) if word in commands), None)
        head, before = ([], before) if named is None else (before[:named], before[named + 1 :])
        return [*head, *filter(None, [self.subcommand]), *before, flag, OURS, *words, *after]

    def dump(self, namespace: Namespace, with_links: bool) -> dict[str, Any]:
        options = {"skip_unset": False, "skip_validation": True, "skip_link_targets": not with_links}
        return _without_objects(yaml.safe_load(self._parser.dump(_from_here(namespace), "yaml", **options)) or {})


def _top_keys(parser: Any, left_out: set[str]) -> list[str]:
    names = (each.dest.partition(".")[0] for each in filter_non_parsing_actions(parser._actions))
    return [name for name in dict.fromkeys(names) if name not in left_out]


def _from_here(value: Any) -> Any:
    """A copy in which the paths that were relative to some file no longer are."""
    if isinstance(value, Namespace):
        copied = Namespace()
        vars(copied).update({name: _from_here(item) for name, item in vars(value).items()})
        return copied
    if type(value) is list:
        return list(map(_from_here, value))
    is_elsewhere = isinstance(value, ParsedPath) and type(value) is not ParsedPath and Path(value.cwd) != Path.cwd()
    return type(value)(value.absolute) if is_elsewhere else value


def _without_objects(value: Any) -> Any:
    """Drop defaults that YAML cannot hold, such as a lambda, so that the class's own apply again."""

    def is_object(item: Any) -> bool:
        if isinstance(item, list):
            return any(map(is_object, item))
        return isinstance(item, str) and item.startswith(NOT_SERIALIZED)

    if isinstance(value, dict):
        return {name: _without_objects(item) for name, item in value.items() if not is_object(item)}
    return [_without_objects(item) for item in value] if isinstance(value, list) else value
