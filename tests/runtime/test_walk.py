"""The walk over the user's objects, and the RNG state and backups that are built on it."""

import collections
import copy
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from pl_train.runtime import rng
from pl_train.runtime.side_effects import Backup
from pl_train.runtime.walk import walk

# Each holds `inner` one level further down.
HOLDERS = [
    lambda inner: [0, inner],
    lambda inner: (inner,),
    lambda inner: {"other": 1, "key": inner},
    lambda inner: collections.deque([inner]),
    lambda inner: SimpleNamespace(inner=inner),
]
GENERATORS = {
    random.Random: lambda each: each.random(),
    np.random.default_rng: lambda each: each.random(),
    np.random.RandomState: lambda each: each.rand(),
    torch.Generator: lambda each: torch.rand((), generator=each).item(),
}


def module(**attributes):
    made = nn.Module()
    for name, each in attributes.items():
        setattr(made, name, each)
    return made


def test_a_node_has_the_users_name_and_the_stored_path():
    root = module(first=nn.ReLU(), body=nn.Sequential(module(options={"a": 0, "noise": [SimpleNamespace(rng=7)]})))
    (node,) = (each for each in walk({"self": root}) if each.attribute == "rng")
    assert node.name == "self.body.0.options['noise'][0].rng"
    assert node.path == "self._modules.1._modules.0.options.1.0.rng"


def test_a_cycle_ends_and_a_list_of_samples_is_not_entered():
    root = SimpleNamespace(samples=list(range(1000)))
    root.itself = root
    assert [node.name for node in walk({"data": root})] == ["data", "data.samples", "data.itself"]


@pytest.mark.parametrize("seed", range(20))
def test_a_generator_is_restored_in_a_new_copy_of_whatever_holds_it(seed):
    choose = random.Random(seed)
    make, draw = choose.choice(list(GENERATORS.items()))
    held = owner = SimpleNamespace(generator=make())
    for holder in choose.choices(HOLDERS, k=choose.randrange(5)):
        held = holder(held)
    root = module(held=held)
    for _ in range(choose.randrange(12)):  # submodules add no depth
        root = nn.Sequential(root)
    new_root, new_owner = copy.deepcopy((root, owner))

    draw(owner.generator)
    rng.Generators(new_root).set(rng.Generators(root).get())
    assert draw(new_owner.generator) == draw(owner.generator)


class Options(dict):
    def __init__(self, values):
        super().__init__(values)
        self.__dict__ = self


class SlottedOptions(dict):
    __slots__ = ()
    __getattr__ = dict.__getitem__


@pytest.mark.parametrize("kind", [Options, SlottedOptions])
def test_a_dict_that_is_read_by_attribute_holds_settings_and_no_epoch_counter(kind):
    root = module(options=kind({"epoch": 2, 0: "cat"}))
    assert rng.Generators(root).get().keys() == rng.GLOBAL_GENERATORS.keys()


@pytest.mark.parametrize("container", [collections.deque, list, set])
def test_a_long_containers_own_generator_is_found(container):
    replay_buffer = type("Buffer", (container,), {})(range(1000))
    replay_buffer.rng = random.Random(0)
    assert "0.buffer.rng" in rng.Generators(module(buffer=replay_buffer)).get()


def test_a_backup_leaves_an_expanded_tensor_alone():
    owner = SimpleNamespace(unset=torch.tensor(torch.nan).expand(3))
    Backup({"self": owner}).restore()
    assert owner.unset.isnan().all()


def test_a_generator_is_found_by_any_route_that_a_checkpoint_names():
    shared = SimpleNamespace(rng=random.Random(0))
    generators = rng.Generators(SimpleNamespace(stages=[None, shared], shortcut=shared))
    assert "0.shortcut.rng" in generators.get()
    generators.set({"0.stages.1.rng": random.Random(5).getstate(), "0.gone.rng": (), "3.rng": ()})
    assert shared.rng.random() == random.Random(5).random()


def draws():
    return random.random(), np.random.rand(), torch.rand(()).item()


def test_a_seeded_block_repeats_and_leaves_the_outer_state_alone():
    with rng.preserved():
        expected = draws()
    with rng.seeded(3):
        first = draws()
    with rng.seeded(3):
        assert draws() == first
    assert draws() == expected != first


def test_a_backup_restores_bindings_and_contents_in_place():
    outputs, total = collections.defaultdict(list, a=[1]), torch.zeros(2)
    owner = SimpleNamespace(count=0, outputs=outputs, total=total, recent=collections.deque([1], maxlen=1))
    backup = Backup({"self": owner})
    owner.count += 1
    outputs["a"].append(2), outputs["b"].append(3), owner.recent.append(4), total.add_(1)
    owner.total = None
    backup.restore()
    assert (owner.count, owner.outputs, list(owner.recent), total.tolist()) == (0, {"a": [1]}, [1], [0, 0])
    assert owner.outputs is outputs and owner.total is total


def test_a_backup_copies_the_smallest_arrays_and_lists_the_others(monkeypatch):
    monkeypatch.setattr("pl_train.runtime.side_effects.MAX_BYTES", 100)
    owner = torch.nn.Linear(8, 8)
    owner.register_buffer("large", torch.zeros(24))
    owner.small, owner.row = np.zeros(1), torch.zeros(2).as_strided((1, 2), (0, 1))
    backup, with_weights = Backup({"self": owner}), Backup({"self": owner}, with_parameters=True)
    owner.large += 1
    owner.small += 1
    owner.row[0] += 1
    backup.restore()
    assert (owner.large.sum(), owner.small.sum(), owner.row.sum()) == (24, 0, 0)
    assert [node.name for node in backup.unsaved] == ["self.large"]
    with_weights.restore()
    assert owner.large.sum() == 0
