"""Uploads what changes in a run's local copy, from a thread, in an order in which a kill may come anywhere."""

import shlex
import threading
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import IO

from pl_train.errors import ConfigError, TrainingError, first_line
from pl_train.runtime.remote import claim as claims
from pl_train.runtime.remote.claim import Claim, ClaimLost
from pl_train.runtime.remote.local_copy import LAST, SUMMARY, Entry, LocalCopy, identity_of, is_under
from pl_train.runtime.run_dir import parse_rows

PREVIOUS = "checkpoints/previous.ckpt"
SECONDS_BETWEEN_LOOKS = 1.0  # for a new checkpoint, and between retries
SECONDS_BETWEEN_LOGS = 60.0
SECONDS_IN_SILENCE = 5.0
PATIENCE_SECONDS = 30.0  # with an outage, when a command is waiting to end


class Uploader:
    """Without a `claim` it uploads only the results of evaluations, which any process may write."""

    def __init__(self, copy: LocalCopy, claim: Claim | None) -> None:
        self._copy, self._claim = copy, claim
        self._entries: dict[str, Entry] = {}
        self._unsendable: set[str] = set()
        self._wake, self._is_over = threading.Event(), False
        self._sent_at = self._failed_at = self._asked_at = 0.0  # when the latest such pass began, or was asked for
        self._failing_since: float | None = None
        self._error = "The storage does not answer."
        self._thread = threading.Thread(target=self._run, name="pl-train upload", daemon=True)

    @property
    def advice(self) -> str:
        again = f"On this machine, the same command with `--run.dir {shlex.quote(self._copy.url)}` uploads it."
        return f"The run's local copy is in {self._copy.path}. {again}"

    def start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def stop(self) -> None:
        self._is_over = True
        self._wake.set()

    def check(self) -> None:
        """Raise if another process has taken the run."""
        if self._claim and self._claim.is_lost:
            raise ClaimLost(
                f"Another process has taken over {self._copy.url} while this one could not reach it, or the run was "
                f"deleted. This one stops, and uploads nothing more. Its local copy is in {self._copy.path}."
            )

    def flush(self) -> None:
        """Return once all that has been written so far is uploaded."""
        asked = self._asked_at = time.monotonic()
        self._wake.set()
        self.start()
        has_said = False
        while self._sent_at < asked:
            if not has_said and (has_said := time.monotonic() - asked > SECONDS_IN_SILENCE):
                print(f"Waiting for the upload to {self._copy.url}, from {self._copy.path}.", flush=True)
            self.check()
            since, is_late = self._failing_since, time.monotonic() - asked > PATIENCE_SECONDS
            has_failed = since is not None and self._failed_at >= asked and time.monotonic() - since > PATIENCE_SECONDS
            # A request that gets no answer is retried for minutes. One that is just long lets the claim be renewed.
            is_stuck = is_late and self._claim and time.time() - self._claim.renewed_at > claims.LEASE_SECONDS
            if has_failed or is_stuck:
                raise TrainingError(f"The last upload failed. {self._error}\n{self.advice}")
            time.sleep(0.02)

    def catch_up(self) -> None:
        """Make sure that the storage has the local copy's checkpoints."""
        try:
            self.flush()
        except TrainingError as error:
            raise ConfigError(str(error)) from None
        if self._copy.has_unsent_checkpoints():
            raise ConfigError(
                f"The other nodes lack checkpoints that are only in {self._copy.path}. `fit` uploads them."
            )

    def _run(self) -> None:
        last = None
        while not self._is_over:
            self._wake.clear()
            began, newest = time.monotonic(), self._checkpoint_marks()
            is_due = self._claim and (newest != last or began - self._sent_at > SECONDS_BETWEEN_LOGS)
            if is_due or self._failing_since or self._asked_at > self._sent_at:
                try:
                    if self._failing_since and self._claim:
                        self._claim.renew()
                    self.push()
                except Exception as error:
                    if self._is_over or (self._claim and self._claim.is_lost):
                        return
                    self._note_failure(error, began)
                else:
                    if self._failing_since:
                        print(f"Uploads to {self._copy.url} work again.")
                    last, self._sent_at, self._failing_since = newest, began, None
            self._wake.wait(SECONDS_BETWEEN_LOOKS)

    def _checkpoint_marks(self) -> list[tuple[int, int]]:
        marks = []
        with suppress(OSError):  # a file has just been renamed, or the upload will meet the error too
            for name in self._copy.names("checkpoints"):
                marks.append(((stat := (self._copy.path / name).stat()).st_ino, stat.st_mtime_ns))
        return marks

    def _note_failure(self, error: Exception, began: float) -> None:
        self._error, self._failed_at = first_line(error), began
        if not self._failing_since:
            self._failing_since = began
            print(f"{self._error}\nThe run goes on, and the upload is retried. Until then it is in {self._copy.path}.")

    def push(self) -> None:
        """One pass."""
        copy, under = self._copy, "" if self._claim else "eval"
        removed = [name for name in copy.removals() if not under or is_under(name, [under])]
        self._entries = copy.entries()
        with ExitStack() as stack:
            held = self._hold_checkpoints(stack) if self._claim else {}
            summary = held.pop(SUMMARY, None)
            others = [name for name in copy.names(under) if name != SUMMARY and not name.startswith("checkpoints/")]
            present = {*held, *others, *([SUMMARY] if summary else [])}
            # The storage must not call a run finished that has newer checkpoints, nor one that lacks its last.
            if summary and next(parse_rows([summary.read()]), {}).get("status") != "finished":
                self._send(SUMMARY, summary)
            self._send_files(name for name in others if name.startswith("superseded/"))  # while they can be copied
            # Predictions must never lie beside a record that says that they are from other weights.
            outdated = [name for name in self._entries if name.startswith("eval/") and is_under(name, removed)]
            self._remove(name for name in outdated if not self._is_sent(name))
            self._send_files(sorted(others, key=lambda name: not name.endswith(".source.json")))
            # The checkpoints come after the logs, as they say how long those are.
            if PREVIOUS in held:
                self._send(PREVIOUS, held[PREVIOUS], only_by_copy=True)  # of the last.ckpt that is about to go
            for name in sorted(held, key=lambda name: (not name.startswith("checkpoints/step-"), name != LAST)):
                self._send(name, held[name])
            self._remove(name for name in self._entries.keys() - present if is_under(name, removed))
            for name in removed:
                copy.forget_removal(name)
                if name in present and not (copy.path / name).exists():  # once more, during this pass
                    copy.note_removed(copy.path / name)
            if summary:
                self._send(SUMMARY, summary)

    def _is_sent(self, name: str) -> bool:
        with suppress(FileNotFoundError), (self._copy.path / name).open("rb") as file:
            return identity_of(file)[0] in self._entries[name].identities
        return False

    def _send_files(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError), (self._copy.path / name).open("rb") as file:
                self._send(name, file)

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            self._begin_change(name)
            self._copy.folder.remove(name)
            self._copy.forget(name)
            del self._entries[name]

    def _hold_checkpoints(self, stack: ExitStack) -> dict[str, IO[bytes]]:
        """Open the checkpoints and the summary as they all were at one moment. Saves replace them meanwhile."""
        copy = self._copy

        def inodes() -> dict[str, int]:
            names = [*copy.names("checkpoints"), *([SUMMARY] if (copy.path / SUMMARY).exists() else [])]
            return {name: (copy.path / name).stat().st_ino for name in names}

        while True:
            with ExitStack() as attempt, suppress(FileNotFoundError):
                before = inodes()
                held: dict[str, IO[bytes]] = {n: attempt.enter_context((copy.path / n).open("rb")) for n in before}
                if inodes() == before:
                    stack.enter_context(attempt.pop_all())
                    return held

    def _send(self, name: str, file: IO[bytes], only_by_copy: bool = False) -> None:
        copy, (identity, is_pointer) = self._copy, identity_of(file)
        if identity in self._entries.get(name, Entry(name)).identities:
            return
        self._entries = copy.entries() if name.endswith(".ckpt") else self._entries  # which a download adds to
        source = next((each for each in self._entries.values() if identity in each.identities), None)
        if source and source.name == name:
            return
        if source:
            self._begin_change(name)
        if not (source and copy.folder.copy(source.name, name)):
            if is_pointer and name not in self._unsendable:
                self._unsendable.add(name)
                print(f"Warning: {copy.path / name} is not uploaded, as it was changed before it was downloaded.")
            if is_pointer or only_by_copy:
                return
            if self._claim:
                self._claim.confirm()
            copy.folder.upload(name, file, before_commit=lambda: self._begin_change(name))
        self._entries[name] = Entry(name, copy.folder.version(name), source.identities if source else (identity,))
        copy.note(self._entries[name])

    def _begin_change(self, name: str) -> None:
        if self._claim:
            self._claim.confirm()
        self._entries[name] = Entry(name)
        self._copy.note(Entry(name))
