"""The data modules from YAML, with a user's own classes, on real ranks."""

import json

import pytest
import torch
import yaml
from helpers import slow


def numbers(start, count):
    return {"class_path": "mine.Numbers", "init_args": {"start": start, "count": count}}


def datasets(**settings):
    return {"class_path": "pl_train.data.Datasets", "init_args": settings}


MIX = datasets(train={"a": numbers(0, 12), "b": numbers(100, 4)}, ratios={"a": 1, "b": 1}, batch_size=2, workers=1)
BUDGET = datasets(train=numbers(200, 21), val=numbers(0, 11), predict=numbers(0, 11), budget=9, size="mine.size")
BOTH = {"class_path": "pl_train.data.Interleaved", "init_args": {"sources": {"mix": MIX, "budget": BUDGET}}}


def fit(cli, data, name, **options):
    cli.add("mine")
    trainer = {"accelerator": "cpu", "devices": 2, "max_epochs": 3, "default_root_dir": name}
    config = {"seed_everything": 3, "model": {"class_path": "mine.Net"}, "data": data, "trainer": trainer}
    (cli.cwd / "config.yaml").write_text(yaml.safe_dump(config))
    return cli("fit", "--config", "config.yaml", "--run.dir", name, "--checkpoint.every_steps=1", **options)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(
    ("data", "kill_at"), [slow(MIX, 6), slow(BUDGET, 5), (BOTH, 11)], ids=["mix", "budget", "interleaved"]
)
def test_two_ranks_share_the_data_and_resume_exactly(cli, data, kill_at):
    fit(cli, data, "whole").ok()
    first, second = (lines(cli.cwd / f"whole-{rank}.jsonl") for rank in (0, 1))
    assert [step[:2] for step in first] == [step[:2] for step in second]
    epochs = [[item for epoch, _, batch in first + second if epoch == at for item in batch] for at in range(3)]
    assert epochs[0] != epochs[1]
    for items in epochs:
        if data is not MIX:
            assert sorted(item for item in items if item >= 200) == list(range(200, 221))
        if data is not BUDGET:
            assert sorted(item for item in items if 100 <= item < 200) == sorted([100, 101, 102, 103] * 2)
    if data is not BUDGET:
        assert sorted(item for items in epochs for item in items if item < 100) == sorted([*range(12)] * 2)

    assert fit(cli, data, "killed", env={"KILL_AT": kill_at}).status < 0
    fit(cli, data, "killed").ok()
    whole, resumed = (
        torch.load(cli.cwd / name / "checkpoints/last.ckpt")["state_dict"] for name in ("whole", "killed")
    )
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_budgeted_evaluation_on_two_ranks_counts_each_item_once(cli):
    fit(cli, BUDGET, "run").ok()
    assert {round(row["mean_id"], 5) for row in lines(cli.cwd / "run/metrics.jsonl") if "mean_id" in row} == {5}
    cli("predict", "--config", "run").ok()
    assert [line["prediction"] for line in lines(cli.cwd / "run/eval/predictions.jsonl")] == list(range(11))
