PYTHON ?= python3
BIN := .venv/bin

.PHONY: install quickstart lint test test-all test-fast docs bench gpu-check gpu-dry-run gpu-kit

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "attnlab needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	@# pip would compile on one core. As it does, this passes over files written for another Python.
	@$(BIN)/python -W ignore -m compileall -qq -j 0 .venv/lib || true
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

docs: .venv/docs-installed
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

# The site is built from the source's text, so it needs no torch.
.venv/docs-installed: docs/requirements.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --requirement $<
	touch $@

bench: install .peers/installed
	$(BIN)/python -m benchmarks.peers $(BENCH)

# litgpt's pins conflict with ours, so it lives apart. Without it, its rows are skipped.
.peers/installed:
	-$(BIN)/pip install --quiet --no-deps --upgrade --target .peers litgpt==0.5.13 psutil==7.2.2 && touch $@

test-fast: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not slow'

gpu-dry-run: install .dry-run/installed
	PYTHONPATH=.dry-run $(BIN)/python -m benchmarks.dry_run $(STAGES) $(CHECK)

.dry-run/installed: benchmarks/dry_run/requirements.txt constraints.txt
	$(BIN)/pip install --quiet --no-deps --upgrade --target .dry-run --constraint constraints.txt --requirement $<
	touch $@

# These two need no `make install`, and take its Python only if it is there.
GPU_PYTHON ?= $(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON))
DEVICE ?= cuda
KIT_PYTHON ?= 3.12
KIT_MACHINE ?= x86_64

gpu-check:
	$(GPU_PYTHON) -m benchmarks.gpu $(STAGES) --device $(DEVICE) $(CHECK)

gpu-kit:
	rm -rf .gpu-kit
	$(GPU_PYTHON) -m pip download --quiet --no-deps --only-binary :all: --dest .gpu-kit \
		--python-version $(KIT_PYTHON) $(foreach glibc,_2_28 _2_17 2014,--platform manylinux$(glibc)_$(KIT_MACHINE)) \
		--constraint constraints.txt --requirement benchmarks/gpu/kit.txt $(KIT_EXTRA)
	@du -sh .gpu-kit
