"""ZeRO through the real command and the real DeepSpeed, on CPU ranks."""

import json
import os
import pickle
import shutil
import sys
import threading
from pathlib import Path

import pytest
import torch
import yaml
from helpers import (
    assert_same_run,
    assert_same_weights,
    checkpoint,
    column,
    remarks,
    slow,
    uninstall,
    weights,
    write_config,
)
from safetensors.torch import load_file

from pl_train import ConfigError, Run
from pl_train.cli import main
from pl_train.features.zero.config import _TUNABLE
from pl_train.run import CommandRun

# Small enough that this model has several buckets and sub-groups, and that stage 3 really lets go of its layers.
SMALL = {"reduce_bucket_size": 3000, "sub_group_size": 2000, "stage3_param_persistence_threshold": 10}
SETUPS = {
    "1": {"stage": 1},
    "2": {"stage": 2},
    "3": {"stage": 3},
    "2-offloaded": {"stage": 2, "offload_optimizer": True},
    "3-offloaded": {"stage": 3, "offload_optimizer": True, "offload_params": True},
}


def configure(cli, name, zero=None, model="Net", args=None, trainer=None, tuning=None, **more):
    """A run of 2 epochs on 2 ranks. Each has 5 batches, so accumulating 3 leaves a short window."""
    cli.add("for_zero")
    if zero:
        more["zero"] = {"config": {"zero_optimization": SMALL, **(tuning or {})}, **SETUPS[zero]}
    trainer = {"devices": 2, "max_epochs": 2, "accumulate_grad_batches": 3, "log_every_n_steps": 1, **(trainer or {})}
    spec = {"class_path": model if "." in model else f"for_zero.{model}", "init_args": args or {}}
    return write_config(cli.cwd, f"{name}.yaml", spec, trainer=trainer, run={"dir": name}, **more)


def fit(cli, *configs, flags=(), env=None):
    """One after another in the same process, as in a notebook, until one fails."""

    def commands():
        return next(filter(None, (main(["fit", "--config", config, *flags]) for config in configs)), 0)

    return cli.fork(commands, env=env).wait()


def distance(first, second):
    """The largest difference between two nests of tensors, which must otherwise be alike."""
    if isinstance(first, dict):
        assert first.keys() == second.keys()
        return max((distance(first[key], second[key]) for key in first), default=0)
    if isinstance(first, torch.Tensor):
        assert (first.shape, first.dtype) == (second.shape, second.dtype)
        return (first - second).abs().max().nan_to_num(torch.inf).item()
    assert first == second
    return 0


def assert_like_ddp(cli, name, within=1e-5, ddp="ddp"):
    ours, theirs = checkpoint(cli.cwd / name), checkpoint(cli.cwd / ddp)
    assert distance(ours["state_dict"], theirs["state_dict"]) < within
    assert distance(ours["optimizer_states"][0], theirs["optimizer_states"][0]) < within
    assert column(cli.cwd / name, "val_loss") == pytest.approx(column(cli.cwd / ddp, "val_loss"), abs=within)


@pytest.fixture(scope="module")
def finished(shared_cli):
    """A run under DDP and under each setup, with what they printed. One step is NaN, on one rank."""
    configs = [
        configure(shared_cli, name, SETUPS.get(name) and name, args={"bad_steps": [1]}) for name in ("ddp", *SETUPS)
    ]
    return fit(shared_cli, *configs).ok().out


@pytest.mark.parametrize("setup", SETUPS)
def test_training_matches_ddp(shared_cli, finished, setup):
    assert_like_ddp(shared_cli, setup)
    assert column(shared_cli.cwd / setup, "skipped_steps")[-1] == 1
    assert distance(weights(shared_cli.cwd / setup, "best"), weights(shared_cli.cwd / "ddp", "best")) < 1e-5


def test_deepspeed_is_quiet_and_leaves_only_its_config(shared_cli, finished):
    skips = remarks(finished)  # one for each run's NaN step
    assert len(skips) == 1 + len(SETUPS) and all(line.startswith("Skipped step 1") for line in skips), finished
    files = [{path.name for path in (shared_cli.cwd / name).rglob("*")} for name in ("3", "ddp")]
    assert {name for name in files[0] - files[1] if "tfevents" not in name} == {"deepspeed.json"}
    saved = json.loads((shared_cli.cwd / "3-offloaded" / "deepspeed.json").read_text())
    assert (saved["train_micro_batch_size_per_gpu"], saved["train_batch_size"]) == (4, 24)
    zero = saved["zero_optimization"]
    assert (zero["stage"], zero["offload_param"], zero["reduce_bucket_size"]) == (3, {"device": "cpu"}, 3000)


@pytest.mark.slow
def test_a_command_that_imports_the_optional_libraries_itself_is_quiet_too(cli):
    """The other tests' commands inherit them."""
    keys = {"optimizer": "AdamW", "bitsandbytes": True, "wandb": {"mode": "offline"}}
    config = configure(cli, "run", "3", "toy.Net", trainer={"max_steps": 1, "devices": 1}, **keys)
    out = cli.cold("fit", "--config", config, env={"HOME": cli.cwd}).quiet().out
    assert "AdamW -> AdamW8bit" in out and checkpoint(cli.cwd / "run")["global_step"] == 1


def test_a_stage_3_run_evaluates_on_its_ranks_and_alone_without_deepspeed(shared_cli, finished):
    run = shared_cli.cwd / "3"

    def evaluate(*flags):
        def commands():
            if flags:
                uninstall("deepspeed")
            return max(main([name, "--config", "3", *flags]) for name in ("validate", "test", "predict"))

        shared_cli.fork(commands).wait().ok()
        metrics = json.loads((run / "eval/validate.json").read_text()) | json.loads(
            (run / "eval/test.json").read_text()
        )
        predictions = (run / "eval/predictions.jsonl").read_text()
        shutil.rmtree(run / "eval")
        return metrics, predictions

    together, alone = evaluate(), evaluate("--trainer.devices=1")
    assert together[0]["val_loss"] == pytest.approx(min(column(run, "val_loss")), abs=1e-5)
    assert alone[0] == pytest.approx(together[0], abs=1e-5)
    assert alone[1] == together[1] and len(alone[1].splitlines()) == 13


def test_at_stage_3_a_rank_without_a_validation_batch_keeps_in_step(shared_cli, finished):
    losses = []
    for flags in ([], ["--trainer.devices=1"]):
        shared_cli("validate", "--config", "3", "--data.val_size=1", *flags).ok()
        losses.append(json.loads((shared_cli.cwd / "3/eval/validate.json").read_text())["val_loss"])
    shutil.rmtree(shared_cli.cwd / "3/eval")
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


def test_export_has_the_tied_weights_whole(shared_cli, finished):
    shared_cli("export", "--config", "3", "--out", "3.safetensors").ok()
    exported = load_file(shared_cli.cwd / "3.safetensors")
    assert distance(exported, dict(weights(shared_cli.cwd / "ddp", "best"))) < 1e-5
    assert exported["blocks.1.0.weight"].shape == (67, 67)


@pytest.mark.parametrize(
    "trainer",
    [
        {"gradient_clip_val": 0.1, "devices": 3},
        slow({"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value", "precision": "bf16-mixed"}),
    ],
    ids=["norm-on-three-ranks", "value-under-autocast"],
)
def test_clipping_matches_ddp(cli, trainer):
    unclipped = configure(cli, "unclipped", trainer=trainer | {"gradient_clip_val": None})
    fit(cli, unclipped, *(configure(cli, zero or "ddp", zero, trainer=trainer) for zero in (None, "1", "3"))).ok()
    assert distance(weights(cli.cwd / "unclipped"), weights(cli.cwd / "ddp")) > 1e-2
    for stage in "13":
        assert_like_ddp(cli, stage, within=1e-3 if "precision" in trainer else 1e-5)


@pytest.mark.parametrize(
    ("zero", "options"),
    [
        slow("1", {"trainer": {"devices": 3}, "model": "Restarting"}),
        ("2", {"bitsandbytes": True}),
        slow("3", {"bitsandbytes": True, "model": "Restarting"}),
        slow("2-offloaded", {"trainer": {"precision": "bf16-true"}, "model": "Restarting"}),
        slow("2", {"trainer": {"precision": "bf16-true"}, "tuning": {"zero_optimization.parameter_alignment": True}}),
        slow("3-offloaded", {"trainer": {"precision": "bf16-true"}}),
    ],
)
def test_a_killed_run_resumes_exactly(cli, zero, options):
    common = {"args": {"adam": True}, "checkpoint": {"every_steps": 1}, **options}
    whole, killed = (configure(cli, name, zero, **common) for name in ("whole", "killed"))
    assert fit(cli, killed, env={"KILL": "step:8" if zero == "1" else "step:9"}).status == -9
    assert checkpoint(cli.cwd / "killed")["global_step"] == 3
    fit(cli, killed, whole).ok()
    assert_same_run(cli.cwd / "whole", cli.cwd / "killed")
    assert weights(cli.cwd / "whole")["head.weight"].dtype == torch.float32


def test_a_run_resumes_at_another_stage_and_under_ddp_and_back(cli):
    fit(cli, configure(cli, "ddp", args={"adam": True}, trainer={"max_epochs": 4})).ok()

    def commands():
        for epochs, zero in enumerate(("3", None, "2", "3"), start=1):
            config = configure(cli, "mixed", zero, args={"adam": True}, trainer={"max_epochs": epochs})
            assert main(["fit", "--config", config, "--run.accept_changes=true"]) == 0

    cli.fork(commands).wait().ok()
    assert_like_ddp(cli, "mixed")


@pytest.mark.slow
def test_a_run_resumes_on_other_ranks_with_a_new_learning_rate(cli):
    def commands():
        for zero in (None, "3"):
            for epochs, (devices, lr) in enumerate([(2, 0.1), (3, 0.3), (1, 0.05)], start=1):
                optimizer = {"class_path": "torch.optim.SGD", "init_args": {"lr": lr, "momentum": 0.9}}
                trainer = {"devices": devices, "max_epochs": epochs}
                config = configure(cli, zero or "ddp", zero, "toy.Net", trainer=trainer, optimizer=optimizer)
                assert main(["fit", "--config", config, "--run.accept_changes=true"]) == 0

    cli.fork(commands).wait().ok()
    assert_like_ddp(cli, "3")
    assert checkpoint(cli.cwd / "3")["optimizer_states"][0]["param_groups"][0]["lr"] == 0.05


def test_8_bit_adam_keeps_tables_in_32_bits_and_moves_between_splits(cli):
    options = {"args": {"adam": True}, "bitsandbytes": True}

    def commands():
        assert main(["fit", "--config", configure(cli, "ddp", trainer={"max_epochs": 3}, **options)]) == 0
        for epochs, zero in enumerate(("2", None, "3"), start=1):
            config = configure(cli, "mixed", zero, trainer={"max_epochs": epochs}, **options)
            assert main(["fit", "--config", config, "--run.accept_changes=true"]) == 0

    assert "rounded to 8 bits once more" in cli.fork(commands).wait().ok().out
    assert distance(weights(cli.cwd / "mixed"), weights(cli.cwd / "ddp")) < 1e-3

    def kinds(name):
        states = checkpoint(cli.cwd / name)["optimizer_states"][0]["state"].values()
        return {
            (each["state1"].shape, each["state1"].dtype)
            for state in states
            for each in state.values()
            if isinstance(each, dict)
        }

    assert kinds("mixed") == kinds("ddp") >= {((80, 67), torch.float32), ((67, 67), torch.uint8)}


def test_the_loss_scale_falls_uncounted_and_is_resumed(cli):
    options = {
        "trainer": {"precision": "16-mixed", "devices": 1},
        "tuning": {"fp16": {"initial_scale_power": 19, "hysteresis": 1}},
    }
    whole, halves = (configure(cli, name, "2", **options) for name in ("whole", "halves"))
    fit(cli, halves, flags=["--trainer.max_epochs=1"]).ok()
    fit(cli, halves, whole).ok()
    assert checkpoint(cli.cwd / "whole")["ZeroPrecision"]["cur_scale"] < 2**19
    assert column(cli.cwd / "whole", "skipped_steps") == []
    assert_same_weights(weights(cli.cwd / "whole"), weights(cli.cwd / "halves"))
    assert distance(weights(cli.cwd / "whole")["temperature"], torch.tensor(0.5)) > 1e-3


def test_a_hooks_change_to_the_weights_and_their_average_are_kept(cli):
    fit(cli, *(configure(cli, zero or "ddp", zero, "Clamping", ema={"decay": 0.5}) for zero in (None, "2"))).ok()
    assert_like_ddp(cli, "2")


@pytest.mark.forked_ranks  # the Ctrl-C would end the stand-in that starts ranks
@pytest.mark.parametrize(("devices", "interrupt"), [(1, {}), slow(2, {"KILL": "step:4", "SIGNAL": "SIGINT"})])
def test_the_module_is_plain_and_whole_afterwards(cli, devices, interrupt):
    config = yaml.safe_load((cli.cwd / configure(cli, "run", "3", trainer={"devices": devices})).read_text())
    del config["model"]

    def session():
        sys.path.insert(0, ".")
        from for_zero import Net

        model, fresh, linear = Net(), Net(), torch.nn.functional.linear
        run = Run(config, model=model)
        for _ in range(1 + bool(interrupt)):
            run.fit()
            assert_same_weights(model.state_dict(), weights("run"))
            assert model.blocks[1][0].weight is model.blocks[0][0].weight
            assert [vars(each) for each in model.parameters() if vars(each)] == []
            assert [vars(each).keys() for each in model.blocks.modules()] == [
                vars(each).keys() for each in fresh.blocks.modules()
            ]
            assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())
            pickle.dumps(model.blocks)
            assert torch.nn.functional.linear is linear and not torch.distributed.is_initialized()
            # With a thread about, as in a notebook, the next rank is a new process that DeepSpeed has not touched.
            threading.Thread(target=threading.Event().wait, daemon=True).start()
            os.environ.pop("KILL", None)
        assert checkpoint("run")["epoch"] >= 1

    assert ("Stopped" in cli.fork(session, env=interrupt).wait().ok().out) == bool(interrupt)


def test_a_rank_that_fails_alone_at_stage_3_does_not_wait_for_the_others(cli):
    result = fit(cli, configure(cli, "run", "3"), env={"KILL": "step:2", "KILL_RANK": 1, "SIGNAL": "raise"})
    assert result.status == 1 and "the user's own bug" in result.out


def test_what_only_the_model_shows_is_refused(cli):
    adafactor = {"class_path": "torch.optim.Adafactor"}
    averaging = {"callbacks": [{"class_path": "lightning.pytorch.callbacks.WeightAveraging"}]}
    cases = [
        (2, "automatic_optimization", {"model": "toy.ByHand", "trainer": {"accumulate_grad_batches": 1}}),
        (2, "Use trainer.gradient_clip_val", {"model": "Clipping"}),
        (2, "Adafactor is not known", {"model": "toy.Net", "optimizer": adafactor}),
        (2, "WeightAveraging needs whole weights", {"trainer": averaging}),
        (
            2,
            'optimizer.type to "AdamW", but the run\'s optimizer makes it "SGD"',
            {"tuning": {"optimizer": {"type": "AdamW"}}},
        ),
        (2, "lr to 0.5, but the run's optimizer makes it 0.1", {"tuning": {"optimizer": {"params": {"lr": 0.5}}}}),
        (2, "to 8, but the run's batching makes it 12", {"tuning": {"train_batch_size": 8}}),
        (2, "DeepSpeed does not accept", {"tuning": {"fp16": {"loss_scale": -1}}}),
        (1, "unfrozen or added", {"model": "Unfreezing"}),
        (1, "does not depend on spare.weight", {"model": "Unused", "trainer": {"devices": 2}}),
    ]

    def commands():
        for number, (status, _, options) in enumerate(cases):
            options = options | {"trainer": {"devices": 1, **options.get("trainer", {})}}
            assert main(["fit", "--config", configure(cli, f"run-{number}", "3", **options)]) == status
            print("=== next ===")

    outputs = cli.fork(commands).wait().ok().out.split("=== next ===")[:-1]
    for (_, words, _), out in zip(cases, outputs, strict=True):
        assert words in out and "Traceback" not in out


def test_a_contradiction_is_refused_before_anything_is_written(cli):
    config = configure(cli, "run", "2", trainer={"gradient_clip_val": 1.0}, tuning={"gradient_clipping": 0.5})
    cli("fit", "--config", config).refused("gradient_clipping to 0.5", "trainer.gradient_clip_val", "1.0")
    assert not (cli.cwd / "run").exists()


@pytest.mark.parametrize(
    ("settings", "trainer", "words"),
    [
        ({"offload_params": True}, {}, "needs zero.stage: 3"),
        ({}, {"precision": "64-true"}, "64-true"),
        ({}, {"strategy": "fsdp"}, "trainer.strategy is fsdp"),
        ({}, {"accelerator": "mps"}, "trainer.accelerator is mps"),
        ({"config": {"zero_optimization": {"stage": 3}}}, {}, "stage to 3, but zero.stage makes it 2"),
        ({"config": {"bf16": {"enabled": True}}}, {"precision": "bf16-mixed"}, "bf16-true"),
        ({"config": {"gradient_accumulation_steps": 4}}, {"accumulate_grad_batches": 2}, "to 4, .* makes it 2"),
        ({"config": {"zero_optimization": {"offload_param": {"device": "nvme"}}}}, {}, '"nvme", .* "none"'),
        ({"config": {"scheduler": {"type": "WarmupLR"}}}, {}, "lr_scheduler"),
        ({"config": {"gradient_cliping": 1}}, {}, "Did you mean 'gradient_clipping'"),
        ({"stage": 1, "config": {"zero_optimization": {"overlap_comm": True}}}, {}, "needs zero.stage: 2 or 3"),
        ({"config": "absent.json"}, {}, "cannot read absent.json"),
        ({"config": __file__}, {}, "not valid JSON"),
    ],
)
def test_what_the_config_shows_is_refused(settings, trainer, words):
    config = CommandRun({"zero": settings, "trainer": trainer}, ()).config
    with pytest.raises(ConfigError, match=words):
        config.settings.zero.validate(config, "fit", ranks=1)


def test_a_users_file_with_a_bom_and_auto_values_is_merged(cli):
    theirs = {
        "bf16": {"enabled": "auto"},
        "optimizer": {"type": "adamw", "params": {"lr": "auto", "betas": [0.9, 0.999]}},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": "auto", "round_robin_gradients": True},
        "gradient_clipping": "auto",
        "gradient_accumulation_steps": 2,
    }
    (cli.cwd / "theirs.json").write_text(json.dumps(theirs), encoding="utf-8-sig")
    trainer = {"gradient_clip_val": 0.5, "accumulate_grad_batches": 1}
    options = {"args": {"adam": True}, "trainer": trainer, "distributed": {"global_batch_size": 16}}
    merged = yaml.safe_load((cli.cwd / configure(cli, "merged", **options)).read_text()) | {
        "zero": {"config": "theirs.json"}
    }
    (cli.cwd / "merged.yaml").write_text(yaml.safe_dump(merged))
    fit(cli, configure(cli, "ddp", **options), "merged.yaml").ok()
    assert_like_ddp(cli, "merged")
    saved = json.loads((cli.cwd / "merged/deepspeed.json").read_text())
    assert saved["zero_optimization"]["round_robin_gradients"] and saved["gradient_clipping"] == 0.5
    assert (saved["gradient_accumulation_steps"], saved["train_batch_size"]) == (2, 16)


def test_the_manual_lists_every_tunable_key():
    manual = (Path(__file__).parents[2] / "docs/zero.md").read_text()
    assert [name for names in _TUNABLE.values() for name in names.split() if f"`{name}`" not in manual] == []
