"""Properties of the three loaders, with the ranks played one after another."""

import random
from collections import Counter

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, WeightedRandomSampler

from pl_train.data import Datasets, _plan, budget_loader, interleaved_loader, mixed_loader
from pl_train.errors import ConfigError


@pytest.fixture
def epoch_of(monkeypatch):
    """The batches of each rank in one epoch, from loaders made anew, as after a resume."""

    def run(make, epoch=0, ranks=1):
        shares = []
        for rank in range(ranks):
            monkeypatch.setattr(_plan, "ranks", lambda rank=rank: (rank, ranks))
            torch.manual_seed(random.getrandbits(32))  # Ranks may have seeds of their own.
            loader = make()
            loader.sampler.set_epoch(epoch)
            shares.append(list(loader))
            assert len(shares[-1]) == len(loader) == len(shares[0])
        return shares

    return run


def spread(counts, items):
    return max(counts[item] for item in items) - min(counts[item] for item in items)


@pytest.mark.parametrize("seed", range(25))
def test_a_mix_keeps_its_ratios_and_uses_each_dataset_evenly(epoch_of, seed):
    draw = random.Random(seed)
    datasets = {name: [f"{name}{at}" for at in range(draw.randint(8, 60))] for name in "abc"}
    ratios = {name: draw.uniform(1, 4) for name in datasets}
    size, ranks, seen = draw.randint(1, 7), draw.randint(1, 3), Counter()
    for epoch in range(3):
        shares = epoch_of(lambda: mixed_loader(datasets, size, ratios), epoch, ranks)
        assert {len(batch) for share in shares for batch in share} == {size}
        items = [item for share in shares for batch in share for item in batch]
        seen.update(items)
        for name, dataset in datasets.items():
            exact = len(items) * ratios[name] / sum(ratios.values())
            assert abs(sum(item[0] == name for item in items) - exact) < 1
            assert spread(seen, dataset) <= 1


@pytest.mark.parametrize("seed", range(25))
def test_ranks_take_the_same_kind_and_different_batches(epoch_of, seed):
    draw = random.Random(seed)
    images, video = list(range(2 * draw.randint(3, 20))), [f"clip{at}" for at in range(draw.randint(3, 40))]
    ranks, seen = draw.randint(1, 3), Counter()

    def make():
        clips = RandomSampler(video, generator=torch.Generator().manual_seed(torch.initial_seed()))
        loaders = {
            "images": DataLoader(images, batch_size=2, shuffle=True, collate_fn=list),
            "video": DataLoader(video, sampler=clips),
        }
        return interleaved_loader(loaders, {"images": 3, "video": 1}, steps_per_epoch=12)

    for epoch in range(3):
        shares = epoch_of(make, epoch, ranks)
        (kinds,) = {tuple(kind for kind, _ in share) for share in shares}
        assert Counter(kinds) == {"images": 9, "video": 3}
        seen.update(item for share in shares for _, batch in share for item in batch)
        assert spread(seen, images) <= 1
        assert spread(seen, video) <= 1


def test_sources_that_shard_themselves_are_not_sharded_again(epoch_of):
    def make():
        rank, ranks = _plan.ranks()
        own = DataLoader(range(8), sampler=DistributedSampler(range(8), ranks, rank), collate_fn=list)
        budgeted = budget_loader(range(8, 24), [1] * 16, budget=4, collate_fn=list)
        return interleaved_loader({"own": own, "budgeted": budgeted})

    assert sorted(item for share in epoch_of(make, ranks=2) for _, batch in share for item in batch) == list(range(24))


def test_a_source_keeps_its_sampler_and_leaves_the_rng_state_alone():
    weighted = DataLoader(range(3), sampler=WeightedRandomSampler([0, 1, 0], 5), collate_fn=list)
    loader = interleaved_loader({"only": weighted})
    assert list(loader) == [("only", [1])] * 5
    state = torch.get_rng_state()
    list(loader.sampler)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("seed", range(40))
def test_batches_stay_in_budget_and_hold_each_item_once(epoch_of, seed):
    draw = random.Random(seed)
    sizes = [draw.randint(0, 20) for _ in range(draw.randint(10, 90))]
    budget, padded, ranks = draw.randint(40, 90), draw.random() < 0.5, draw.randint(1, 4)

    def make(**options):
        return budget_loader(range(len(sizes)), sizes, budget, padded, collate_fn=list, **options)

    def cost(batch):
        return len(batch) * max(sizes[item] for item in batch) if padded else sum(sizes[item] for item in batch)

    for epoch in range(2):
        batches = [batch for share in epoch_of(make, epoch, ranks) for batch in share]
        assert sorted(item for batch in batches for item in batch) == list(range(len(sizes)))
        assert max(map(cost, batches)) <= budget
    in_order = list(make(train=False))
    assert [item for batch in in_order for item in batch] == list(range(len(sizes)))
    assert all(cost(batch) <= budget < cost([*batch, batch[-1] + 1]) for batch in in_order[:-1])


def test_too_few_items_for_the_ranks_come_twice(epoch_of):
    shares = epoch_of(lambda: budget_loader(range(2), [5, 5], 5, collate_fn=list), ranks=3)
    assert {item for (batch,) in shares for item in batch} == {0, 1}


@pytest.mark.parametrize(
    "make",
    [
        lambda: mixed_loader({"a": range(30), "b": range(30, 40)}, 4, collate_fn=frozenset),
        lambda: budget_loader(range(40), [1, 2] * 20, 6, collate_fn=frozenset),
        lambda: interleaved_loader({"a": DataLoader(range(40), batch_size=4, shuffle=True, collate_fn=frozenset)}),
    ],
    ids=["mixed", "budget", "interleaved"],
)
def test_the_seed_and_the_epoch_alone_decide_the_batches(epoch_of, monkeypatch, make):
    monkeypatch.setenv("PL_GLOBAL_SEED", "1")
    (batches,) = epoch_of(make, epoch=3)
    assert epoch_of(make, epoch=3) == [batches]
    assert set(epoch_of(make, epoch=4)[0]) != set(batches)
    monkeypatch.setenv("PL_GLOBAL_SEED", "2")
    assert set(epoch_of(make, epoch=3)[0]) != set(batches)


def test_an_item_over_the_budget_is_reported():
    arguments = range(4), [2, 9, 2, 2], 5
    with pytest.raises(ConfigError, match=r"1 of 4 items are over the budget of 5.*item 1, of size 9"):
        budget_loader(*arguments)
    with pytest.warns(match="item 1, of size 9. They are left out"):
        assert sorted(torch.cat(list(budget_loader(*arguments, drop_oversized=True)))) == [0, 2, 3]
    with pytest.warns(match="evaluated alone"):
        assert list(budget_loader(*arguments, train=False, collate_fn=list)) == [[0], [1], [2, 3]]


class Stream(IterableDataset):
    def __iter__(self):
        yield 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mixed_loader({"books": [1]}, 1, {"boks": 1}), "Did you mean 'books'"),
        (lambda: mixed_loader({"a": [1], "b": [2]}, 1, {"a": 1}), r"leaves out \['b'\]"),
        (lambda: mixed_loader({"a": [1]}, 1, {"a": -1}), "0 or more"),
        (lambda: mixed_loader({"a": []}, 1), "'a' is empty"),
        (lambda: list(mixed_loader({"a": [1], "b": [2]}, 1, {"a": 99, "b": 1})), "'b' would never be drawn"),
        (lambda: interleaved_loader({"a": DataLoader(Stream())}), "read by index"),
        (lambda: interleaved_loader({"a": [1]}), "plain DataLoader"),
        (lambda: budget_loader([1, 2], [1], 5), "each of the dataset's 2 items"),
        (lambda: Datasets([1], batch_size=1, budget=1), "not both"),
        (lambda: Datasets([1], batch_size=1, ratios={"a": 1}), "only when train holds several"),
        (lambda: Datasets([("text", 0)], budget=9).train_dataloader(), "length is not its size"),
    ],
)
def test_mistakes_are_refused(make, message):
    with pytest.raises(ConfigError, match=message):
        make()
