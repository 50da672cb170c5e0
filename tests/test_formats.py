"""Run directories of each released format keep opening. Never write these again: see formats/write.py."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import checkpoint, column, rows, summary, weights
from safetensors.torch import load_file

FORMATS = Path(__file__).with_name("formats")
CASES = sorted(path.parent.relative_to(FORMATS).as_posix() for path in FORMATS.glob("*/*/expected"))
assert CASES
# Rounding differs between CPUs by about 1e-7. Where it moves an 8-bit moment to the next code, that one weight moves
# by about 5e-5. A wrong RNG state or loader position moves weights by 5e-3 or more.
# To try another ATEN_CPU_CAPABILITY, also set an empty TORCHINDUCTOR_CACHE_DIR: kernels cached under one instruction
# set give wrong results under another.
TOLERANCE, EIGHT_BIT_WEIGHT_TOLERANCE = 1e-5, 5e-4


def copy_run(cli, case):
    shutil.copy((FORMATS / case).with_name("models.py"), cli.cwd)
    return shutil.copytree(FORMATS / case, cli.cwd / "old", ignore=shutil.ignore_patterns("expected"))


def resume(cli, run):
    """Finish the run, and check that it did not start over, which would give the same weights."""
    before = (run / "metrics.jsonl").read_text()
    cli("fit", "--config", run.name).ok()
    # Rows hold timings, so a step that was trained again would not give the same text.
    assert "time/" in before.splitlines()[-1]
    assert (run / "metrics.jsonl").read_text().startswith(before)
    assert summary(run)["status"] == "finished"


def validation(run):
    return json.loads((run / "eval/validate.json").read_text())


def test_the_plain_run_validates_and_resumes(cli):
    losses = [1.343606, 1.322799, 1.32006]  # of the uninterrupted run; SIGTERM stopped the stored one at step 14
    run = copy_run(cli, "1/plain")
    cli("validate", "--config", "old").ok()
    assert validation(run)["val_loss"] == pytest.approx(losses[0], abs=1e-4)
    resume(cli, run)
    assert column(run, "val_loss") == pytest.approx(losses, abs=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_a_stored_run_validates_and_resumes_to_the_uninterrupted_result(cli, case):
    run, expected = copy_run(cli, case), FORMATS / case / "expected"
    stored = checkpoint(run)["pl_train"]

    cli("validate", "--config", "old").ok()
    assert validation(run) == pytest.approx(json.loads((expected / "validate.json").read_text()), abs=TOLERANCE)

    resume(cli, run)
    tolerance = EIGHT_BIT_WEIGHT_TOLERANCE if "eight_bit" in case else TOLERANCE
    torch.testing.assert_close(dict(weights(run)), load_file(expected / "weights.safetensors"), rtol=0, atol=tolerance)
    logged = [
        {name: value for name, value in row.items() if name != "grad_norm"} for row in rows(run)
    ]  # a newer column
    assert logged == [pytest.approx(row, abs=TOLERANCE) for row in rows(expected)]
    # The weights would not show a step that is no longer compiled whole, or guards under other names.
    assert checkpoint(run)["pl_train"].get("compiling") == stored.get("compiling")
