PYTHON ?= python3
VENV ?= .venv
CLANG ?= clang++
BIN := $(VENV)/bin

.PHONY: native wheel sanitize clang arm demo test sweep lint bench matrix thunder-tests

$(VENV)/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet --editable '.[test,lint]'
	touch $@

$(VENV)/peers-installed: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --editable '.[peers,libraries]'
	touch $@

# The first call would build it too.
native: $(VENV)/installed
	$(BIN)/python -m fastexec.runtime

wheel: $(VENV)/installed
	rm -rf build
	FASTEXEC_WITH_LIBRARY=1 $(BIN)/python -m pip wheel --quiet --no-deps --no-build-isolation --wheel-dir dist .

sanitize: $(VENV)/installed
	$(BIN)/python -m tests.sanitize $(ARGS)

# ARGS names the tests to run on that build.
clang: $(VENV)/installed
	$(BIN)/python -m tests.rebuilt '$(CLANG)' $(ARGS)

# Builds the torch-free runtime for aarch64, and tests it under qemu-user. ARGS names other tests.
arm: $(VENV)/installed
	$(BIN)/python -m tests.arm $(ARGS)

demo: native
	$(BIN)/python -m examples.demo

test: native
	$(BIN)/python -m pytest -q --numprocesses 2 --dist loadfile

# ARGS='--seed 2' takes other samples and programs.
sweep: $(VENV)/installed
	$(BIN)/python -m tests.sweeps operators $(ARGS)
	$(BIN)/python -m tests.sweeps modules $(ARGS)
	$(BIN)/python -m tests.sweeps programs $(ARGS)
	$(BIN)/python -m tests.sweeps sizes $(ARGS)
	$(BIN)/python -m tests.sweeps derived_sizes $(ARGS)
	$(BIN)/python -m tests.sweeps operators --routes fastexec fastexec_compile --share 0.2 $(ARGS)
	$(BIN)/python -m tests.sweeps modules --routes fastexec fastexec_compile --share 0.2 $(ARGS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $$(find fastexec -name '*.cpp' -o -name '*.h')
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/peers-installed native
	mkdir -p .benchmarks
	$(BIN)/python -m pytest -v -s benchmarks --benchmark-quiet --benchmark-json .benchmarks/all.json
	$(BIN)/python -m benchmarks.report .benchmarks/all.json

matrix: $(VENV)/installed
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/python -m tests.matrix $(ARGS)

thunder-tests: $(VENV)/installed
	$(BIN)/python -m tests.upstream.compare $(ARGS)
