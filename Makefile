PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: install demo docs test test-lowest lint bench-install

install: .venv/.base

.venv/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: .venv/.base
	$(INSTALL) --editable '.[$*]'
	touch $@

demo: .venv/.base
	$(BIN)/atoll train examples/demo.toml

docs: .venv/.base
	$(BIN)/python scripts/options_page.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest

.venv/.lowest: .venv/.dev tests/lowest.py
	rm -rf .venv/lowest
	$(BIN)/python tests/lowest.py .venv/lowest
	touch $@

# The newer packages in .venv announce pytest plugins that their lowest versions lack.
test-lowest: .venv/.lowest
	PYTHONPATH=$(CURDIR)/.venv/lowest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/pytest $(TESTS)

bench-install: .venv/.bench
