import json

import pytest
from helpers import column, slow, write_config


def expected(size):
    mean = (size - 1) / 2
    exact = {"mean": mean, "each_step_epoch": mean, "metric": mean, "synced": sum(n * n for n in range(size)) / size}
    return exact | {"count": size, "collected": size, "highest": size - 1} | ({"rare": 1} if size == 101 else {})


def evaluate(cli, command, devices, **data):
    cli.add("counting")
    data = {"class_path": "counting.Data", "init_args": {"val_size": 101, **data}}
    config = write_config(
        cli.cwd, model={"class_path": "counting.Net"}, data=data, trainer={"devices": devices, "max_epochs": 2}
    )
    cli(command, "--config", config, "--run.dir", "run").ok()
    return json.loads((cli.cwd / f"run/eval/{command}.json").read_text()) if command != "fit" else None


@pytest.mark.parametrize(
    ("command", "devices", "size"),
    [("validate", 1, 101), slow("validate", 2, 101), ("test", 3, 101), ("validate", 3, 2), slow("validate", 3, 13)],
)
def test_each_sample_counts_once(cli, command, devices, size):
    assert evaluate(cli, command, devices, val_size=size) == pytest.approx(expected(size), rel=1e-6)


@pytest.mark.parametrize(
    "kind",
    [slow("generator"), "sampler", "stream", slow("subset")],
    ids=["shuffled", "own sampler", "uneven stream", "batch sampler"],
)
def test_other_loaders(cli, kind):
    assert evaluate(cli, "validate", 3, kind=kind) == pytest.approx(expected(101), rel=1e-6)


def test_several_loaders(cli):
    metrics = evaluate(cli, "validate", 3, kind="several")
    assert (metrics["mean/dataloader_idx_0"], metrics["mean/dataloader_idx_1"]) == pytest.approx((50, 0.5))
    assert (metrics["count/dataloader_idx_0"], metrics["count/dataloader_idx_1"]) == (101, 2)


@pytest.mark.parametrize("size", [101, slow(2)])
def test_validation_inside_fit(cli, size):
    evaluate(cli, "fit", 3, val_size=size)
    for name, value in expected(size).items():
        assert column(cli.cwd / "run", name) == pytest.approx([value] * 2, rel=1e-6)


def test_lightnings_padding_can_be_had_back(cli):
    evaluate(cli, "validate", 2)
    cli("validate", "--config", "run", "--evaluation.exact", "false").ok()
    assert json.loads((cli.cwd / "run/eval/validate.json").read_text())["collected"] == 102
