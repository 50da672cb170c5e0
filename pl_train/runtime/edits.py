"""Notices when the user has changed a model object's weights between two commands."""

from weakref import WeakKeyDictionary

from torch import nn

from pl_train.runtime.tensors import checksums

_AS_WE_LEFT_IT: WeakKeyDictionary[nn.Module, dict[str, int]] = WeakKeyDictionary()


def remember(model: nn.Module) -> None:
    _AS_WE_LEFT_IT[model] = checksums(model)


def is_edited(model: nn.Module) -> bool:
    return model in _AS_WE_LEFT_IT and _AS_WE_LEFT_IT[model] != checksums(model)
