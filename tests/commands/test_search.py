"""`sweep --search`, and workers that share a sweep."""

import json
import os
import re
import shlex
import shutil
import signal

import pytest
from helpers import assert_same_run, assert_same_weights, slow, summary, uninstall, weights, write_config

from pl_train.cli import main
from pl_train.commands.sweep import trials, worker

SPACE = ["--search", "model.lr=loguniform(1e-5,1e-1)", "--search", "model.width=choice(4,16)"]
SEARCH = ["sweep", "--config", "config.yaml", *SPACE, "--run.dir"]


def configure(cli, **trainer):
    write_config(cli.cwd, data={"size": 12, "val_size": 8}, trainer={"max_epochs": 8} | trainer)


def record(folder):
    found = json.loads((folder / "search.json").read_text())["trials"]
    return [{key: each.get(key) for key in ("params", "state", "scores", "result")} for each in found]


@pytest.fixture(scope="module")
def searched(shared_cli):
    configure(shared_cli)
    return shared_cli.cwd / "search", shared_cli(*SEARCH, "search", "--trials", 12).ok().out


def test_trials_that_fall_behind_are_pruned_and_the_best_ones_command_trains_it_again(shared_cli, searched):
    folder, out = searched
    summaries = [summary(folder / f"trial-{n}") for n in range(12)]
    ends = {(each["status"], each["step"]) for each in summaries}
    assert {("finished", 24), ("pruned", 3)} <= ends <= {("finished", 24), ("pruned", 3), ("pruned", 12)}
    assert out.partition("12 runs in")[2].count(" pruned ") == sum(each["status"] == "pruned" for each in summaries)
    best = min(
        (n for n in range(12) if summaries[n]["status"] == "finished"), key=lambda n: summaries[n]["best"]["value"]
    )
    assert f"best trial  search/trial-{best}, with val_loss" in out
    shared_cli(*shlex.split(re.search("command     pl-train (.*)", out)[1])).ok()
    assert_same_run(next(shared_cli.cwd.glob("runs/*/*")), folder / f"trial-{best}")


def test_a_pruned_trial_is_an_ordinary_run(searched, cli):
    number, trial = next((n, each) for n, each in enumerate(record(searched[0])) if each["state"] == "pruned")
    configure(cli)
    cli(
        "fit",
        "--config",
        "config.yaml",
        *(f"--{key}={text}" for key, text in trial["params"].items()),
        "--run.dir=whole",
    ).ok()
    shutil.copytree(searched[0] / f"trial-{number}", cli.cwd / "pruned")
    cli("fit", "--config", "pruned").quiet()
    assert_same_run(cli.cwd / "pruned", cli.cwd / "whole")


def test_a_killed_search_ends_as_the_uninterrupted_one(cli, searched):
    configure(cli)
    cli(*SEARCH, "search", "--trials", 12, env={"KILL": "step:14"}).killed()
    cli(*SEARCH, "search", "--trials", 2).ok()
    assert cli(*SEARCH, "search", "--trials", 12, env={"KILL": "step:2", "SIGNAL": "SIGTERM"}).status == 143
    cli(*SEARCH, "search", "--trials", 12, env={"KILL": "save:2"}).killed()
    cli(*SEARCH, "search", "--trials", 12).ok()
    assert record(cli.cwd / "search") == record(searched[0])
    assert_same_weights(weights(cli.cwd / "search/trial-0"), weights(searched[0] / "trial-0"))
    assert "===" not in cli(*SEARCH, "search", "--trials", 12).ok().out
    cli(*SEARCH, "search", "--trials", 13, "--data.size", 16).refused("data.init_args.size: 12 -> 16")
    cli(*SEARCH, "search", "--trials", 13, "--search", "data.size=int(8,9)").refused("other ranges")


@pytest.mark.parametrize("devices", [1, slow(2)])
def test_a_metric_to_maximize_a_small_space_and_a_trial_that_diverges(cli, devices):
    write_config(cli.cwd, trainer={"max_epochs": 4, "devices": devices}, checkpoint={"monitor": "val_accuracy"})
    space = ["--search", "model.lr=choice(0.03,0,1e-9,1e36)", "--guard.max_skipped_in_a_row=2"]
    out = cli("sweep", "--config", "config.yaml", *space, "--trials", 9, "--run.dir", "search").ok().out
    found = {each["params"]["model.lr"]: each for each in record(cli.cwd / "search")}
    assert "All 4 combinations have been tried." in out and "--model.lr 0.03" in out
    assert found["1e36"]["state"] == "diverged" and found["0.03"]["result"] < -0.3


def test_a_debug_search_is_replaced_and_a_real_one_keeps_its_config(cli):
    configure(cli, max_steps=2)  # which ends before the first validation
    for name, width in (("small", 4), ("large", 8)):
        (cli.cwd / f"{name}.yaml").write_text(f"model: {{init_args: {{width: {width}}}}}")
    space = ["--search", "config=choice(small.yaml,large.yaml)", "--trials=2", "--seed_everything=true"]
    search = ["sweep", "--config", "config.yaml", *space, "--run.dir", "search"]
    cli(*search, "--run.debug=true").ok()
    out = cli(*search).ok().out
    assert [summary(run)["step"] for run in cli.cwd.glob("search/trial-*")] == [2, 2]
    cli(*shlex.split(re.search("command     pl-train (.*)", out)[1])).ok()
    assert_same_run(next(cli.cwd.glob("runs/*/*")), cli.cwd / re.search("best trial  ([^,]*)", out)[1])
    cli(*search, "--trainer.max_steps=1").refused("trainer.max_steps: 2 -> 1")
    cli(*search, "--weights=search/trial-0").refused("weights: ")
    (cli.cwd / "large.yaml").write_text("model: {init_args: {width: 2}}")
    cli(*search).refused("width: 8 -> 2")


def test_a_failed_trial_is_retried(cli):
    configure(cli, max_epochs=1)
    failed = cli(*SEARCH, "search", "--trials", 2, env={"KILL": "step:2", "SIGNAL": "raise"})
    assert failed.status == 1 and "2 of 2 trials failed" in failed.out
    cli(*SEARCH, "search", "--trials", 2).ok()
    assert [each["state"] for each in record(cli.cwd / "search")] == ["finished"] * 2


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--search model.lr=normal(0,1) --trials 2", "loguniform(LOW,HIGH)"),
        ("--search model.lr=loguniform(0,1) --trials 2", "two numbers above 0"),
        ("--search model.lr=uniform(1,nan) --trials 2", "the lower first"),
        ("--search model.width=int(1.5,4) --trials 2", "two integers"),
        ("--search model.width=uniform(1,4) --trials 2", "expected int"),
        ("--search model.widht=int(1,4) --trials 2", "Did you mean 'width'"),
        ("--search model.width=int(1,4)", "--trials N"),
        ("--search model.width=int(1,4) --trials 2 --grid model.lr=1,2", "do not combine"),
        ("--search model.width=int(1,4) --trials 2 --run.dir memory://runs", "is a URL"),
        ("--grid model.width=1,2 --trials 2", "goes with --search"),
        ("--grid model.width=range(999999999999)", "1 to 10,000"),
        ("--grid model.width=range(1,5,0)", "1 to 10,000"),
        ("--grid config=config.yaml,absent.yaml", "absent.yaml"),
    ],
)
def test_what_is_refused(cli, flags, words):
    configure(cli)
    cli("sweep", "--config", "config.yaml", *flags.split()).refused(words)
    assert not (cli.cwd / "runs").exists()


def test_without_optuna_or_a_metric(cli):
    configure(cli, limit_val_batches=0, max_epochs=1)
    cli.fork(lambda: uninstall("optuna") or main([*SEARCH, "s", "--trials=2"])).wait().refused("'.[search]'")
    result = cli(*SEARCH, "search", "--trials", 2)
    assert result.status == 2 and "set checkpoint.monitor" in result.out and "trial-1" not in result.out


def test_a_grid_of_config_files(cli):
    for name, width in (("small", 4), ("large", 8)):
        write_config(cli.cwd, f"{name}.yaml", model={"width": width}, trainer={"max_steps": 1})
    cli("sweep", "--grid", "config=small.yaml,large.yaml", "--grid", "seed_everything=range(3, 8, 4)").ok()
    sizes = {run.name: len(weights(run)["head.weight"].T) for run in (cli.cwd / "runs/sweep").iterdir()}
    widths = {"small": 4, "large": 8}
    assert sizes == {f"config={name}.yaml,seed_everything={seed}": widths[name] for name in widths for seed in (3, 7)}


@pytest.mark.parametrize(
    "flags", [["--grid", "model.width=range(2,8)"], [*SPACE, "--trials", "6"]], ids=["grid", "search"]
)
def test_workers_share_the_work_and_take_up_a_dead_ones(cli, flags):
    configure(cli, max_epochs=2)
    command = ["sweep", "--config", "config.yaml", *flags, "--run.dir", "all"]
    dying = cli.start(*command, env={"KILL": "step:5", "SIGNAL": "hang"})
    dying.until((cli.cwd / "hanging").exists)
    workers = [cli.start(*command) for _ in range(2)]

    def ended():
        return [
            run for run in cli.cwd.glob("all/*/summary.json") if summary(run.parent)["status"] in ("finished", "pruned")
        ]

    workers[0].until(lambda: len(ended()) >= 4)
    os.killpg(dying.pid, signal.SIGKILL)
    assert all("6 runs in" in each.wait().ok().out for each in workers)
    assert sorted(len(summary(path.parent)["attempts"]) for path in ended()) == [1] * 5 + [2]


def test_a_worker_does_not_wait_long_for_another(cli):
    configure(cli, max_epochs=1)
    command = ["sweep", "--config", "config.yaml", "--grid", "model.width=2,3", "--run.dir", "all"]
    busy = cli.start(*command, env={"KILL": "step:1", "SIGNAL": "hang"})
    busy.until((cli.cwd / "hanging").exists)

    def impatient():
        worker.PATIENCE_SECONDS = 0.5
        return main(command)

    assert "Left to other workers: width=2." in cli.fork(impatient).wait().ok().out


def test_the_rungs_and_who_passes_them():
    def behind(scores, rivals, length):
        trial, *others = ({"scores": list(enumerate(each)), "state": None} for each in [scores, *rivals])
        return trials.is_behind(trial, [*others, trial], len(scores) / length)

    assert [count for count in range(1, 41) if behind([1] * count, [[0] * 40], 40)] == [1, 4, 16]
    assert [count for count in range(1, 641) if behind([1] * count, [[0] * 640], 640)] == [10, 40, 160]
    assert [behind([score], [[n] for n in range(7)], 40) for score in (0.5, 1.5, None)] == [False, True, True]
    assert not behind([0, 9, 9, 9], [[1] * 4], 40)  # its best counts
