# Each target installs what it needs into a virtual environment. CONTRIBUTING.md describes the targets.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The oldest Python, torch and frameworks that pyproject.toml admits. They are supported only because GPU images lag.
FLOOR_VENV ?= .venv-floor
# The tests that depend most on the versions of Python, torch and the frameworks.
CORE := tests/state --ignore=tests/state/test_memory.py tests/format \
	$(addprefix tests/training/test_,loop.py signals.py worker_signals.py) \
	$(addprefix tests/distributed/test_,layouts.py loop.py private_names.py) \
	tests/integrations $(addprefix --deselect=tests/integrations/test_dcp.py::test_,the_example dcp_and_checkpointer) \
	tests/legacy/test_trainer_folders.py
PYTEST := pytest -n auto --maxprocesses 4 --dist worksteal
PROJECT := --editable '.[all,lightning,transformers]'

# Without a bytecode cache, every subprocess of a test compiles its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-floor test-floor-all lint hooks test-wheel test-terraform drill soak bench

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py $(ARGS)

test: $(VENV)/.dev
	$(BIN)/$(PYTEST) -m 'not slow' $(ARGS)

test-all: $(VENV)/.dev
	$(BIN)/$(PYTEST) $(ARGS)

test-floor: $(FLOOR_VENV)/.test
	$(FLOOR_VENV)/bin/$(PYTEST) $(CORE) $(ARGS)

test-floor-all: $(FLOOR_VENV)/.test
	$(FLOOR_VENV)/bin/$(PYTEST) $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

hooks: $(VENV)/.dev
	$(BIN)/pre-commit install

test-wheel: $(VENV)/.dev
	$(BIN)/python -m tests.wheel_check

test-terraform: $(VENV)/.dev
	PYTHON=$(abspath $(BIN))/python terraform/check.sh

drill: $(VENV)/.dev
	$(BIN)/python -m tests.training.drill --kills 1000 $(ARGS)

soak: $(VENV)/.dev
	$(BIN)/python -m tests.simulation $(or $(ARGS),100000)

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

# One stamp for each set of packages that has been installed.
$(VENV)/.demo: PACKAGES := --editable '.[all]'
$(VENV)/.dev: PACKAGES := $(PROJECT) --group dev
$(VENV)/.bench: PACKAGES := $(PROJECT) --group test --group bench
$(VENV)/.demo $(VENV)/.dev $(VENV)/.bench: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv --upgrade-deps $(VENV)
	$(BIN)/python -m pip install --quiet $(PACKAGES)
	touch $@

$(FLOOR_VENV)/.test: pyproject.toml tests/floors.txt $(FLOOR_VENV)/.created
	$(FLOOR_VENV)/bin/python -m pip install --quiet --no-compile --constraint tests/floors.txt $(PROJECT) --group test
	touch $@

# conda-forge has a CPU build of this torch. The build on PyPI needs 3 GB of CUDA libraries.
$(FLOOR_VENV)/.created:
	@command -v micromamba >/dev/null || { \
		echo 'micromamba is not on PATH. Install it: it provides Python 3.12 and torch 2.10 for $(FLOOR_VENV).' >&2; exit 1; }
	micromamba create --yes --quiet --no-pyc --prefix $(abspath $(FLOOR_VENV)) --override-channels --channel conda-forge \
		python=3.12 'pytorch=2.10.0=cpu_generic*' 'pip>=25.1'
	touch $@
