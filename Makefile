PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo docs test test-quick test-long test-gpu test-newest lint setup bytecode

demo: setup
	$(BIN)/shardsweep -m parallel=ulysses degree=1,2,4,8

# Two workers, as most tests leave a core idle while Python imports or Slurm waits.
WORKERS := --numprocesses=2 --dist=loadgroup
SLOWEST := --durations=20

test: bytecode
	$(BIN)/python -m pytest $(WORKERS) $(SLOWEST) $(PYTEST_ARGS)

# Planning, merging and the verdict, and one sweep on real ranks.
QUICK := tests/launcher/config tests/launcher/planning/test_plan.py tests/results/ranking tests/results/tables \
	tests/results/store/test_format.py tests/parallel/test_rules.py tests/parallel/test_schedule.py \
	tests/workloads/test_own_workload.py tests/workloads/diffusion/models/test_prompts.py

test-quick: setup
	$(BIN)/python -m pytest -m 'not slow and not download' $(QUICK) $(PYTEST_ARGS)

# One worker, as a large grid would starve the tests that wait on Slurm's clock.
test-long: bytecode
	$(BIN)/python -m pytest -m long $(SLOWEST) $(PYTEST_ARGS)

test-gpu: setup
	$(BIN)/python -m pytest -m gpu --capture=no $(PYTEST_ARGS)

# The suite on the newest releases that pyproject.toml allows, in an environment of its own.
NEWEST := .venv-newest

test-newest:
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/python -m pip install --quiet uv
	$(NEWEST)/bin/uv pip install --quiet --python $(NEWEST)/bin/python --upgrade --editable '.[dev]'
	$(NEWEST)/bin/python -m pytest $(WORKERS) $(PYTEST_ARGS)

# Rewrites the manual's tables of keys and columns from their declarations.
docs: setup
	$(BIN)/python -m docs.tables

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests start hundreds of processes. Under PYTHONDONTWRITEBYTECODE, each would compile our sources again.
bytecode: setup
	$(BIN)/python -m compileall -q launcher parallel results shardsweep workloads

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "shardsweep needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
