PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: demo check test pythons mutants agents apps lint up down chaos bench compiled constraints

demo: .venv/.demo
	@$(BIN)/backtrail demo --week
	@echo "Those commands are in .venv: . .venv/bin/activate"

# Tests that need a missing program or the public test data skip with the reason, except when CI=true.
# Four processes keep two cores busy, since the tests of the fleet mostly wait.
test: compiled
	$(BIN)/pytest -q -n 4 --dist loadgroup $(ARGS)

# In about a minute: lint, and the tests of the core that start no service and few processes.
QUICK := formats golden golden_home invariants layout store worker import retention
check: compiled
	$(MAKE) --no-print-directory lint
	$(BIN)/pytest -q -n 2 $(QUICK:%=tests/test_%.py) -k "not thousand"

# The recorder's and the replay's tests on the other Pythons that we support. ARGS names some of them.
pythons: compiled
	$(BIN)/python -m infra.pythons $(ARGS)

# Changes the code that decides verdicts, one small edit at a time, and lists the edits that no test notices.
MUTMUT := PYTHONDONTWRITEBYTECODE= PYTHONPATH=$(CURDIR)/.venv/mutmut $(BIN)/python -m mutmut
mutants: compiled .venv/mutmut
	$(MUTMUT) run $(ARGS)
	$(MUTMUT) results

# In a folder of its own, since it needs a newer click than Faust allows.
.venv/mutmut: | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --target $@ mutmut==3.10.0

# An unmodified agent on each framework, in an environment of its own. ARGS names some of them.
agents: compiled
	$(BIN)/python -m infra.frameworks $(ARGS)

# Whole applications, each in an environment of its own. ARGS names some of them.
apps: compiled
	$(BIN)/python -m infra.apps $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check --quiet .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

up down: .venv/.dev
	$(BIN)/python -m infra.stack $@

chaos: .venv/.dev
	$(BIN)/python -m infra.chaos $(ARGS)

bench: compiled
	$(BIN)/python -m benchmarks $(if $(TRAJECTORIES),--trajectories $(TRAJECTORIES)) $(ARGS)

# As an install from a wheel is. Otherwise, where PYTHONDONTWRITEBYTECODE is set, each new process compiles it all.
compiled: .venv/.dev
	@$(BIN)/python -m compileall -q backtrail infra

constraints:
	$(BIN)/pip freeze --exclude-editable > constraints.txt

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing Backtrail and the ClickHouse engine into .venv; this takes a minute."
	$(PIP) -e ".[local,console]"
	@touch $@

.venv/.dev: pyproject.toml constraints.txt requirements-dev.txt | $(BIN)/pip
	$(PIP) uv
	$(BIN)/uv pip install --quiet --compile-bytecode -p .venv -c constraints.txt -e ".[all]" -r requirements-dev.txt
	@touch $@ .venv/.demo
