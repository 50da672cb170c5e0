# The torch that the tests are run with. With another (make test TORCH=torch), tests/compat names what it has changed.
TORCH ?= torch==2.13.0
BIN := .venv/bin
ONLY :=

.PHONY: quickstart test test-all lint docs

quickstart: .venv/installed
	$(BIN)/pl-train fit --config quickstart

test: .venv/installed-test
	$(BIN)/pytest -q -n 2 -m 'not slow'

# Every test. After `make test`, `make test-all ONLY=slow` runs just the rest.
test-all: .venv/installed-test
	$(BIN)/pytest -q -n 2 -m '$(ONLY)'

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/installed
	$(BIN)/python -m pl_train.commands.reference

.venv/installed: pyproject.toml
	python3 -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-test: .venv/installed
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@
