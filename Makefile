PYTHON ?= python3
VENV ?= .venv
CUDA ?= cu13
BIN := $(VENV)/bin

.PHONY: demo test test-simulator test-gpu lint bench bench-gpu

demo: $(VENV)/.base
	$(BIN)/ngd-xp demo

test: $(VENV)/.test $(VENV)/.ptx
	$(BIN)/python -m pytest -q

test-simulator: $(VENV)/.test
	NUMBA_ENABLE_CUDASIM=1 $(BIN)/python -m pytest -q tests --cuda=simulated

# A GPU gets an environment of its own, as the CUDA 12 and 13 packages exclude each other.
test-gpu:
	$(MAKE) VENV=.venv-$(CUDA) .venv-$(CUDA)/.test .venv-$(CUDA)/.$(CUDA)
	.venv-$(CUDA)/bin/python -m pytest -q tests --cuda=cupy

bench-gpu:
	$(MAKE) VENV=.venv-$(CUDA) .venv-$(CUDA)/.$(CUDA)
	.venv-$(CUDA)/bin/python -m benchmarks.gpu

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.base
	$(BIN)/python -m benchmarks.speed

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# One stamp for each extra of pyproject.toml.
$(VENV)/.%: $(VENV)/.base
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
