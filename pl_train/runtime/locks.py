"""A lock on a file that ends with its holder, also on a shared file system that has no `flock`."""

import errno
import fcntl
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

LEASE_SECONDS = 30.0
NO_FLOCK = (errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOLCK, 524)  # the last is the kernel's own ENOTSUPP


def file_lock(path: Path, timeout: float = -1) -> Any:
    """Without `flock` it is a lease, which its holder renews. Another takes it once that has stopped for a while."""
    from filelock import FileLock, SoftFileLease  # slow to import, and `--help` does not need it

    if _has_flock(path):
        return FileLock(path, timeout=timeout)
    timeout += 0 if timeout < 0 else 1.2 * LEASE_SECONDS
    return SoftFileLease(f"{path}.lease", lease_duration=LEASE_SECONDS, timeout=timeout, on_compromise=_exit_if_taken)


def may_be_held(path: Path) -> bool:
    """Whether the lock is held, or cannot be checked. This changes no file."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in NO_FLOCK:
            return not isinstance(error, FileNotFoundError)
        with suppress(FileNotFoundError):
            return time.time() - Path(f"{path}.lease").stat().st_mtime < 2 * LEASE_SECONDS  # clocks may differ
    return False


def _has_flock(path: Path) -> bool:
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in NO_FLOCK
    return True


def _exit_if_taken(loss: Any) -> None:
    if loss.reason in ("owner-changed", "evicted"):  # a save now would replace the other process's files
        os.write(2, f"pl-train: another process has taken {loss.lock_file}, while this one was suspended.\n".encode())
        os._exit(1)
