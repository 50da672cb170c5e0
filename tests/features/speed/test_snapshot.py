"""Whatever changes in whatever a module holds, a snapshot sees it; and it sees no change where there is none."""

import collections
import copy
import functools
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

from pl_train.features.speed.inspection import NeedsPython, snapshot
from pl_train.features.speed.inspection.snapshot import Snapshot


class Root(nn.Module):
    def __init__(self, **attributes):
        super().__init__()
        for name, each in attributes.items():
            setattr(self, name, each)


class Slotted:
    __slots__ = ("inner",)

    def __init__(self, inner):
        self.inner = inner

    def read(self):
        return self.inner


def as_attribute_of(container, length):
    def hold(inner):
        holder = type("Holder", (container,), {})(enumerate(range(length)))
        holder.inner = inner
        return holder

    return hold


def as_submodule(inner):
    return nn.Sequential(Root(inner=inner))


# Each holds `inner` in its own way.
HOLDERS = [
    lambda inner: [0, inner],
    lambda inner: (inner,),
    lambda inner: {"key": inner},
    lambda inner: collections.OrderedDict({object(): inner}),
    lambda inner: collections.deque([inner]),
    lambda inner: collections.UserDict(key=inner),
    lambda inner: types.SimpleNamespace(inner=inner),
    lambda inner: lambda: inner,
    lambda inner: lambda *, default=inner: default,
    lambda inner: functools.partial(print, inner),
    lambda inner: Slotted(inner).read,
    Slotted,
    as_submodule,
    as_attribute_of(dict, 1),
    as_attribute_of(list, snapshot.MAX_ITEMS + 1),
]
# Something to hold, and a way to change it.
CHANGES = [
    (lambda: [1, 2], lambda each: each.append(3)),
    (lambda: [1, 2], lambda each: each.reverse()),
    (lambda: [1], lambda each: each.__setitem__(0, 1.0)),
    (lambda: [[1], []], lambda each: each[1].append(each[0].pop())),
    (lambda: {}, lambda each: each.update(new=None)),
    (lambda: {"old": 1}, lambda each: each.update(new=each.pop("old"))),
    (lambda: {1}, lambda each: each.add(2)),
    (lambda: [first := [1], [2], first], lambda each: each.__setitem__(2, each[1])),
    (lambda: types.SimpleNamespace(), lambda each: setattr(each, "new", 0)),
    (lambda: Slotted(1), lambda each: setattr(each, "inner", 2)),
    (lambda: np.zeros(3), lambda each: each.fill(1)),
    (lambda: torch.zeros(3, dtype=torch.bfloat16), lambda each: each.add_(1)),
    (lambda: [torch.zeros(1)], lambda each: each.__setitem__(0, each[0].clone())),
    (lambda: nn.Linear(1, 1), lambda each: each.eval()),
    (lambda: nn.Linear(1, 1), lambda each: each.requires_grad_(False)),
    (lambda: nn.Linear(1, 1), lambda each: each.double()),
    (lambda: nn.Linear(1, 1), lambda each: each.register_forward_hook(print)),
    (lambda: nn.Linear(1, 1), lambda each: each.bias.register_hook(print)),
    (lambda: list(range(20_000)), lambda each: each.append(0)),
]
GPU = torch.device("cuda")  # so that these tensors count as the host's


@pytest.mark.parametrize("seed", range(5))
def test_a_change_is_seen_once_at_any_depth(seed):
    rng = random.Random(seed)
    for make, change in CHANGES:
        held = changed = make()
        for holder in rng.choices(HOLDERS, k=rng.randrange(5)):
            held = holder(held)
        seen = Snapshot({"self": Root(held=held)}, GPU)
        assert seen.change() is None
        change(changed)
        assert seen.change() is not None, held
        assert seen.change() is None


def test_a_change_is_named_as_the_user_would():
    module = Root(body=as_submodule({"rates": [0.1]}))
    seen = Snapshot({"self": module}, GPU)
    module.body[0].inner["rates"][0] = 0.2
    assert seen.change() == "self.body.0.inner['rates'][0]"


def test_an_equal_value_or_new_contents_on_the_device_are_no_change():
    module = Root(weight=nn.Parameter(torch.ones(1)), options={"rates": [0.1, "fast"], "outputs": []})
    seen = Snapshot({"self": module}, torch.device("cpu"))
    module.options = copy.deepcopy(module.options)
    nn.init.zeros_(module.weight)
    assert seen.change() is None
    module.options["outputs"].append(1)
    assert seen.change() == "self.options['outputs']"


def test_a_module_that_holds_too_much_is_refused(monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_OBJECTS", 1000)
    with pytest.raises(NeedsPython, match=r"too many objects to watch, such as `self\.inner"):
        Snapshot({"self": Root(inner=[[n] for n in range(1000)])}, GPU)
