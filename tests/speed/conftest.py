import shutil
from pathlib import Path

import pytest


def _with_models(cli):
    for name in ("speedy.py", "graphed.py"):
        shutil.copy(Path(__file__).with_name(name), cli.cwd)
    return cli


@pytest.fixture
def cli(cli):
    return _with_models(cli)


@pytest.fixture(scope="module")
def shared_cli(shared_cli):
    return _with_models(shared_cli)
