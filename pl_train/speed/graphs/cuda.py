"""All that the graphs ask of CUDA."""

import gc
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import torch

from pl_train.errors import TrainingError, first_line
from pl_train.speed.watching import Unsafe
from pl_train.speed.watching.snapshot import is_library

Result = TypeVar("Result")


class Recorder:
    """Its graphs share their memory, so what one returns must be copied before another is replayed."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self.release()  # those of an earlier run in this process

    @contextmanager
    def warming(self) -> Iterator[None]:
        """Runs the block on the stream that will be captured, in order with the work before and after it."""
        main = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            yield
        main.wait_stream(self._stream)

    def capture(self, work: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        """Runs `work` without its kernels. Each call of the function returned runs them, and so fills the result."""
        graph = torch.cuda.CUDAGraph()
        # In the default mode, the loader's pinning thread would break the capture.
        capturing = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        try:
            with warnings.catch_warnings(action="ignore"), capturing, _refusing_waits(), _as_unsafe():
                return graph.replay, work()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # CUDA itself has refused, after which torch's generator and allocator are stuck
            raise TrainingError(
                f"CUDA could not capture the step: {first_line(error.__context__ or error)}\n"
                "The last checkpoint is intact. Go on with `--speed.cuda_graph false --run.accept_changes true`."
            ) from error

    def is_crowded(self) -> bool:
        """A graph keeps its activations' memory to itself. Would a step outside it find as much again?"""
        return 2 * torch.cuda.memory_reserved(self._device) > torch.cuda.mem_get_info(self._device)[1]

    def release(self) -> None:
        """After the last reference to its graphs has gone."""
        gc.collect()  # now, since a graph must not be destroyed during a capture
        self._pool = torch.cuda.graph_pool_handle()


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """Has torch raise before a wait reaches CUDA, which leaves the capture in a state to be ended."""
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextmanager
def _as_unsafe() -> Iterator[None]:
    """The step has run well before, so what fails now fails because it is being captured."""
    try:
        yield
    except (Exception, Unsafe) as error:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if not is_library(each.filename)]
        place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
        if isinstance(error, Unsafe):
            reason = str(error)
        elif "synchronizing" in str(error):
            reason = "the step waits for the GPU, as `.item()`, a branch on a tensor or a copy from the CPU does"
        else:
            reason = f"the step could not be captured: {first_line(error)}"
        raise Unsafe(reason + place) from None
