"""A copy of the package gains a feature by one new file and one line, and all else follows from those."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import pytest
from helpers import PROGRAMS, checkpoint, write_config

PACKAGE = Path(__file__).parents[1] / "pl_train"
FIT = ["fit", "--config", "config.yaml", "--run.dir", "run"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    features = shutil.copytree(PACKAGE, site / "pl_train") / "features"
    shutil.copy(PROGRAMS / "countdown_feature.py", features / "countdown.py")
    listing = features / "__init__.py"
    listing.write_text(listing.read_text().replace('    "ema:Ema",\n', '    "ema:Ema",\n    "countdown:Countdown",\n'))
    return site


@pytest.fixture
def extended(cli, site):
    """Runs a command, or a function of a module, with the copy in place of the package."""

    def run(*arguments, function="cli.main", **options):
        def command():
            for name in [name for name in sys.modules if name.partition(".")[0] == "pl_train"]:
                del sys.modules[name]
            sys.path.insert(0, str(site))
            module, _, name = f"pl_train.{function}".rpartition(".")
            call = getattr(importlib.import_module(module), name)
            return call(list(arguments)) if arguments else print(call())

        return cli.fork(command, **options).wait()

    return run


def test_it_is_in_the_help_the_schema_the_completion_and_the_reference(cli, extended):
    assert "\n  countdown         Count the batches down, and say what is left.\n" in extended("fit", "--help").ok().out
    assert "--countdown.start int  (default: 100)" in extended("fit", "--countdown.help").ok().out
    assert "--countdown.file" in extended("--print_completion", "bash").ok().out

    extended("init", "project").ok()
    options = json.loads((cli.cwd / "project/config.schema.json").read_text())["properties"]["countdown"]["anyOf"]
    assert {"type": "boolean"} in options and options[1]["properties"]["start"]["default"] == 100

    reference = extended(function="commands.reference.key_tables").ok().out
    assert "| `countdown.start` | int | `100` | The number to count down from. |" in reference
    tables = extended(function="commands.reference.feature_tables").ok().out
    assert "| `Countdown` | Counts the batches. | `Checkpointer`: a save must see the batch counted |" in tables
    assert "| `countdown` | `Countdown` | The number of batches so far. |" in tables


def test_its_state_survives_a_kill_under_its_own_resume_rules(cli, extended):
    write_config(cli.cwd, countdown=True, checkpoint={"every_steps": 4})
    assert "countdown   from 100" in extended(*FIT, env={"KILL": "step:15"}).killed().out
    assert checkpoint(cli.cwd / "run")["pl_train"]["countdown"] == 12

    extended(*FIT, "--countdown.start", "7").refused("countdown.start: 100 -> 7")
    assert "countdown   from 88" in extended(*FIT, "--countdown.file", "left").ok().out
    assert (cli.cwd / "left").read_text() == "70"


def test_its_refusals_and_its_redirection_apply(cli, extended):
    write_config(cli.cwd, countdown={"file": "left"}, trainer={"max_epochs": 1})
    extended(*FIT, "--ema", "true").refused("countdown does not combine with ema")
    extended(*FIT, "--countdown.stat", "7").refused("Did you mean 'start'?")
    extended("check", "--config", "config.yaml").ok()
    assert not (cli.cwd / "left").exists()
