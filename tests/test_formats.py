"""A run directory of each released format keeps opening. Never write these again: add a folder for a new format."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import column

# Of the uninterrupted run. Each folder holds that run as SIGTERM left it at step 14.
LOSSES = {"1": [1.343606, 1.322799, 1.32006]}


@pytest.mark.parametrize("version", LOSSES)
def test_an_old_run_validates_and_resumes(cli, version):
    run = shutil.copytree(Path(__file__).parent / "formats" / version, cli.cwd / "old")
    cli("validate", "--config", "old").ok()
    assert json.loads((run / "eval/validate.json").read_text())["val_loss"] == pytest.approx(
        LOSSES[version][0], abs=1e-4
    )
    assert "from step 14" in cli("fit", "--config", "old").ok().out
    assert column(run, "val_loss") == pytest.approx(LOSSES[version], abs=1e-4)
