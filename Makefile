PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: install demo test lint bench-install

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

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest

bench-install: .venv/.bench
