"""A run keeps its code and lists its attempts, and says what has changed since."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest
import torch
import yaml
from helpers import assert_same_weights, column, remarks, snapshot, summary, weights, write_config

import pl_train
from pl_train.runtime import inputs

FIT = ["fit", "--config", "config.yaml", "--run.dir"]
SAVED = ["--run.use_saved_source", "true"]
MODEL = """
from pathlib import Path

import toy
from parts.scale import SCALE


class Net(toy.Net):
    def __init__(self, table: str | None = None, out_dir: str | None = None):
        super().__init__()
        self.shift = float(Path(__file__).with_name("shift.txt").read_text())

    def forward(self, features, index):
        from parts import late

        return super().forward(features * SCALE + self.shift, index) * late.FACTOR
"""


@pytest.fixture
def project(cli):
    (cli.cwd / "parts").mkdir()
    files = {"model.py": MODEL, "parts/scale.py": "SCALE = 1\n", "parts/late.py": "FACTOR = 1\n", "shift.txt": "0.5"}
    for name, text in (files | {"unused.py": ""}).items():
        (cli.cwd / name).write_text(text)
    write_config(cli.cwd, model={"class_path": "model.Net"}, trainer={"max_epochs": 1, "num_sanity_val_steps": 0})
    return cli


def commit(cli):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "*.py"], [*identity, "commit", "-qm", "change"]):
        subprocess.run(["git", *command], cwd=cli.cwd, check=True)
    return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=cli.cwd, text=True).strip()


def edit(cli, name="parts/scale.py", text="SCALE = 3.0\n"):
    (cli.cwd / name).write_text(text)


def validated(cli, *flags):
    out = cli("validate", "--config", "run", *flags).ok().out
    return json.loads((cli.cwd / "run/eval/validate.json").read_text())["val_loss"], remarks(out)[:-2]


def test_each_attempt_is_listed_and_changed_code_is_kept_and_named(project):
    run, commits = project.cwd / "run", [commit(project)]
    project(*FIT, "run").quiet()
    project(*FIT, "run", "--trainer.max_epochs", 2).quiet()
    kept = {str(path): content for path, content in snapshot(run / "source").items()}
    assert sorted(kept) == ["1/model.py", "1/packages.txt", "1/parts/late.py", "1/parts/scale.py", "1/toy.py"]
    assert kept["1/model.py"].decode() == MODEL and f"torch=={torch.__version__}\n" in kept["1/packages.txt"].decode()

    edit(project)
    edit(project, "parts/late.py", "FACTOR = 2.0\n")
    commits.append(commit(project))
    last, notice = (
        ["--ckpt_path", "last"],
        "The code has changed since attempt 2 of run: parts/scale.py, parts/late.py.",
    )
    loss, (said,) = validated(project, *last)
    assert said.startswith(notice) and loss != column(run, "val_loss")[-1]
    assert validated(project, *last, *SAVED) == (column(run, "val_loss")[-1], [])
    assert remarks(project(*FIT, "run", "--trainer.max_epochs", 3).ok().out)[0].startswith(notice)

    attempts = summary(run)["attempts"]
    assert [each["commit"] for each in attempts] == [commits[0], *commits]
    assert [each["source"] for each in attempts] == ["source/1", "source/1", "source/3"]
    assert attempts[1]["command"] == "pl-train fit --config config.yaml --run.dir run --trainer.max_epochs 2"
    assert {each["host"] for each in attempts} == {socket.gethostname()}
    assert (run / "source/3/parts/late.py").read_text() == "FACTOR = 2.0\n" and not list(run.rglob("__pycache__"))

    shutil.rmtree(run / "checkpoints")  # so the replay goes through both versions
    assert validated(project, "--ckpt_path", "step:30", *SAVED) == (column(run, "val_loss")[-1], [])


@pytest.mark.parametrize("devices", [1, 2])
def test_a_resume_from_the_copy_needs_none_of_the_code(project, devices):
    flags = ["--trainer.max_epochs", 2, "--trainer.devices", devices]
    project(*FIT, "whole", *flags).ok()
    project(*FIT, "run", *flags, env={"KILL": "epoch_end:2"}).killed()
    for name in ("model.py", "toy.py"):
        (project.cwd / name).unlink()
    shutil.rmtree(project.cwd / "parts")
    project("fit", "--config", "run", *SAVED).quiet()
    assert_same_weights(weights(project.cwd / "run"), weights(project.cwd / "whole"))
    assert [each["source"] for each in summary(project.cwd / "run")["attempts"]] == ["source/1"] * 2
    project("validate", "--config", "run").refused("no module 'model'")


def test_a_notebook_has_its_own_code_back_afterwards(project):
    project(*FIT, "run").ok()
    edit(project)

    def notebook():
        run = pl_train.Run("run")
        own, module = run.validate(), sys.modules["model"]
        assert (
            run.validate({"run.use_saved_source": True})["val_loss"] == column("run", "val_loss")[0] != own["val_loss"]
        )
        assert sys.modules["model"] is module and run.validate() == own

    project.fork(notebook).wait().ok()


def test_only_the_flag_runs_the_copy_and_only_if_there_is_one(project):
    project(*FIT, "run", "--run.save_source", "false").ok()
    assert not (project.cwd / "run/source").exists()
    project("validate", "--config", "run", *SAVED).refused("has kept no source")
    project(*FIT, "new", *SAVED).refused("needs a run that has trained")
    edit(project)
    assert validated(project)[1] == ["The code has changed since attempt 1 of run: parts/scale.py."]
    config = project.cwd / "run/config.yaml"
    config.write_text(config.read_text().replace("use_saved_source: false", "use_saved_source: true"))
    project("validate", "--config", "run").refused("config.yaml", "only the flag")


def test_a_secret_and_a_large_file_stay_out(project):
    secret = "made-up-0123456789"
    edit(project, text=f"SCALE = 1  # {secret}\n")
    edit(project, "parts/late.py", f"FACTOR = 1  # {'x' * 10**7}\n")
    out = project(*FIT, "run", env={"SERVICE_TOKEN": secret}).ok().out
    assert remarks(out) == [
        "The run's copy of the source leaves out parts/scale.py, as a secret is in the text.",
        "The run's copy of the source leaves out parts/late.py, as it takes 10 MB at most.",
    ]
    assert not any(secret.encode() in content for content in snapshot(project.cwd / "run").values())
    assert not (project.cwd / "run/source/1/parts").exists()
    edit(project)
    assert validated(project, *SAVED)[1] == ["The code has changed since attempt 1 of run: parts/scale.py."]


def test_a_projects_script_is_kept_and_run(project):
    script = "from lightning.pytorch.cli import LightningCLI\nimport model\nmodel.SCALE = {}\nLightningCLI()\n"
    edit(project, "main.py", script.format(2))
    project(*FIT, "run", "--cli", "main.py").ok()
    edit(project, "main.py", script.format(-20))
    assert "of run: main.py." in validated(project)[1][0]
    assert validated(project, *SAVED)[0] == column(project.cwd / "run", "val_loss")[0]
    assert "replayed    exactly" in project("explain", "--config", "run", "--step", 4, *SAVED).ok().out


def test_changed_data_is_named_and_a_copy_or_an_output_is_not(project):
    for name in ("table/a.csv", "table/more/b.csv", "table/c.csv", "samples/1.png"):
        (path := project.cwd / name).parent.mkdir(exist_ok=True)
        path.write_text("1,2")
    config = yaml.safe_load((project.cwd / "config.yaml").read_text())
    config["model"]["init_args"] = {"table": "table", "out_dir": "samples"}
    edit(project, "config.yaml", yaml.safe_dump(config))
    project(*FIT, "run").quiet()
    os.utime(project.cwd / "table/a.csv", (0, 0))
    edit(project, "samples/2.png", "")
    assert validated(project)[1] == []
    edit(project, "table/more/b.csv", "1,3")
    (project.cwd / "table/c.csv").rename(project.cwd / "table/d.csv")
    notice = (
        "The data has changed since attempt 1 of run: table/c.csv (not found), table/more/b.csv, table/d.csv (new)."
    )
    assert validated(project)[1] == [notice]
    assert project("explain", "--config", "run", "--step", 2).ok().out.count(notice) == 1
    assert remarks(project(*FIT, "run", "--trainer.max_epochs", 2).ok().out) == [notice]


def test_a_large_file_is_compared_by_its_size_samples_and_date(tmp_path):
    with (path := tmp_path / "tokens.bin").open("wb") as file:
        file.truncate(inputs.MOST_BYTES_READ + 1)
    recorded = inputs.data_files({"path": str(path)}, tmp_path / "run")
    assert inputs.changed_data(recorded) == []
    os.utime(path, (0, 0))
    assert inputs.changed_data(recorded) == [f"{path} (by its date; it is too large to compare)"]
    with path.open("r+b") as file:
        file.write(b"x")
    assert inputs.changed_data(recorded) == [str(path)]


def test_a_module_that_is_loaded_by_its_path_runs_from_the_copy(project):
    loading = "spec = util.spec_from_file_location('plugin', 'plugin.py')\n"
    loading += "sys.modules['plugin'] = plugin = util.module_from_spec(spec)\nspec.loader.exec_module(plugin)\n"
    edit(project, text=f"import sys\nfrom importlib import util\n{loading}SCALE = plugin.SCALE\n")
    edit(project, "plugin.py", "SCALE = 1\n")
    project(*FIT, "run").ok()
    edit(project, "plugin.py")
    assert validated(project, *SAVED) == (column(project.cwd / "run", "val_loss")[0], [])
