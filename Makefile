# The torch that the tests are run with. With another (make test TORCH=torch), tests/compat names what it has changed.
TORCH ?= torch==2.13.0
BIN := .venv/bin
ONLY :=
CASES := 300
SEED := 1000
DEVICE := cuda
PARTS :=
TEXT :=

.PHONY: quickstart test test-all soak gpu-check lint docs

quickstart: .venv/installed
	$(BIN)/pl-train fit --config quickstart

test: .venv/installed-test
	$(BIN)/pytest -q -n 2 -m 'not slow'

# Every test. After `make test`, `make test-all ONLY=slow` runs just the rest.
test-all: .venv/installed-test
	$(BIN)/pytest -q -n 2 -m '$(ONLY)'

# Generated programs, from SEED on, each compared with its reference.
soak: .venv/installed-test
	$(BIN)/pytest -q -n 2 tests/generated/test_programs.py::test_no_silent_difference --first-seed $(SEED) --cases $(CASES)

# The GPU tests and benchmarks, into gpu-check.txt. TEXT is Tiny Shakespeare's input.txt. DEVICE=cpu is a rehearsal.
gpu-check: .venv/installed-test
	$(BIN)/python benchmarks/gpu_check.py $(PARTS) --device $(DEVICE) $(if $(TEXT),--text '$(TEXT)')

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
	@# Off the path, since it changes Lightning's default logger. The tests that want it add it.
	$(BIN)/pip install --quiet --upgrade --no-deps --target .venv/tensorboard tensorboard absl-py
	touch $@
