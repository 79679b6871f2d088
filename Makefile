PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
CORES ?= $(shell nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
# A worker takes whole files, in the order that tests/conftest.py gives. Each worker holds its own copy of torch.
XDIST := --dist loadfile --no-loadscope-reorder --maxprocesses 8

.PHONY: install demo docs lint test test-slow tier-quick tier-slow tier-timing tier-gpu gpu-check test-lowest bench-install
.NOTPARALLEL:

install: .venv/.base

.venv/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: .venv/.base
	$(INSTALL) --editable '.[$*]'
	touch $@

demo: .venv/.base
	$(BIN)/python examples/demo.py

docs: .venv/.base
	$(BIN)/python scripts/options_page.py
	$(BIN)/python scripts/api_stub.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint tier-quick

test-slow: tier-slow tier-gpu tier-timing

tier-quick: .venv/.dev
	$(BIN)/pytest --tier quick --numprocesses $(CORES) $(XDIST)

# One worker more than there are cores, since these tests often wait for their processes.
tier-slow: .venv/.dev
	$(BIN)/pytest --tier slow --numprocesses $$(($(CORES) + 1)) $(XDIST)

# Outside the environment, so that the other tiers show that atoll works without Triton. It has wheels only for Linux.
.venv/.triton: .venv/.dev
	rm -rf .venv/triton
	$(INSTALL) --no-deps --target .venv/triton 'triton; sys_platform == "linux"'
	touch $@

tier-gpu: .venv/.triton
	$(BIN)/pytest --tier gpu --numprocesses $$(($(CORES) + 1)) $(XDIST)

# One at a time, since other load would change what they measure.
tier-timing: .venv/.dev
	$(BIN)/pytest --tier timing

# It installs nothing, so it needs no network. It takes PYTHON if that is given, or else .venv's if there is one.
CHECK_PYTHON := $(if $(filter file,$(origin PYTHON)),$(or $(wildcard $(BIN)/python),$(PYTHON)),$(PYTHON))

gpu-check:
	PYTHONPATH=benchmarks$${PYTHONPATH:+:$$PYTHONPATH} $(CHECK_PYTHON) -m gpu_check $(ARGS)

.venv/.lowest: .venv/.dev tests/lowest.py
	rm -rf .venv/lowest
	$(BIN)/python tests/lowest.py .venv/lowest
	touch $@

# The newer packages in .venv announce pytest plugins that their lowest versions lack.
test-lowest: .venv/.lowest
	PYTHONPATH=$(CURDIR)/.venv/lowest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/pytest -p pytest_timeout $(TESTS)

bench-install: .venv/.bench
