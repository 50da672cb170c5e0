"""Every shipped recipe, for a few steps, through the real entry point."""

import json
import math
from pathlib import Path

import pytest
from helpers import slow

RECIPES = sorted(path.stem for path in (Path(__file__).parents[2] / "configs").glob("*.yaml"))
BRIEFLY = [
    "--trainer={accelerator: cpu, max_steps: 4, val_check_interval: 2, check_val_every_n_epoch: null}",
    *("--trainer.limit_val_batches=2", "--trainer.limit_test_batches=2", "--trainer.log_every_n_steps=1"),
]


@pytest.fixture
def fit(cli, text, tiny_gpt2, tiny_dinov2):
    """Only the length, the data and the download differ from what a user would run."""
    flags = {
        "gpt_small": ["--data.path", text, "--model.sample_length=5"],
        "gpt_medium": ["--data.path", text, "--model.sample_length=5", "--data.batch_size=1"],
        "finetune_8bit": ["--data.path", text, "--model.name", tiny_gpt2],
        "size_budget": ["--data.path", text, "--model.name", tiny_gpt2],
        "frozen_backbone": ["--model.backbone", tiny_dinov2],
    }
    return lambda name: cli("fit", "--config", name, f"--run.dir=runs/{name}", *BRIEFLY, *flags.get(name, [])).ok()


def lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


@pytest.mark.parametrize("name", [slow(name) if name == "gpt_medium" else name for name in RECIPES])
def test_a_recipe_trains_and_validates(cli, fit, name):
    if name == "stage2":
        fit("stage1")
    out = fit(name).out
    assert "warning" not in out.lower(), out
    rows = lines(cli.cwd / "runs" / name / "metrics.jsonl")
    for metric in ("train_loss", "val_loss"):
        values = [row[metric] for row in rows if metric in row]
        assert values and all(map(math.isfinite, values)), rows
    best = min(values)
    cli("validate", "--config", f"runs/{name}").ok()
    validated = json.loads((cli.cwd / "runs" / name / "eval/validate.json").read_text())
    assert validated["val_loss"] == pytest.approx(best, abs=1e-5)


def test_two_ranks_write_what_one_does(cli, fit):
    fit("quickstart")
    predict = "predict", "--config", "runs/quickstart", "--model.sample_length=20"
    file = cli.cwd / "runs/quickstart/eval/predictions.jsonl"
    cli(*predict).ok()
    alone = lines(file)
    file.unlink()
    cli(*predict, "--trainer.devices=2").ok()
    assert lines(file) == alone
    assert [len(line["text"]) for line in alone] == [20] * 8


def test_a_recipe_without_its_data_says_so(cli):
    cli("fit", "--config", "gpt_small").refused("--data.path")
    assert not (cli.cwd / "runs").exists()
