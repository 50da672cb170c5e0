"""The failures that are told in a few lines instead of a traceback."""

import difflib
from collections.abc import Iterable
from importlib.util import find_spec


class ConfigError(Exception):
    """The user's config, flags or files are wrong. Exit status 2."""


class TrainingError(Exception):
    """The run could not go on, for a reason that the message gives in full. Exit status 1."""


class Stopped(BaseException):
    """A signal ended the run. Exit status 130 or 143."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest valid name; empty if none is near."""
    nearest = difflib.get_close_matches(wrong, list(valid), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def require_extra(module: str, extra: str, needed_by: str) -> None:
    """Refuse, with the install command, when `module` of the package's `extra` is not installed."""
    if find_spec(module) is None:
        raise ConfigError(
            f"{needed_by} needs {module}, which is not installed. "
            f"Run this in the pl-train checkout: pip install '.[{extra}]'"
        )
