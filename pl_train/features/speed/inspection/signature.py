"""Batches with one signature take the same path through a step's Python."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pl_train.features.speed.inspection import NeedsPython
from pl_train.features.speed.inspection.snapshot import PLAIN


def signature_of(value: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
    """Describe all of `value` but the contents of its tensors, which are appended to `tensors`."""
    if type(value) is Tensor and value.layout is torch.strided and not value.is_nested:
        first = next((at for at, each in enumerate(tensors) if each is value), None)  # the labels may be the inputs
        tensors.append(value)
        return value.shape, value.stride(), value.dtype, value.device, value.requires_grad, first
    if isinstance(value, PLAIN):
        return type(value), value
    if isinstance(value, Mapping):
        return type(value), *[(key, signature_of(each, tensors)) for key, each in value.items()]
    if isinstance(value, list | tuple):
        return type(value), *[signature_of(each, tensors) for each in value]
    if dataclasses.is_dataclass(value):
        return type(value), *[signature_of(getattr(value, each.name), tensors) for each in dataclasses.fields(value)]
    raise NeedsPython(f"the step takes or returns a {type(value).__name__}, which is not a plain tensor or collection")
