PYTHON ?= python3
BIN := .venv/bin
# The oldest torch that pyproject.toml allows. Ahead of .venv on the path, it uses the CUDA libraries there.
OLDEST := .venv/oldest-torch
OLDEST_TESTS := tests/core tests/cuda tests/drafter tests/lm/fast $(addprefix tests/lm/test_,model.py decoding.py export.py)

.PHONY: demo test suite oldest-torch quick lint gpu-check

demo: .venv/base
	$(BIN)/scl train quickstart --overwrite_output_dir

test: lint
	$(MAKE) -j2 suite $(OLDEST)/installed
	$(MAKE) oldest-torch

suite: .venv/dev
	$(BIN)/pytest -n 2 --dist worksteal

oldest-torch: $(OLDEST)/installed
	PYTHONPATH=$(CURDIR)/$(OLDEST) $(BIN)/pytest -n 2 --dist worksteal -m "not slow" $(OLDEST_TESTS)

quick: .venv/dev
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow"

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A cluster's own environment has the torch that fits its driver, so none is made if there is one.
gpu-check:
	@for python in $(PYTHON) $(BIN)/python; do \
		if $$python -c "import importlib.metadata as m; m.version('scl-hf')" 2>/dev/null; then \
			exec $$python -m benchmarks.gpu_check $(ARGS); \
		fi; \
	done; \
	$(MAKE) .venv/dev && $(BIN)/python -m benchmarks.gpu_check $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[dev,deepspeed,eval,graph,quantize,vision]"
	touch $@ .venv/base

$(OLDEST)/installed: Makefile | .venv/dev
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --upgrade --target $(OLDEST) torch==2.11.0 torchvision==0.26.0
	touch $@
