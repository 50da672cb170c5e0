"""Runs the pl-train commands of each page's ```sh blocks, in order, in a starter project.

`RUN` stands for the page's latest run, or else one of `quickstart`. A command that needs a GPU, a cluster or a download
belongs in a ```console block.
"""

import re
import shlex
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import yaml
from helpers import checkpoint, matrix

from pl_train.commands import reference
from pl_train.config import keys

ROOT = Path(__file__).parents[1]
SHORT = ["--trainer.max_steps=2", "--trainer.limit_train_batches=2", "--trainer.limit_val_batches=2"]
SHORT += ["--trainer.val_check_interval=1.0", "--trainer.check_val_every_n_epoch=1"]


def commands(page):
    """Each `pl-train` and `cd` command, without redirections."""
    for block in re.findall(r"^ *```(?:sh|bash)\n(.*?)^ *```", page.read_text(), re.MULTILINE | re.DOTALL):
        for line in re.split(r"\n| && ", block.replace("\\\n", " ")):
            line = re.sub(r"^\s*(\S*python3? -m pl_train|\S*/pl-train)(?= )", "pl-train", line)
            if line.split()[:1] in (["pl-train"], ["cd"]):
                yield shlex.split(re.split(r" [>|] ", line)[0], comments=True)


PAGES = [
    page
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    if any(words[0] == "pl-train" for words in commands(page))
]


@pytest.fixture(scope="module")
def project(shared_cli):
    shared_cli("init", "project").ok()
    folder = shared_cli.cwd / "project"
    (folder / "main.py").write_text("from lightning.pytorch.cli import LightningCLI\n\nLightningCLI()\n")
    shared_cli("fit", "--config", "quickstart", *SHORT, cwd=folder).ok()
    return folder


@pytest.mark.parametrize("page", matrix(PAGES, quick=[ROOT / "README.md"]), ids=lambda page: page.stem)
def test_the_commands_of_a_page_work(cli, project, page):
    cwd = Path(shutil.copytree(project, cli.cwd / "project"))
    for program, *words in commands(page):
        if program == "cd":
            cwd = cwd / words[0] if (cwd / words[0]).is_dir() else cwd  # such as the checkout, which is not here
            continue
        for name in filter(re.compile(r"[\w-]+\.txt").fullmatch, words):
            (cwd / name).write_text(topics["class"])
        runs = sorted((cli.cwd / "project").rglob("train.log"), key=lambda log: log.stat().st_mtime_ns)
        words = [re.sub(r"^RUN\b", str(runs[-1].parent), word) for word in words]
        if "--trainer.devices" in words and words[at := words.index("--trainer.devices") + 1] in ("4", "8"):
            words[at] = "2"
        result = cli(*words, *(SHORT if words[0] in ("fit", "sweep") else []), cwd=cwd)
        assert result.status == 0, f"pl-train {shlex.join(words)}\n{result.out}"


def test_the_port_from_hydra_builds_what_hydras_config_says(cli):
    page = (ROOT / "docs/migrating.md").read_text()
    hydra, ported, module = re.findall(r"^```(?:yaml|python)\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    (cli.cwd / "model.py").write_text(module)
    (cli.cwd / "config.yaml").write_text(ported)
    flags = ["--data", "toy.Data", "--trainer.limit_val_batches", 0, "--run.dir", "run"]
    for epochs in (1, 2):
        cli("fit", "--config", "config.yaml", *flags, "--trainer.max_epochs", epochs).ok()
    wanted, saved = yaml.safe_load(hydra)["model"], checkpoint(cli.cwd / "run")
    assert saved["state_dict"]["net.weight"].shape == (wanted["net"]["out_features"], wanted["net"]["in_features"])
    (group,) = saved["optimizer_states"][0]["param_groups"]
    assert "betas" in group and group["lr"] == wanted["optimizer"]["lr"] * wanted["scheduler"]["gamma"] ** 2


@pytest.mark.parametrize("page", reference.PAGES)
def test_a_pages_generated_tables_are_up_to_date(page):
    assert (ROOT / page).read_text().partition(reference.MARKER)[2] == reference.PAGES[page](), "Run: make docs"


def test_each_key_has_its_meaning_in_its_docstring():
    assert [key.name for top in keys.our_keys() for key in (top, *top.rows()) if not key.meaning] == []
