"""One poisoned sample: `explain` names it, and the run can go on without it."""

import json
import math
import re
import shlex
import sys

import pytest
import torch
from helpers import column, remarks, slow, summary, write_config

import pl_train

FIT = ["fit", "--config", "config.yaml", "--run.dir"]
BAD = 77


def configure(cli, model=None, data=None, trainer=None, **keys):
    cli.add("poisoned")
    model = {"class_path": "poisoned.Net", "init_args": model or {}}
    data = {"class_path": "poisoned.Data", "init_args": data or {}}
    write_config(
        cli.cwd, model=model, data=data, trainer={"max_epochs": 1} | (trainer or {}), seed_everything=1, **keys
    )


def typed(out, after):
    """The words of the command that the output offers."""
    return shlex.split(re.search(rf"{after} *pl-train (.*)", out)[1])


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_poisoned_sample_is_named_and_skipped(cli, ranks):
    configure(cli, data={"bad": BAD, "workers": 2, "factor": "25"}, trainer={"devices": ranks})
    cli(*FIT, "clean", "--data.bad", "null").quiet()
    out = cli(*FIT, "poisoned").out
    clean = column(cli.cwd / "clean", "val_loss")[-1]
    assert (column(cli.cwd / "poisoned", "val_loss")[-1] or math.inf) > 2 * clean
    step = int(re.search(r"^Step (\d+) is a spike", out, re.MULTILINE)[1])
    assert out.count(f"Step {step} is") == 1

    explained = cli(*typed(out, "To see why:"), "--out", "why").ok().out
    assert re.search(rf"^stands out  (rank \d: )?index {BAD} has values up to", explained, re.MULTILINE)
    assert explained.count("indices:") == ranks
    assert BAD in torch.load(cli.cwd / "why/batch.pt")[2]
    assert torch.load(cli.cwd / f"why/step-{step}.ckpt")["global_step"] == step

    cli(*typed(explained, "to skip it")).quiet()
    skipping = cli(*FIT, "skipping", "--guard.skip_spikes", "true").ok().out
    assert [line.partition(":")[0] for line in remarks(skipping)] == [f"Skipped step {step}"]
    for run in ("NEW", "skipping"):
        assert column(cli.cwd / run, "val_loss")[-1] == pytest.approx(clean, rel=0.1)
    assert f"step        {step}, the first that was skipped" in cli("explain", "--config", "skipping").ok().out


def explain(cli, *arguments):
    """`Run.explain`'s result, as far as JSON holds it."""

    def notebook():
        found = pl_train.Run("run").explain(*arguments)
        fields = {name: getattr(found, name) for name in vars(found) if name not in ("model", "batch", "batches")}
        fields["loaded"] = [[index for each in rank for index in _indices(each)] for rank in found.batches]
        sys.stdout.write(f"\n{json.dumps(fields)}")

    return json.loads(cli.fork(notebook).wait().ok().out.rpartition("\n")[2])


def _indices(batch):
    return [index for part in batch for index in _indices(part)] if isinstance(batch[0], list) else batch[2].tolist()


@pytest.mark.parametrize(
    "setup",
    [
        {"data": {"workers": 2, "persistent": True}, "trainer": {"accumulate_grad_batches": 3, "max_epochs": 5}},
        slow({"data": {"kind": "several", "workers": 1}}),
        slow({"data": {"kind": "sampler"}, "trainer": {"devices": 2, "use_distributed_sampler": False}}),
    ],
    ids=["accumulation", "several loaders", "two ranks"],
)
def test_the_indices_are_those_of_the_batches(cli, setup):
    write_config(cli.cwd, **setup, checkpoint={"keep_every": 5})
    cli(*FIT, "run").ok()
    for step in (10, 13):
        found = explain(cli, step)
        assert found["indices"] == found["loaded"] and found["indices"][0]
        assert [each["step"] for each in found["recent"]] == list(range(step - 5, step))


def test_a_stream_has_positions_and_a_loader_beside_it_has_indices(cli):
    write_config(cli.cwd, data={"kind": "stream"})
    cli(*FIT, "run").ok()
    assert "batch 3 of epoch 1. Its loader has no indices" in cli("explain", "--config", "run", "--step", 13).ok().out
    cli(*FIT, "mixed", "--data.kind", "mixed").ok()
    out = cli("explain", "--config", "mixed", "--step", 15, "--out", "why").ok().out
    assert f"indices of loader 1: {str(torch.load(cli.cwd / 'why/batch.pt')[1][2].tolist())[1:-1]}\n" in out


def test_a_sample_of_a_subset_is_also_named_in_the_whole_dataset(cli):
    configure(cli, data={"bad": BAD, "factor": "nan", "split": True})
    cli(*FIT, "run").ok()
    out = cli("explain", "--config", "run").ok().out
    assert f"({BAD} in the Subset's dataset) has NaN" in out
    assert "first in the output of body.0 (Linear), as was its input" in out


@pytest.mark.parametrize(
    "keys",
    [{}, slow({"speed": True}), slow({"zero": {"stage": 3}}), slow({"activation_checkpointing": ["Root"]})],
    ids=str,
)
def test_a_gradient_that_is_not_finite_is_traced_to_its_module(cli, keys):
    configure(cli, model={"root_at": 12}, trainer={"max_steps": 15}, **keys)
    assert "Skipped step 12:" in cli(*FIT, "run").ok().out
    assert "first in the backward pass of root (Root), at SqrtBackward0" in cli("explain", "--config", "run").ok().out


def test_the_step_that_ended_a_run_can_be_explained_on_the_rank_that_caused_it(cli):
    write_config(cli.cwd, model={"bad_steps": [4]}, trainer={"devices": 2}, guard={"max_skipped_in_a_row": 1})
    failed = cli(*FIT, "run")
    assert failed.status == 1
    out = cli(*typed(failed.out, "To see why:")).ok().out
    assert re.findall("rank .: first in .*", out) == [
        "rank 1: first in the output of encoder.0 (Linear), as was its input"
    ]


@pytest.mark.parametrize(
    "keys",
    [{"trainer": {"gradient_clip_val": 0.01}}, slow({"trainer": {"gradient_clip_val": 0.01}, "zero": {"stage": 2}})],
    ids=str,
)
def test_the_gradients_are_those_of_the_model_and_the_batch_before_clipping(cli, keys):
    configure(cli, trainer={"max_steps": 14, "devices": 2} | keys["trainer"], zero=keys.get("zero"))
    cli(*FIT, "run").ok()

    def notebook():
        found = pl_train.Run("run").explain()
        assert found.step == summary("run")["largest_spike"]["step"] and found.first_not_finite is None
        loss = sum(found.model.training_step(rank[0], 0) for rank in found.batches) / 2
        loss.backward()
        norms = {name: each.grad.norm().item() for name, each in found.model.named_parameters()}
        assert found.gradients == pytest.approx(norms, rel=1e-4) and next(iter(found.gradients)) == max(
            norms, key=norms.get
        )
        assert found.grad_norm == pytest.approx(torch.tensor([*norms.values()]).norm().item(), rel=1e-4)
        assert found.loss == pytest.approx(loss.item())

    cli.fork(notebook).wait().ok()


@pytest.mark.parametrize(("model", "devices"), [("Recomputing", 1), ("Raising", 1), slow("Raising", 2)])
def test_a_nan_is_traced_through_activation_checkpointing_and_up_to_an_exception(cli, model, devices):
    configure(cli, data={"bad": BAD, "factor": "nan"}, trainer={"devices": devices})
    assert cli(*FIT, "run", "--model", f"poisoned.{model}").status == (model == "Raising")
    out = cli("explain", "--config", "run").ok().out
    assert f"index {BAD} has NaN" in out and "first in the output of body.0" in out
    assert ("where the run has failed: it raises ValueError" in out) == (model == "Raising")


def test_a_row_is_not_taken_for_an_index_after_a_collate_fn(cli):
    configure(cli)
    cli(*FIT, "run", "--data", "poisoned.Sorted", "--data.bad", BAD, "--data.factor", "nan").ok()
    assert "row 2, which is index 74 unless your collate_fn reorders" in cli("explain", "--config", "run").ok().out


@pytest.mark.parametrize("place", [0, slow(3)])
def test_gradients_that_are_accumulated_by_hand_are_left_out_with_their_step(cli, place):
    configure(cli, data={"bad": 8 * (60 + place), "factor": "100"})
    flags = ["--model", "poisoned.Accumulating", "--data", "poisoned.Sorted", "--data.bad", 8 * (60 + place)]
    assert remarks(cli(*FIT, "run", *flags, "--trainer.limit_train_batches", 64).ok().out)[0].startswith("Step 63 is")
    assert "--ckpt_path step:60 --guard.skip_steps '[[60, 64]]'" in cli("explain", "--config", "run").ok().out
    cli(*FIT, "left_out", *flags, "--guard.skip_steps", [[60 + place, 61 + place]]).quiet()


def test_a_replay_leaves_the_modules_output_alone_and_its_checkpoint_names_no_scratch_folder(cli):
    configure(cli, trainer={"callbacks": [{"class_path": "ModelCheckpoint", "init_args": {"dirpath": "mine"}}]})
    cli(*FIT, "run", "--model", "poisoned.Exporting", "--model.output_dir", "exported").ok()
    cli("explain", "--config", "run", "--step", 5, "--out", "why").ok()
    assert (cli.cwd / "exported/latest.txt").read_text() == "80"
    saved = torch.load(cli.cwd / "why/step-5.ckpt")
    assert saved["hyper_parameters"]["output_dir"] == "exported" and saved["callbacks"] == {}


def test_a_scripted_submodule_trains_resumes_and_is_explained(cli):
    configure(cli, checkpoint={"keep_every": 20}, guard={"skip_spikes": True})
    cli(*FIT, "run", "--model", "poisoned.Scripted").ok()
    assert "replayed    exactly" in cli("explain", "--config", "run", "--step", 25).ok().out
