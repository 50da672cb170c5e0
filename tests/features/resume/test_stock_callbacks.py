"""Every callback that ships with Lightning resumes exactly."""

import inspect

import pytest
from helpers import assert_same_run, assert_same_weights, matrix, remarks, weights, write_config
from lightning.pytorch import callbacks


def stock(name, **arguments):
    return {"class_path": f"lightning.pytorch.callbacks.{name}", "init_args": arguments}


def pruning(**arguments):
    return stock("ModelPruning", pruning_fn="l1_unstructured", amount=0.2, **arguments)


SWA = stock("StochasticWeightAveraging", swa_lrs=0.02, swa_epoch_start=2, annealing_epochs=2, device="cpu")
CASES = {
    "LearningRateFinder": stock("LearningRateFinder", num_training_steps=14, min_lr=1e-3, max_lr=0.03),
    "a finder in a later epoch": "tuning.LateFinder",
    "BatchSizeFinder": stock("BatchSizeFinder", init_val=4, max_trials=1, steps_per_trial=2),
    "StochasticWeightAveraging": SWA,
    "ModelPruning": pruning(),
    "pruning that is not permanent": pruning(make_pruning_permanent=False, use_lottery_ticket_hypothesis=False),
    "pruning by layer after validation": pruning(use_global_unstructured=False, prune_on_train_epoch_end=False),
    "random pruning": stock("ModelPruning", pruning_fn="random_unstructured", amount=0.1, resample_parameters=True),
    "BackboneFinetuning": stock("BackboneFinetuning", unfreeze_backbone_at_epoch=1, train_bn=False),
    "EMAWeightAveraging": stock("EMAWeightAveraging", decay=0.8, update_every_n_steps=2),
    "WeightAveraging": stock("WeightAveraging"),
    "GradientAccumulationScheduler": stock("GradientAccumulationScheduler", scheduling={1: 2}),
    "EarlyStopping": stock("EarlyStopping", monitor="val_loss", patience=2, min_delta=9.0),
    "LearningRateMonitor": stock("LearningRateMonitor", logging_interval="step", log_momentum=True),
    "ModelCheckpoint": stock("ModelCheckpoint", monitor="val_loss", save_top_k=2),
    "SpikeDetection": stock("SpikeDetection", window=3, warmup=2, atol=99.0),
    "Timer": stock("Timer", duration="00:01:00:00"),
}
# These only show or write what happens, or are bases of the above.
WITHOUT_STATE = {
    *("BaseFinetuning", "BasePredictionWriter", "Callback", "Checkpoint", "DeviceStatsMonitor", "LambdaCallback"),
    *("ModelSummary", "OnExceptionCheckpoint", "ProgressBar", "RichModelSummary", "RichProgressBar"),
    *("ThroughputMonitor", "TQDMProgressBar"),
}


def test_each_callback_is_accounted_for():
    assert {name for name, each in vars(callbacks).items() if inspect.isclass(each)} <= CASES.keys() | WITHOUT_STATE


def fit_arguments(cli, callback):
    cli.add("tuning")
    model = {"class_path": "tuning.Tuned", "init_args": {"norm": True}}
    config = write_config(cli.cwd, model=model, data={"class_path": "tuning.Data"}, trainer={"callbacks": [callback]})
    return ["fit", "--config", config, "--checkpoint.every_steps", 1, "--run.dir"]


def assert_same_result(killed, whole):
    assert_same_run(killed, whole)
    if (whole / "checkpoints/final.ckpt").exists():
        assert_same_weights(weights(killed, "final"), weights(whole, "final"))


@pytest.mark.parametrize("case", matrix(CASES, ["LearningRateFinder", "ModelPruning"]))
def test_a_stock_callback_resumes_exactly(cli, case):
    fit = fit_arguments(cli, CASES[case])
    cli(*fit, "whole").ok()
    kills = ("batch:4", "epoch_end:1", "batch:3", "batch:4", "validation:2", "batch:3")
    outs = [cli(*fit, "killed", env={"KILL": kill}).killed().out for kill in kills]
    outs.append(cli(*fit, "killed").ok().out)
    assert not [line for out in outs for line in remarks(out) if "bit-exact" in line]
    assert_same_result(cli.cwd / "killed", cli.cwd / "whole")


@pytest.mark.parametrize("kill", matrix(["batch:31", "validation:10", "train_end:1"], ["batch:31"]))
def test_weight_averaging_resumes_in_and_after_its_extra_epoch(cli, kill):
    fit = fit_arguments(cli, SWA)
    if kill.startswith("batch"):  # a validation would clear the gradients, with which that epoch takes a step
        fit.insert(1, "--trainer.limit_val_batches=0")
    cli(*fit, "whole").ok()
    cli(*fit, "killed", env={"KILL": kill}).killed()
    assert "bit-exact" not in cli(*fit, "killed").ok().out
    assert_same_result(cli.cwd / "killed", cli.cwd / "whole")
