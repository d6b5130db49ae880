PYTHON ?= python3
BIN := .venv/bin

.PHONY: install quickstart lint test test-all test-fast bench

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "attnlab needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

quickstart: install
	$(BIN)/lightning fit --config quickstart

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Side by side, since mypy uses one core.
test: install
	$(MAKE) --no-print-directory --jobs 2 lint test-all

test-all: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal

bench: install .peers/installed
	$(BIN)/python -m benchmarks.peers $(BENCH)

# litgpt's pins conflict with ours, so it lives apart. Without it, its rows are skipped.
.peers/installed:
	-$(BIN)/pip install --quiet --no-deps --upgrade --target .peers litgpt==0.5.13 psutil==7.2.2 && touch $@

test-fast: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not slow'
