PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo docs test test-full

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

# Compiling every installed module takes a minute. Python compiles the few that are used, and must then keep them.
unexport PYTHONDONTWRITEBYTECODE
$(VENV)/.installed-dev: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $(VENV)/.installed $@

# Each run gets a folder of its own, because nothing overwrites a run.
demo: $(VENV)/.installed
	$(BIN)/dformerpp demo --out runs/demo-$$(date +%Y%m%d-%H%M%S)

docs: $(VENV)/.installed
	$(BIN)/python tools/settings_table.py

# Two processes of one thread are quicker than one of two, because the tests' tensors are small.
test: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

# Set DFORMERPP_DATA to add the tests on real data: see docs/development.md.
test-full: test
	$(BIN)/pytest -m slow
