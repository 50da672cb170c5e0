"""The data modules from YAML, with a user's own classes, on real ranks."""

import json

import pytest
import torch
import yaml

USER_CODE = """
import json, os, signal
import lightning.pytorch as pl, torch

class Numbers(torch.utils.data.Dataset):
    def __init__(self, start: int, count: int):
        self.start, self.count = start, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"id": self.start + index, "noise": torch.rand(())}

def size(item):
    return 1 + item["id"] % 4

class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        if os.environ.get("KILL_AT") == str(self.global_step) and self.global_rank == 0:
            os.killpg(0, signal.SIGKILL)
        kind, batch = (None, batch) if isinstance(batch, dict) else batch
        with open(f"{self.trainer.default_root_dir}-{self.global_rank}.jsonl", "a") as file:
            print(json.dumps([self.current_epoch, kind, batch["id"].tolist()]), file=file)
        return (self.layer(batch["noise"][:, None]) - batch["id"][:, None] / 100).square().mean()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("mean_id", batch["id"].float().mean(), batch_size=len(batch["id"]), add_dataloader_idx=False)

    def predict_step(self, batch):
        return batch["id"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
"""


def numbers(start, count):
    return {"class_path": "mine.Numbers", "init_args": {"start": start, "count": count}}


def datasets(**settings):
    return {"class_path": "pl_train.data.Datasets", "init_args": settings}


MIX = datasets(train={"a": numbers(0, 12), "b": numbers(100, 4)}, ratios={"a": 1, "b": 1}, batch_size=2, workers=1)
BUDGET = datasets(train=numbers(200, 21), val=numbers(0, 11), predict=numbers(0, 11), budget=9, size="mine.size")
BOTH = {"class_path": "pl_train.data.Interleaved", "init_args": {"sources": {"mix": MIX, "budget": BUDGET}}}


def fit(cli, data, name, **options):
    (cli.cwd / "mine.py").write_text(USER_CODE)
    trainer = {"accelerator": "cpu", "devices": 2, "max_epochs": 3, "default_root_dir": name}
    config = {"seed_everything": 3, "model": {"class_path": "mine.Net"}, "data": data, "trainer": trainer}
    (cli.cwd / "config.yaml").write_text(yaml.safe_dump(config))
    return cli("fit", "--config", "config.yaml", "--run.dir", name, "--checkpoint.every_steps=1", **options)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(("data", "kill_at"), [(MIX, 6), (BUDGET, 5), (BOTH, 11)], ids=["mix", "budget", "interleaved"])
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
