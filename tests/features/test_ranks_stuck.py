"""Ranks that wait in different collectives. Each run would otherwise hang for 30 minutes, or abort."""

import re

import pytest
from helpers import free_port, remarks, slow, summary, write_config

FIT = ["fit", "--config", "config.yaml", "--run.dir", "run"]
MISMATCH = "The ranks wait in different collectives."


def configure(cli, fault, rank, devices=2, **more):
    cli.add("ranks_stuck")
    name = "StepsAlone" if fault == "steps_alone" else "Stuck"
    model = {"class_path": f"ranks_stuck.{name}", "init_args": {"fault": fault, "rank": rank}}
    write_config(cli.cwd, model=model, data=False, trainer={"devices": devices, "max_epochs": 1}, **more)


def line_of(cli, fault):
    lines = (cli.cwd / "ranks_stuck.py").read_text().splitlines()
    return f"ranks_stuck.py:{next(n for n, line in enumerate(lines, 1) if line.endswith(f'# {fault}'))} in "


def place_of(rank, out):
    (line,) = (line for line in out.splitlines() if re.match(rf"  ranks? (\d, )*{rank}[:,]", line))
    return line


def assert_failed(cli, result):
    assert result.status == 1 and result.out.count(MISMATCH) == 1 and "Traceback" not in result.out, result.out
    assert "usual causes" in result.out
    assert summary(cli.cwd / "run")["status"] == "failed"
    assert MISMATCH in (cli.cwd / "run/train.log").read_text()


@pytest.mark.parametrize(
    ("fault", "rank"),
    [
        ("other_sizes", 0),
        slow("other_sizes", 1),
        slow("gathers_alone", 0),
        slow("reduces_alone", 0),
        slow("reduces_alone", 1),
        slow("steps_alone", 1),
        slow("waits_at_the_end", 1),
    ],
)
def test_the_run_fails_with_the_users_line(cli, fault, rank):
    configure(cli, fault, rank)
    assert_failed(cli, result := cli(*FIT))
    assert line_of(cli, fault) in place_of(rank, result.out)


@pytest.mark.slow
def test_a_step_that_one_of_three_ranks_skips(cli):
    configure(cli, "skips", 1, devices=3)
    assert_failed(cli, result := cli(*FIT))
    assert "ranks 0, 2: epoch 0, batch 3, in Lightning's LightningModule.backward, waiting in all_reduce" in result.out


@pytest.mark.slow
def test_unequal_numbers_of_batches(cli):
    configure(cli, "more_batches", 1)
    assert_failed(cli, result := cli(*FIT))
    assert "epoch 0, batch 4, its last" in place_of(0, result.out) and "batch 4, in" in place_of(1, result.out)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "rank"), [("skips", 1), ("other_sizes", 1)])
def test_under_a_launcher(cli, fault, rank):
    configure(cli, fault, rank)
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    started = [cli.start(*FIT, env=job | {"RANK": n, "LOCAL_RANK": n}) for n in (0, 1)]
    first, second = (each.wait() for each in started)
    assert_failed(cli, first)
    assert second.status == 1


@pytest.mark.slow
def test_a_notebook_gets_an_exception_and_can_train_again(cli):
    def cells():
        import threading

        import pl_train
        from pl_train.errors import TrainingError

        with pytest.raises(TrainingError, match=MISMATCH):
            pl_train.Run("config.yaml", {"run.dir": "run"}).fit()
        assert threading.active_count() == 1
        pl_train.Run("config.yaml", {"run.dir": "again", "model.fault": "none"}).fit()

    configure(cli, "skips", 1)
    cli.fork(cells).wait().ok()
    assert [summary(cli.cwd / name)["status"] for name in ("run", "again")] == ["failed", "finished"]


@pytest.mark.slow
def test_a_slow_rank_that_has_sent_more_messages_is_waited_for(cli):
    configure(cli, "sends", 0, devices=3)
    cli(*FIT).quiet()


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_a_slow_rank_gets_a_notice_and_is_waited_for(cli, rank):
    configure(cli, "slow", rank, distributed={"timeout_minutes": 0.4})
    out = cli(*FIT).ok().out
    assert remarks(out)[0].startswith("Ranks have waited") and len(remarks(out)) == 3, out
    assert line_of(cli, "slow") in place_of(rank, out) and "backward, waiting in all_reduce" in place_of(1 - rank, out)
