"""The only calls of CUDA's graph API."""

import gc
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import torch

from pl_train.errors import TrainingError, first_line
from pl_train.features.speed.inspection import NeedsPython
from pl_train.runtime.members import is_library

Result = TypeVar("Result")


class Capturer:
    """Captures graphs that share one memory pool, so what one returns must be copied before another is replayed."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self.release()  # those of an earlier run in this process

    @contextmanager
    def warming(self) -> Iterator[None]:
        """Run the block on the stream that will be captured, in order with the work before and after it."""
        main = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            yield
        main.wait_stream(self._stream)

    def capture(self, work: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        """Capture `work` without running it. Return a function that replays it, and the result that this fills."""
        graph = torch.cuda.CUDAGraph()
        # In the default mode, the loader's pinning thread would break the capture.
        capturing = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        try:
            with warnings.catch_warnings(action="ignore"), capturing, _refusing_host_syncs(), _explaining_failure():
                return graph.replay, work()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # CUDA itself has refused, after which torch's generator and allocator are stuck
            raise TrainingError(
                f"CUDA could not capture the step: {first_line(error.__context__ or error)}\n"
                "The last checkpoint is intact. Resume with `--speed.cuda_graph false --run.accept_changes true`."
            ) from error

    def is_short_of_memory(self) -> bool:
        """Whether an eager step would not fit beside the graphs, which keep their activations' memory to themselves."""
        return 2 * torch.cuda.memory_reserved(self._device) > torch.cuda.mem_get_info(self._device)[1]

    def release(self) -> None:
        """Start a new memory pool, after the last reference to the graphs has gone."""
        gc.collect()  # now, since a graph must not be destroyed during a capture
        self._pool = torch.cuda.graph_pool_handle()


@contextmanager
def _refusing_host_syncs() -> Iterator[None]:
    """Have torch raise before a host sync reaches CUDA, so that the capture can still be ended."""
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextmanager
def _explaining_failure() -> Iterator[None]:
    """Turn an error into `NeedsPython`. The step has run before, so it fails only because it is being captured."""
    try:
        yield
    except (Exception, NeedsPython) as error:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if not is_library(each.filename)]
        place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
        if isinstance(error, NeedsPython):
            reason = str(error)
        elif "synchronizing" in str(error):
            reason = "the step waits for the GPU, as `.item()`, a branch on a tensor or a copy from the CPU does"
        else:
            reason = f"the step could not be captured: {first_line(error)}"
        raise NeedsPython(reason + place) from None
