"""What a module sees of its Trainer, and the user's logs across resumes."""

import csv
import json
import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import PROGRAMS, column, remarks, slow, write_config

CSV = {"class_path": "CSVLogger", "init_args": {"save_dir": "csv"}}
FIXED = {"class_path": "CSVLogger", "init_args": {"save_dir": "csv", "version": "one"}}
SAVER = {"class_path": "ModelCheckpoint", "init_args": {"monitor": "val_loss"}}
STOPPER = {"class_path": "EarlyStopping", "init_args": {"monitor": "val_loss"}}
# It is kept off the path, since Lightning's default logger would be TensorBoard's in every other test.
TENSORBOARD = Path(sys.prefix) / "tensorboard"


@pytest.fixture(autouse=True)
def modules(cli):
    cli.add("watching")


def seen(result):
    return json.loads(re.search("^SEEN (.*)", result.ok().out, re.MULTILINE)[1])


def stock(cli, *arguments):
    def main():
        sys.path.insert(0, str(cli.cwd))
        sys.argv = ["watching", *arguments]
        pkgutil.resolve_name("watching:main")()

    (cli.cwd / "stock").mkdir(exist_ok=True)
    return cli.fork(main, cwd=cli.cwd / "stock").wait()


@pytest.mark.parametrize(
    ("command", "model", "trainer"),
    [
        ("fit", "Looks", {}),
        ("fit", "Looks", {"logger": False, "enable_checkpointing": False}),
        ("fit", "OwnSaver", {"logger": [CSV, FIXED], "callbacks": [STOPPER]}),
        ("test", "Looks", {"logger": CSV}),
    ],
)
def test_with_cli_the_trainer_answers_as_stocks(cli, command, model, trainer):
    write_config(cli.cwd, model={"class_path": f"watching.{model}"}, trainer=trainer | {"default_root_dir": "root"})
    ours = cli(
        command, "--cli", "watching:main", "--config", "config.yaml", "--run.dir", "run", "--wandb.mode=disabled"
    )
    assert seen(ours) == seen(stock(cli, command, "--config", "../config.yaml"))


@pytest.mark.parametrize(
    ("model", "trainer"),
    [("OwnSaver", {"logger": CSV}), ("Looks", {"logger": False, "callbacks": [SAVER, STOPPER]})],
)
def test_without_cli_the_users_loggers_and_checkpoint_callback_answer_as_stocks(cli, model, trainer):
    write_config(cli.cwd, model={"class_path": f"watching.{model}"}, trainer=trainer | {"default_root_dir": "root"})
    expected = seen(stock(cli, "fit", "--config", "../config.yaml"))
    expected["files"].remove("config.yaml")  # which the run directory has
    assert seen(cli("fit", "--config", "config.yaml", "--run.dir", "run")) == expected
    assert len(column(cli.cwd / "run", "val_loss")) == 3


def test_without_cli_the_defaults_are_in_the_run_directory(cli):
    write_config(cli.cwd, model={"class_path": "watching.Writes"}, trainer={"default_root_dir": "root"})
    found = seen(cli("fit", "--config", "config.yaml", "--run.dir", "run"))
    assert (found["loggers"], found["log_dir"]) == (["CSVLogger"], "run/lightning_logs/version_0")
    assert found["saver"] == ["ModelCheckpoint", "val_loss", "run/checkpoints/best.ckpt"]
    assert [path.name for path in (cli.cwd / "root").iterdir()] == ["note.txt"]


def test_the_default_logger_says_once_what_it_ignores(cli):
    said = remarks(cli("fit", "--config", write_config(cli.cwd, model={"class_path": "watching.Draws"})).ok().out)
    assert [line.split()[0] for line in said] == [
        f"self.logger.{name}"
        for name in ("experiment.add_figure", "experiment[...]", "experiment.save", "log_hyperparams", "log_text")
    ]


def test_what_a_callback_hands_to_the_logger_is_in_the_runs_metrics_once(cli):
    write_config(cli.cwd, trainer={"logger": [CSV, FIXED], "callbacks": ["LearningRateMonitor"]})
    cli("fit", "--config", "config.yaml", "--run.dir", "run").quiet()
    logged = table(cli.cwd / "csv/lightning_logs/one/metrics.csv")
    for name in ("lr-AdamW", "val_loss"):
        assert column(cli.cwd / "run", name) == [float(row[name]) for row in logged if row[name]] != []


def test_without_cli_a_monitor_callback_needs_no_logger(cli):
    write_config(cli.cwd, trainer={"logger": False, "callbacks": ["LearningRateMonitor"]})
    cli("fit", "--config", "config.yaml", "--run.dir", "run").quiet()
    assert set(column(cli.cwd / "run", "lr-AdamW")) == {0.01}


def table(path):
    with path.open() as file:
        return [{name: cell for name, cell in row.items() if "time/" not in name} for row in csv.DictReader(file)]


@pytest.mark.parametrize(
    ("logger", "flags"),
    [(CSV, []), (FIXED, []), (None, ["--cli", "watching:main"]), slow(CSV, ["--trainer.devices", 2])],
)
def test_a_csv_log_goes_on_as_one_over_kills(cli, logger, flags):
    write_config(cli.cwd, trainer={"logger": logger, "log_every_n_steps": 1}, checkpoint={"every_steps": 3})
    fit = ["fit", "--config", "config.yaml", *flags]
    cli(*fit, "--run.dir", "whole").ok()
    (path,) = (path for path in cli.cwd.rglob("metrics.csv"))
    expected = table(path)
    path.parent.rename(cli.cwd / "set aside")
    for kill in ("step:3", "step:6", "validation:1", "step:3"):  # the first is before any checkpoint
        cli(*fit, "--run.dir", "run", env={"KILL": kill}).killed()
        with path.open("a") as file:
            file.write("0,0.5")  # a line cut short
    cli("fit", "--config", "run").quiet()
    assert [each.name for each in path.parents[1].iterdir()] == [path.parent.name]
    assert table(path) == expected
    cli("test", "--config", "run").ok()
    assert table(path) == expected


def test_a_resume_leaves_another_runs_rows_alone(cli):
    write_config(cli.cwd, trainer={"logger": FIXED}, checkpoint={"every_steps": 3})
    cli("fit", "--config", "config.yaml", "--run.dir", "first", env={"KILL": "step:6"}).killed()
    cli("fit", "--config", "config.yaml", "--run.dir", "second").ok()
    theirs = table(path := cli.cwd / "csv/lightning_logs/one/metrics.csv")
    cli("fit", "--config", "first").ok()
    assert table(path)[: len(theirs)] == theirs != table(path)


@pytest.mark.slow
@pytest.mark.skipif(not TENSORBOARD.exists(), reason="`make test` installs tensorboard there")
@pytest.mark.parametrize("flags", [[], ["--cli", "watching:main"]], ids=str)
def test_a_tensorboard_log_goes_on_as_one_over_kills(cli, flags):
    write_config(cli.cwd, trainer={"log_every_n_steps": 1}, checkpoint={"every_steps": 3})
    fit, env = ["fit", "--config", "config.yaml", "--run.dir", "run", *flags], {"PYTHONPATH": str(TENSORBOARD)}
    for kill in ("step:3", "step:6", "step:3"):
        cli.cold(*fit, env=env | {"KILL": kill}).killed()
    cli.cold(*fit, env=env).ok()
    (folder,) = cli.cwd.rglob("version_*")
    read = [sys.executable, PROGRAMS / "read_events.py", folder, "train_loss_step"]
    values = json.loads(subprocess.check_output(read, env=os.environ | env))
    assert values == [[step, loss] for step, loss in enumerate(column(cli.cwd / "run", "train_loss_step"))]


def test_lightnings_warnings_about_the_module_are_shown(cli):
    result = cli("fit", "--config", write_config(cli.cwd, model={"class_path": "watching.Evaluating"})).ok()
    assert "module(s) in eval mode" in result.out


def test_a_profilers_report_has_none_of_our_callbacks(cli):
    write_config(cli.cwd, trainer={"profiler": "simple", "callbacks": [STOPPER], "max_epochs": 1})
    out = cli("fit", "--config", "config.yaml").ok().out
    assert set(re.findall(r"\[Callback\](\w+)", out)) == {"EarlyStopping"} and "training_step" in out


@pytest.mark.parametrize(("model", "name", "status"), [("LateLayer", "extra", 2), ("LateNumber", "count", 1)])
def test_state_that_only_fit_makes_is_explained(cli, model, name, status):
    write_config(cli.cwd, model={"class_path": f"watching.{model}"})
    last = cli("fit", "--config", "config.yaml", "--run.dir", "run").ok().out.splitlines()[-1]
    assert last.split()[:3] == ["next", "pl-train", "export"]
    cli(*last.split()[2:]).ok()
    result = cli("validate", "--config", "run")
    assert result.status == status and f"makes {name} only as `fit` starts" in result.out, result.out


@pytest.mark.slow
def test_check_takes_a_missing_test_set_for_a_fault_only_if_the_run_would_test(cli):
    write_config(cli.cwd, data={"class_path": "watching.NoTestSet"})
    assert re.search("^note +test .*set test_file", cli("check", "--config", "config.yaml").ok().out, re.MULTILINE)
    result = cli("check", "--config", "config.yaml", "--evaluation.test_after_fit")
    assert result.status == 1 and re.search("^FAULT +test", result.out, re.MULTILINE), result.out


def test_a_class_that_is_looked_for_in_hparams_is_explained(cli):
    write_config(
        cli.cwd,
        model={"class_path": "watching.InHparams", "init_args": {"optimizer": {"class_path": "torch.optim.SGD"}}},
    )
    result = cli("fit", "--config", "config.yaml")
    assert result.status == 1 and "self.hparams holds an argument as the config gives it" in result.out, result.out
