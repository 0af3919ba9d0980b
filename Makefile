PYTHON ?= python3
UV_VERSION := $(shell sed -n 's/^uv==\([0-9.]*\).*/\1/p' constraints.txt)
BIN := .venv/bin
INSTALLED := .venv/installed

# The tests start Python hundreds of times, each of which would compile its imports anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-long test-local supplies lint test-unit test-planner test-engine test-api test-scenarios test-e2e test-gpu demo demo-down bench generate pins

# The images build while the tests that need none run. The planner's tests keep their own clock, so they can take the
# CPU that the scenarios leave.
test: $(INSTALLED)
	$(MAKE) --jobs=3 --output-sync --no-print-directory supplies test-engine test-api test-unit lint
	$(MAKE) --jobs=2 --output-sync --no-print-directory test-scenarios test-planner

test-long: $(INSTALLED)
	$(BIN)/pytest tests e2e --ignore=tests/gpu -m long

test-local: test-unit test-planner test-engine test-api

supplies: $(INSTALLED)
	$(BIN)/python -m e2e.supplies

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test-unit: $(INSTALLED)
	$(BIN)/pytest tests/unit --ignore=tests/unit/engine --ignore=tests/unit/controller -m 'not long'

test-planner: $(INSTALLED)
	nice $(BIN)/pytest tests/unit/controller -m 'not long'

test-engine: $(INSTALLED)
	$(BIN)/pytest tests/unit/engine tests/contract -m 'not long'

test-api: $(INSTALLED)
	$(BIN)/pytest tests --ignore=tests/unit --ignore=tests/contract --ignore=tests/gpu -m 'not long'

test-scenarios: $(INSTALLED)
	$(BIN)/pytest e2e -m 'not long'

test-e2e: $(INSTALLED)
	$(BIN)/pytest e2e

test-gpu: $(INSTALLED)
	$(BIN)/pytest tests/gpu

# No prerequisite, so that even `make --jobs` installs nothing before the check.
demo:
	@$(or $(wildcard $(BIN)/python),$(PYTHON)) -m e2e.preflight
	@$(MAKE) --silent --no-print-directory $(INSTALLED)
	@$(BIN)/python -m e2e.demo up

ifeq ($(wildcard build/clusters/demo),)
demo-down:
	@echo "There is no demo cluster."
else
demo-down: $(INSTALLED)
	@$(BIN)/python -m e2e.demo down
endif

bench: $(INSTALLED)
	$(BIN)/python -m e2e.bench $(ONLY) $(if $(TRACE),--trace="$$TRACE")

generate: $(INSTALLED)
	$(BIN)/python -m enginefleet.api.generate.files .

pins: $(INSTALLED)
	$(BIN)/uv pip compile --quiet pyproject.toml --extra builder --group dev --universal --python-version 3.11 \
		--no-header --no-annotate --output-file constraints.txt

$(INSTALLED): pyproject.toml constraints.txt
	@echo "Installing the Python packages into .venv"
	@test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check uv==$(UV_VERSION)
	@$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt --editable '.[builder]' --group dev
	@touch $@
