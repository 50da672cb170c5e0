import json
from pathlib import Path

import jsonschema
import pytest
import yaml
from helpers import snapshot, summary

from pl_train.config import files
from pl_train.runtime import yaml_files


@pytest.fixture(scope="module")
def project(shared_cli):
    shared_cli("init", "my project").ok()
    return shared_cli.cwd / "my project"


@pytest.fixture(scope="module")
def validator(project):
    named = (project / "config.yaml").read_text().partition("$schema=")[2].split()[0]
    schema = json.loads((project / named).read_text())
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


def test_the_starter_learns_at_once_and_its_saved_config_fits_the_schema(shared_cli, project, validator):
    shared_cli("fit", "--config", "config.yaml", cwd=project).ok()
    (run,) = (project / "runs" / "spiral").iterdir()
    assert summary(run)["best"]["value"] < 0.1
    validator.validate(yaml.safe_load((run / "config.yaml").read_text()))


def test_the_keys_in_its_comments_work(shared_cli, project):
    text = (project / "config.yaml").read_text()
    for key in ("devices", "precision", "dir", "bitsandbytes", "wandb"):
        assert f"# {key}: " in text
        text = text.replace(f"# {key}: ", f"{key}: ")
    (project / "all.yaml").write_text(text)
    values = yaml.safe_load(shared_cli("fit", "-c", "all.yaml", "--print_config", cwd=project).ok().out)
    assert (values["trainer"]["devices"], values["run"]["dir"], values["wandb"]["mode"]) == (2, "runs/first", "offline")


def test_the_schema_accepts_the_starter_the_recipes_and_short_forms(project, validator):
    for path in (project / "config.yaml", *files.recipes().values()):
        validator.validate(yaml_files.read(Path(path))[0])
    validator.validate({"wandb": True, "weights": "runs/a", "trainer": {"max_steps": "${a.b}", "callbacks+": []}})


@pytest.mark.parametrize(
    "values",
    [
        {"trainr": {}},
        {"trainer": {"max_step": 3}},
        {"trainer": {"precision": "bf15"}},
        {"checkpoint": {"keep_best": "three"}},
        {"params": {"groups": [{"match": "a", "rate": 1}]}},
    ],
)
def test_the_schema_rejects_mistakes(validator, values):
    assert not validator.is_valid(values)


def test_it_overwrites_nothing(cli):
    (cli.cwd / "model.py").write_text("mine")
    before = snapshot(cli.cwd)
    cli("init", ".").refused("model.py", "overwrites nothing")
    cli("init", "model.py").refused("Cannot write in model.py")
    assert snapshot(cli.cwd) == before
