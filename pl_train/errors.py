"""Errors that are reported in a few lines, without a traceback, and helpers for their messages."""

import difflib
from collections.abc import Iterable
from importlib.util import find_spec


class ConfigError(Exception):
    """The user's config, flags or files are wrong. Exit status 2."""


class TrainingError(Exception):
    """The run failed for a reason that the message explains. Exit status 1."""


class Stopped(BaseException):
    """A signal ended the run. Exit status 130 or 143."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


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


def is_out_of_memory(error: BaseException) -> bool:
    is_torchs = type(error).__name__ == "OutOfMemoryError" or "can't allocate memory" in str(error)
    return is_torchs or isinstance(error, MemoryError)


def require_extra(module: str, extra: str, needed_by: str) -> None:
    """Refuse, with the install command, when `module` of the package's `extra` is not installed."""
    if find_spec(module) is None:
        raise ConfigError(
            f"{needed_by} needs {module}. To install it, in the pl-train checkout: pip install '.[{extra}]'"
        )
