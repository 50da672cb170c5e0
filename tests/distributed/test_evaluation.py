import json

import pytest
from helpers import column, write_config

COUNTING = """
import torch, torchmetrics, toy
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

class Net(toy.Net):
    def __init__(self):
        super().__init__()
        self.mean = torchmetrics.MeanMetric()
        self.collected = []

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        index = batch[2].float()
        self.log("mean", index.mean())
        self.log("synced", index.square().mean(), sync_dist=True)
        self.log("each_step", index.mean(), sync_dist=True, on_step=True, on_epoch=True)
        self.log("count", float(len(index)), reduce_fx="sum")
        self.log("highest", index.max(), reduce_fx="max")
        if index.max() == 100:
            self.log("rare", 1.0)
        if dataloader_idx == 0:
            self.mean.update(index)
            self.log("metric", self.mean)
            self.collected += index.tolist()

    def on_validation_epoch_end(self):
        self.log("collected", float(len(self.collected)), reduce_fx="sum", sync_dist=True)
        self.collected.clear()

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end

class Uneven(IterableDataset):
    def __init__(self, rank, ranks):
        self.indices = range(101) if ranks == 1 else [range(70), range(70, 101), []][rank]

    def __iter__(self):
        return (toy.sample(index, False) for index in self.indices)

class Data(toy.Data):
    def val_dataloader(self):
        points, rank, ranks = toy.Points(self.val_size), self.trainer.global_rank, self.trainer.world_size
        return {
            "map": lambda: DataLoader(points, 4),
            "generator": lambda: DataLoader(points, 4, shuffle=True),
            "sampler": lambda: DataLoader(points, 4, sampler=DistributedSampler(points, ranks, rank)),
            "stream": lambda: DataLoader(Uneven(rank, ranks), 4),
            "subset": lambda: DataLoader(points, batch_sampler=[list(range(n, min(101, n + 7))) for n in range(0, 101, 7)]),
            "several": lambda: [DataLoader(points, 4), DataLoader(toy.Points(2), 4)],
        }[self.kind]()

    test_dataloader = val_dataloader
"""


def expected(size):
    mean = (size - 1) / 2
    exact = {"mean": mean, "each_step_epoch": mean, "metric": mean, "synced": sum(n * n for n in range(size)) / size}
    return exact | {"count": size, "collected": size, "highest": size - 1} | ({"rare": 1} if size == 101 else {})


def evaluate(cli, command, devices, **data):
    (cli.cwd / "counting.py").write_text(COUNTING)
    data = {"class_path": "counting.Data", "init_args": {"val_size": 101, **data}}
    config = write_config(
        cli.cwd, model={"class_path": "counting.Net"}, data=data, trainer={"devices": devices, "max_epochs": 2}
    )
    cli(command, "--config", config, "--run.dir", "run").ok()
    return json.loads((cli.cwd / f"run/eval/{command}.json").read_text()) if command != "fit" else None


@pytest.mark.parametrize(
    ("command", "devices", "size"),
    [("validate", 1, 101), ("validate", 2, 101), ("test", 3, 101), ("validate", 3, 2), ("validate", 3, 13)],
)
def test_each_sample_counts_once(cli, command, devices, size):
    assert evaluate(cli, command, devices, val_size=size) == pytest.approx(expected(size), rel=1e-6)


@pytest.mark.parametrize(
    "kind",
    ["generator", "sampler", "stream", "subset"],
    ids=["shuffled", "own sampler", "uneven stream", "batch sampler"],
)
def test_other_loaders(cli, kind):
    assert evaluate(cli, "validate", 3, kind=kind) == pytest.approx(expected(101), rel=1e-6)


def test_several_loaders(cli):
    metrics = evaluate(cli, "validate", 3, kind="several")
    assert (metrics["mean/dataloader_idx_0"], metrics["mean/dataloader_idx_1"]) == pytest.approx((50, 0.5))
    assert (metrics["count/dataloader_idx_0"], metrics["count/dataloader_idx_1"]) == (101, 2)


@pytest.mark.parametrize("size", [101, 2])
def test_validation_inside_fit(cli, size):
    evaluate(cli, "fit", 3, val_size=size)
    for name, value in expected(size).items():
        assert column(cli.cwd / "run", name) == pytest.approx([value] * 2, rel=1e-6)


def test_lightnings_padding_can_be_had_back(cli):
    evaluate(cli, "validate", 2)
    cli("validate", "--config", "run", "--evaluation.exact", "false").ok()
    assert json.loads((cli.cwd / "run/eval/validate.json").read_text())["collected"] == 102
