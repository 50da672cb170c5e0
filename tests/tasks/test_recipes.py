"""Every shipped recipe, for a few steps, through the real entry point."""

import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import chats
import pytest
from helpers import ON_FAKE_DEVICE, slow

RECIPES = sorted(path.stem for path in (Path(__file__).parents[2] / "configs").glob("*.yaml"))
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BRIEFLY = [
    "--trainer={accelerator: cpu, max_steps: 4, val_check_interval: 2, check_val_every_n_epoch: null}",
    *("--trainer.limit_val_batches=2", "--trainer.limit_test_batches=2", "--trainer.log_every_n_steps=1"),
]


@pytest.fixture
def fit(cli, text, tiny_gpt2, tiny_chat, tiny_dinov2):
    """Only the length, the data and the download differ from what a user would run."""
    flags = {
        "gpt_small": ["--data.path", text, "--model.sample_length=5"],
        "gpt_medium": ["--data.path", text, "--model.sample_length=5", "--data.batch_size=1"],
        "finetune_8bit": ["--data.path", text, "--model.name", tiny_gpt2],
        "size_budget": ["--data.path", text, "--model.name", tiny_gpt2],
        "chat_qlora": ["--data.path", chats.write_sums(cli.cwd / "sums.jsonl", 20), "--model.name", tiny_chat],
        "frozen_backbone": ["--model.backbone", tiny_dinov2],
    }
    return lambda name, *more: cli(
        "fit", "--config", name, f"--run.dir=runs/{name}", *BRIEFLY, *flags.get(name, []), *more
    ).ok()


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


@pytest.mark.slow
@pytest.mark.parametrize("name", ["digits", "frozen_backbone", "gan", "quickstart", "size_budget"])
def test_a_recipe_trains_deterministically_on_a_second_device(cli, fit, name, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "0")  # transformers' kernels refuse a device that they do not know
    cli.add("fake_device")
    assert "1 x fake" in fit(name, f"--trainer={json.dumps(ON_FAKE_DEVICE | {'deterministic': True})}").out


@pytest.mark.slow
def test_the_gan_takes_one_device_of_several_or_all_with_the_flags_that_it_names(cli, fit):
    recipe = (Path(__file__).parents[2] / "configs/gan.yaml").read_text()
    assert "2 x cpu" in fit("gan", *re.search("--trainer.devices.*", recipe)[0].split()).out
    assert "devices: 1" in cli("fit", "--config", "gan", "--print_config").ok().out


@pytest.mark.slow
def test_chat_qlora_teaches_the_real_model_its_answers(cli):
    # Into a folder, as a fork would look in the cache that was named when this process imported the hub's client.
    options = {"allow_patterns": ["*.json", "*.txt", "model.safetensors"], "local_dir": str(cli.cwd / "base")}
    code = f"import huggingface_hub as hub; hub.snapshot_download({CHAT_MODEL!r}, **{options})"
    if subprocess.run([sys.executable, "-c", code], env=os.environ | {"HF_HUB_OFFLINE": "0"}, check=False).returncode:
        pytest.skip(f"needs to download {CHAT_MODEL}")
    path = chats.write_sums(cli.cwd / "sums.jsonl", 40)
    cli("fit", "--config=chat_qlora", "--model.name=base", "--data.path", path, "--run.dir=run").ok()
    cli("predict", "--config=run", '--data.prompts=["What is 3 plus 4?"]').ok()
    assert [line["text"] for line in lines(cli.cwd / "run/eval/predictions.jsonl")] == ["Sum: 7. Over and out."]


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
