import json
import re
import shutil

import pytest
from helpers import (
    assert_same_run,
    assert_same_weights,
    column,
    remarks,
    rows,
    slow,
    stock_weights,
    weights,
    write_config,
)


def expected(size):
    mean = (size - 1) / 2
    exact = {"mean": mean, "each_step_epoch": mean, "metric": mean, "synced": sum(n * n for n in range(size)) / size}
    return exact | {"count": size, "collected": size, "highest": size - 1} | ({"rare": 1} if size == 101 else {})


def evaluate(cli, command, devices, **data):
    cli.add("counting")
    data = {"class_path": "counting.Data", "init_args": {"val_size": 101, **data}}
    config = write_config(
        cli.cwd, model={"class_path": "counting.Net"}, data=data, trainer={"devices": devices, "max_epochs": 2}
    )
    cli(command, "--config", config, "--run.dir", "run").ok()
    return json.loads((cli.cwd / f"run/eval/{command}.json").read_text()) if command != "fit" else None


@pytest.mark.parametrize(
    ("command", "devices", "size"),
    [("validate", 1, 101), slow("validate", 2, 101), ("test", 3, 101), ("validate", 3, 2), slow("validate", 3, 13)],
)
def test_each_sample_counts_once(cli, command, devices, size):
    assert evaluate(cli, command, devices, val_size=size) == pytest.approx(expected(size), rel=1e-6)


@pytest.mark.parametrize(
    "kind",
    [slow("generator"), "sampler", "stream", slow("subset")],
    ids=["shuffled", "own sampler", "uneven stream", "batch sampler"],
)
def test_other_loaders(cli, kind):
    assert evaluate(cli, "validate", 3, kind=kind) == pytest.approx(expected(101), rel=1e-6)


def test_several_loaders(cli):
    metrics = evaluate(cli, "validate", 3, kind="several")
    assert (metrics["mean/dataloader_idx_0"], metrics["mean/dataloader_idx_1"]) == pytest.approx((50, 0.5))
    assert (metrics["count/dataloader_idx_0"], metrics["count/dataloader_idx_1"]) == (101, 2)


@pytest.mark.parametrize("size", [101, slow(2)])
def test_validation_inside_fit(cli, size):
    evaluate(cli, "fit", 3, val_size=size)
    for name, value in expected(size).items():
        assert column(cli.cwd / "run", name) == pytest.approx([value] * 2, rel=1e-6)


def test_lightnings_padding_can_be_had_back(cli):
    evaluate(cli, "validate", 2)
    cli("validate", "--config", "run", "--evaluation.exact", "false").ok()
    assert json.loads((cli.cwd / "run/eval/validate.json").read_text())["collected"] == 102


def tally(cli, command, model, trainer=None, size=9, **more):
    """Run tallying.py's `model`, a name or a name with arguments. With the defaults, rank 1 has a batch too few."""
    cli.add("tallying")
    name, arguments = (model, {}) if isinstance(model, str) else model
    model = {"class_path": f"tallying.{name}", "init_args": arguments}
    trainer = {"devices": 2, "max_epochs": 2, "num_sanity_val_steps": 0} | (trainer or {})
    config = write_config(cli.cwd, model=model, trainer=trainer, **{"data": {"val_size": size, "size": 16}} | more)
    return cli(command, "--config", config, "--run.dir", "run").ok()


def scores(cli):
    return json.loads((cli.cwd / "run/eval/validate.json").read_text())


def doubts(result):
    """The reasons why the evaluation may count samples twice, without line numbers."""
    lines = [line for line in remarks(result.out) if line.startswith("This evaluation may count some samples twice.")]
    return [re.sub(r":\d+", "", each) for line in lines for each in line.partition("undone: ")[2][:-1].split("; ")]


FSDP = {"class_path": "ModelParallelStrategy", "init_args": {"data_parallel_size": 2, "tensor_parallel_size": 1}}
ZERO_3 = {"stage": 3, "config": {"zero_optimization": {"stage3_param_persistence_threshold": 0}}}


@pytest.mark.parametrize(
    ("model", "trainer", "more"),
    [
        pytest.param(("Everywhere", {"barrier": True}), {}, {}, id="filler"),
        pytest.param("Everywhere", {}, {}, id="skipped", marks=pytest.mark.slow),
        pytest.param("Everywhere", {"devices": 3}, {"size": 2}, id="empty rank", marks=pytest.mark.slow),
        pytest.param("Sharded", {"strategy": FSDP}, {}, id="fsdp", marks=pytest.mark.slow),
        pytest.param("Everywhere", {}, {"zero": {"stage": 2}}, id="zero 2", marks=pytest.mark.slow),
        pytest.param("Everywhere", {}, {"zero": ZERO_3}, id="zero 3", marks=pytest.mark.slow),
    ],
)
def test_a_sample_counts_once_wherever_it_is_counted(cli, model, trainer, more):
    result = tally(cli, "fit", model, trainer, checkpoint={"monitor": "logged", "mode": "max"}, **more)
    validations = [row for row in rows(cli.cwd / "run") if "logged" in row]
    assert [len(row) for row in validations] == [26, 26]
    for row in validations:
        assert {name for name, value in row.items() if value != more.get("size", 9)} <= {"step", "epoch"}, row
    assert doubts(result) == []


@pytest.mark.parametrize(("command", "size"), [("fit", 9), slow("fit", 1), slow("validate", 9)])
def test_no_filler_runs_unless_a_collective_needs_it(cli, command, size):
    result = tally(cli, command, "Writing", {"max_epochs": 1}, size)
    for files in ("appended.txt", "handle*.txt"):
        assert sorted(int(n) for each in cli.cwd.glob(files) for n in each.read_text().split()) == [*range(size)]
    assert doubts(result) == []


def test_what_a_filler_leaves_behind_is_said_once(cli):
    changed = ("handle", "large", "queue", "ids", "numbers", "dataset")
    assert doubts(tally(cli, "fit", ("Writing", {"gathers": True}))) == [
        *["tallying.py writes a file"] * 2,
        "tallying.py sends its data to the other ranks",
        *(f"it changes self.{name}" for name in changed),
    ]


@pytest.mark.parametrize("kind", ["metric", slow("none"), slow("compiled"), slow("group")])
def test_a_collective_that_only_the_last_step_calls_for_does_not_hang(cli, kind):
    tally(cli, "validate", ("LateCollectives", {"kind": kind}), distributed={"timeout_minutes": 2})
    assert scores(cli) == {"cached": 9} | ({"count": 9} if kind == "metric" else {})


@pytest.mark.slow
def test_a_skipped_step_leaves_the_generators_as_lightnings_padding_does(cli):
    tally(cli, "fit", "Noisy")
    assert_same_weights(weights(cli.cwd / "run"), stock_weights(cli, "config.yaml"))


@pytest.mark.parametrize(
    ("command", "devices", "seed"), [("validate", 2, 5), slow("validate", 3, None), slow("fit", 2, None)]
)
def test_any_sampler_gives_the_samples_that_it_gives_one_rank(cli, command, devices, seed):
    more = {"data": {"class_path": "tallying.Loaders"}, "evaluation": {"seed": seed}, "checkpoint": {"keep_best": 0}}
    for each in (1, devices):
        shutil.rmtree(cli.cwd / "run", ignore_errors=True)
        tally(cli, command, "Listing", {"devices": each}, **more)
    passes = list(map(json.loads, (cli.cwd / "seen.jsonl").read_text().splitlines()))
    for seen in passes:
        assert {name for name in seen if seen[name] != [*range(13)]} == {"drawn by weight", "drawn by ratio"}
    for alone, together in zip(passes[: len(passes) // 2], passes[len(passes) // 2 :], strict=True):
        assert len(together["drawn by weight"]) == 9 and together["drawn by ratio"] == alone["drawn by ratio"]
        assert together == alone or seed is None  # DDP seeds anew when it starts


@pytest.mark.slow
def test_a_validation_sampler_with_its_own_generator_resumes_on_two_ranks(cli):
    cli.add("tallying")
    data, trainer = {"class_path": "tallying.Reshuffled"}, {"devices": 2, "limit_val_batches": 2}
    fit = ["fit", "--config", write_config(cli.cwd, data=data, trainer=trainer), "--run.dir"]
    cli(*fit, "whole").ok()
    cli(*fit, "killed", env={"KILL": "step:8"}).killed()
    cli(*fit, "killed").ok()
    assert_same_run(cli.cwd / "killed", cli.cwd / "whole")
