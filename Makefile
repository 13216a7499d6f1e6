PYTHON ?= python3
VENV ?= .venv
CUDA ?= cu13
BIN := $(VENV)/bin

# docs/benchmarks.md explains these.
BENCH ?= .
HEAD ?= HEAD
BASE ?= $(HEAD)~1
FACTOR ?= 1.5
ROUNDS ?= 4
COMMITS ?= 5
PLOT ?= build/scaling.svg
ASV_OPTIONS = --show-stderr --bench '$(BENCH)'

.PHONY: demo test test-slow test-simulator test-gpu lint
.PHONY: asv-machine bench bench-compare dashboard bench-targets bench-side-by-side bench-gpu
.PHONY: bench-estimators

demo: $(VENV)/.base
	$(BIN)/ngd-xp demo

# Two processes with a BLAS thread each, as spinning threads would slow both.
test: $(VENV)/.test $(VENV)/.ptx
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal

test-slow: $(VENV)/.test
	$(BIN)/python -m pytest -q -m slow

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

# asv runs only on a machine that it has a description of. One that exists is left as it is.
asv-machine: $(VENV)/.bench
	@grep -qsF "\"$$(uname -n)\"" ~/.asv-machine.json || $(BIN)/asv machine --yes > /dev/null 2>&1

bench: asv-machine
	$(BIN)/asv run --python=same $(ASV_OPTIONS)

bench-compare: asv-machine
	$(BIN)/asv continuous --interleave-rounds --attribute rounds=$(ROUNDS) --factor $(FACTOR) \
		$(ASV_OPTIONS) '$(BASE)' '$(HEAD)'

# A commit that fails leaves a gap in the pages, and still fails the target.
dashboard: asv-machine
	git rev-list --no-walk --tags='v[0-9]*' HEAD \
		$$(git rev-list --first-parent --max-count=$(COMMITS) HEAD -- ngd_xp kernels) \
		| $(BIN)/asv run --skip-existing-successful $(ASV_OPTIONS) HASHFILE:-; \
	status=$$?; $(BIN)/asv publish && exit $$status

bench-targets: $(VENV)/.base
	$(BIN)/python -m benchmarks.targets

bench-estimators: $(VENV)/.bench
	$(BIN)/python -m benchmarks.estimators

bench-side-by-side: $(VENV)/.bench
	$(BIN)/python -m benchmarks.side_by_side --plot '$(PLOT)'

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# One stamp for each extra of pyproject.toml.
$(VENV)/.%: $(VENV)/.base
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
