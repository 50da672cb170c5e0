"""Opens a run in object storage for one command: the claim, the local copy, and the uploads up to the last."""

import itertools
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from pl_train.errors import RunInUse, Stopped, TrainingError
from pl_train.runtime import files
from pl_train.runtime.remote.claim import CLAIMS, Claim, ClaimLost
from pl_train.runtime.remote.local_copy import LocalCopy
from pl_train.runtime.remote.places import explained_cache_errors
from pl_train.runtime.remote.storage import Folder, StorageError
from pl_train.runtime.remote.uploader import Uploader
from pl_train.runtime.remote.urls import run_path
from pl_train.runtime.run_dir import RunDir
from pl_train.runtime.signals import handling


@contextmanager
def opened(run_dir: RunDir, command: str) -> Iterator[Uploader | None]:
    """`RunDir.claimed`, for a run in any place. One in object storage is all uploaded once the block ends."""
    if not run_dir.url:
        with run_dir.claimed(exclusive=command == "fit"):
            yield None
        return
    claim = _claim_new_name(run_dir) if run_dir.is_unnamed else None
    copy = LocalCopy(str(run_dir.url))
    with ExitStack() as stack:
        with explained_cache_errors(), copy.lock:
            claim = claim or _claim(run_dir, copy, command)
            uploader = stack.enter_context(_uploading(copy, claim))
            copy.fetch_for(command)
            stack.enter_context(files.watching_removals(copy.note_removed))
            is_new = not run_dir.is_run()
            stack.enter_context(run_dir.claimed(exclusive=command == "fit"))
            if is_new:  # from now on the storage holds a run
                uploader.push()
        uploader.start()
        yield uploader


def _claim_new_name(run_dir: RunDir) -> Claim:
    for url in (f"{run_dir.url}{f'_{n}' * (n > 1)}" for n in itertools.count(1)):
        with explained_cache_errors():
            if not Folder(url).names() and (claim := Claim(url)).take_if_free():
                LocalCopy(url).pull(is_inherited=False)
                break
    run_dir.place(run_path(url, "run.dir"))
    run_dir.is_unnamed = False
    return claim


def _claim(run_dir: RunDir, copy: LocalCopy, command: str) -> Claim | None:
    """An evaluation of a run takes no claim, so that it can go on beside training."""
    if run_dir.is_run() and command != "fit":
        try:
            copy.folder.create(probe := f"{CLAIMS}/may write", b"")
            copy.folder.remove(probe)
        except StorageError as error:
            raise StorageError(f"{error} To put the results elsewhere, set another run.dir.") from None
        return None
    if run_dir.may_be_running():
        raise RunInUse(copy.url)
    if not run_dir.is_run():
        run_dir.refuse_foreign([name for name in copy.folder.names() if name != CLAIMS])
    is_inherited = (claim := Claim(copy.url)).take()
    claim.renew()  # which shows that deleting is allowed too
    copy.pull(is_inherited)
    return claim


@contextmanager
def _uploading(copy: LocalCopy, claim: Claim | None) -> Iterator[Uploader]:
    uploader = Uploader(copy, claim)
    if claim:
        claim.keep()
    try:
        try:
            yield uploader
        except BaseException as error:
            try:
                _finish(copy, uploader, claim)
            except TrainingError as failure:
                if not isinstance(error, ClaimLost):
                    print(f"pl-train: {failure}", file=sys.stderr)
            raise
        _finish(copy, uploader, claim)
    finally:
        uploader.stop()
        if claim:
            claim.drop()


def _finish(copy: LocalCopy, uploader: Uploader, claim: Claim | None) -> None:
    """A machine that is being shut down has all the more reason to upload, so only Ctrl-C cuts this short."""
    received: list[int] = []
    with handling([signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1], lambda number, _: received.append(number)):
        try:
            with copy.lock:
                uploader.flush()
        except (KeyboardInterrupt, Stopped):
            print(f"The upload is not complete. {uploader.advice}", file=sys.stderr)
            raise
        if claim:
            claim.release()
    if received:
        raise Stopped(received[0])
