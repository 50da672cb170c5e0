import json
import random
import shutil
import sys

import numpy as np
import pytest
import torch
from helpers import slow, write_config

import pl_train
from pl_train import ConfigError
from pl_train.features.prediction.splitting import Splitter

PREDICT = ["predict", "--config", "config.yaml", "--run.dir", "run"]


def lines(folder):
    return [json.loads(line) for line in (folder / "predictions.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def alone(shared_cli):
    write_config(shared_cli.cwd, data={"val_size": 101})
    shared_cli(*PREDICT).ok()
    found = lines(shared_cli.cwd / "run/eval")
    assert [(line["index"], line["name"]) for line in found] == [(n, f"#{n}") for n in range(101)]
    return found


@pytest.fixture(autouse=True)
def config(cli):
    cli.add("loaders")
    write_config(cli.cwd, data={"val_size": 101})


@pytest.mark.parametrize("kind", [None, slow("shuffled"), slow("batch sampler"), "stream", slow("divided stream")])
def test_ranks_and_a_kill_give_the_lines_of_one_process(cli, alone, kind):
    flags = [*PREDICT, "--trainer.devices", 3, *(["--data", "loaders.Data", "--data.kind", kind] if kind else [])]
    assert cli(*flags, env={"KILL": "predict:3"}).status == -9
    with next((cli.cwd / "run/eval/predictions.parts").glob("rank-0-*")).open("ab") as part:
        part.write(b'0 100 {"ind')
    assert "Resuming from the predictions" in cli(*flags).ok().out
    assert lines(cli.cwd / "run/eval") == alone
    assert not (cli.cwd / "run/eval/predictions.parts").exists()


def test_a_killed_prediction_does_not_start_over(cli, alone):
    cli(*PREDICT, env={"KILL": "predict:21"}).killed()
    cli(*PREDICT, "--trainer.devices", 2, env={"LOADS": "loads"}).ok()
    assert sorted(map(int, (cli.cwd / "loads").read_text().split())) == list(range(80, 101))
    assert lines(cli.cwd / "run/eval") == alone


def test_independent_jobs_by_shard(cli, alone):
    job = ["predict", "--config", "config.yaml", "--prediction.dir", "out", "--prediction.shard"]
    assert "65 samples are still missing" in cli(*job, "0/3").ok().out
    assert not (cli.cwd / "out/predictions.jsonl").exists()
    for each in [cli.start(*job, "1/3"), cli.start(*job, "2/3", "--trainer.devices", 2)]:
        each.wait().ok()
    assert lines(cli.cwd / "out") == alone
    cli(*job, "3/3").refused("from 0 to n - 1")


def test_independent_jobs_by_range_and_a_doubled_part(cli, alone):
    cli(*PREDICT, "--prediction.range", "[50, 999]").ok()
    (part,) = (cli.cwd / "run/eval/predictions.parts").iterdir()
    twin = shutil.copy(part, part.with_name("twin.part"))
    doubled = cli(*PREDICT, "--prediction.range", "[0, 50]")
    assert doubled.status == 1 and "predicted twice" in doubled.out
    twin.unlink()
    cli(*PREDICT).ok()
    assert lines(cli.cwd / "run/eval") == alone


@pytest.mark.parametrize(
    ("change", "word"),
    [
        (["--seed_everything", 8], "other weights"),
        (["--data.val_size", 7], "other data"),
        slow(["--trainer.precision", "bf16-mixed"], "other precision"),
    ],
)
def test_an_earlier_result_is_not_overwritten_unasked(cli, alone, change, word):
    cli(*PREDICT).ok()
    assert "is complete" in cli(*PREDICT, "--data.batch_size", 9).ok().out
    cli(*PREDICT, *change).refused(word, "--prediction.overwrite")
    assert lines(cli.cwd / "run/eval") == alone
    cli(*PREDICT, *change, "--prediction.overwrite").ok()
    assert "is complete" in cli(*PREDICT, *change).ok().out
    assert lines(cli.cwd / "run/eval") != alone or word == "other precision"


def test_a_limit_and_the_users_own_writer(cli, alone):
    assert (
        cli(*PREDICT, "--trainer.limit_predict_batches", 2, "--trainer.callbacks+=loaders.Writer")
        .ok()
        .out.count("written")
        == 2
    )
    assert lines(cli.cwd / "run/eval") == alone[:8]


def split(output, count):
    return Splitter().split(output, count)


def predict(cli, form, overrides=None, **arguments):
    """In a fork: the result of `Run.predict`, and the file's lines."""
    model = {"class_path": "outputs.Net", "init_args": {"form": form, **arguments}}
    run = pl_train.Run({"model": model, "trainer": {"accelerator": "cpu"}, "run": {"dir": "run", "quiet": True}})
    return run, run.predict(overrides or {}), lines(cli.cwd / "run/eval")


@pytest.mark.parametrize("streams", [False, slow(True)])
def test_each_samples_line_is_its_own_at_any_batch_size(cli, streams):
    def work():
        sys.path.insert(0, ".")
        from outputs import FORMS

        for form, (_, line) in FORMS.items():
            for batch_size, size in [(1, 2), (2, 4), (3, 6), (4, 9)] if line else ():
                shutil.rmtree("run", ignore_errors=True)
                run, _, found = predict(cli, form, batch_size=batch_size, size=size, streams=streams)
                assert [each.get("prediction", each) for each in found] == list(map(line, range(size))), (
                    form,
                    batch_size,
                )
                assert sum(run.model.calls) == size

    cli.add("outputs")
    cli.fork(work).wait().ok()


@pytest.mark.parametrize(("form", "batch_size"), [("scalars", 2), ("time first", 3), ("constant list", 3)])
def test_values_that_are_only_by_chance_as_many_as_the_samples_are_refused(cli, form, batch_size):
    cli.add("outputs")
    flags = ["--model.form", form, "--model.batch_size", batch_size, "--model.size", 7]
    cli("predict", "--model", "outputs.Net", *flags).refused("Return a tensor")
    assert list(cli.cwd.rglob("*.part")) == [] and len(list(cli.cwd.rglob("*.doubtful"))) == (form != "scalars")


@pytest.mark.parametrize("devices", [1, slow(2)])
def test_what_is_returned_agrees_with_the_file(cli, devices):
    def work():
        for _ in range(2):
            _, returned, found = predict(cli, "random", {"return_predictions": True, "trainer.devices": devices})
            assert torch.cat(returned).tolist() == [each["prediction"] for each in found] and len(found) == 6

    cli.add("outputs")
    cli.fork(work).wait().ok()


def test_an_error_keeps_the_finished_predictions(cli):
    cli.add("outputs")
    flags = ["predict", "--model", "outputs.Net", "--model.form", "unbound", "--run.dir"]
    assert cli(*flags, "new", "--model.breaks_at", 4).status == 2
    assert len(next(cli.cwd.glob("new/eval/predictions.parts/*")).read_bytes().splitlines()) == 4
    cli(*flags, "run").ok()
    before = (cli.cwd / "run/eval/predictions.jsonl").read_bytes()
    assert cli(*flags, "run", "--model.breaks_at", 4, "--prediction.overwrite").status == 2
    assert (cli.cwd / "run/eval/predictions.replaced.jsonl").read_bytes() == before


def test_any_output_splits_into_its_samples():
    draw = random.Random(0)
    for _ in range(50):
        count, width = draw.randint(1, 4), draw.randint(1, 4)
        table, texts = torch.arange(count * width).view(count, width), [f"text {n}" for n in range(count)]
        rows = table.tolist()
        assert split(table, count) == split(np.array(rows), count) == rows
        assert split(texts, count) == texts
        pairs = [list(pair) for pair in zip(rows, texts, strict=True)]
        assert count == 2 or split((table, texts), count) == pairs
        assert split([{"a": text} for text in texts], count) == [{"a": text} for text in texts]
        nested = split({"a": {"b": table}, "model": "v1"}, count)
        assert nested == [{"a": {"b": row}, "model": "v1"} for row in rows]
    with pytest.raises(ConfigError, match="3 items for a batch of 2"):
        split(torch.zeros(3), 2)
