"""Writes the run's own checkpoints in the background, from a copy."""

import mmap
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import Strategy

from pl_train.compat.archive import Archive
from pl_train.runtime import files
from pl_train.runtime.checkpoint_io import SafeCheckpointIO, cannot_write
from pl_train.runtime.memory import available_memory
from pl_train.runtime.rank_group import RankGroup

# Up to this size the whole file is made at once. In the thread, each of its records would take the GIL from training.
SMALL_BYTES = 1 << 20
Job = Callable[[], None]


class Saver:
    """Has one write under way at most, on rank 0. All ranks call `save`, and any of them may call `wait`."""

    def __init__(self, ranks: RankGroup, in_background: bool) -> None:
        self._ranks, self._in_background = ranks, in_background
        self._buffer = torch.UntypedStorage(0)
        self._write: Future[None] | None = None
        self._count = self._awaited = 0  # of the saves
        self._has_warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Saver, (None, False)  # a module that refers to its Trainer's callbacks must stay copyable

    def save(self, trainer: Trainer, path: Path, then: Job) -> None:
        """Save to `path`, and have rank 0 call `then` once the file is on disk. That must sync the folder."""
        io, jobs = trainer.strategy.checkpoint_io, []
        if self._in_background and isinstance(io, SafeCheckpointIO) and _saves_as_lightning_does(trainer):
            with io.diverted(path, lambda checkpoint: jobs.extend(self._copy(io, checkpoint, path))):
                trainer.save_checkpoint(path, weights_only=False)
        else:
            if trainer.is_global_zero and path.is_dir():
                files.remove(path)
            trainer.save_checkpoint(path, weights_only=False)
        self._count += 1
        if not trainer.is_global_zero:
            return
        outcome: Future[None] = Future()
        run = partial(self._run, [*jobs, then], path, outcome, self._count)
        threading.Thread(target=run, name="pl-train save").start() if jobs else run()
        self._write = outcome  # only now, or a thread that could not start would be waited for
        if not jobs:
            self.wait()

    def _copy(self, io: SafeCheckpointIO, checkpoint: dict[str, Any], path: Path) -> list[Job]:
        """Return the job that writes a copy, or none if the file had to be written now."""
        archive = Archive(checkpoint)
        self.wait()
        if archive.tensor_bytes <= SMALL_BYTES:
            content = archive.to_bytes()
            return [partial(io.write, path, lambda file: file.write(content), archive.pickled, is_lasting=False)]
        write = partial(io.write, path, archive.write, archive.pickled, is_lasting=False)
        if not self._reserve(archive.tensor_bytes):
            write()
            return []
        archive.copy_into(self._buffer)
        return [write]

    def _reserve(self, size: int) -> bool:
        """Keep a buffer of `size` bytes, unless that takes more than half of the memory that is left."""
        if size > self._buffer.nbytes():
            self.release()
            if 2 * size <= available_memory():
                with suppress(OSError):
                    memory = mmap.mmap(-1, size + size // 8, mmap.MAP_PRIVATE)  # spare pages cost nothing
                    if hasattr(mmap, "MADV_DONTFORK"):  # or a loader's workers would make each page copy-on-write
                        memory.madvise(mmap.MADV_DONTFORK)
                    self._buffer = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
        if size > self._buffer.nbytes() and not self._has_warned:
            self._has_warned = True
            print(f"Memory is too short for a copy of the checkpoint ({size / 1e6:,.0f} MB), so saves pause training.")
        return size <= self._buffer.nbytes()

    def release(self) -> None:
        self._buffer = torch.UntypedStorage(0)

    def _run(self, jobs: list[Job], path: Path, outcome: Future[None], number: int) -> None:
        try:
            try:
                while jobs:
                    jobs.pop(0)()  # which lets go of the buffer
            finally:
                if self._ranks.size > 1:
                    self._ranks.store("saves").set("written", str(number))
        except BaseException as error:
            outcome.set_exception(cannot_write(path, error) if isinstance(error, OSError) else error)
        else:
            outcome.set_result(None)

    def check(self) -> None:
        """Raise the error of a write that has failed."""
        if self._write and self._write.done():
            self.wait()

    def wait(self) -> None:
        """Return once all saves so far have their files."""
        if write := self._write:
            write.result()
            self._write = None
        elif self._awaited < self._count and self._ranks.rank:
            store = self._ranks.store("saves")
            while not (store.check(["written"]) and int(store.get("written")) >= self._count):
                time.sleep(0.005)
            self._awaited = self._count


def _saves_as_lightning_does(trainer: Trainer) -> bool:
    """A subclass's own `save_checkpoint` may expect the file to be there."""
    is_stock = type(trainer).save_checkpoint is Trainer.save_checkpoint
    return is_stock and type(trainer.strategy).save_checkpoint is Strategy.save_checkpoint
