"""Recomputed activations and automatic micro-batches."""

import pytest
from helpers import assert_same_run, assert_same_weights, slow, weights, write_config

CRAMPED = {"class_path": "speedy.Cramped"}
AUTO = {"global_batch_size": 12, "auto_micro_batch": True}


@pytest.fixture(autouse=True)
def models(cli):
    cli.add("speedy")


def test_recomputing_changes_no_weight_buffer_or_rng_state(cli):
    config = write_config(cli.cwd, model={"class_path": "speedy.Recomputed"}, trainer={"max_epochs": 1})
    cli("fit", "--config", config, "--run.dir", "kept").ok()
    forwards = len((cli.cwd / "forwards").read_text())
    out = cli("fit", "--config", config, "--run.dir", "again", "--activation_checkpointing=[Drawing]").ok().out
    assert "the activations of 1 x Drawing" in out
    assert len((cli.cwd / "forwards").read_text()) == 2 * forwards + 10
    assert_same_run(cli.cwd / "kept", cli.cwd / "again")
    assert weights(cli.cwd / "again")["body.norm.num_batches_tracked"] == 10


def test_recomputing_sees_a_large_buffer_as_it_was(cli):
    cli.add("copying")
    config = write_config(cli.cwd, model={"class_path": "copying.Quantizing"}, trainer={"max_epochs": 1})
    cli("fit", "--config", config, "--run.dir", "kept").ok()
    cli("fit", "--config", config, "--run.dir", "again", "--activation_checkpointing=[Codebook]").ok()
    assert_same_run(cli.cwd / "kept", cli.cwd / "again")


def test_a_copy_of_a_wrapped_module_runs_its_own_weights(cli):
    model = {"class_path": "speedy.Teaching"}
    config = write_config(cli.cwd, model=model, trainer={"max_steps": 1}, activation_checkpointing=["Body"])
    cli("fit", "--config", config).ok()


@pytest.mark.parametrize(("name", "hint"), [("Sequental", "Did you mean 'Sequential'"), ("ModuleList", "It has")])
def test_recomputing_a_class_that_is_never_called_is_refused(cli, name, hint):
    cli("fit", "--config", write_config(cli.cwd, activation_checkpointing=[name])).refused(name, hint)


@pytest.mark.parametrize(("fits", "size"), [("5", 4), slow("6,4", 3)], ids=["one rank", "two ranks"])
def test_the_largest_batch_that_fits_trains_as_if_it_had_been_given(cli, fits, size):
    shared = {"model": CRAMPED, "trainer": {"devices": len(fits.split(",")), "max_epochs": 2}}
    shared |= {"checkpoint": {"every_steps": 1}, "lr_scheduler": "pl_train.WarmupCosine"}
    data = {"size": 48, "kind": "generator" if fits == "5" else "map"}
    write_config(cli.cwd, data=data | {"batch_size": size}, distributed={"global_batch_size": 12}, **shared)
    cli("fit", "--config", "config.yaml", "--run.dir", "given", env={"FITS": fits}).ok()

    write_config(cli.cwd, data=data | {"batch_size": size + 1}, distributed=AUTO, **shared)
    first = cli("fit", "--config", "config.yaml", "--run.dir", "found", env={"FITS": fits, "KILL": "step:10"})
    assert first.status == -9 and f"micro-batch {size}, the largest that fits" in first.out
    # More would fit now, but the run keeps to its choice.
    again = cli("fit", "--config", "config.yaml", "--run.dir", "found", env={"FITS": "99,99"}).ok()
    assert f"micro-batch {size}, as before the resume" in again.out
    assert_same_weights(weights(cli.cwd / "given"), weights(cli.cwd / "found"))


def test_a_model_of_which_nothing_fits_is_told_so(cli):
    config = write_config(cli.cwd, model={"class_path": "speedy.Huge"}, distributed=AUTO)
    result = cli("fit", "--config", config)
    assert result.status == 1 and "not even one sample fits" in result.out and "Traceback" not in result.out


REFUSED = {
    "map-style": {"data": {"kind": "stream"}},
    "one training DataLoader": {"data": {"kind": "several"}},
    "manual optimization": {"model": {"class_path": "toy.ByHand"}},
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_divided_is_refused(cli, reason):
    cli("fit", "--config", write_config(cli.cwd, distributed=AUTO, **REFUSED[reason])).refused(reason)


@pytest.mark.parametrize(
    ("block", "name"),
    [("GPT2Block", "GPT2Block"), slow("LlamaDecoderLayer", "GradientCheckpointingLayer"), slow("T5Block", "T5Block")],
)
def test_a_hugging_face_model_is_recomputed_as_it_comes(cli, block, name):
    cli.add("pretrained")
    model = {"class_path": "pretrained.Net", "init_args": {"block": block}}
    config = write_config(cli.cwd, model=model, data=False, trainer={"max_epochs": 1})
    cli("fit", "--config", config, "--run.dir", "kept").ok()
    out = cli("fit", "--config", config, "--run.dir", "again", f"--activation_checkpointing=[{name}]").ok().out
    assert f"the activations of {4 if block == 'T5Block' else 2} x {name}" in out
    assert_same_weights(weights(cli.cwd / "kept"), weights(cli.cwd / "again"))
