"""Which options of `speed` apply, fused optimizers, and the guard that does not wait for the device."""

import pytest
import torch
from helpers import assert_same_weights, checkpoint, column, rows, slow, summary, weights, write_config

from pl_train.cli import main
from pl_train.features import speed

pytestmark = pytest.mark.forked_ranks  # which inherit what a test has patched
FUSED = {"compile": False}
SGD = {"class_path": "SGD", "init_args": {"lr": 0.1}}
ADAM = {"class_path": "AdamW", "init_args": {"lr": 0.01, "eps": 1e-3}}
SCALER = {
    "class_path": "lightning.pytorch.plugins.MixedPrecision",
    "init_args": {"precision": "16-mixed", "device": "cpu"},
}
REFUSED = {
    "speed.tf32 cannot apply: this is not a CUDA GPU": {"speed": FUSED | {"tf32": True}},
    "speed.pin_memory cannot apply": {"speed": FUSED | {"pin_memory": True}},
    "speed.cuda_graph cannot apply: this is not a CUDA GPU": {"speed": {"cuda_graph": True}},
    "the module uses manual optimization": {"speed": {"cuda_graph": True}, "model": {"class_path": "toy.ByHand"}},
    "speed.fused cannot apply: SGD is not": {"speed": FUSED | {"fused": True}, "optimizer": SGD},
    "speed.compile cannot apply: there is no C++ compiler": {"speed": {"compile": True}},
    "none of its options applies": {"speed": True, "optimizer": SGD},
}


@pytest.mark.parametrize("reason", REFUSED)
def test_an_option_that_cannot_apply_is_refused(cli, reason):
    config = write_config(cli.cwd, **REFUSED[reason])
    env = {} if "cuda_graph" in reason else {"CXX": "absent-compiler"}
    cli("fit", "--config", config, "--run.dir", "run", env=env).refused(reason)
    assert not (cli.cwd / "run").exists()


@pytest.mark.parametrize("plugins", [None, [SCALER]], ids=["float32", "fp16 scaler"])
def test_fused_with_clipping_and_a_nan_step_trains_as_unfused(cli, plugins):
    trainer = {"gradient_clip_val": 0.1, "plugins": plugins, "max_epochs": 1}
    config = write_config(cli.cwd, model={"bad_steps": [6]}, trainer=trainer, optimizer=ADAM)
    cli("fit", "--config", config, "--run.dir", "plain").ok()
    assert "Skipped step 6" in cli("fit", "--config", config, "--run.dir", "fused", "--speed.compile=false").ok().out
    plain, fused = (checkpoint(cli.cwd / name) for name in ("plain", "fused"))
    assert fused["optimizer_states"][0]["param_groups"][0]["fused"]
    assert fused.get("MixedPrecision") == plain.get("MixedPrecision") and ("MixedPrecision" in fused) == bool(plugins)
    torch.testing.assert_close(fused["state_dict"], plain["state_dict"], atol=1e-3 if plugins else 1e-5, rtol=0)


def deferring(cli, *arguments, **options):
    """As on a GPU. The fused kernel takes `found_inf` on a CPU too."""

    def command():
        speed.is_asynchronous = lambda device: True
        return main(["fit", "--config", "config.yaml", *arguments])

    return cli.fork(command, **options).wait()


@pytest.mark.parametrize(
    "trainer", [{"accumulate_grad_batches": 2}, slow({"devices": 2})], ids=["accumulated", "two ranks"]
)
def test_the_deferred_guard_skips_and_restores_buffers_as_the_blocking_one(cli, trainer):
    trainer = trainer | {"log_every_n_steps": 4}
    model = {"norm": True, "bad_steps": [0, 5, 6, 14]}
    write_config(cli.cwd, model=model, trainer=trainer, speed=FUSED, checkpoint={"every_steps": 3})
    cli("fit", "--config", "config.yaml", "--run.dir", "waiting").ok()
    assert deferring(cli, "--run.dir", "deferred", env={"KILL": "step:15"}).status == -9
    deferring(cli, "--run.dir", "deferred").ok()
    assert_same_weights(weights(cli.cwd / "waiting"), weights(cli.cwd / "deferred"))
    # On the device, the gradients' norm is summed in 32 bits.
    assert rows(cli.cwd / "deferred") == [pytest.approx(row, abs=1e-5) for row in rows(cli.cwd / "waiting")]
    assert summary(cli.cwd / "deferred")["skipped_steps"] == 4
    assert column(cli.cwd / "deferred", "skipped_steps")
    assert all(each.isfinite().all() for each in weights(cli.cwd / "deferred").values())


def test_the_deferred_guard_reads_late_and_ends_the_run_before_a_save(cli):
    keys = {"speed": FUSED, "guard": {"max_skipped_in_a_row": 2}, "checkpoint": {"every_steps": 4}}
    write_config(cli.cwd, model={"bad_steps": [4, 5]}, trainer={"log_every_n_steps": 50}, **keys)
    result = deferring(cli, "--run.dir", "run")
    assert result.status == 1 and "2 steps in a row, up to step 5" in result.out
    assert summary(cli.cwd / "run")["step"] == 8 and checkpoint(cli.cwd / "run")["global_step"] == 4


def test_8_bit_adam_gives_bitsandbytes_weights_without_its_waits(cli):
    def compare():
        from pl_train.features.bitsandbytes import swaps

        ours, waits, results = swaps(), [], []
        ours.bnb.optim.optimizer.sync_gpu = waits.append
        for kind in (ours.AdamW8bit, ours.bnb.optim.AdamW8bit):
            assert not waits
            results.append(torch.nn.Parameter(torch.linspace(0, 1, 8192)))
            optimizer = kind(results[-1:])
            for _ in range(3):
                results[-1].grad = results[-1].detach().sin()
                optimizer.step()
        assert len(waits) == 3 and torch.equal(*results)

    cli.fork(compare).wait().ok()


def test_what_needs_a_newer_torch_is_refused_with_the_version(cli):
    def with_old_torch(*flags):
        def fit():
            torch.__version__ = "2.8.0+cpu"
            return main(["fit", "--config", write_config(cli.cwd, trainer={"max_steps": 1}), *flags])

        return cli.fork(fit).wait()

    for option in ("compile", "cuda_graph"):
        with_old_torch(f"--speed.{option}").refused(f"speed.{option}", "needs torch 2.11")
    assert "no compile: it needs torch 2.11" in with_old_torch("--speed").ok().out
