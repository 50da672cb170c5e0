"""Copies what is printed to the log, keeps a status line out of it, and silences the libraries' chatter."""

import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import IO, Any

from pl_train.secrets import Secrets

ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# What the opening block says better, what no longer holds here, and advertisements.
CHATTER = re.compile(
    r"\W*(Tip:|[GTH]PU available|LOCAL_RANK|Seed set|Using .* Mixed Precision|Restor(ing|ed) .*states"
    r"|Loaded model weights|Trainer\.fit` stopped|Trainer\(\w+=.*was configured|Loading `train_dataloader`"
    r"|Your model can run with static|You are using a CUDA device"
    r"|Trainer will use only|Trainer already configured with model summary)"
)
NEEDLESS_WARNINGS = (
    r".*does not have many workers",
    r".*is smaller than the logging interval",
    r".*exists and is not empty",
    r".*LeafSpec",
    r"(?s).*Unable to serialize instance",
    r".*module\(s\) in eval mode",
    r".*lr_scheduler\.step\(\)` before `optimizer\.step",
    r".*AMP with fp16 is not supported on CPU",
    r".*The `srun` command is available",
    r".*args parameter is intended to run from within Python",
    r".*Be aware that when using `ckpt_path`",
    r".*across ranks is zero",
    r".*configured with multiple `ModelCheckpoint`",
    r".*`max_epochs` was not set",
    r".*is multi-threaded, use of fork",
    r".*Failed to load CPU gemm_4bit",
)


@contextmanager
def without_chatter() -> Iterator[None]:
    handler = _ToCurrentStderr()
    with warnings.catch_warnings(), ExitStack() as stack:
        for message in NEEDLESS_WARNINGS:
            warnings.filterwarnings("ignore", message)
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="lightning|jsonargparse")
        warnings.filterwarnings("ignore", r"(?s).*(JsonargparseDeprecationWarning|will be removed in v5)")
        for name in ("lightning.pytorch", "lightning.fabric", "lightning", "bitsandbytes"):
            logger = logging.getLogger(name)
            stack.callback(vars(logger).update, handlers=logger.handlers, propagate=logger.propagate)
            logger.handlers, logger.propagate = [handler], False
        yield


class _ToCurrentStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if not CHATTER.match(text) and "gemm_4bit" not in text:
            print(text, file=sys.stderr)


class Terminal:
    def __init__(self, secrets: Secrets, is_silent: bool) -> None:
        self.secrets, self.is_silent = secrets, is_silent
        self.is_notebook = type(sys.stdout).__module__.startswith("ipykernel")
        self.is_live = not is_silent and (self.is_notebook or sys.stdout.isatty())
        self._screen = sys.stdout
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
        """To the log alone. A full disk is for the next checkpoint to report."""
        if self._log:
            with suppress(OSError):
                self._log.write(self.secrets.mask(text))

    def show_status(self, line: str) -> None:
        """Replace the line at the foot of the screen."""
        if self.is_live and not self._is_mid_line and (line or self._status_width):
            self._screen.write(f"\r{line:{self._status_width}}" + ("" if line else "\r"))
            self._screen.flush()
            self._status_width = len(line)

    def show(self, stream: IO[str], text: str) -> None:
        if not self.is_silent and text:
            self.show_status("")
            stream.write(self.secrets.mask(text))
            self._is_mid_line = not text.endswith("\n")
            if not self._is_mid_line:
                stream.flush()  # a job's output file should not lag behind it


class _Tee:
    def __init__(self, terminal: Terminal, stream: IO[str]) -> None:
        self._terminal, self._stream, self._pending = terminal, stream, ""

    def write(self, text: str) -> int:
        self._terminal.show(self._stream, text)
        *lines, rest = (self._pending + text).split("\n")
        # Progress bars draw over a line, or move the cursor.
        for line in lines:
            if "\r" not in line.rstrip("\r") and not re.search(r"\x1b\[\d*[AK]", line):
                self._terminal.log(ESCAPES.sub("", line) + "\n")
        self._pending = rest[max(0, rest.rfind("\r")) :]
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
