PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export PYTHON

.PHONY: demo test test-python test-oldest test-valkey check-install lint bench soak servers constraints

demo: $(VENV)/.runtime
	@$(BIN)/resilience demo

test: servers lint
	@$(BIN)/python -m compileall -q resilience budgets
	$(BIN)/python -m pytest $(ARGS)

# The tests on another Python, as in: make test-python WITH=python3.13
test-python: servers | $(BIN)/uv
	@test -n "$(WITH)" || { echo "Name one, as in: make test-python WITH=python3.13"; exit 1; }
	$(call test-apart,$(WITH),--constraint constraints.txt)

# The tests with the oldest version of each dependency that pyproject.toml allows.
test-oldest: servers | $(BIN)/uv
	@mkdir -p build
	$(BIN)/uv pip compile --quiet --python $(BIN)/python --resolution lowest-direct --no-deps \
		$(addprefix --extra ,anthropic google bedrock postgres otel) pyproject.toml > build/oldest.txt
	$(call test-apart,$(BIN)/python,--requirement build/oldest.txt)

# The tests of all that the store's scripts and commands do. REDIS_SERVER names the program to start.
STORE_TESTS := tests/store tests/gates tests/budgets tests/middleware/test_cache.py \
	tests/telemetry/alerts/test_fleet.py $(wildcard tests/ops/test_*.py)

test-valkey: $(VENV)/.dev
	@valkey-server --version 2>/dev/null || \
		{ echo "valkey-server is not on PATH. Install Valkey, then run make again." >&2; exit 1; }
	REDIS_SERVER=valkey-server $(BIN)/python -m pytest $(STORE_TESTS) $(ARGS)

# Runs the tests in a new environment under build/, given a Python and options for the install.
define test-apart
$(BIN)/uv venv --quiet --clear --no-python-downloads --python $(1) build/$@
$(BIN)/uv pip install --quiet --compile-bytecode --python build/$@ $(2) -e '.[dev]'
build/$@/bin/python -m pytest $(ARGS)
endef

check-install: | $(BIN)/uv
	@.ci/check-install $(BIN)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench soak: $(VENV)/.dev
	@.ci/install redis
	@$(BIN)/python -m compileall -q resilience budgets
	$(BIN)/python -m tests.$@ $(ARGS)

servers:
	@.ci/install redis postgres prometheus chromium

# Pins the versions that the environment holds now.
constraints: $(VENV)/.dev
	$(BIN)/uv pip freeze --quiet --python $(BIN)/python --exclude-editable \
		--exclude pip --exclude setuptools > constraints.txt

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Python 3.11 or newer is needed. Name one, as in: make PYTHON=python3.12"; exit 1; }
	@.ci/install venv
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv

# Both only add to the environment, so neither undoes the other.
$(VENV)/.dev: EXTRAS := [dev]
# The tests start many programs, and litellm takes five times as long to import with no bytecode.
$(VENV)/.dev: COMPILE := --compile-bytecode
$(VENV)/.runtime $(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/uv
	$(BIN)/uv pip install --quiet $(COMPILE) --python $(BIN)/python --constraint constraints.txt -e '.$(EXTRAS)'
	@touch $@
