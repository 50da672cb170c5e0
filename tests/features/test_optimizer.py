import math
import random

import pytest
import torch
from helpers import checkpoint, column, rows, write_config

from pl_train import ConfigError, WarmupCosine, WarmupLinear, WarmupStep

FIT = ["fit", "--config", "config.yaml", "--run.dir", "run", "--trainer.log_every_n_steps", 1]


def rates(run):
    """The rate that each optimizer step used."""
    return [row["lr"] for row in rows(run) if "train_loss_step" in row]


def curve(kind, steps, **arguments):
    groups = [{"params": [torch.zeros(1)], "lr": 1.0}, {"params": [torch.zeros(1)], "lr": 0.1}]
    optimizer = torch.optim.SGD(groups)
    scheduler, seen = kind(optimizer, total_steps=steps, **arguments), []
    for _ in range(steps + 1):
        seen.append(scheduler.get_last_lr())
        optimizer.step()
        scheduler.step()
    return seen


@pytest.mark.parametrize("kind", [WarmupCosine, WarmupLinear, WarmupStep])
def test_every_schedule_rises_falls_and_keeps_the_ratios(kind):
    draw = random.Random(0)
    for _ in range(30):
        steps, floor = draw.randint(20, 200), draw.random()
        warmup = draw.randint(1, steps // 3)
        first, second = zip(*curve(kind, steps, warmup_steps=warmup, min_lr=floor), strict=True)
        assert first[:warmup] == pytest.approx([(n + 1) / warmup for n in range(warmup)])
        assert list(first[warmup:]) == sorted(first[warmup:], reverse=True)
        assert first[-1] == pytest.approx(max(floor, 0.01) if kind is WarmupStep else floor)
        assert second == pytest.approx([rate / 10 for rate in first])


def test_a_floor_above_the_rate_is_refused():
    with pytest.raises(ConfigError, match="min_lr"):
        curve(WarmupCosine, 5, min_lr=2)


def test_the_schedule_finds_the_runs_length_with_accumulation_and_ranks(cli):
    scheduler = {"class_path": "pl_train.WarmupCosine", "init_args": {"warmup_steps": 2}}
    write_config(cli.cwd, lr_scheduler=scheduler, trainer={"accumulate_grad_batches": 2, "devices": 2})
    cli(*FIT).ok()
    assert rates(cli.cwd / "run") == pytest.approx(
        [0.005, 0.01, *(0.005 * (1 + math.cos(math.pi * n / 7)) for n in range(7))]
    )


def test_an_endless_stream_needs_a_length(cli):
    write_config(cli.cwd, lr_scheduler="pl_train.WarmupLinear", data={"kind": "stream"})
    cli(*FIT).refused("trainer.max_steps")


HALVING = {"class_path": "StepLR", "init_args": {"step_size": 1, "gamma": 0.5}}
CONSTANT = {"class_path": "torch.optim.lr_scheduler.ConstantLR", "init_args": {"factor": 0.1, "total_iters": 9}}
INNER = [CONSTANT, HALVING]


@pytest.mark.parametrize("model", ["toy.Net", "toy.ByHand"])
@pytest.mark.parametrize(
    ("scheduler", "expected"),
    [
        (HALVING, [1, 1, 0.5, 0.5]),
        (HALVING | {"interval": "step"}, [1, 0.5, 0.25, 0.125]),
        (
            {"class_path": "SequentialLR", "init_args": {"schedulers": INNER, "milestones": [2]}, "interval": "step"},
            [0.1, 0.1, 1, 0.5],
        ),
        ({"class_path": "ChainedScheduler", "init_args": {"schedulers": INNER}}, [0.1, 0.1, 0.05, 0.05]),
    ],
    ids=["per epoch", "per step", "sequential", "chained"],
)
def test_torch_schedulers_on_the_modules_own_optimizer(cli, model, scheduler, expected):
    write_config(
        cli.cwd, model={"class_path": model}, lr_scheduler=scheduler, data={"size": 8}, trainer={"max_epochs": 2}
    )
    cli(*FIT).ok()
    assert rates(cli.cwd / "run") == pytest.approx([0.01 * factor for factor in expected])


def test_the_modules_own_warmup_steps_with_the_optimizer_and_yields_to_the_configs(cli):
    cli.add("own")
    write_config(cli.cwd, model={"class_path": "own.Scheduled"}, trainer={"max_steps": 4})
    cli(*FIT).ok()
    assert rates(cli.cwd / "run") == pytest.approx([0.005, 0.01, 0.01, 0.005])
    out = cli(*FIT, "--run.dir", "other", "--lr_scheduler", "ExponentialLR", "--lr_scheduler.gamma", 0.5).ok().out
    assert "in place of the module's scheduler" in out and rates(cli.cwd / "other") == [0.01] * 4


def test_a_yaml_optimizer_trains_what_configure_model_makes(cli):
    cli.add("own")
    write_config(cli.cwd, model={"class_path": "own.Late"}, optimizer="Adam", trainer={"max_steps": 2})
    cli(*FIT).ok()
    assert checkpoint(cli.cwd / "run")["state_dict"]["late"] != 1


def test_torchs_plateau_scheduler_follows_the_monitor(cli):
    scheduler = {
        "class_path": "torch.optim.lr_scheduler.ReduceLROnPlateau",
        "init_args": {"patience": 0, "threshold": 0.9},
    }
    write_config(cli.cwd, lr_scheduler=scheduler)
    cli(*FIT).ok()
    assert sorted(set(column(cli.cwd / "run", "lr"))) == pytest.approx([0.001, 0.01])
