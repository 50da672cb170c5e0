"""For each reference, a fault that is planted in pl-train turns a generated case from equal to silent."""

import itertools

import pytest
import torch
from generated import references
from generated.cases import draw

from pl_train.features.evaluation.exact import ExactEvaluation
from pl_train.features.guard import Guard
from pl_train.features.speed.compiled_step import CompiledStep
from pl_train.runtime.rng import Generators

ATTEMPTS = 4


def draw_a_number_at_the_start():
    original = Guard.on_train_start
    Guard.on_train_start = lambda *arguments: (torch.rand(()), original(*arguments))[1]


def restore_no_generator():
    Generators.set = lambda *_: None


def pad_the_shards():
    ExactEvaluation.is_enabled = lambda _: False


def double_the_compiled_loss():
    original = CompiledStep.__call__
    CompiledStep.__call__ = lambda *arguments: 2 * original(*arguments)


# Each fault, with the tags that a case needs to show it, and those that would hide it or cost time.
FAULTS = {
    "stock": (draw_a_number_at_the_start, "stock dropout", "devices workers"),
    "uninterrupted": (restore_no_generator, "resume dropout every_steps", "devices workers compile"),
    "one rank": (pad_the_shards, "evaluate", "val_stream val_workers"),
    "eager": (
        double_the_compiled_loss,
        "eager sgd",
        "manual accuracy collects penalty late_head second_phase precision",
    ),
}


@pytest.mark.forked_ranks  # which inherit the fault
@pytest.mark.parametrize("reference", FAULTS)
def test_a_planted_fault_is_found(cli, monkeypatch, reference):
    plant, needed, unwanted = FAULTS[reference]
    monkeypatch.setattr(references, "DECLARATIONS", {})  # as if the run had not noticed the difference itself

    def is_suitable(case):
        has_state = any(tag.endswith("_state") or tag == "Shifting" for tag in case.tags)
        return case.tags >= {*needed.split()} and case.tags.isdisjoint(unwanted.split()) and not has_state

    verdicts = {}
    for case in itertools.islice(filter(is_suitable, map(draw, itertools.count())), ATTEMPTS):
        verdict = verdicts[case.seed] = references.judge(cli, case, cli.cwd / f"planted{case.seed}", plant)
        if verdict.outcome == "silent" and not verdict.is_crash:
            assert references.judge(cli, case, cli.cwd / "sound").outcome == "equal", case
            return
    pytest.fail(f"No case shows the fault: {verdicts}")
