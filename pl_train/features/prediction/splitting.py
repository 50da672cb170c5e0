"""Splits what `predict_step` returns for a batch into one value for each sample."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor

from pl_train.errors import ConfigError

FORMS = "Return a tensor with the batch first (torch.stack makes one), or a dict of such tensors or of lists of text."


class AmbiguousError(ConfigError):
    """A list or tuple may hold one item for each sample, or several outputs of the whole batch."""


class ContradictionError(ConfigError):
    """An output shows that the earlier ones may have been split wrongly."""


class Splitter:
    """Splits the outputs of one loader.

    `(ids, scores)` and `[first, second]` look alike in a batch of two. Only their lengths at another batch size tell
    which is which, so these are remembered for each place in the output.
    """

    def __init__(self) -> None:
        self._lengths: dict[tuple[Any, ...], dict[int, int]] = {}  # by batch size
        self._depths: dict[tuple[Any, ...], int] = {}  # the number of dimensions of one sample's value

    def split(self, output: Any, count: int, at: tuple[Any, ...] = ()) -> list[Any]:
        if isinstance(output, Mapping):
            # A single value, such as the model's name, is repeated in every line.
            columns = {
                str(name): self.split(value, count, at=(*at, name)) if _is_sequence(value) else [value] * count
                for name, value in output.items()
                if value is not None
            }
            return [{name: column[n] for name, column in columns.items()} for n in range(count)]
        if isinstance(output, Tensor | np.ndarray) and output.ndim and len(output) == count:
            self._depths |= {at: output.ndim - 1} if count > 1 else {}
            return output.tolist()
        if isinstance(output, list | tuple):
            if self._holds_samples(output, count, at):
                self._depths |= {at: _depth(output[0])} if count > 1 else {}
                return list(output)
            if output and all(map(_is_sequence, output)) and at not in self._depths:
                rows = zip(*(self.split(each, count, at=(*at, n)) for n, each in enumerate(output)), strict=True)
                return [list(row) for row in rows]
        # A single sample's output may have been squeezed.
        if output is None or (count == 1 and self._depths.get(at, _depth(output)) >= _depth(output)):
            return [output] * count
        length = f"{len(output)} items" if _is_sequence(output) else f"one {type(output).__name__}"
        kind = ContradictionError if at in self._depths and _is_sequence(output) else ConfigError
        raise kind(f"predict_step returned {length}{_place(at)} for a batch of {count}. {FORMS}")

    def split_or_probe(self, output: Any, count: int, predict_larger: Callable[[], tuple[Any, int]]) -> list[Any]:
        """Split. If that takes it, first see the output for another batch size, with which the model may fail."""
        with suppress(AmbiguousError):
            return self.split(output, count)
        with suppress(Exception):
            self.split(*predict_larger())
        return self.split(output, count)

    def _holds_samples(self, output: Any, count: int, at: tuple[Any, ...]) -> bool:
        lengths = self._lengths.setdefault(at, {})
        lengths[count] = len(output)
        if len(output) != count or any(size != length for size, length in lengths.items()):
            return False
        fits = [_is_batched(each, count) for each in output]
        is_of_numbers = isinstance(output, tuple) and not isinstance(output[0], str)  # such as (loss, accuracy)
        may_be_outputs = all(fits) if all(map(_is_sequence, output)) else any(fits) or is_of_numbers
        if len(lengths) > 1 or not may_be_outputs:
            return True
        if count == 1 and not isinstance(output[0], Mapping):
            return True  # both readings give the same line
        kinds = {(type(each), getattr(each, "dtype", None), _depth(each)) for each in output}
        if all(fits) and len(kinds) > 1:
            return False  # samples would be of one kind
        raise AmbiguousError(
            f"predict_step returned a {type(output).__name__} of {count}{_place(at)} for a batch of {count} samples, "
            f"which may be one item for each sample or {count} outputs of the whole batch. {FORMS}"
        )


def _place(at: tuple[Any, ...]) -> str:
    return f" at {''.join(f'[{each!r}]' for each in at)}" if at else ""


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | Mapping) or (isinstance(value, Tensor | np.ndarray) and value.ndim > 0)


def _depth(value: Any) -> int:
    if isinstance(value, list | tuple):
        return 1 + (_depth(value[0]) if value else 0)
    return getattr(value, "ndim", 0)


def _is_batched(value: Any, count: int) -> bool:
    """Whether `value` could be an output of the whole batch."""
    if isinstance(value, Mapping):
        parts = list(filter(_is_sequence, value.values()))
    elif _is_sequence(value) and len(value) == count:
        return True
    else:
        parts = list(value) if isinstance(value, list | tuple) else []
    return bool(parts) and all(_is_batched(each, count) for each in parts)


def samples_in(output: Any) -> int:
    """The size of a batch that does not come from a DataLoader, by its output."""
    if isinstance(output, Mapping):
        return next((samples_in(value) for value in output.values() if _is_sequence(value)), 1)
    if isinstance(output, tuple) and output and all(map(_is_sequence, output)):
        return samples_in(output[0])
    return len(output) if _is_sequence(output) else 1
