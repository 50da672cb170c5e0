"""`speed.cuda_graph` against the same run without it, bit for bit: on graph_tape.py's stand-in, and on a GPU if any."""

import contextlib
import os
import re
import sys
import threading
import time

import graph_tape
import pytest
import torch
from helpers import assert_same_run, checkpoint, column, matrix, slow, summary, weights, write_config

from pl_train.cli import main
from pl_train.features.speed import graphs

pytestmark = pytest.mark.forked_ranks  # which inherit the stand-in
WHOLE = "a CUDA graph replays the whole step."
PASSES = "CUDA graphs replay the forward and backward passes, but not the update: "
NONE = "no CUDA graph is used: "
SCALER = "lightning.pytorch.plugins.MixedPrecision"
DIVIDER = "=== with graphs ==="


def fit(name, *flags):
    return main(["fit", "--config", "config.yaml", "--run.dir", name, *flags])


class Trial:
    def __init__(self, cli, accelerator):
        self.cli, self.accelerator = cli, accelerator

    def configure(self, model="Net", trainer=None, data=None, **keys):
        name, arguments = (model, {}) if isinstance(model, str) else model
        trainer = {"max_epochs": 2, "devices": 1, "gradient_clip_val": 0.5, "log_every_n_steps": 1} | (trainer or {})
        if self.accelerator == "cuda" and trainer["devices"] > torch.cuda.device_count():
            pytest.skip("needs two GPUs")
        write_config(
            self.cli.cwd,
            model={"class_path": f"graphed.{name}", "init_args": arguments},
            trainer=trainer | {"accelerator": self.accelerator, "deterministic": self.accelerator == "cuda"},
            data=data,
            **{"speed": {"compile": False, "cuda_graph": True}} | keys,
        )

    def fork(self, function, prepare=None, **env):
        def command():
            if self.accelerator == "cpu":
                graph_tape.install()
            if prepare:
                prepare()
            return function()

        return self.cli.fork(command, env=env)

    def start(self, name, *flags, **options):
        return self.fork(lambda: fit(name, *flags), **options)

    def __call__(self, *args, prepare=None, **keys):
        """What the run with graphs has printed, once it has proved to be the same as the eager one."""

        def both():
            assert fit("eager", "--speed.cuda_graph=false") == 0
            # Undo what the models do to their own globals and to torch's, and forget what was compiled.
            del sys.modules["graphed"]
            torch.nn.modules.module._global_forward_hooks.clear()
            torch.compiler.reset()
            print(DIVIDER)
            return fit("graphed")

        self.configure(*args, **keys)
        _, out = self.fork(both, prepare).wait().ok().out.split(DIVIDER)
        assert_same_run(self.cli.cwd / "eager", self.cli.cwd / "graphed")
        eager, graphed = (checkpoint(self.cli.cwd / name) for name in ("eager", "graphed"))
        assert graphed["loops"]["fit_loop"] == eager["loops"]["fit_loop"]
        assert graphed["optimizer_states"][0]["param_groups"] == eager["optimizer_states"][0]["param_groups"]
        return out


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def trial(cli, request):
    return Trial(cli, request.param)


def replayed(out):
    return int(re.search(r"CUDA graphs replayed (\d+) of", out)[1])


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_the_whole_step_with_a_schedule_dropout_validation_and_a_short_last_batch(trial, precision):
    out = trial(trainer={"max_epochs": 4, "val_check_interval": 4, "precision": precision}, data={"size": 43})
    assert f"From step 3 {WHOLE}" in out and out.count("From step") == 1
    assert "CUDA graphs replayed 39 of 44 batches." in out  # the short batch too, from its third time
    assert len(set(column(trial.cli.cwd / "graphed", "lr"))) == 7


@pytest.mark.parametrize(
    ("trainer", "replays"), [({}, 27), slow({"accumulate_grad_batches": 3}, 26), slow({"devices": 2}, 12)], ids=str
)
def test_logs_metrics_outputs_and_gradients_are_each_steps_own(trial, trainer, replays):
    out = trial("Chatty", trainer | {"callbacks": ["graphed.Collecting"], "max_epochs": 3})
    assert out.count("From step") == 1 and replayed(out) == replays
    assert len(set(column(trial.cli.cwd / "graphed", "index"))) >= 4


@pytest.mark.parametrize("trainer", [{}, slow({"accumulate_grad_batches": 2}), slow({"devices": 2})], ids=str)
def test_the_guard_skips_a_replayed_step_and_restores_its_buffers(trial, trainer):
    poisoning = {"class_path": "graphed.Poisoning", "init_args": {"batches": [4]}}
    out = trial(trainer=trainer | {"callbacks": [poisoning], "log_every_n_steps": 4})
    run = trial.cli.cwd / "graphed"
    assert replayed(out) >= 7 and summary(run)["skipped_steps"] == 2
    assert f"Skipped step {2 if 'accumulate_grad_batches' in trainer else 4}:" in out
    assert all(each.isfinite().all() for each in weights(run).values())


UPDATES = {
    "gradients are accumulated": {
        "model": "Recurrent",
        "trainer": {"accumulate_grad_batches": 3},
        "data": {"size": 43},
    },
    "the ranks exchange gradients": {"trainer": {"devices": 2, "accumulate_grad_batches": 2}, "data": {"size": 84}},
    "AdamW8bit is not torch's fused": {"bitsandbytes": True},
    "SGD is not torch's fused": {"optimizer": {"class_path": "SGD", "init_args": {"lr": 0.1, "momentum": 0.9}}},
    "Norming.on_before_optimizer_step runs inside the step": {"model": "Norming"},
    "Zeroing.optimizer_zero_grad runs inside the step": {"model": "Zeroing"},
    "the optimizer's `betas` changes": {"model": "Cycling"},
    "a tensor of an earlier step is kept undetached": {"model": "Averaging"},
    "the optimizer leaves out body.layers.0.weight": {"model": "Partly"},
}


@pytest.mark.parametrize(
    "reason",
    matrix(
        UPDATES, quick=["gradients are accumulated", "the ranks exchange gradients", "AdamW8bit is not torch's fused"]
    ),
)
def test_an_update_that_cannot_be_replayed_stays_outside(trial, reason):
    keys = UPDATES[reason]
    is_fused = not keys.keys() & {"optimizer", "bitsandbytes"}  # a run without graphs needs some part to apply
    out = trial(**keys, speed={"compile": False if is_fused else None, "cuda_graph": True, "tf32": False})
    assert PASSES + reason in out and out.count("From step") == 1 and replayed(out) >= 13


def test_the_fp16_scaler_scales_a_replayed_backward_pass(trial):
    scaler = {"class_path": SCALER, "init_args": {"precision": "16-mixed", "device": trial.accelerator}}
    assert PASSES + "the fp16 scaler" in trial(trainer={"plugins": [scaler]})


def test_nothing_around_a_replayed_step_reads_a_tensor(cli):
    trial = Trial(cli, "cpu")
    trainer = {"callbacks": ["graphed.Listening"], "log_every_n_steps": 10, "enable_progress_bar": False}
    trial.configure(trainer=trainer | {"max_epochs": 1}, ema={"decay": 0.9})
    reads = re.findall(r"read in batch (\d+)", trial.start("run").wait().ok().out)
    assert set(reads) == {"9"}  # the one that is logged


def test_ddp_on_one_rank_takes_the_replayed_gradients(trial):
    assert PASSES + "the strategy is DDPStrategy" in trial(trainer={"strategy": "ddp"})


@pytest.mark.rehearsal
def test_batches_may_come_from_workers_and_a_pinning_thread(trial):
    def busy_thread():
        threading.Thread(target=lambda: [os.urandom(1) and time.sleep(1e-4) for _ in range(10**5)], daemon=True).start()

    assert replayed(trial(data={"workers": 2}, prepare=busy_thread)) == 17


def test_batches_that_never_repeat_end_the_search_for_a_graph(trial):
    def shorten():
        graphs.MAX_MISSES = 12

    assert "From step 11 " + NONE + "the batches seldom repeat" in trial("Named", prepare=shorten)


HABITS = {
    "global_step": "reads the trainer's `global_step`",
    "current_epoch": "reads the trainer's `current_epoch`",
    "the rate": "reads the trainer's `strategy`",
    "batch_idx": r"uses `batch_idx` \(graphed.py, line",
    "batch_idx, late": "uses `batch_idx`",
    "batch_idx, guarded": "uses `batch_idx`",
    "batch_idx in torch": "uses `batch_idx`",
    "random": "draws from Python's generator",
    "numpy": "draws from NumPy's generator",
    "own generator": "draws from `self.generator`",
    "tensor's hook": "puts a hook on a tensor",
    "draw in backward": "draws from NumPy's generator",
    "read in backward": "reads the trainer's `global_step`",
    "CPU generator": "(draws from torch's CPU generator|waits)",  # the tape knows only one device
    "copy from the CPU": "waits for the GPU",
    "new generator": "draws from the system's generator",
    "attribute": "`self.calls` keeps changing",
    "closure": "`self.count_up.count` keeps changing",
    "global list": "`SEEN` keeps changing",
    "array": "`self.array` keeps changing",
    "iterator": "advances an iterator",
    "branch": "waits for the GPU",
    "item": "waits for the GPU",
    "mask": "waits for the GPU",
    "metric": "uses a metric's value",
    "metric's total": "uses a metric's",
    "gradient": "reads a gradient of the step before",
    "clock": "reads the clock",
    "file": "uses a file",
    "print": "prints",
    "logging": "writes a log message",
    "recomputing": "saves or sets torch's RNG state",
    "batch": "changes its batch",
    "ranks": "runs a collective",
    "listed parameter": "trains a tensor that it does not get from a module's attribute",
}


@pytest.mark.parametrize(
    "habit",
    matrix(HABITS, quick=["global_step", "batch_idx", "random", "attribute", "item", "metric", "print", "batch"]),
)
def test_a_step_that_needs_its_python_is_not_replayed(trial, habit):
    out = trial(("Habit", {"habit": habit}), {"devices": 2 if habit in ("ranks", "listed parameter") else 1})
    assert re.search(f"{NONE}(the step )?{HABITS[habit]}", out) and replayed(out) == 0


CHANGES = dict.fromkeys(["attribute", "submodule's attribute", "class attribute", "hyperparameter", "nested item"], "")
CHANGES |= dict.fromkeys(["array", "global", "eval mode", "freezing", "new tensor", "new memory", "new submodule"], "")
CHANGES |= {
    "optimizer's state": "",
    "tensor in place": "",
    "training_step": "",
    "dataset's attribute": "",
    "weight decay": PASSES + "the optimizer's `weight_decay` changes",
    "clipping": PASSES + "trainer.gradient_clip_val changes",
    "accumulation": PASSES + "trainer.accumulate_grad_batches changes",
    "optimizer's hook": PASSES + "the optimizer has a hook",
    "forward hook": NONE + "self.head has a hook",
    "gradient hook": NONE + "self.head.bias has a hook",
    "global hook": NONE + "every module has a hook",
}


@pytest.mark.parametrize(
    "change", matrix(CHANGES, quick=["attribute", "new memory", "tensor in place", "weight decay", "forward hook"])
)
def test_a_change_between_two_steps_takes_effect(trial, change):
    out = trial(("Changing", {"change": change}))
    news = re.findall(r"From step \d+ (.*)\.", out)
    assert news == [WHOLE[:-1], *filter(None, [CHANGES[change]])]
    assert replayed(out) == 17 if change == "tensor in place" else replayed(out) >= (9 if "hook" in change else 14)


def test_graphs_follow_when_other_code_is_compiled(trial):
    out = trial(("Changing", {"change": "attribute"}), speed={"cuda_graph": True})
    assert "From step 12 only the submodules are compiled" in out and replayed(out) == 14


def test_a_value_that_changes_before_every_step_ends_the_graphs(trial):
    assert NONE + "`self.scale` keeps changing" in trial(("Annealed", {"change": ""}))


def test_a_hook_between_the_passes_ends_the_graphs(trial):
    assert NONE + "Twice.on_before_backward runs inside the step" in trial(trainer={"callbacks": ["graphed.Twice"]})


def test_the_modules_own_backward_ends_the_graphs(trial):
    assert NONE + "Backing.backward runs inside the step" in trial("Backing")


def test_recomputing_activations_ends_the_graphs(trial):
    assert NONE + "the step saves or sets torch's RNG state" in trial(activation_checkpointing=["Body"])


def test_a_batch_may_be_a_dataclass_with_a_dict_and_one_tensor_twice(trial):
    assert replayed(trial("Structured")) == 17


def test_a_shape_beyond_the_limit_trains_as_usual(trial):
    def limit():
        graphs.MAX_GRAPHS = 1

    assert replayed(trial(trainer={"max_epochs": 4}, data={"size": 43}, prepare=limit)) == 37


def test_a_capture_that_cuda_refuses_ends_the_run_with_the_way_to_resume(trial):
    def miss_the_wait():
        graphs.cuda._refusing_host_syncs = contextlib.nullcontext

    trial.configure(("Habit", {"habit": "item"}), checkpoint={"every_steps": 1})
    result = trial.start("run", prepare=miss_the_wait).wait()
    assert result.status == 1 and "CUDA could not capture" in result.out
    flags = re.search("Resume with `(.*)`", result.out)[1].split()
    assert "from step 3" in trial.start("run", *flags).wait().ok().out


def test_graphs_are_freed_for_other_work_when_gpu_memory_is_low(trial):
    def crowd():
        graphs.cuda.Capturer.is_short_of_memory = lambda recorder: True
        capture = graphs.cuda.Capturer.capture
        graphs.cuda.Capturer.capture = lambda *arguments: print("capturing") or capture(*arguments)

    out = trial(trainer={"val_check_interval": 5}, data={"size": 43}, prepare=crowd)
    assert out.count("capturing") == 4 and replayed(out) == 17


@pytest.mark.parametrize(
    "keys",
    [
        {},
        slow({"model": "Flat"}),
        slow({"model": "Chatty"}),
        slow({"bitsandbytes": True}),
        slow({"trainer": {"devices": 2}}),
    ],
    ids=str,
)
def test_compiled_and_with_any_rates_a_resume_is_exact(trial, keys):
    trainer = keys.get("trainer", {}) | {"callbacks": ["graphed.Killable"], "max_epochs": 3}
    more = {"speed": {"cuda_graph": True}, "lr_scheduler": "pl_train.WarmupCosine", "checkpoint": {"every_steps": 3}}
    trial.configure(**keys | more | {"trainer": trainer})
    out = trial.start("whole").wait().ok().out
    assert "cuda_graph, compile" in out and replayed(out) >= 12
    assert trial.start("resumed", KILL="step:8").wait().status == -9
    assert replayed(trial.start("resumed").wait().ok().out)
    assert_same_run(trial.cli.cwd / "whole", trial.cli.cwd / "resumed")


@pytest.mark.parametrize(
    ("guard", "said"), [({"skip_steps": [[6, 8]]}, WHOLE), slow({"skip_spikes": True}, "guard.skip_spikes decides")]
)
def test_a_replayed_step_is_left_out_and_explained(trial, guard, said):
    assert said in trial(guard=guard)
    out = trial.fork(lambda: main(["explain", "--config", "graphed", "--step", "7"])).wait().ok().out
    assert "replayed    exactly" in out and "\ngradients   " in out
    assert ("left out by" in out) == ("skip_steps" in guard)
