"""Tells whether a module's weights have changed, without keeping a copy of them."""

import torch
from torch import Tensor, nn

from pl_train.compat.quantized import Dequantized
from pl_train.runtime.checkpoint_io import checksum

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """The dense parameters and buffers that have values, under each of their names."""
    named = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    return {
        name: each
        for name, each in named
        if not nn.parameter.is_lazy(each) and each.layout == torch.strided and not each.is_meta
    }


def _local(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor  # of a DTensor


def _sum_of_bits(tensor: Tensor) -> Tensor:
    bits = _local(tensor).reshape(-1).view(_INTEGERS.get(tensor.element_size(), torch.int64))
    return bits.sum(dtype=bits.dtype)


def fingerprint(tensor: Tensor) -> int:
    return int(_sum_of_bits(tensor))


def fingerprints(module: nn.Module) -> dict[str, int]:
    """The sum of each tensor's bits, which is quick on any device. It shows a change by arithmetic."""
    sums = {name: _sum_of_bits(tensor) for name, tensor in tensors_of(module).items()}
    return {name: int(each) for name, each in sums.items()}


def source_checksum(tensor: Tensor) -> int:
    """For a quantized weight, that of the tensor that it was made from."""
    return tensor.source_checksum if isinstance(tensor, Dequantized) else checksum(tensor)


def checksums(module: nn.Module) -> dict[str, int]:
    """Slower than `fingerprints`, but it also shows an edit by hand, such as a permutation."""
    return {name: checksum(_local(each)) for name, each in tensors_of(module).items()}
