"""Real processes are killed, and the same command must end where an uninterrupted run does."""

import random
import re
import signal

import pytest
from helpers import assert_same_run, column, matrix, remarks, rows, slow, summary, write_config

PLATEAU = {
    "class_path": "lightning.pytorch.cli.ReduceLROnPlateau",
    "init_args": {"monitor": "val_loss", "patience": 0, "threshold": 0.2, "factor": 0.5},
}
SCALER = {
    "class_path": "lightning.pytorch.plugins.MixedPrecision",
    "init_args": {"precision": "16-mixed", "device": "cpu"},
}
EARLY = {"class_path": "EarlyStopping", "init_args": {"monitor": "val_loss", "patience": 3, "min_delta": 10}}
EMA_CALLBACK = {"class_path": "lightning.pytorch.callbacks.EMAWeightAveraging", "init_args": {"decay": 0.9}}
CASES = {
    "plain": {},
    "workers": {"data": {"workers": 2}},
    "persistent workers": {"data": {"workers": 2, "persistent": True, "noisy_val": True}},
    "persistent workers, short epochs": {
        "data": {"workers": 2, "persistent": True, "kind": "generator", "size": 80},
        "trainer": {"limit_train_batches": 9, "limit_val_batches": 2, "num_sanity_val_steps": 0},
    },
    "stream": {"data": {"kind": "stream"}},
    "stream with workers": {"data": {"kind": "stream", "workers": 2}},
    "stream with persistent workers": {"data": {"kind": "stream", "workers": 2, "persistent": True}},
    "several loaders": {"data": {"kind": "several"}},
    "a stream beside a loader": {"data": {"kind": "mixed"}},
    "custom sampler": {"data": {"kind": "sampler"}},
    "custom sampler with workers": {"data": {"kind": "sampler", "workers": 1}},
    "generators of the user's own": {"data": {"kind": "generator"}},
    "loader with a state_dict": {"data": {"kind": "bookmarked"}},
    "reloaded loaders": {"data": {"kind": "subset", "size": 48}, "trainer": {"reload_dataloaders_every_n_epochs": 2}},
    "accumulation, mid-epoch validation": {
        "trainer": {"accumulate_grad_batches": 3, "val_check_interval": 4, "log_every_n_steps": 1}
    },
    "steps, not epochs": {
        "trainer": {"max_epochs": None, "max_steps": 33, "val_check_interval": 7, "check_val_every_n_epoch": None}
    },
    "plateau": {"lr_scheduler": PLATEAU, "trainer": {"max_epochs": 4}},
    "early stopping": {"trainer": {"callbacks": [EARLY], "max_epochs": 9, "val_check_interval": 8}},
    "bf16, a schedule and BatchNorm": {
        "trainer": {"precision": "bf16-mixed"},
        "lr_scheduler": "pl_train.WarmupCosine",
        "model": {"norm": True},
    },
    "fp16 scaler": {"trainer": {"plugins": [SCALER], "gradient_clip_val": 1.0}},
    "manual optimization": {"model": {"class_path": "toy.ByHand"}, "lr_scheduler": "pl_train.WarmupLinear"},
    "epoch hook with effects": {"model": {"class_path": "toy.Staged"}},
    "8-bit": {"model": {"width": 64}, "bitsandbytes": True},
    "skipped steps": {"model": {"bad_steps": [3, 4, 15], "norm": True}},
    "fine-tuning keys": {
        "params": {"freeze": ["^encoder"], "groups": [{"match": "^head", "lr": 0.05}]},
        "ema": {"decay": 0.8},
        "checkpoint": {"trainable_only": True, "keep_best": 2},
        "evaluation": {"seed": 3},
    },
    "Lightning's weight averaging": {"trainer": {"callbacks": [EMA_CALLBACK]}},
    "two ranks": {
        "trainer": {"devices": 2},
        "data": {"size": 80, "workers": 1},
        "distributed": {"seed_per_rank": True},
    },
    "three ranks": {"trainer": {"devices": 3}, "data": {"size": 120}, "model": {"norm": True}},
}
# Each start is killed in another kind of place, and gets a little further than the one before.
KILLS = ["step:6", "validation:2", "step:5", "save:3", "epoch_end:1", "step:8", "train_end:1"]


def kill_and_finish(cli, arguments, kills):
    """What all the starts printed, up to the one that finished the run."""
    results = [cli(*arguments, env={"KILL": kill}) for kill in kills]
    statuses = [result.status for result in results]
    assert set(statuses) <= {0, -signal.SIGKILL}, cli(*arguments).out
    assert -signal.SIGKILL in statuses
    results.append(cli(*arguments).ok())
    return "".join(result.out for result in results[: [*statuses, 0].index(0) + 1])


QUICK = [
    "plain",
    "persistent workers, short epochs",
    "stream",
    "custom sampler",
    "loader with a state_dict",
    "accumulation, mid-epoch validation",
    "manual optimization",
    "epoch hook with effects",
]


@pytest.mark.parametrize("case", matrix(CASES, QUICK))
def test_many_kills_change_nothing(cli, case):
    fit = ["fit", "--config", write_config(cli.cwd, **CASES[case])]
    whole = cli(*fit, "--run.dir", "whole").ok()
    out = kill_and_finish(cli, [*fit, "--run.dir", "killed", "--checkpoint.every_steps", 1], KILLS)

    assert_same_run(cli.cwd / "killed", cli.cwd / "whole")
    log = (cli.cwd / "killed/train.log").read_text()
    assert log.count("resuming ") >= 4
    added = set(remarks(out)) - set(remarks(re.sub(r"\bwhole(?=/| --)", "killed", whole.out)))
    # Only Lightning's own callback has anything to say about a resume.
    assert [line.split()[:2] for line in added] == [["Found", "current_model_state"]] * ("averaging" in case)


@pytest.mark.parametrize("seed", matrix(range(10), quick=[1]))
def test_any_kill_point_interval_accumulation_and_size(cli, seed):
    draw = random.Random(seed)
    size, accumulation = draw.randint(5, 50), draw.randint(1, 4)
    batches = -(-size // 4)
    trainer = {
        "accumulate_grad_batches": accumulation,
        "val_check_interval": draw.randint(1, batches),
        "log_every_n_steps": 1,
    }
    fit = ["fit", "--config", write_config(cli.cwd, data={"size": size}, trainer=trainer)]
    cli(*fit, "--run.dir", "whole").ok()
    kills = [
        f"step:{draw.randint(1, 3 * batches)}",
        f"{draw.choice(['step', 'save', 'validation'])}:{draw.randint(1, 6)}",
    ]
    kill_and_finish(cli, [*fit, "--run.dir", "killed", "--checkpoint.every_steps", draw.randint(1, 5)], kills)
    assert_same_run(cli.cwd / "killed", cli.cwd / "whole")


@pytest.mark.parametrize(
    ("limit", "short", "long"), [("max_epochs", 2, 3), ("max_steps", 14, 27), slow("max_steps", 10, 20)]
)
def test_a_raised_limit_continues_as_if_it_had_always_stood(cli, limit, short, long):
    fit = ["fit", "--config", write_config(cli.cwd)]
    cli(*fit, "--run.dir", "whole", f"--trainer.{limit}", long).ok()
    cli(*fit, "--run.dir", "raised", f"--trainer.{limit}", short).ok()
    cli(*fit, "--run.dir", "raised", f"--trainer.{limit}", long).ok()
    assert_same_run(cli.cwd / "raised", cli.cwd / "whole")


@pytest.mark.parametrize(
    ("data", "most_loaded_again"),
    [
        ({}, 0),
        slow({"workers": 2}, 8),
        slow({"workers": 2, "persistent": True}, 8),
        slow({"kind": "sampler"}, 0),
        ({"kind": "bookmarked"}, 4),
    ],
    ids=str,
)
def test_consumed_batches_are_not_loaded_again(cli, data, most_loaded_again):
    config = write_config(cli.cwd, data={"size": 400, **data}, trainer={"max_epochs": 2, "limit_val_batches": 0})
    fit = ["fit", "--config", config, "--run.dir", "run", "--checkpoint.every_steps", 190]
    cli(*fit, env={"KILL": "step:191"}).killed()
    cli(*fit, env={"LOADS": "loads"}).ok()
    assert 40 <= len((cli.cwd / "loads").read_text().split()) <= 40 + most_loaded_again


def test_a_stream_can_resume_without_replay_and_says_so(cli):
    config = write_config(
        cli.cwd, data={"size": 400, "kind": "stream"}, trainer={"max_steps": 92, "limit_val_batches": 0}
    )
    fit = ["fit", "--config", config, "--run.dir", "run", "--checkpoint.every_steps", 90]
    cli(*fit, env={"KILL": "step:91"}).killed()
    assert (
        "may not be bit-exact: checkpoint.replay"
        in cli(*fit, "--checkpoint.replay", "false", env={"LOADS": "loads"}).ok().out
    )
    assert len((cli.cwd / "loads").read_text().split()) < 40
    assert summary(cli.cwd / "run")["step"] == 92


def test_a_slow_replay_shows_progress_and_names_the_key(cli, monkeypatch):
    monkeypatch.setattr("pl_train.features.resume.SECONDS_BETWEEN_REPORTS", 0)
    fit = [
        "fit",
        "--config",
        write_config(cli.cwd, data={"kind": "stream"}),
        "--run.dir",
        "run",
        "--checkpoint.every_steps",
        1,
    ]
    cli(*fit, env={"KILL": "step:5"}).killed()
    assert "2 to go. `--checkpoint.replay false`" in cli(*fit).ok().out


def test_a_random_seed_is_drawn_once_and_kept(cli):
    fit = ["fit", "--config", write_config(cli.cwd, seed_everything=True, data={"kind": "subset"})]
    kill_and_finish(cli, [*fit, "--run.dir", "killed"], ["step:15"])
    cli("fit", "--config", "killed/config.yaml", "--run.dir", "again").ok()
    cli(*fit, "--run.dir", "other").ok()
    assert_same_run(cli.cwd / "killed", cli.cwd / "again")
    assert column(cli.cwd / "other", "val_loss") != column(cli.cwd / "again", "val_loss")


@pytest.mark.parametrize(("before", "after", "steps"), [(2, 3, 4 + 4), slow(3, 2, 4 + 3), slow(2, 1, 4 + 10)])
def test_another_number_of_ranks_goes_on_from_the_same_place(cli, before, after, steps):
    config = write_config(cli.cwd, data={"size": 72}, trainer={"max_epochs": 1, "limit_val_batches": 0})
    fit = ["fit", "--config", config, "--run.dir", "run"]
    assert (
        cli(*fit, "--trainer.devices", before, env={"KILL": "step:4", "SIGNAL": "SIGTERM", "LOADS": "first"}).status
        == 143
    )
    out = cli(*fit, "--trainer.devices", after, env={"LOADS": "second"}).ok().out

    assert f"may not be bit-exact: it ran on {before} ranks and now has {after}" in out
    assert f"effective batch goes from {4 * before} to {4 * after} samples" in out
    assert summary(cli.cwd / "run")["step"] == steps
    if after > 1:
        seen = {int(index) for name in ("first", "second") for index in (cli.cwd / name).read_text().split()}
        assert seen == set(range(72))


def test_a_torn_line_of_metrics_is_harmless(cli):
    fit = ["fit", "--config", write_config(cli.cwd)]
    cli(*fit, "--run.dir", "whole").ok()
    cli(*fit, "--run.dir", "torn", env={"KILL": "step:15"}).killed()
    with (cli.cwd / "torn/metrics.jsonl").open("a") as file:
        file.write('{"step": 15, "ep')
    cli(*fit, "--run.dir", "torn").ok()
    assert rows(cli.cwd / "torn") == rows(cli.cwd / "whole")
