"""Splits a command line into config files and dotted overrides. It imports nothing heavy."""

import re
from collections.abc import Sequence

from pl_train.config.layers import Flag
from pl_train.errors import ConfigError

# The older torch.distributed.launch passes one of these, and sets LOCAL_RANK as well.
FROM_LAUNCHER = ("local-rank", "local_rank")
NEED_VALUE = ("config", "cli", "out", "grid", "step", "search", "trials", "format", "module")


def split(arguments: Sequence[str]) -> tuple[list[str], list[tuple[str, Flag]]]:
    """The values of `--config`, and each other flag with its value. A flag without one means true.

    A word that belongs to no flag has the name "": a project's CLI may know what it means.
    """
    configs, overrides = [], []
    rest = list(arguments)
    while rest:
        word = rest.pop(0)
        word = {"-c": "--config", "-h": "--help"}.get(word, re.sub("^-c=", "--config=", word))
        if not word.startswith("--") or word == "--":
            overrides.append(("", Flag(word, [word])))
            continue
        name, has_value, value = word[2:].partition("=")
        words = [word]
        if not has_value:
            takes_next = rest and not rest[0].startswith("--") and rest[0] not in ("-c", "-h")
            if not takes_next and name in NEED_VALUE:
                raise ConfigError(f"--{name} needs a value.")
            words += [rest.pop(0)] if takes_next else []
            value = words[1] if takes_next else "true"
        if name == "config":
            configs.append(value)
        elif name not in FROM_LAUNCHER:
            overrides.append((name, Flag(value, words)))
    return configs, overrides


def take(overrides: list[tuple[str, Flag]], name: str) -> list[str]:
    """Remove a flag that is not a config key, and return its values."""
    values = [str(value) for key, value in overrides if key == name]
    overrides[:] = [(key, value) for key, value in overrides if key != name]
    return values
