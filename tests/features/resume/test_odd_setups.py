"""Less usual parts of Lightning equal stock, and resume exactly."""

import pytest
from helpers import (
    assert_same_run,
    assert_same_weights,
    matrix,
    remarks,
    slow,
    stock_weights,
    summary,
    weights,
    write_config,
)

SCHEDULE = {"class_path": "GradientAccumulationScheduler", "init_args": {"scheduling": {0: 3, 1: 2}}}
CASES = {
    "the module's own loaders": {"model": {"class_path": "odd.OwnLoaders"}, "data": False},
    "a list of loaders of unequal length, and steps that return None": {
        "model": {"class_path": "odd.SkipsNone"},
        "data": {"class_path": "odd.Longest"},
    },
    "dataloader_iter": {"model": {"class_path": "odd.Fetching"}},
    "LBFGS": {"model": {"class_path": "odd.Closure"}},
    "BaseFinetuning": {"model": {"class_path": "odd.HeadFirst"}, "trainer": {"callbacks": ["odd.Thaw"]}},
    "an accumulation schedule": {"trainer": {"callbacks": [SCHEDULE]}},
    "validation every other epoch": {
        "trainer": {"check_val_every_n_epoch": 2, "num_sanity_val_steps": 0},
        "data": {"workers": 1, "persistent": True},
    },
}


@pytest.mark.parametrize("case", matrix(CASES, quick=["the module's own loaders"]))
def test_equal_to_stock_and_exact_after_kills(cli, case):
    cli.add("odd")
    config = write_config(cli.cwd, **CASES[case])
    whole = cli("fit", "--config", config, "--run.dir", "whole").ok()
    assert_same_weights(weights(cli.cwd / "whole"), stock_weights(cli, config))

    fit = ["fit", "--config", config, "--run.dir", "killed", "--checkpoint.every_steps", 1]
    assert [cli(*fit, env={"KILL": kill}).status for kill in ("step:8", "step:8", "step:9")] == [-9] * 3
    assert set(remarks(cli(*fit).ok().out)) <= set(remarks(whole.out))  # some of these make Lightning warn
    assert_same_run(cli.cwd / "killed", cli.cwd / "whole")


def test_a_run_that_ran_out_of_time_goes_on_with_more(cli):
    fit = ["fit", "--config", write_config(cli.cwd), "--run.dir", "run", "--trainer.max_time"]
    cli(*fit, "{seconds: 0}").ok()
    assert summary(cli.cwd / "run")["step"] < 30
    cli(*fit, "{hours: 1}").ok()
    assert summary(cli.cwd / "run")["step"] == 30


def test_fast_dev_run_does_not_pass_for_the_real_run(cli):
    fit = ["fit", "--config", write_config(cli.cwd), "--run.dir", "run"]
    cli(*fit, "--trainer.fast_dev_run", "true").ok()
    cli(*fit).ok()
    assert summary(cli.cwd / "run")["step"] == 30


@pytest.mark.parametrize("sharded_files", [slow(False), True])
def test_the_model_parallel_strategy_passes_through(cli, sharded_files):
    cli.add("sharded")
    arguments = {"data_parallel_size": 2, "tensor_parallel_size": 1, "save_distributed_checkpoint": sharded_files}
    trainer = {"devices": 2, "strategy": {"class_path": "ModelParallelStrategy", "init_args": arguments}}
    fit = ["fit", "--config", write_config(cli.cwd, model={"class_path": "sharded.Net"}, trainer=trainer), "--run.dir"]
    cli(*fit, "whole").ok()
    cli(*fit, "killed", env={"KILL": "step:8"}).killed()
    assert "from step 5" in cli(*fit, "killed").ok().out
    assert summary(cli.cwd / "killed")["best"] == summary(cli.cwd / "whole")["best"]
    assert f"{summary(cli.cwd / 'whole')['best']['value']:.6g}" in cli("validate", "--config", "whole").ok().out


def test_a_number_that_the_module_never_changes_is_not_reported_as_lost(cli):
    cli.add("stateful")
    config = write_config(cli.cwd, model={"class_path": "stateful.Stamped"}, checkpoint={"every_steps": 1})
    assert cli("fit", "--config", config, "--run.dir", "run", env={"KILL": "step:4"}).status == -9
    assert "from step 3" in cli("fit", "--config", config, "--run.dir", "run").quiet().out


def test_a_sampler_that_shuffles_while_the_schedule_asks_for_the_runs_length(cli):
    write_config(cli.cwd, data={"kind": "sampler", "workers": 1}, lr_scheduler="pl_train.WarmupCosine")
    fit = ["fit", "--config", "config.yaml", "--run.dir"]
    cli(*fit, "whole").ok()
    cli(*fit, "killed", env={"KILL": "step:12"}).killed()
    assert "from step 10," in cli(*fit, "killed").quiet().out
    assert_same_run(cli.cwd / "killed", cli.cwd / "whole")
