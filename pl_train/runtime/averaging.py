"""The mean of several checkpoints' weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pl_train.errors import ConfigError, abbreviate


def average(states: list[tuple[str, Mapping[str, Any]]]) -> dict[str, Any]:
    """Average the state dicts, each given with its file's name. What is not a float, as a counter, is the last's."""
    (first_name, first), mean, from_last = states[0], {}, []
    for name, state in states[1:]:
        odd = [key for key in {**first, **state} if _form(first.get(key, ...)) != _form(state.get(key, ...))]
        if odd:
            raise ConfigError(
                f"{first_name} and {name} cannot be averaged: they differ in the form of {abbreviate(odd)}."
            )
    for key in first:
        values = [state[key] for _, state in states]
        mean[key] = last = values[-1]
        if not isinstance(last, Tensor) or all(
            each.dtype == last.dtype and torch.equal(each, last) for each in values[:-1]
        ):
            continue
        if last.is_floating_point() or last.is_complex():
            wide = torch.complex128 if last.is_complex() else torch.float64
            mean[key] = (sum(each.to("cpu", wide) for each in values) / len(values)).to(last.dtype)  # type: ignore[union-attr]
        elif not key.endswith("num_batches_tracked"):
            from_last.append(key)
    if from_last:
        print(f"Not averaged, as they are not floats, and so those of {states[-1][0]}: {abbreviate(from_last)}.")
    return mean


def _form(value: Any) -> Any:
    return (value.shape, value.is_floating_point()) if isinstance(value, Tensor) else value is ...
