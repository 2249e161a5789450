PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable

.PHONY: serve test test-all test-oldest lint

serve: .venv/installed
	$(BIN)/latentserve serve $(MODEL) $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

test-all: .venv/installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile -m "" $(ARGS)

# The lower end of each range in pyproject.toml, without the tests that need transformers or openai-agents,
# which rule those out.
# TORCH names another version of torch, such as a CPU build at hand.
TORCH ?= $(shell sed -n 's/^ *"torch>=\([0-9.]*\).*/\1/p' pyproject.toml)
OLDEST := build/oldest
test-oldest:
	$(PYTHON) -m venv --clear $(OLDEST)
	sed -n '/^dependencies/,/^]/{/"torch/d;s/^ *"\(.*\)>=\([0-9.]*\),.*/\1==\2/p;}' pyproject.toml >$(OLDEST)/oldest.txt
	$(OLDEST)/bin/pip install --quiet --no-compile --constraint $(OLDEST)/oldest.txt torch==$(TORCH) . \
		anthropic httpx hypothesis jsonschema openai psutil pytest pytest-timeout pytest-xdist schemathesis selenium
	$(OLDEST)/bin/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS) \
		$$(grep -rLE '^(from|import) (agents|transformers)' --include='test_*.py' tests/api tests/cli tests/server tests/text)
	$(OLDEST)/bin/pytest -m slow tests/cli/test_install.py -k default_model

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: set PYTHON.")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev]'
	@touch $@ .venv/installed
