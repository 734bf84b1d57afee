PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test quick lint

demo: .venv/base
	$(BIN)/scl train quickstart --overwrite_output_dir

test: lint
	$(BIN)/pytest -n 2 --dist worksteal

quick: .venv/dev
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow"

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[dev,deepspeed,eval,graph,quantize,vision]"
	touch $@ .venv/base
