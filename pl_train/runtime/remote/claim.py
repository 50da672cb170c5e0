"""The right to write a run in object storage, which one process has at a time."""

import os
import secrets
import socket
import threading
import time
from contextlib import suppress

from pl_train.errors import RunInUse, TrainingError
from pl_train.runtime.remote.storage import Folder, StorageError
from pl_train.runtime.remote.urls import home_of

CLAIMS = ".claims"
LEASE_SECONDS, RENEWALS_IN_A_LEASE = 60.0, 6


class ClaimLost(TrainingError):
    """Another process has taken the run."""


class Claim:
    """Claims are numbered files, and the highest holds. To take or renew one is to create the next, which only one can.

    No clocks are compared: a newcomer waits out a whole lease, and sees whether the number moves.
    """

    def __init__(self, url: str) -> None:
        self._folder, self._earlier = Folder(url), home_of(url) / "@claims"
        self._token = f"process {os.getpid()} on {socket.gethostname()}\n{secrets.token_hex(8)}".encode()
        self._lock, self._is_over = threading.Lock(), threading.Event()
        self._number = 0
        self.renewed_at = 0.0  # by the wall clock, which unlike the monotonic one counts a suspension
        self.is_lost = False

    def _numbers(self) -> list[int]:
        return sorted(int(name) for name in self._folder.names(CLAIMS) if name.isdecimal())

    def _latest(self) -> tuple[int, bytes]:
        while number := max(self._numbers(), default=0):
            if (holder := self._folder.read(f"{CLAIMS}/{number}")) is not None:  # else it has just been renewed
                return number, holder
        return 0, b""

    def _is_from_here(self, holder: bytes) -> bool:
        return self._earlier.exists() and holder.rpartition(b"\n")[2] in self._earlier.read_bytes().split()

    def is_from_here(self) -> bool:
        """Whether the latest writer used this local copy, and did not get to release its claim."""
        return self._earlier.exists() and self._is_from_here(self._latest()[1])

    def may_be_live(self) -> bool:
        number = self._latest()[0]
        return bool(number) and self._folder.age(f"{CLAIMS}/{number}") < LEASE_SECONDS

    def take_if_free(self) -> bool:
        self._note_token()
        return self._advance(0)

    def take(self) -> bool:
        """Wait for the claim, and return what `is_from_here` said. No process may be using the local copy."""
        first, holder = self._latest()
        number, is_inherited = first, self._is_from_here(holder)
        who, deadline = holder.partition(b"\n")[0].decode(errors="replace")[:80], time.monotonic() + LEASE_SECONDS
        if first and not is_inherited:
            print(f"{self._folder.url} is claimed by {who!r}. Waiting up to {LEASE_SECONDS:.0f} s for that to run out.")
            while number == first and time.monotonic() < deadline:
                time.sleep(LEASE_SECONDS / 60)
                number = max(self._numbers(), default=0)
        self._note_token()
        if number not in (0, first) or not self._advance(number):
            raise RunInUse(self._folder.url)
        return is_inherited

    def _note_token(self) -> None:
        self._earlier.parent.mkdir(parents=True, exist_ok=True)
        with self._earlier.open("ab") as file:
            file.write(self._token.rpartition(b"\n")[2] + b"\n")

    def _advance(self, number: int) -> bool:
        began = time.time()
        if not self._folder.create(name := f"{CLAIMS}/{number + 1}", self._token):
            return False
        # A request that was held up may have come after others had passed this number, and removed it.
        numbers = self._numbers()
        if numbers[-1:] != [number + 1] or (number and number not in numbers):
            self._folder.remove(name)
            return False
        self._number, self.renewed_at = number + 1, began
        for older in numbers[:-1]:
            self._folder.remove(f"{CLAIMS}/{older}")
        return True

    def renew(self) -> None:
        with self._lock:
            if not self.is_lost and not self._is_over.is_set():
                number, holder = self._latest()
                self.is_lost = holder != self._token or not self._advance(number)
        if self.is_lost or self._is_over.is_set():
            raise ClaimLost(f"Another process has taken over {self._folder.url}, or it was deleted.")

    def confirm(self) -> None:
        """Raise unless the claim is certain to hold for most of a lease from now."""
        is_fresh = 0 <= time.time() - self.renewed_at < 2 * LEASE_SECONDS / RENEWALS_IN_A_LEASE
        if self.is_lost or self._is_over.is_set() or not is_fresh:
            self.renew()

    def keep(self) -> None:
        """Renew it in a thread, until `drop` or `release`."""

        def renew_often() -> None:
            with suppress(ClaimLost):
                while not self._is_over.wait(LEASE_SECONDS / RENEWALS_IN_A_LEASE):
                    with suppress(StorageError):
                        self.renew()

        threading.Thread(target=renew_often, name="pl-train claim", daemon=True).start()

    def drop(self) -> None:
        """Let it run out. Until another process takes it, it shows that the local copy is the newer."""
        self._is_over.set()

    def release(self) -> None:
        self.drop()
        with self._lock, suppress(StorageError):
            if self._number and not self.is_lost:
                self._folder.remove(f"{CLAIMS}/{self._number}")
                self._earlier.unlink(missing_ok=True)
