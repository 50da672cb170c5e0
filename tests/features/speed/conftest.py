import pytest


def _with_models(cli):
    cli.add("speedy")
    cli.add("graphed")
    cli.add("compared")
    return cli


@pytest.fixture
def cli(cli):
    return _with_models(cli)


@pytest.fixture(scope="module")
def shared_cli(shared_cli):
    return _with_models(shared_cli)
