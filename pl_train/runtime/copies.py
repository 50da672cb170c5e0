"""Finds the copies of a module's weights that the user's objects keep beside it."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pl_train.compat.attributes import FRAMEWORK_ATTRIBUTES
from pl_train.runtime.tensors import fingerprint, tensors_of
from pl_train.runtime.walk import is_part, walk

MAX_ITEMS = 5000  # of a container, which may be a state dict


def copies_of(module: nn.Module, names: Collection[str], roots: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Each place in `roots` that holds a copy of one of the module's tensors `names`, with that tensor's name.

    Only matrices count, as biases and norms start out alike in any two models.
    """
    live = {name: each for name, each in tensors_of(module).items() if _is_matrix(each)}
    own = {each.data_ptr() for each in live.values()}
    nodes = walk(roots, lambda node: node.attribute not in FRAMEWORK_ATTRIBUTES and is_part(node), MAX_ITEMS)
    # What is computed from a weight, as by `weight_norm`, is no leaf, and each forward pass computes it again.
    others = [node for node in nodes if _is_matrix(node.value) and node.value.is_leaf]
    others = [node for node in others if node.value.data_ptr() not in own]
    shapes = {node.value.shape for node in others}
    originals = {_mark(each): name for name, each in live.items() if name in names and each.shape in shapes}
    shapes = {shape for shape, _ in originals}
    marks = ((node.name, _mark(node.value)) for node in others if node.value.shape in shapes)
    return [(place, originals[mark]) for place, mark in marks if mark in originals and mark[1]]


def _mark(tensor: Tensor) -> tuple[torch.Size, int]:
    return tensor.shape, fingerprint(tensor)


def _is_matrix(value: Any) -> bool:
    is_dense = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_meta
    return is_dense and value.is_floating_point() and value.ndim > 1 and not value.is_nested
