"""The package as it is installed, outside the checkout."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from helpers import PROGRAMS, slow

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", slow("git")])
def test_installed_elsewhere_it_runs_the_quickstart(tmp_path, source):
    copy = tmp_path / "checkout"
    for name in ("pl_train", "configs"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", copy)  # by way of the source archive
        (target,) = copy.glob("dist/*.whl")
    else:
        for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Test"]):
            run("git", *command, cwd=copy)
        target = f"git+file://{copy}"
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, target)
    shutil.rmtree(copy)

    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in run(sys.executable, PROGRAMS / "print_recipes.py", **elsewhere)
    assert all((site / "pl_train" / name).exists() for name in ("py.typed", "commands/report/page.js"))
    short = ["--trainer.max_steps", 2, "--trainer.limit_val_batches", 1]
    assert "finished    2 steps" in run(site / "bin/pl-train", "fit", "--config", "quickstart", *short, **elsewhere)


def test_each_package_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for name, listed in project["optional-dependencies"].items() if name != "test" for each in listed]
    declared = {re.match(r"[\w-]+", each)[0] for each in project["dependencies"] + extras}
    source = "".join(path.read_text() for path in (ROOT / "pl_train").rglob("*.py"))
    imported = set(
        re.findall(r"^ *(?:import (?=[\w.]+(?: as \w+)?$)|from (?=[\w.]+ import ))(\w+)", source, re.MULTILINE)
    )
    providers = importlib.metadata.packages_distributions()
    names = {providers[each][0].lower().replace("_", "-") for each in imported - {"pl_train", *sys.stdlib_module_names}}
    assert "torch" in names and names - declared == set()


def test_heavy_dependencies_wait_for_their_key():
    assert run(sys.executable, PROGRAMS / "heavy_imports.py").strip() == "[]"
