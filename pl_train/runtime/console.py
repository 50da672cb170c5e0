"""What a command prints: a copy goes to the log, secrets are masked, and the progress line stays out of both."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from datetime import timedelta
from pathlib import Path
from typing import IO, Any

from pl_train.runtime.secrets import Secrets

ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def print_block(lines: dict[str, str]) -> None:
    for label, text in lines.items():
        print(f"{label:<11} " + text.replace("\n", "\n" + " " * 12))


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))).removeprefix("0:")


@contextmanager
def unless_closed(stream: IO[str]) -> Iterator[None]:
    """If the block cannot write to `stream`, as after `| head` or a lost terminal, discard all later output too."""
    try:
        yield
    except OSError:
        with suppress(OSError), Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


class Console:
    """Captures stdout and stderr while a command runs, and owns the status line."""

    def __init__(self, secrets: Secrets, is_silent: bool, screen: IO[str] | None = None) -> None:
        self.secrets, self.is_silent, self.screen = secrets, is_silent, screen or sys.stdout
        self.is_notebook = type(self.screen).__module__.startswith("ipykernel")
        self.is_live = not is_silent and (self.is_notebook or self.screen.isatty())
        self._log: IO[str] | None = None
        self._status_width = 0
        self._is_mid_line = False

    @contextmanager
    def capturing(self, log: Path | None) -> Iterator[None]:
        with ExitStack() as stack:
            if log:
                self._log = log.open("a", encoding="utf-8", errors="backslashreplace", buffering=1)
                stack.callback(self._close)
            stack.enter_context(redirect_stdout(_Tee(self, sys.stdout)))
            stack.enter_context(redirect_stderr(_Tee(self, sys.stderr)))
            stack.callback(self.show_status, "")
            yield

    def _close(self) -> None:
        log, self._log = self._log, None
        if log:
            with suppress(OSError):
                log.close()

    def log(self, text: str) -> None:
        """Write to the log only. A full disk is left for the next checkpoint to report."""
        if self._log:
            with suppress(OSError):
                self._log.write(self.secrets.hide(text))

    def show_status(self, line: str) -> None:
        """Replace the line at the bottom of the screen."""
        if self.is_live and not self._is_mid_line and (line or self._status_width):
            width = len(ESCAPES.sub("", line))
            with unless_closed(self.screen):
                self.screen.write(f"\r{line}{' ' * (self._status_width - width)}" + ("" if line else "\r"))
                self.screen.flush()
            self._status_width = width

    def show(self, stream: IO[str], text: str) -> None:
        if not self.is_silent and text:
            self.show_status("")
            self._is_mid_line = not text.endswith("\n")
            with unless_closed(stream):
                stream.write(self.secrets.hide(text))
                if not self._is_mid_line:
                    stream.flush()  # a job's output file should not lag behind it


class _Tee:
    """Stands in for stdout or stderr, and copies complete lines to the log."""

    def __init__(self, console: Console, stream: IO[str]) -> None:
        self._terminal, self._stream, self._pending = console, stream, ""

    def write(self, text: str) -> int:
        self._terminal.show(self._stream, text)
        *lines, rest = (self._pending + text).split("\n")
        # Progress bars draw over a line, or move the cursor.
        for line in lines:
            if "\r" not in line.rstrip("\r") and not re.search(r"\x1b\[\d*[AK]", line):
                self._terminal.log(ESCAPES.sub("", line) + "\n")
        self._pending = rest[max(0, rest.rfind("\r")) :]
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        with unless_closed(self._stream):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
