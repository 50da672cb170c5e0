"""`speed: true` with real compiling. The runs share one cache and few graphs, as each takes seconds."""

import json
import re
from functools import partial

import pytest
import torch
import toy
from helpers import assert_same_run, checkpoint, column, matrix, remarks, rows, weights, write_config
from torch._inductor import cpu_vec_isa

import pl_train
from pl_train.cli import main

pytestmark = pytest.mark.forked_ranks  # which inherit what a test has patched
SMALL = {"class_path": "speedy.Small"}


@pytest.fixture(scope="module")
def fit(shared_cli):
    cpu_vec_isa.valid_vec_isa_list()  # builds test programs, which each fork would do again

    def fit(config, name, *flags, backend=None, **env):
        """With a `backend`, Python is traced as ever, but no C++ is built."""

        def command():
            if backend:
                torch.compile = partial(torch.compile, backend=backend)
            status = main(["fit", "--config", config, "--run.dir", name, *flags])
            counters = torch._dynamo.utils.counters
            (shared_cli.cwd / f"{name}.json").write_text(json.dumps({**counters["inductor"], **counters["stats"]}))
            return status

        return shared_cli.fork(command, env={"TORCHINDUCTOR_CACHE_DIR": shared_cli.cwd / "cache", **env}).wait()

    return fit


@pytest.fixture(scope="module")
def whole(shared_cli, fit):
    keys = {"speed": True, "checkpoint": {"every_steps": 3}, "lr_scheduler": "pl_train.WarmupCosine"}
    write_config(shared_cli.cwd, model=SMALL, trainer={"gradient_clip_val": 0.5, "max_epochs": 2}, **keys)
    return fit("config.yaml", "whole").ok()


def counters(cli, name):
    return json.loads((cli.cwd / f"{name}.json").read_text())


def assert_close_runs(first, second):
    torch.testing.assert_close(weights(first), weights(second), atol=2e-5, rtol=1e-4)
    for one, other in zip(rows(first), rows(second), strict=True):
        assert one == pytest.approx(other, rel=1e-3)


def test_says_what_applies_and_trains_compiled(shared_cli, whole):
    assert "speed       compile, fused\n            no tf32, pin_memory: this is not a CUDA GPU\n" in whole.out
    assert counters(shared_cli, "whole")["unique_graphs"] == 1  # validation compiles nothing
    run = shared_cli.cwd / "whole"
    assert checkpoint(run)["optimizer_states"][0]["param_groups"][0]["fused"]
    assert len(column(run, "train_loss")) == 10 and len(column(run, "val_loss")) == 2
    assert "body.layers.0.weight" in weights(run) and not any("_orig_mod" in key for key in weights(run))


def test_a_resume_is_exact_and_compiles_nothing_anew(shared_cli, fit, whole):
    assert fit("config.yaml", "resumed", KILL="step:15").status == -9
    fit("config.yaml", "resumed").quiet()
    assert_same_run(shared_cli.cwd / "whole", shared_cli.cwd / "resumed")
    found = counters(shared_cli, "resumed")
    assert found["fxgraph_cache_hit"] and not found.get("fxgraph_cache_miss")
    assert counters(shared_cli, "whole")["fxgraph_cache_miss"]


@pytest.mark.slow
def test_with_two_ranks_and_8_bit_adam_a_resume_is_exact(shared_cli, fit, whole):
    flags = ("--trainer.devices=2", "--bitsandbytes=true")
    out = fit("config.yaml", "ranks", *flags).ok().out
    assert "speed       compile\n" in out and "no fused: AdamW8bit is not torch's Adam or AdamW" in out
    assert counters(shared_cli, "ranks")["unique_graphs"]
    assert fit("config.yaml", "ranks-resumed", *flags, KILL="step:8").status == -9
    fit("config.yaml", "ranks-resumed", *flags).ok()
    assert_same_run(shared_cli.cwd / "ranks", shared_cli.cwd / "ranks-resumed")


def test_with_recomputing_and_a_short_last_batch_it_trains_as_eager_does(shared_cli, fit):
    model = SMALL | {"init_args": {"dropout": 0.0}}
    config = write_config(shared_cli.cwd, "short.yaml", model=model, data={"size": 43}, trainer={"max_epochs": 2})
    fit(config, "eager").ok()
    fit(config, "short", "--speed=true", "--activation_checkpointing=[Sequential, Body]", backend="aot_eager").ok()
    assert counters(shared_cli, "short")["unique_graphs"] == 2
    assert_close_runs(shared_cli.cwd / "eager", shared_cli.cwd / "short")


def test_a_step_that_depends_on_python_gives_the_eager_result(shared_cli, fit):
    config = write_config(shared_cli.cwd, "pythonic.yaml", model={"class_path": "speedy.Pythonic"})
    fit(config, "python").ok()
    out = fit(config, "traced", "--speed=true", backend="eager").ok().out
    narrowed, eager = (line for line in remarks(out) if re.search(r"step \d", line))  # the rest are Dynamo's
    assert "only the submodules are compiled" in narrowed
    assert "self.body is not compiled: torch could not compile it as one graph" in eager
    assert_close_runs(shared_cli.cwd / "python", shared_cli.cwd / "traced")


def test_after_a_failure_to_compile_the_run_says_so_and_goes_on(shared_cli, fit):
    def broken(graph, inputs):
        raise RuntimeError("no code for this")

    config = write_config(shared_cli.cwd, "broken.yaml", model=SMALL, speed=True)
    out = fit(config, "broken", backend=broken).ok().out
    assert "From step 1 self.body, self.body.layers are not compiled: torch could not compile it" in out
    assert "no code for this" in out


def test_a_step_that_needs_no_python_is_compiled_whole_and_resumes_exactly(shared_cli, fit):
    trainer = {"max_epochs": 2, "callbacks": ["graphed.Killable"]}
    keys = {"speed": True, "checkpoint": {"every_steps": 1}}
    config = write_config(shared_cli.cwd, "flat.yaml", model={"class_path": "graphed.Flat"}, trainer=trainer, **keys)
    eager = fit(config, "flat-eager", "--speed=false").ok()
    assert remarks(fit(config, "flat").ok().out) == remarks(eager.out)  # Lightning's, that it has no validation_step
    assert counters(shared_cli, "flat")["unique_graphs"] == 1
    assert_close_runs(shared_cli.cwd / "flat-eager", shared_cli.cwd / "flat")
    for step in (2, 12):
        assert fit(config, "flat-resumed", KILL=f"step:{step}").status == -9
    fit(config, "flat-resumed").ok()
    assert_same_run(shared_cli.cwd / "flat", shared_cli.cwd / "flat-resumed")


def test_a_run_with_no_record_of_what_was_compiled_goes_on_with_its_submodules(shared_cli, fit):
    config = write_config(shared_cli.cwd, "older.yaml", model={"class_path": "graphed.Net"}, speed=True)
    fit(config, "older", "--trainer.max_steps=1").ok()
    saved = checkpoint(shared_cli.cwd / "older")
    assert saved["pl_train"].pop("compiling")[0]["scope"] == "step"
    torch.save(saved, shared_cli.cwd / "older/checkpoints/last.ckpt")
    fit(config, "older", "--trainer.max_steps=3", backend="eager").ok()
    assert checkpoint(shared_cli.cwd / "older")["pl_train"]["compiling"][0]["scope"] == "children"


NARROWED = {
    "global_step": "0 only the submodules are compiled, as training_step cannot be: the step reads the trainer's",
    "batch_idx": "1 only the submodules are compiled, as training_step cannot be: the step uses `batch_idx`",
    "branch": "1 only the submodules are compiled, as training_step cannot be: torch could not compile",
    "metric": "0 only the submodules are compiled, as training_step cannot be: the step feeds a torchmetrics",
}


@pytest.mark.parametrize("habit", matrix(NARROWED, quick=["branch"]))
def test_of_another_step_the_submodules_are_compiled(shared_cli, fit, habit):
    model = {"class_path": "graphed.Habit", "init_args": {"habit": habit}}
    config = write_config(shared_cli.cwd, "habit.yaml", model=model, trainer={"max_epochs": 1}, speed={"fused": True})
    fit(config, f"{habit}-eager", "--speed.compile=false").ok()
    out = fit(config, habit, backend="eager").ok().out
    assert f"From step {NARROWED[habit]}" in out and out.count("From step") == 1
    assert counters(shared_cli, habit)["unique_graphs"] == 1 + (habit == "batch_idx")  # which is traced
    assert_same_run(shared_cli.cwd / f"{habit}-eager", shared_cli.cwd / habit)


def test_a_hook_may_run_a_second_backward_pass(shared_cli, fit):
    model, trainer = {"class_path": "graphed.Flat"}, {"max_epochs": 1, "callbacks": ["graphed.Twice"]}
    out = fit(write_config(shared_cli.cwd, "twice.yaml", model=model, trainer=trainer, speed=True), "twice").ok().out
    assert "nothing is compiled, as training_step cannot be: Twice.on_before_backward runs inside the step" in out


def test_a_number_that_changes_as_the_run_resumes_is_found_at_the_same_step(shared_cli, fit):
    model = {"class_path": "graphed.Changing", "init_args": {"change": "attribute"}}
    keys = {"speed": True, "checkpoint": {"every_steps": 3}}
    config = write_config(
        shared_cli.cwd, "change.yaml", model=model, trainer={"callbacks": ["graphed.Killable"]}, **keys
    )
    news = "From step 12 only the submodules are compiled, as training_step cannot be: `self.scale` has changed."
    assert news in fit(config, "changed", backend="eager").ok().out
    assert fit(config, "changed-later", backend="eager", KILL="step:13").status == -9
    assert news in fit(config, "changed-later", backend="eager").ok().out
    assert checkpoint(shared_cli.cwd / "changed-later")["pl_train"]["compiling"][0]["scope"] == "children"


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.calls = torch.nn.Linear(8, 16), 0

    def forward(self, features):
        self.calls += 1
        return self.layer(features) / self.calls


def test_endless_compiling_is_given_up_with_a_notice_and_the_module_is_left_as_it_was(cli):
    def fit():
        limit = torch._dynamo.config.recompile_limit
        torch.compile = partial(torch.compile, backend="eager")
        model = toy.Net()
        model.encoder, model.blocks = Counting(), torch.nn.ModuleList()
        trainer = {"accelerator": "cpu", "max_epochs": 2, "limit_val_batches": 0}
        pl_train.Run({"trainer": trainer, "speed": True}, model=model, data=toy.Data()).fit()
        assert model.encoder.calls == 20 and torch._dynamo.utils.counters["stats"]["unique_graphs"] == 10
        assert "forward" not in vars(model.encoder) and torch._dynamo.config.recompile_limit == limit

    out = cli.fork(fit).wait().ok().out
    assert "compiled for any shape" in out and "From step 11 the model runs without compile" in out
