PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-gpu lint setup

demo: setup
	$(BIN)/shardsweep -m parallel=ulysses degree=1,2,4,8

test: setup
	$(BIN)/python -m pytest $(PYTEST_ARGS)

test-gpu: setup
	$(BIN)/python -m pytest -m gpu --capture=no $(PYTEST_ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "shardsweep needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
