PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
UV := .venv-uv/bin/uv

# uv installs no bytecode, so without this every process would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

# docs/development.md explains these.
TESTS ?=
NEWEST_PYTHON ?= $(shell .ci/find-python 12)
OLDEST_PYTHON ?= $(shell .ci/find-python 11 11)
BENCH ?= ^(?!online.Reproduce)
HEAD ?= HEAD
BASE ?= $(HEAD)~1
FACTOR ?= 1.5
ROUNDS ?= 4
RELEASES ?= 1
COMMITS ?= 0
REPORT ?=
PLOT ?= build/scaling.svg
ASV_OPTIONS = --show-stderr --bench '$(BENCH)'

# A release's commit, or else the name as it is.
commit = $(or $(shell awk '$$1 == "$(1)" {print $$2}' releases.txt),$(1))

# Two processes with a BLAS thread each, as spinning threads would slow both.
PYTEST = OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal

.PHONY: demo develop test test-slow test-simulator test-gpu lint docs figures
.PHONY: test-newest test-oldest test-scipy newest oldest
.PHONY: asv-machine bench bench-compare dashboard bench-targets bench-side-by-side gpu-report
.PHONY: bench-estimators

demo: $(VENV)/.base
	$(BIN)/ngd-xp demo

develop: $(VENV)/.ptx $(VENV)/.test $(VENV)/.lint $(VENV)/.docs

test: $(VENV)/.ptx $(VENV)/.test
	$(PYTEST) $(TESTS)

# Each set of versions keeps its own compiled kernels. Neither has numba-cuda, which holds NumPy
# back, and which the tests insist on where CI is set.
test-newest test-scipy newest: BIN := .venv-newest/bin
test-oldest oldest: BIN := .venv-oldest/bin
test-newest test-oldest test-scipy: export NUMBA_CACHE_DIR = $(abspath $(BIN)/../kernels)
test-newest test-oldest test-scipy: export CI :=

test-newest test-oldest: test-%: %
	$(PYTEST) $(TESTS)

# Naming the files spares the others' imports. The kernels are not under test, so compile quickly.
test-scipy: newest
	NUMBA_OPT=0 $(BIN)/python -m pytest -q -m scipy \
		$$(grep -rl --include='test_*.py' 'mark\.scipy' tests)

newest: | $(UV)
	$(UV) venv --quiet --clear --python '$(NEWEST_PYTHON)' .venv-newest
	$(INSTALL) --upgrade pip --editable '.[test]'

oldest: | $(UV)
	$(UV) venv --quiet --clear --python '$(OLDEST_PYTHON)' .venv-oldest
	$(UV) pip compile --quiet --python $(BIN)/python --resolution lowest-direct --no-deps \
		--extra sklearn --extra dask --extra reproduce pyproject.toml > .venv-oldest/bounds.txt
	$(INSTALL) --constraints .venv-oldest/bounds.txt pip --editable '.[test]'

test-slow: $(VENV)/.test
	$(BIN)/python -m pytest -q -m slow

test-simulator: $(VENV)/.test
	NUMBA_ENABLE_CUDASIM=1 $(BIN)/python -m pytest -q tests --cuda=simulated

# A GPU gets an environment of its own, as the CUDA 12 and 13 packages exclude each other.
ON_CARD = extra=$$($(PYTHON) -m benchmarks.card) && venv=.venv-$$extra \
	&& $(MAKE) VENV=$$venv $$venv/.test $$venv/.$$extra && $$venv/bin/python

test-gpu:
	@$(ON_CARD) -m pytest -q tests --cuda=cupy $(TESTS)

gpu-report:
	@$(ON_CARD) -m benchmarks.gpu $(REPORT)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Sphinx reports a broken link only in a page that it reads, so it reads them all.
docs: $(VENV)/.docs
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --doctree-dir build/doctrees \
		docs build/docs

figures: $(VENV)/.reproduce
	$(BIN)/python docs/figures/draw.py

# asv runs only on a machine that it has a description of. One that exists is left as it is.
asv-machine: $(VENV)/.bench
	@grep -qsF "\"$$(uname -n)\"" ~/.asv-machine.json || $(BIN)/asv machine --yes > /dev/null 2>&1

bench: asv-machine
	$(BIN)/asv run --python=same $(ASV_OPTIONS)

bench-compare: asv-machine
	$(BIN)/asv continuous --interleave-rounds --attribute rounds=$(ROUNDS) --factor $(FACTOR) \
		$(ASV_OPTIONS) '$(call commit,$(BASE))' '$(call commit,$(HEAD))'

# The solver and full-batch training. The online suites would double the time.
dashboard: BENCH = ^(inverse|launches|memory|on_card.Targets|precision|startup|tables|training)

# A commit that fails leaves a gap in the pages, and still fails the target.
dashboard: .asv/package.json asv-machine
	git rev-list --no-walk HEAD $$(awk '/^[0-9]/ {print $$2}' releases.txt | tail -n $(RELEASES)) \
		$$(git rev-list --first-parent --max-count=$(COMMITS) HEAD -- ngd_xp kernels) \
		| $(BIN)/asv run --interleave-rounds --skip-existing-successful $(ASV_OPTIONS) HASHFILE:-; \
	status=$$?; $(BIN)/python -m benchmarks.dashboard && exit $$status

# The scripts of the dashboard's pages. The copy is the stamp, so a failure must delete it.
.DELETE_ON_ERROR:
.asv/package.json: benchmarks/dashboard/package.json
	@command -v npm > /dev/null || { echo "The dashboard needs npm. Install Node.js." >&2; exit 1; }
	mkdir -p .asv && cp $< $@
	npm install --prefix .asv --ignore-scripts --no-package-lock --no-audit --no-fund --loglevel=error

bench-targets: $(VENV)/.base
	$(BIN)/python -m benchmarks.targets

bench-estimators: $(VENV)/.bench
	$(BIN)/python -m benchmarks.estimators

bench-side-by-side: $(VENV)/.bench
	$(BIN)/python -m benchmarks.side_by_side --plot '$(PLOT)'

# uv installs many times faster than pip, and can resolve to the lower bounds.
INSTALL = $(UV) pip install --quiet --python $(BIN)/python

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/python -m pip install --quiet uv

$(VENV)/.base: pyproject.toml | $(UV)
	$(PYTHON) -m venv --without-pip $(VENV)
	$(INSTALL) pip --editable .
	touch $@

# One stamp for each extra of pyproject.toml.
$(VENV)/.%: $(VENV)/.base
	$(INSTALL) --requirements pyproject.toml --extra $*
	touch $@
