import re
import select
import signal
import socket
import tempfile
import types

import pytest
from helpers import slow, snapshot, write_config

from pl_train.cli import main
from pl_train.commands.check import estimate, fingerprints

TEMP_FILES_OF_LIBRARIES = ("torchinductor_", "pymp-", "wandb")
ONLY_FIT = {"limit_val_batches": 0, "limit_test_batches": 0, "limit_predict_batches": 0, "max_steps": 8}


@pytest.fixture
def check(cli, tmp_path_factory):
    """Also asserts that each check leaves the project and the temporary folder as they were."""
    cli.add("flawed")
    scratch = tmp_path_factory.mktemp("scratch")

    def run(*arguments, config="config.yaml", **env):
        def command():
            tempfile.tempdir = None  # so that TMPDIR is read again
            return main(["check", "--config", config, *arguments])

        before = snapshot(cli.cwd), set(cli.cwd.rglob("*"))
        result = cli.fork(command, env={"TMPDIR": scratch, **env}).wait()
        assert (snapshot(cli.cwd), set(cli.cwd.rglob("*"))) == before
        assert [path.name for path in scratch.iterdir() if not path.name.startswith(TEMP_FILES_OF_LIBRARIES)] == []
        return result

    return run


def findings(result, verdict):
    """The text of each finding with that verdict, by its topic."""
    found = {}
    for topic, text in re.findall(rf"^{verdict} +(\w+) +(.*(?:\n {{19}}.*)*)", result.out, re.MULTILINE):
        found[topic] = f"{found.get(topic, '')} {' '.join(text.split())}".strip()
    return found


def faults(result):
    assert result.status == 1, result.out
    return findings(result, "FAULT")


def test_a_sound_cluster_config_passes_here(cli, check):
    trainer = {"accelerator": "gpu", "devices": 2, "num_nodes": 2, "strategy": "ddp", "max_epochs": 5}
    write_config(cli.cwd, data={"size": 64}, trainer=trainer, distributed={"global_batch_size": 32})
    result = check(CUDA_VISIBLE_DEVICES="").ok()
    topics = ["fit", "loss", "gradients", "monitor", "validate", "test", "predict", "checkpoint", "resume"]
    assert list(findings(result, "ok")) == topics and not findings(result, "note")
    assert "in place of the config's 4 ranks" in result.out and "for 10 steps" in result.out
    assert re.search(r"memory +\d+.* [MG]B", result.out) and re.search(r"disk +up to [\d.]+ kB", result.out)


def test_speeds_parts_for_a_gpu_are_left_out_where_there_is_none(cli, check):
    trainer = ONLY_FIT | {"accelerator": "gpu", "max_steps": 14}
    write_config(cli.cwd, trainer=trainer, speed={"compile": False, "cuda_graph": True, "tf32": True})
    assert "leaves out speed's tf32, cuda_graph" in check(CUDA_VISIBLE_DEVICES="").ok().out


def test_a_flag_rehearses_on_two_ranks(cli, check):
    write_config(cli.cwd, model={"class_path": "toy.ByHand"}, trainer=ONLY_FIT | {"max_steps": 14})
    found = findings(result := check("--trainer.devices=2").ok(), "ok")
    assert "2 x cpu" in found["fit"] and found["resume"].startswith("exact")
    assert "resume" not in findings(result, "note")  # DDP sets `forward` on the module


def test_each_fault_is_found_beside_the_others(cli, check):
    model = {"class_path": "flawed.Spare", "init_args": {"bad_steps": [2]}}
    write_config(cli.cwd, model=model, trainer={"devices": 2}, checkpoint={"monitor": "val_los"})
    found = faults(check())
    assert set(found) == {"monitor", "loss", "gradients", "test"}
    assert "Did you mean 'val_loss'?" in found["monitor"] and "not finite at step 2." in found["loss"]
    assert "none for spare.bias, spare.weight." in found["gradients"] and "some steps for odd." in found["gradients"]
    assert set(re.findall(r"\w+\.py", found["test"])) == {"flawed.py"}  # no frame of a library's
    assert "TypeError" in found["test"] and "lightning" not in found["test"]


def test_unused_parameters_are_no_fault_where_ddp_looks_for_them(cli, check):
    trainer = ONLY_FIT | {"devices": 2, "strategy": "ddp_find_unused_parameters_true", "enable_checkpointing": False}
    write_config(cli.cwd, model={"class_path": "flawed.Spare"}, trainer=trainer)
    notes = findings(check().ok(), "note")
    assert "spare.weight" in notes["gradients"] and "cannot be resumed" in notes["checkpoint"]


@pytest.mark.parametrize(
    ("name", "topic", "words"),
    [
        ("Counting", "resume", "What differs: self.seen"),
        slow("GlobalCount", "resume", "the global flawed.calls"),
        (
            "Unseeded",
            "resume",
            "two runs with the same seed diverge at step 0, so no resume is exact. What differs: self.rng.",
        ),
        slow("Hidden", "resume", "not exact: stopped at step 4"),
        ("Unopenable", "checkpoint", "it holds flawed.Keepsake"),
    ],
)
def test_what_breaks_a_resume_is_named(cli, check, name, topic, words):
    write_config(cli.cwd, model={"class_path": f"flawed.{name}"}, trainer=ONLY_FIT)
    found = faults(check())
    assert list(found) == [topic] and words in found[topic]


@pytest.mark.parametrize(
    ("where", "words"),
    [
        ("buffer", "but differs in self.average. What differs: self.steps"),
        slow("optimizer", "but differs in the optimizer's seen. What differs: self.steps"),
        slow("log", "but differs in the logged steps. What differs: self.steps"),
        slow("clock", "two runs with the same seed differ in self.average"),
    ],
)
def test_a_difference_outside_the_parameters_is_found(cli, check, where, words):
    write_config(cli.cwd, model={"class_path": "flawed.Averaging", "init_args": {"where": where}}, trainer=ONLY_FIT)
    assert words in faults(check("--trainer.log_every_n_steps=50"))["resume"]


@pytest.mark.slow
def test_a_logged_clock_is_left_out(cli, check):
    cli.add("repeating")
    write_config(cli.cwd, model={"class_path": "repeating.Timed", "init_args": {"name": "tick"}}, trainer=ONLY_FIT)
    assert findings(check().ok(), "ok")["resume"].endswith("as two fresh runs differ in it: tick.")


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        {"zero": {"stage": 3}, "trainer": ONLY_FIT | {"devices": 2}},
        {"zero": {"stage": 2}, "bitsandbytes": True, "model": {"width": 64}, "trainer": ONLY_FIT | {"devices": 2}},
        {"ema": {"decay": 0.8}, "params": {"freeze": ["^encoder"]}, "checkpoint": {"trainable_only": True}},
        {"lr_scheduler": "pl_train.WarmupCosine", "model": {"norm": True}, "activation_checkpointing": ["Sequential"]},
        {"model": {"class_path": "flawed.Transformer"}, "trainer": ONLY_FIT | {"devices": 2}},
    ],
    ids=lambda config: next(iter(config)),
)
def test_what_libraries_and_features_keep_is_not_blamed_on_the_user(cli, check, config):
    write_config(cli.cwd, **{"trainer": ONLY_FIT} | config)
    result = check(*["--trainer.devices=2"] * ("trainer" in config)).ok()
    assert findings(result, "ok")["resume"].endswith("the same state_dict, optimizer state and logged values")
    assert "resume" not in findings(result, "note")


def test_a_lost_attribute_that_changes_nothing_is_only_a_note(cli, check):
    write_config(cli.cwd, model={"class_path": "flawed.Counting", "init_args": {"matters": False}}, trainer=ONLY_FIT)
    result = check().ok()
    assert findings(result, "note")["resume"].startswith("self.seen is not restored")
    assert "no best.ckpt" in findings(result, "note")["monitor"]
    assert list(findings(result, "ok")) == ["fit", "loss", "gradients", "checkpoint", "resume"]


def test_a_loss_that_is_never_finite(cli, check):
    write_config(cli.cwd, model={"bad_steps": list(range(99))})
    assert faults(check())["loss"].startswith("not finite at step 0, 1, 2")


def test_an_exception_is_a_fault_and_a_wrong_config_is_refused(cli, check):
    write_config(cli.cwd)
    assert "ZeroDivisionError: the user's own bug" in faults(check(KILL="step:2", SIGNAL="raise"))["fit"]
    check("--model.widht=3").refused("Did you mean 'width'?")
    check("--trainer.val_check_interval=1000").refused("val_check_interval")
    check(RANK=0, LOCAL_RANK=0, WORLD_SIZE=2).refused("without torchrun")


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_ends_it(cli, check, name):
    write_config(cli.cwd)
    assert check(KILL="step:2", SIGNAL=name).status == 128 + getattr(signal, name)


def test_nothing_is_written_where_a_real_run_writes(cli, check):
    loggers = [
        {"class_path": "CSVLogger", "init_args": {"save_dir": "logs"}},
        {"class_path": "WandbLogger", "init_args": {"save_dir": "."}},
    ]
    trainer = {"default_root_dir": str(cli.cwd), "max_steps": 8, "limit_val_batches": 0, "limit_test_batches": 0}
    trainer["callbacks"] = [{"class_path": "ModelCheckpoint", "init_args": {"dirpath": "kept"}}]
    trainer["profiler"] = {"class_path": "SimpleProfiler", "init_args": {"dirpath": "profile", "filename": "a"}}
    write_config(
        cli.cwd,
        model={"class_path": "flawed.Writing", "init_args": {"notes": "${run.dir}/notes.txt"}},
        trainer=trainer | {"logger": loggers[:1]},
        run={"dir": "real"},
        prediction={"dir": "predictions"},
    )
    cli("fit", "--config", "config.yaml").ok()
    assert (cli.cwd / "real" / "notes.txt").exists()
    with socket.create_server(("127.0.0.1", 0)) as server:
        env = {"WANDB_BASE_URL": f"http://127.0.0.1:{server.getsockname()[1]}", "WANDB_API_KEY": "a" * 40}
        result = check("--wandb.mode=online", f"--trainer.logger+={loggers[1]}", config="real", **env).ok()
        assert select.select([server], [], [], 0)[0] == []  # nobody has called
    assert {"predict", "resume"} <= set(findings(result, "ok"))


@pytest.mark.parametrize(
    ("trainer", "seen", "ranks", "words"),
    [
        ({}, {}, 1, "about 08:40 for 1,000 steps, at 2 steps/s"),  # 1,000 x 0.5 s, and 10 x 20 x 0.1 s
        ({"max_steps": 250}, {}, 1, "about 02:09 for 250 steps"),
        ({}, {}, 4, "about 02:10 for 250 steps"),
        ({"max_steps": 100}, {"steps": 5}, 1, "about 01:44 for 100 steps, at 1 steps/s"),
        ({"check_val_every_n_epoch": 5}, {}, 1, "about 08:24"),
        ({}, {"max_seconds": 60}, 1, "about 01:00"),
        ({}, {"epoch_batches": float("inf")}, 1, "its length is unknown"),
    ],
)
def test_the_estimate_of_time(trainer, seen, ranks, words):
    trainer = {"max_steps": -1, "check_val_every_n_epoch": 1} | trainer
    trainer |= {"limit_train_batches": None, "val_check_interval": None}
    timed = {"ranks": 1, "device": "cpu", "batch_seconds": 0.5, "batches": 10, "steps": 10, "stages": ["validate"]}
    timed |= {"epoch_batches": 100, "max_epochs": 10, "max_seconds": float("inf")}
    timed |= {"batches_between_validations": 100, "validation_batches": 20, "validation_batch_seconds": 0.1}
    assert words in estimate.time(trainer, ranks, False, timed | seen)


def test_a_fingerprint_sees_into_a_long_list_and_past_it():
    state = types.SimpleNamespace(samples=[0] * 100_000, counts=types.SimpleNamespace(steps=0))
    seen = {fingerprints.of(state)}
    state.samples[5] = 1
    seen.add(fingerprints.of(state))
    state.counts.steps = 1
    assert len({*seen, fingerprints.of(state)}) == 3
