import os
import signal

import pytest
import yaml
from helpers import assert_same_run, slow, snapshot, summary, write_config

from pl_train.commands import grid

SWEEP = ("sweep", "--config", "config.yaml")


def config_of(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def test_each_point_is_the_run_that_fit_makes_and_a_second_sweep_adds_only_the_new(cli):
    write_config(cli.cwd, trainer={"max_epochs": 1}, run={"name": "toy"})
    out = cli(*SWEEP, "--grid", "model.lr=1e-3,1e-2", "--grid=model.init_args.width=4,8", "--data.size=16").ok().out
    folder = cli.cwd / "runs" / "toy-sweep"
    names = {f"lr={lr},width={width}" for lr in ("1e-3", "1e-2") for width in (4, 8)}
    assert {run.name for run in folder.iterdir()} == names
    table = out.partition("4 runs in")[2]
    assert all(name in table for name in names) and table.count("finished") == 4
    cli("fit", "-c", "config.yaml", "--model.lr=1e-2", "--model.width=8", "--data.size=16", "--run.dir=alone").ok()
    assert_same_run(cli.cwd / "alone", folder / "lr=1e-2,width=8")

    before = snapshot(folder)
    out = cli(*SWEEP, "--grid", "model.lr=1e-3,1", "--grid=model.init_args.width=4", "--data.size=16").ok().out
    assert "lr=1e-3,width=4 is finished" in out and "2 runs in" in out
    assert before.items() <= snapshot(folder).items() and summary(folder / "lr=1,width=4")["status"] == "finished"


def test_it_goes_on_after_an_exception_and_a_kill(cli):
    cli.add("failing")
    write_config(cli.cwd, model={"class_path": "failing.ByWidth"}, trainer={"max_steps": 2})
    result = cli(*SWEEP, "--grid", "model.width=1,2,3", "--run.dir", "all")
    assert result.status == 1 and "failing.py" in result.out, result.out
    assert "width=1 failed: ZeroDivisionError" in result.out and "2 of 3 points failed" in result.out
    assert "width=2 failed: The process was killed by SIGKILL" in result.out
    assert summary(cli.cwd / "all" / "width=3")["status"] == "finished"


@pytest.mark.parametrize(
    ("number", "send", "status"),
    [(signal.SIGINT, os.killpg, 130), slow(signal.SIGTERM, os.kill, 143)],
    ids=["^C", "kill"],
)
def test_a_signal_stops_it_all_and_the_same_command_resumes(cli, number, send, status):
    cli.add("failing")
    write_config(cli.cwd, model={"class_path": "failing.Slow"})
    arguments = (*SWEEP, "--grid", "model.width=4,8", "--run.dir", "parts")
    (cli.cwd / "slow").touch()
    process = cli.start(*arguments)
    process.until((cli.cwd / "reached").exists)
    send(process.pid, number)
    result = process.wait()
    assert result.status == status and "stopped at point 1 of 2" in result.out, result.out
    assert [summary(run)["status"] for run in (cli.cwd / "parts").iterdir()] == ["interrupted"]
    (cli.cwd / "slow").unlink()
    assert "resuming" in cli(*arguments).ok().out
    cli("fit", "-c", "config.yaml", "--model.width=4", "--run.dir=whole").ok()
    assert_same_run(cli.cwd / "whole", cli.cwd / "parts" / "width=4")


def test_a_point_may_have_two_ranks(cli):
    write_config(cli.cwd, trainer={"max_epochs": 1})
    cli(*SWEEP, "--grid", "trainer.devices=2,1", "--run.dir=all").ok()
    assert [summary(cli.cwd / "all" / f"devices={count}")["step"] for count in (2, 1)] == [5, 10]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "needs a grid"),
        (["--grid", "model.width"], "KEY=A,B"),
        (["--grid", "model.width=1,,2"], "KEY=A,B"),
        (["--grid", "model.bad_steps=[1,2"], "KEY=A,B"),
        (["--grid", "model.width=1,1"], "value is given twice"),
        (["--grid", "model.width=1,2", "--model.init_args.width=3"], "key is given twice"),
        (["--grid", "model.widht=1,2"], "Did you mean 'width'?"),
        (["--grid", "model.width=1,2,wide"], "wide"),
        (["--grid", "run.dir=a,b"], "names its runs itself"),
        (["--grid", "model.width=1,2", "--run.dir=w${model.init_args.width}"], "depends on a key of --grid"),
        (["--grid", "model.width=1,2", "--run.dir=toy.py"], "is a run or a file"),
    ],
)
def test_a_wrong_grid_is_refused_before_any_training(cli, arguments, words):
    write_config(cli.cwd)
    cli(*SWEEP, *arguments).refused(words)
    assert not list(cli.cwd.rglob("summary.json"))


def test_values_may_hold_commas_and_any_text_and_each_gets_a_folder_of_its_own():
    axes = grid.read(["a.x=[1,2],{b: 'x,]'}", 'b.x="one, two",it\'s,../up,..\\up,' + "long" * 99], [])
    assert axes == {"a.x": ["[1,2]", "{b: 'x,]'}"], "b.x": ["one, two", "it's", "../up", "..\\up", "long" * 99]}
    names = grid.points(axes)
    assert len(names) == 10 and all(name.startswith("a.x=") and "/" not in name and len(name) < 255 for name in names)


def test_what_wandb_agent_passes(cli):
    from wandb.sdk.launch.sweeps.utils import create_sweep_command_args
    from wandb.sdk.lib.config_util import save_config_file_from_dict

    chosen = {"model.lr": 1e-05, "model.norm": True, "model.bad_steps": [100, 200], "checkpoint.every_minutes": None}
    chosen |= {"checkpoint.monitor": None, "run.tags": ["it's", "b"], "params.groups": [{"match": "head", "lr": None}]}
    command = {"args": {name: {"value": value} for name, value in chosen.items()}}
    parameters = cli.cwd / "wandb" / "sweep-s1" / "config-r1.yaml"
    save_config_file_from_dict(str(parameters), command["args"])
    env = {"WANDB_SWEEP_ID": "s1", "WANDB_RUN_ID": "r1", "WANDB_PROJECT": "p", "WANDB_ENTITY": "e"}
    env |= {"WANDB_DIR": cli.cwd, "WANDB_SWEEP_PARAM_PATH": parameters}
    write_config(cli.cwd, trainer={"max_epochs": 1}, run={"dir": "runs/${oc.env:WANDB_RUN_ID}"})
    cli("fit", "--config", "config.yaml", *create_sweep_command_args(command)["args"], env=env).ok()

    values = config_of(cli.cwd / "runs" / "r1")
    assert values["model"]["init_args"] == {"width": 16, "lr": 1e-5, "norm": True, "bad_steps": [100, 200]}
    assert (values["checkpoint"]["every_minutes"], values["checkpoint"]["monitor"]) == (None, None)
    assert values["run"]["tags"] == ["it's", "b"] and values["params"]["groups"][0]["lr"] is None
    # The config has no `wandb` key, yet the agent's run gets the metrics.
    (log,) = (cli.cwd / "runs" / "r1" / "wandb").glob("offline-run-*-r1/run-r1.wandb")
    assert b"val_loss" in log.read_bytes() and b"s1" in log.read_bytes()
