"""A schedule follows the run's metric and length, and the batch is the one that is printed."""

import pytest
from helpers import assert_same_run, checkpoint, column, remarks, rows, slow, write_config

FIT = ["fit", "--config", "config.yaml", "--run.dir"]
SGD = {"class_path": "SGD", "init_args": {"lr": 0.1}}
COSINE = {"class_path": "pl_train.WarmupCosine", "init_args": {"warmup_steps": 2}}
RISING = [0.1 * n for n in range(1, 9)]


@pytest.fixture(autouse=True)
def modules(cli):
    cli.add("scoring")


def plateau(cli, values, trainer=None, interval=None, data=None, **arguments):
    model = {"class_path": "scoring.Scripted", "init_args": {"names": ["val_acc"], "values": values}}
    arguments = {"patience": 0, "factor": 0.5} | arguments
    scheduler = {"class_path": "ReduceLROnPlateau", "init_args": arguments, "interval": interval}
    trainer = {"max_epochs": 6, "limit_train_batches": 4} | (trainer or {})
    write_config(
        cli.cwd,
        "config.yaml",
        model,
        data,
        trainer,
        optimizer=SGD,
        lr_scheduler=scheduler,
        checkpoint={"monitor": "val_acc"},
    )


def final_rates(run):
    return [group["lr"] for each in checkpoint(run)["optimizer_states"] for group in each["param_groups"]]


def test_a_plateau_scheduler_takes_the_runs_direction_also_on_a_resume(cli):
    plateau(cli, RISING)
    cli(*FIT, "run", env={"KILL": "step:11"}).killed()
    cli("fit", "--config", "run").quiet()
    assert set(column(cli.cwd / "run", "lr")) == {0.1}


def test_its_own_mode_is_obeyed_with_a_warning(cli):
    plateau(cli, RISING, mode="min")
    assert remarks(cli(*FIT, "run").ok().out) == ["Warning: lr_scheduler.mode is min, but the highest val_acc is best."]
    assert final_rates(cli.cwd / "run") == [0.1 / 2**5]


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"trainer": {"check_val_every_n_epoch": 2}}, 3),
        ({"interval": "step"}, 6),
        slow({"trainer": {"val_check_interval": 2}}, 6),  # once an epoch, as in Lightning
        slow({"trainer": {"val_check_interval": 7, "check_val_every_n_epoch": None}}, 3),
        slow({"data": {"class_path": "scoring.TwoLoaders"}}, 6),
        slow({"trainer": {"check_val_every_n_epoch": 2, "devices": 2}}, 3),
    ],
)
def test_it_counts_each_validation_once_however_often_they_come(cli, options, steps):
    plateau(cli, [0.5], **options)
    cli(*FIT, "killed", "--checkpoint.every_steps", 1, env={"KILL": "step:11"}).killed()
    for name in ("killed", "run"):
        cli(*FIT, name).ok()
    assert final_rates(cli.cwd / "run") == [0.1 / 2 ** (steps - 1)]
    assert_same_run(cli.cwd / "killed", cli.cwd / "run")


@pytest.mark.slow
def test_in_manual_optimization_it_waits_for_the_validations_too(cli):
    scheduler = {"class_path": "ReduceLROnPlateau", "init_args": {"patience": 0, "factor": 0.5, "threshold": 10}}
    trainer = {"max_epochs": 7, "check_val_every_n_epoch": 2, "limit_train_batches": 4}
    write_config(cli.cwd, model={"class_path": "toy.ByHand"}, trainer=trainer, lr_scheduler=scheduler)
    cli(*FIT, "killed", "--checkpoint.every_steps", 1, env={"KILL": "step:19"}).killed()
    for name in ("killed", "run"):
        cli(*FIT, name).ok()
    assert [each["last_epoch"] for each in checkpoint(cli.cwd / "run")["lr_schedulers"]] == [3, 3]
    assert_same_run(cli.cwd / "killed", cli.cwd / "run")


def test_a_metric_that_never_comes_is_refused(cli):
    plateau(cli, RISING)
    result = cli(*FIT, "run", "--checkpoint.monitor=null")
    assert result.status == 2 and "follows 'val_loss', which is never logged" in result.out


@pytest.mark.parametrize(
    ("model", "trainer", "more"),
    [
        ("toy.ByHand", {"max_steps": 30}, {}),
        slow("toy.ByHand", {}, {}),
        slow("toy.Net", {"max_epochs": 6}, {"interval": "epoch"}),
        (
            "toy.Net",
            {"callbacks": [{"class_path": "GradientAccumulationScheduler", "init_args": {"scheduling": {1: 5}}}]},
            {},
        ),
        ("scoring.Tunable", {"callbacks": ["scoring.Unfreezes"]}, {}),
    ],
)
def test_our_schedules_end_where_the_run_ends(cli, model, trainer, more):
    trainer = trainer | {"log_every_n_steps": 1}
    write_config(cli.cwd, model={"class_path": model}, trainer=trainer, lr_scheduler=COSINE | more)
    cli(*FIT, "run").ok()
    rates = column(cli.cwd / "run", "lr")
    assert final_rates(cli.cwd / "run") == pytest.approx([0] * len(final_rates(cli.cwd / "run")), abs=1e-9)
    assert 0 < rates[-1] < 0.2 * max(rates)  # and not earlier
    if model == "scoring.Tunable":  # the new group keeps the tenth that Lightning gives it
        assert column(cli.cwd / "run", "lr/1") == pytest.approx([each / 10 for each in column(cli.cwd / "run", "lr/0")])


@pytest.mark.parametrize(
    ("model", "interval", "steps"), [("toy.Net", "step", 1), slow("toy.Net", None, 2), slow("toy.ByHand", "step", 1)]
)
def test_inside_a_sequential_scheduler_too_and_on_a_resume(cli, model, interval, steps):
    inner = [{"class_path": "ConstantLR", "init_args": {"factor": 0.5}}, {"class_path": "pl_train.WarmupLinear"}]
    scheduler = {"class_path": "SequentialLR", "init_args": {"schedulers": inner, "milestones": [2]}}
    trainer = {"max_epochs": 3 * steps, "limit_train_batches": 2, "log_every_n_steps": 1}
    write_config(cli.cwd, model={"class_path": model}, trainer=trainer, lr_scheduler=scheduler | {"interval": interval})
    cli(*FIT, "run", env={"KILL": "step:6"}).killed()
    cli(*FIT, "run").quiet()
    rates = [row["lr"] for row in rows(cli.cwd / "run") if "train_loss_step" in row][::steps]
    assert rates == pytest.approx([0.005, 0.005, 0.01, 0.0075, 0.005, 0.0025])


def test_an_optimizer_that_starts_late_gets_a_whole_schedule(cli):
    scheduler, trainer = "pl_train.WarmupLinear", {"log_every_n_steps": 1}
    write_config(cli.cwd, model={"class_path": "scoring.StartsLate"}, trainer=trainer, lr_scheduler=scheduler)
    cli(*FIT, "run", "--checkpoint.every_steps", 1, env={"KILL": "step:25"}).killed()
    cli(*FIT, "run").ok()
    rates = [row["lr/1"] for row in rows(cli.cwd / "run") if "train_loss_step" in row][20:]
    assert rates == pytest.approx([0.005 * (1 - n / 10) for n in range(10)])


@pytest.mark.slow
def test_with_several_optimizers_they_resume_exactly(cli):
    write_config(cli.cwd, model={"class_path": "toy.ByHand"}, trainer={"max_steps": 30}, lr_scheduler=COSINE)
    cli(*FIT, "killed", "--checkpoint.every_steps", 1, env={"KILL": "step:14"}).killed()
    for name in ("killed", "run"):
        cli(*FIT, name).quiet()
    assert_same_run(cli.cwd / "killed", cli.cwd / "run")


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        (
            "--distributed.global_batch_size 64",
            "40, not 64 (4 x 1 rank x 16 accumulated): an epoch has only 40 samples",
        ),
        ("--trainer.accumulate_grad_batches 4 --data.size 39", "An epoch has 39 samples, so its last step has 7"),
        slow("--trainer.accumulate_grad_batches 4 --trainer.limit_train_batches 3", "12, not 16"),
        slow("--data.kind several", "4 (4 x 1 rank x 1 accumulated) from the first loader, and 4 from the others"),
        slow(
            "--trainer.callbacks+=GradientAccumulationScheduler --trainer.callbacks.scheduling={1:5}",
            "from epoch 1: 20 (",
        ),
    ],
)
def test_the_printed_batch_is_the_one_that_trains(cli, flags, text):
    words = [word.replace("{1:5}", "{1: 5}") for word in flags.split()]
    assert text in cli("fit", "--config", write_config(cli.cwd), *words).quiet().out
