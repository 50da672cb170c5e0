"""Has glibc return the pages of freed tensors, which it keeps although it seldom fits another aligned block there."""

import ctypes
import time

SECONDS_BETWEEN_TRIMS = 0.5  # as pages that are used again must be faulted in
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
_trimmed_at = 0.0


def trim_now_and_then() -> None:
    global _trimmed_at
    if _trim and time.monotonic() - _trimmed_at > SECONDS_BETWEEN_TRIMS:
        _trim(0)
        _trimmed_at = time.monotonic()
