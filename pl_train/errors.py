"""Errors that are reported in a few lines, without a traceback, and helpers for their messages."""

import difflib
import sys
from collections.abc import Iterable
from importlib.util import find_spec


class ConfigError(Exception):
    """The user's config, flags or files are wrong. Exit status 2."""


class MayNeedCli(ConfigError):
    """An error that a config gives when it is read without the project's own CLI."""

    def __init__(self, message: str, is_certain: bool = False) -> None:
        super().__init__(message)
        self.is_certain = is_certain


class RunInUse(ConfigError):
    """Another process holds the run, whose name is the argument."""

    def __str__(self) -> str:
        return f"{self.args[0]} is in use by a running process. Stop it, or set another run.dir."


class TrainingError(Exception):
    """The run failed for a reason that the message explains. Exit status 1."""


class Diverged(TrainingError):
    """The weights or the loss are no longer finite."""


class Stopped(BaseException):
    """A signal ended the run. Exit status 130 or 143."""

    def __init__(self, signal_number: int, is_from_outside: bool = False) -> None:
        """It `is_from_outside` if this process has got the signal, and not only the child that it waited for."""
        super().__init__(signal_number)
        self.signal_number, self.is_from_outside = signal_number, is_from_outside


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the closest valid name, or "" if none is close."""
    nearest = difflib.get_close_matches(wrong, list(valid), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def abbreviate(names: Iterable[str], limit: int = 6) -> str:
    """Join the first `limit` names, and count the others."""
    names = list(names)
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def refuse_windows() -> None:
    if sys.platform == "win32":
        raise ConfigError("Windows is not supported. Use WSL: https://learn.microsoft.com/windows/wsl/install")


def is_out_of_memory(error: BaseException) -> bool:
    is_said = any(words in str(error) for words in ("can't allocate memory", "MPS backend out of memory"))
    return is_said or type(error).__name__ == "OutOfMemoryError" or isinstance(error, MemoryError)


def require_extra(module: str, extra: str, needed_by: str) -> None:
    """Refuse, with the install command, when `module` of the package's `extra` is not installed."""
    if find_spec(module) is None:
        raise ConfigError(
            f"{needed_by} needs {module}. To install it, in the pl-train checkout: pip install '.[{extra}]'"
        )
