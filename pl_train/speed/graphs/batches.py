"""A graph reads its batch from fixed memory, so it serves only batches of one form."""

import copy
from typing import Any

import torch
from torch import Tensor

from pl_train.speed.watching import Unsafe
from pl_train.speed.watching.forms import form_of


class FixedBatch:
    def __init__(self, batch: Any, device: torch.device) -> None:
        tensors: list[Tensor] = []
        form_of(batch, tensors)
        for each in tensors:
            if each.device != device or each.requires_grad:
                raise Unsafe("a tensor in the batch takes a gradient, or is not on the GPU")
            if any(size > 1 and not stride for size, stride in zip(each.shape, each.stride(), strict=True)):
                raise Unsafe("a tensor in the batch is an expanded view")
        # With the same strides, since those choose the kernels.
        twins = {id(each): each.new_empty_strided(each.shape, each.stride()).copy_(each) for each in tensors}
        self.batch = copy.deepcopy(batch, twins)
        self._tensors = [twins[id(each)] for each in tensors]

    def load(self, tensors: list[Tensor]) -> None:
        for fixed, each in zip(self._tensors, tensors, strict=True):
            fixed.copy_(each)
