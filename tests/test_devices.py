"""Devices other than the CPU: each feature on tests/models/fake_device.py, and what is said on a Mac and on Windows."""

import json
import re
import sys

import pytest
import torch
from helpers import ON_FAKE_DEVICE, assert_same_run, column, matrix, remarks, write_config
from lightning.pytorch.accelerators import MPSAccelerator
from torch.utils.data import DataLoader

from pl_train.cli import main
from pl_train.compat.torch import pinning_what_can_be
from pl_train.errors import is_out_of_memory
from pl_train.features import speed

FIT = ["fit", "--config", "config.yaml", "--checkpoint.every_steps", "1", "--run.dir"]
SWA = {"class_path": "StochasticWeightAveraging", "init_args": {"swa_lrs": 0.02, "swa_epoch_start": 1, "device": None}}
PRUNING = {"class_path": "ModelPruning", "init_args": {"pruning_fn": "l1_unstructured", "amount": 0.2}}
FEATURES = {
    "workers, accumulation and clipping": {
        "data": {"workers": 1},
        "trainer": {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5},
    },
    "a lazy generator and collected outputs": {"model": {"class_path": "machines.LazyNoise"}},
    "plain attributes": {"model": {"class_path": "machines.Counting"}},
    "manual optimization": {"model": {"class_path": "toy.ByHand"}, "lr_scheduler": "pl_train.WarmupCosine"},
    "ema and guard": {"model": {"norm": True, "bad_steps": [4, 15]}, "ema": {"decay": 0.8}},
    "params and trainable_only": {
        "params": {"freeze": ["^encoder"], "groups": [{"match": "head", "lr": 0.02}]},
        "checkpoint": {"trainable_only": True, "keep_best": 2},
    },
    "activation_checkpointing": {"activation_checkpointing": ["Sequential"]},
    "auto_micro_batch": {"distributed": {"global_batch_size": 4, "auto_micro_batch": True}},
    "speed, without host syncs": {"model": {"bad_steps": [15]}, "speed": True, "trainer": {"gradient_clip_val": 1}},
    "evaluation": {"evaluation": {"seed": 1, "test_after_fit": True}, "trainer": {"max_steps": 25}},
    "bf16-true": {"trainer": {"precision": "bf16-true"}, "ema": True},
    "plateau": {"optimizer": "SGD", "lr_scheduler": {"class_path": "ReduceLROnPlateau"}},
    "wandb": {"wandb": {"mode": "offline"}},
    "weight averaging": {"model": {"norm": True}, "trainer": {"callbacks": [SWA]}},
    "pruning": {"trainer": {"callbacks": [PRUNING]}},
}
QUICK = ["a lazy generator and collected outputs", "ema and guard"]


def configure(cli, trainer=None, **keys):
    cli.add("fake_device")
    cli.add("machines")
    write_config(cli.cwd, trainer=ON_FAKE_DEVICE | {"deterministic": True} | (trainer or {}), **keys)


def run(cli, *arguments, **env):
    def command():
        speed.is_asynchronous = lambda device: True
        return main(arguments)

    return cli.fork(command, env=env).wait()


@pytest.mark.parametrize("feature", matrix(FEATURES, QUICK))
def test_a_feature_fits_resumes_and_evaluates_on_a_second_device(cli, feature):
    configure(cli, **FEATURES[feature])
    assert "1 x fake" in run(cli, *FIT, "whole").ok().out
    run(cli, *FIT, "killed", KILL="step:15").killed()
    assert not [line for line in remarks(run(cli, *FIT, "killed").ok().out) if "exact" in line]
    assert_same_run(cli.cwd / "killed", cli.cwd / "whole")

    run(cli, "validate", "--config", "killed", "--ckpt_path", "best").ok()
    validated = json.loads((cli.cwd / "killed/eval/validate.json").read_text())["val_loss"]
    # Pruning comes between a validation and its checkpoint, and the run says so.
    assert feature == "pruning" or validated == pytest.approx(min(column(cli.cwd / "whole", "val_loss")))
    run(cli, "predict", "--config", "killed").ok()
    assert len((cli.cwd / "killed/eval/predictions.jsonl").read_text().splitlines()) == 13


@pytest.mark.slow
def test_check_a_branch_export_and_starting_weights_on_a_second_device(cli):
    configure(cli)
    run(cli, "check", "--config", "config.yaml").ok()
    run(cli, *FIT, "parent", "--trainer.max_epochs=1").ok()
    for seed in ("1", "2"):
        run(cli, *FIT, seed, "--ckpt_path=parent/checkpoints/last.ckpt", "--seed_everything", seed).ok()
    assert column(cli.cwd / "1", "val_loss") != column(cli.cwd / "2", "val_loss")
    run(cli, "export", "--config", "1", "--out", "weights.safetensors").ok()
    run(cli, *FIT, "tuned", "--weights.path=weights.safetensors", "--trainer.max_epochs=1").ok()
    assert column(cli.cwd / "tuned", "val_loss")[0] < column(cli.cwd / "parent", "val_loss")[0]
    on_cpu = ["--trainer.accelerator=cpu", "--trainer.strategy=auto", "--trainer.max_epochs=4"]
    assert "1 x cpu" in run(cli, "fit", "--config", "1", *on_cpu).ok().out


def test_a_seeded_evaluation_leaves_the_devices_generator_as_it_was(cli):
    configure(cli, model={"class_path": "machines.NoisyValidation"}, evaluation={"seed": 1})
    drawn = re.findall("training drew (.*)", run(cli, *FIT, "run").ok().out)
    assert len(set(drawn)) == 30 and len(set(column(cli.cwd / "run", "val_loss"))) == 1


def test_only_what_can_be_pinned_is(cli):
    cli.add("fake_device")

    def command():
        sys.path.insert(0, ".")
        import fake_device

        pinned = []
        torch.Tensor.pin_memory = lambda self, *_: pinned.append(self) or self
        batch = {"host": torch.ones(2), "others": [torch.ones(2).to(fake_device.DEVICE), torch.eye(2).to_sparse()]}
        with pinning_what_can_be():
            (loaded,) = DataLoader([batch], batch_size=None, pin_memory=True)
        assert len(pinned) == 1 and pinned[0] is batch["host"] and loaded["others"][0] is batch["others"][0]

    cli.fork(command).wait().ok()


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--bitsandbytes=true", "bitsandbytes cannot work"),
        ("--zero.stage=2", "zero cannot work"),
        ("--speed.compile=true", "speed.compile cannot work"),
        ("--trainer.precision=64", "64-true cannot work"),
        ("--trainer.devices=2", "a Mac has one GPU"),
    ],
)
def test_on_a_mac_what_cannot_work_is_refused_up_front(cli, flag, words):
    def command():
        MPSAccelerator.is_available = sys.modules["lightning.fabric"].accelerators.MPSAccelerator.is_available = yes
        return main([*FIT, "run", flag])

    yes = staticmethod(lambda: True)
    write_config(cli.cwd, trainer={"accelerator": "auto"})
    cli.fork(command).wait().refused(words, "--trainer.accelerator cpu")
    assert not (cli.cwd / "run").exists()


def test_a_macs_lack_of_memory_is_recognised():
    assert is_out_of_memory(RuntimeError("MPS backend out of memory (MPS allocated: 17.9 GiB, max allowed: 18.1 GiB)."))


def test_on_windows_one_line_says_to_use_wsl(cli):
    def command():
        for name in [name for name in sys.modules if name.startswith("pl_train")]:
            del sys.modules[name]
        sys.modules.update(fcntl=None, resource=None)
        sys.platform = "win32"
        from pl_train.cli import main

        with pytest.raises(Exception, match="Use WSL"):
            from pl_train import Run  # noqa: F401
        return main([*FIT, "run"])

    assert len(cli.fork(command).wait().refused("Use WSL").out.splitlines()) == 1
