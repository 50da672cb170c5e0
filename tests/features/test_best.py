"""The best checkpoint is the best, and holds the weights that were scored."""

import json

import pytest
import safetensors.torch
import torch
from helpers import (
    assert_same_run,
    assert_same_weights,
    checkpoint,
    column,
    remarks,
    rows,
    slow,
    summary,
    weights,
    write_config,
)

from pl_train.features.checkpoint.direction import mode_in_name

FIT = ["fit", "--config", "config.yaml", "--run.dir"]


@pytest.fixture(autouse=True)
def modules(cli):
    cli.add("scoring")


def scripted(*names, **more):
    return {"class_path": "scoring.Scripted", "init_args": {"names": list(names), **more}}


def callback(name, **arguments):
    return {"class_path": name, "init_args": arguments}


def scored(cli, run="run", *flags):
    cli("validate", "--config", run, *flags).ok()
    return json.loads((cli.cwd / run / "eval/validate.json").read_text())["val_loss"]


@pytest.mark.parametrize(
    ("mode", "names"),
    [
        (
            "max",
            "val_acc val/Accuracy acc1 valAcc val_f1 BinaryF1Score val_mIoU mAP_50 val/map_50 rougeL val/psnr AUROC r2",
        ),
        ("min", "val_loss dice_loss loss_iou top1_error acc_error val/MSE wer perplexity"),
        (None, "score val_score access mapping acc_drop error_detection_f1 dist val"),
        (None, "val_dice_ce depth_map_l1 depth_map fpr_at_95_recall pearson_distance val_1-dice val_misclass_acc"),
    ],
)
def test_only_an_unmistakable_word_tells_the_direction(mode, names):
    assert {name: mode_in_name(name) for name in names.split()} == dict.fromkeys(names.split(), mode)


@pytest.mark.parametrize(
    ("model", "monitor", "callbacks", "line", "step"),
    [
        (scripted("val_acc"), "val_acc", [], "val_acc, highest is best (by its name)", 20),
        (scripted("score"), "score", [], "score, lowest is best (assumed", 10),
        (scripted("error", as_metric=True), "error", [], "highest is best (by Quality.higher_is_better)", 20),
        (
            scripted("x"),
            None,
            [callback("EarlyStopping", monitor="x", mode="max")],
            "x, highest is best (by your E",
            20,
        ),
        slow(scripted("f1"), "f1", [callback("ModelCheckpoint", monitor="f1", dirpath="x")], "f1, lowest is best", 10),
        slow(
            scripted("val_loss", "x"), None, [callback("EarlyStopping", monitor="x", mode="max")], "val_loss, low", 10
        ),
        slow(scripted("val/loss"), None, [], "val/loss, lowest is best", 10),
    ],
)
@pytest.mark.parametrize("sanity_steps", [2, slow(0)])
def test_the_metric_and_its_direction_are_found(cli, model, monitor, callbacks, line, step, sanity_steps):
    trainer = {"callbacks": callbacks, "num_sanity_val_steps": sanity_steps}
    write_config(cli.cwd, model=model, trainer=trainer, checkpoint={"monitor": monitor})
    out = cli(*FIT, "run", env={"KILL": "step:25"}).killed().out
    assert line in (out.partition("\nstep ")[0] if sanity_steps else out)
    cli("fit", "--config", "run").ok()
    assert summary(cli.cwd / "run")["best"]["step"] == checkpoint(cli.cwd / "run", "best")["global_step"] == step


@pytest.mark.parametrize("command", ["fit", slow("check")])
def test_a_mode_that_is_contradicted_is_obeyed_with_a_warning(cli, command):
    write_config(cli.cwd, model=scripted("val_acc"), checkpoint={"monitor": "val_acc", "mode": "min"})
    out = cli(command, "--config", "config.yaml", "--run.dir", "run").ok().out
    assert out.count("checkpoint.mode is min, but by its name the highest val_acc is best") == 1
    assert command == "check" or summary(cli.cwd / "run")["best"]["step"] == 10


@pytest.mark.parametrize(
    ("model", "callbacks", "more"),
    [
        ("scoring.Exchanges", [], {}),
        ("toy.Net", ["scoring.Halves"], {}),
        ("toy.Net", ["scoring.ShrinksAfter"], {}),
        slow("toy.Net", ["scoring.Halves"], {"ema": {"decay": 0.5}}),
        slow("scoring.Exchanges", [], {"trainer": {"devices": 2}}),
        slow("scoring.Exchanges", [], {"trainer": {"max_steps": 4}}),
    ],
)
def test_best_holds_what_was_scored_and_a_resume_what_was_trained(cli, model, callbacks, more):
    trainer = {"callbacks": callbacks, **more.get("trainer", {})}
    write_config(cli.cwd, model={"class_path": model}, trainer=trainer, ema=more.get("ema"))
    cli(*FIT, "run", "--checkpoint.keep_best", 3).quiet()
    best = summary(cli.cwd / "run")["best"]["value"]
    assert scored(cli) == pytest.approx(best, rel=1e-6)
    # Without the hooks, which is how exported weights are used.
    cli("export", "--config", "run", "--out", "best.safetensors").ok()
    write_config(cli.cwd, "plain.yaml", weights={"path": "best.safetensors", "strict": False})
    cli("validate", "--config", "plain.yaml", "--run.dir", "plain").ok()
    assert json.loads((cli.cwd / "plain/eval/validate.json").read_text())["val_loss"] == pytest.approx(best, rel=1e-6)
    first = min(cli.cwd.glob("run/checkpoints/step-*"), default="run/checkpoints/best.ckpt")
    cli(*FIT, "branch", "--ckpt_path", first, "--trainer.max_steps", 30).ok()
    cli(*FIT, "run", "--trainer.max_steps", 30).ok()
    assert_same_weights(weights(cli.cwd / "branch"), weights(cli.cwd / "run"))


@pytest.mark.parametrize(
    "flags", [[], slow(["--trainer.devices", 2, "--data.batch_size", 2]), slow(["--ema.decay=0.5"])]
)
def test_a_run_that_ends_between_validations_validates_its_final_weights(cli, flags):
    saver = callback("ModelCheckpoint", dirpath="theirs", monitor="val_loss", save_top_k=-1, filename="{step}")
    write_config(cli.cwd, trainer={"callbacks": [saver], "max_epochs": -1})
    cli(*FIT, "run", *flags, "--trainer.max_steps", 17).quiet()
    best = summary(cli.cwd / "run")["best"]
    assert (best["step"], rows(cli.cwd / "run")[-1]["step"]) == (17, 16)
    assert scored(cli) == pytest.approx(best["value"]) == column(cli.cwd / "run", "val_loss")[-1]
    (state,) = torch.load(cli.cwd / "theirs/step=17.ckpt")["callbacks"].values()
    assert float(state["best_model_score"]) == column(cli.cwd / "run", "val_loss")[0]  # as in stock
    assert (cli.cwd / "run/lightning_logs/version_0/metrics.csv").read_text().count(str(best["value"])) == 0
    for name in ("run", "whole"):
        cli(*FIT, name, *flags, "--trainer.max_steps", 20).ok()
    assert_same_run(cli.cwd / "run", cli.cwd / "whole")


def test_that_validation_changes_nothing_and_can_be_turned_off(cli):
    write_config(cli.cwd, model={"class_path": "scoring.Restless"}, trainer={"max_steps": 14})
    with_it, without = (remarks(cli(*FIT, str(on), "--evaluation.at_end", on).ok().out) for on in (True, False))
    assert with_it == without and with_it[-1].startswith("at the end")
    assert_same_weights(weights(cli.cwd / "True"), weights(cli.cwd / "False"))
    assert rows(cli.cwd / "True")[:-1] == rows(cli.cwd / "False")
    assert [path.name for path in (cli.cwd / "own").iterdir()] == ["10.ckpt"]


@pytest.mark.parametrize("max_steps", [7, slow(10)])
def test_a_kill_in_that_validation_loses_nothing(cli, max_steps):
    write_config(cli.cwd, trainer={"max_steps": max_steps, "check_val_every_n_epoch": 5})
    cli(*FIT, "run", env={"KILL": "validation:2"}).killed()
    for name in ("run", "whole"):
        cli(*FIT, name).ok()
    assert_same_run(cli.cwd / "run", cli.cwd / "whole")
    cli(*FIT, "run", "--trainer.max_steps", 12, "--evaluation.at_end", False).ok()
    assert not (cli.cwd / "run/checkpoints/best.ckpt").exists()


def test_a_value_from_an_earlier_validation_is_not_credited_to_later_weights(cli):
    write_config(cli.cwd, model={"class_path": "scoring.Seldom"}, checkpoint={"keep_best": 3})
    cli(*FIT, "run", env={"KILL": "step:15"}).killed()
    cli(*FIT, "run").ok()
    assert sorted(path.name for path in cli.cwd.glob("run/checkpoints/step-*")) == ["step-10.ckpt", "step-30.ckpt"]


def test_the_average_of_16_bit_weights_is_kept_in_32(cli):
    write_config(cli.cwd, trainer={"precision": "bf16-true"}, ema={"decay": 0.999}, checkpoint={"every_steps": 7})
    cli(*FIT, "killed", env={"KILL": "step:16"}).killed()
    for name in ("killed", "run"):
        cli(*FIT, name).ok()
    assert_same_run(cli.cwd / "killed", cli.cwd / "run")
    assert not (cli.cwd / "run/checkpoints/final.ckpt").exists()
    last, previous = (checkpoint(cli.cwd / "run", name) for name in ("last", "previous"))
    now, before = (each["pl_train"]["averages"]["encoder.1.weight"] for each in (last, previous))
    assert now.dtype == torch.float32 and (now != before).all()  # near 1, where bfloat16 would not have moved
    assert torch.equal(last["state_dict"]["encoder.1.weight"], now.bfloat16())


def test_ema_false_evaluates_and_exports_the_trained_weights(cli):
    write_config(cli.cwd)
    cli(*FIT, "plain").ok()
    cli(*FIT, "run", "--ema").quiet()
    assert scored(cli, "run", "--ema=false", "--ckpt_path=last") == column(cli.cwd / "plain", "val_loss")[-1]
    cli("export", "--config", "run", "--ema=false", "--ckpt_path=last", "--out", "a.safetensors").ok()
    assert_same_weights(safetensors.torch.load_file(cli.cwd / "a.safetensors"), weights(cli.cwd / "plain"))
    cli("validate", "--config", "plain", "--ema").refused("no average")


@pytest.mark.parametrize(
    ("trainer", "reason"),
    [
        ({"callbacks": [callback("EarlyStopping", monitor="val_loss", patience=1)]}, "by early stopping: "),
        ({"max_steps": 3}, "at trainer.max_steps, 3"),
        slow({}, "at trainer.max_epochs, 3"),
        slow({"max_time": "00:00:00:01", "max_epochs": -1}, "at trainer.max_time"),
    ],
)
def test_the_output_says_why_training_ended_and_what_is_evaluated(cli, trainer, reason):
    write_config(cli.cwd, model=scripted("val_loss"), trainer=trainer)
    assert cli(*FIT, "run", "--run.quiet").ok().out == ""
    assert f"ended       {reason}" in (cli.cwd / "run/train.log").read_text()
    out, step = cli("validate", "--config", "run").ok().out, summary(cli.cwd / "run")["best"]["step"]
    assert f"best.ckpt, of step {step}\n" in out and "val_loss" in out
