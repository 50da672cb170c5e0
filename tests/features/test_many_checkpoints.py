"""The history of evaluations, `ckpt_path: all`, and averages."""

import json
import shutil

import pytest
import torch
from helpers import column, slow, summary, weights, write_config
from safetensors.torch import load_file

import pl_train


@pytest.fixture(scope="module")
def trained(shared_cli):
    keys = {"model": {"norm": True, "lr": 0.3}, "checkpoint": {"keep_best": 2, "keep_every": 25}}
    write_config(shared_cli.cwd, trainer={"max_epochs": 4}, **keys)
    shared_cli("fit", "--config", "config.yaml", "--run.dir", "run").ok()
    return shared_cli.cwd / "run"


@pytest.fixture
def run(cli, trained):
    return shutil.copytree(trained, cli.cwd / "run")  # which makes copies of the hard links


def history(run):
    return [json.loads(line) for line in (run / "eval/history.jsonl").read_text().splitlines() if line.endswith("}")]


def test_each_evaluation_is_added_with_its_checkpoint_step_and_changed_keys(cli, run):
    cli("validate", "--config", "run").ok()
    with (run / "eval/history.jsonl").open("a") as file:
        file.write('{"torn')
    cli("test", "--config", "run", "--ckpt_path", "step:3", "--data.val_size", 5, "--trainer.limit_test_batches=1").ok()
    first, second = history(run)
    best = summary(run)["best"]
    assert [first[key] for key in ("command", "checkpoint", "step", "changes", "is_default")] == [
        *("validate", "run/checkpoints/best.ckpt", best["step"], {}, True)
    ]
    assert first["metrics"]["val_loss"] == best["value"]
    assert (second["checkpoint"], second["step"], second["is_default"]) == ("step:3", 3, False)
    assert second["changes"] == {"data.init_args.val_size": 5, "trainer.limit_test_batches": 1}
    assert second["metrics"] == json.loads((run / "eval/test.json").read_text())


@pytest.mark.parametrize("devices", [1, slow(2)])
def test_all_takes_each_kept_state_once(cli, run, devices):
    losses = dict(zip((10, 20, 30, 40), column(run, "val_loss"), strict=True))
    steps = sorted({25, 40, *sorted(losses, key=losses.get)[:2]})
    cli("validate", "--config", "run", "--ckpt_path", "all", "--trainer.devices", devices).ok()
    found = {each["step"]: each["metrics"]["val_loss"] for each in history(run)}
    assert [each["step"] for each in history(run)] == steps
    assert {step: found[step] for step in steps if step != 25} == pytest.approx(
        {step: losses[step] for step in steps if step != 25}
    )
    assert json.loads((run / "eval/validate.json").read_text())["val_loss"] == pytest.approx(min(losses.values()))
    for command in (["fit"], ["predict"], ["export", "--out", "w.safetensors"]):
        cli(*command, "--config", "run", "--ckpt_path", "all").refused("all is for validate and test")

    def notebook():
        assert {"best.ckpt", "history-25.ckpt"} <= pl_train.Run("run").test({"ckpt_path": "all"}).keys()

    cli.fork(notebook).wait().ok()


def test_a_list_is_averaged_by_export_and_by_weights(cli, run):
    cli("export", "--config", "run", "--ckpt_path", "step:3", "--out", "early.safetensors").ok()
    states = [load_file(cli.cwd / "early.safetensors"), weights(run, "history-25"), weights(run)]
    names = ["step:3", "run/checkpoints/history-25.ckpt", "last"]
    cli("export", "--config", "run", "--ckpt_path", f"[{', '.join(map(repr, names))}]", "--out", "a.safetensors").ok()
    paths = f"[early.safetensors, {names[1]}, run/checkpoints/last.ckpt]"
    cli("export", "--config", "run", "--weights.path", paths, "--out", "b.safetensors").ok()
    expected = {name: torch.stack([each[name] for each in states]).double().mean(0).float() for name in states[0]}
    expected["encoder.1.num_batches_tracked"] = torch.tensor(40)
    for name in "ab":
        torch.testing.assert_close(load_file(cli.cwd / f"{name}.safetensors"), expected, rtol=1e-6, atol=1e-9)
    for flags in (["--weights", paths], ["--weights.path", "a.safetensors"]):
        cli("validate", "--config", "run", *flags).ok()
    averaged, exported = history(run)
    assert averaged["metrics"] == exported["metrics"] and averaged["checkpoint"].startswith("the average of early")
    out = (
        cli("fit", "--config", "run", "--run.dir", "tuned", "--weights.path", paths, "--trainer.max_steps", 1).ok().out
    )
    assert "tensors from the average of" in out
    assert "is finished" in cli("fit", "--config", "tuned").ok().out


def test_a_list_of_weights_without_their_moving_averages(cli):
    write_config(cli.cwd, trainer={"max_epochs": 1}, ema={"decay": 0.9}, checkpoint={"keep_every": 4})
    cli("fit", "--config", "config.yaml", "--run.dir", "run").ok()
    paths = "[run/checkpoints/history-4.ckpt, run/checkpoints/last.ckpt]"
    for key in ("ckpt_path", "weights"):
        cli("export", "--config=run", f"--{key}={paths}", "--ema=false", f"--out={key}.safetensors").ok()
    torch.testing.assert_close(*(load_file(cli.cwd / f"{key}.safetensors") for key in ("ckpt_path", "weights")))


def test_all_takes_the_files_of_the_users_own_callback(cli):
    callback = {"class_path": "ModelCheckpoint", "init_args": {"save_top_k": -1, "save_weights_only": True}}
    write_config(cli.cwd, trainer={"max_epochs": 3, "callbacks": [callback]})
    cli("fit", "--config", "config.yaml", "--run.dir", "run").ok()
    cli("validate", "--config", "run", "--ckpt_path", "all").ok()
    found = {each["step"]: each["metrics"]["val_loss"] for each in history(cli.cwd / "run")}
    assert found == pytest.approx(dict(zip((10, 20, 30), column(cli.cwd / "run", "val_loss"), strict=True)))


def test_what_cannot_be_averaged_is_refused(cli, run):
    cli("fit", "--config", "run", "--run.dir", "wide", "--model.width", 8, "--trainer.max_steps", 1).ok()
    export = ["export", "--config", "run", "--out", "w.safetensors"]
    cli(*export, "--ckpt_path", "[run, wide]").refused("cannot be averaged", "embedding.weight")
    cli(*export, "--ckpt_path", "[]").refused("a list of them")
    cli(*export, "--weights.path", "[]").refused("empty list")
    cli(*export, "--weights.path", "[run, absent]").refused("no file or run directory absent")
    cli("validate", "--config", "run", "--ckpt_path", "[best, last]").refused("give it as weights.path")


def test_a_folder_of_runs_is_evaluated_run_by_run(cli, run):
    for name in ("a", "b", "c"):
        shutil.copytree(run, cli.cwd / "sweep" / name)
    shutil.rmtree(cli.cwd / "sweep/a/checkpoints")
    (cli.cwd / "sweep/b/checkpoints/best.ckpt").write_bytes(b"")
    result = cli("validate", "--config", "sweep", "--data.val_size", 4)
    assert result.status == 1 and "sweep/a is left out" in result.out and "sweep/b failed" in result.out
    assert [each["changes"] for each in history(cli.cwd / "sweep/c")] == [{"data.init_args.val_size": 4}]
    cli("validate", "--config", "sweep", "--run.dir", "new").refused("Leave out --run.dir")
