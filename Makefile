# Each target sets up what it needs: .venv with the current TensorFlow, or .venv-ipu with Graphcore's versions.
PYTHON ?= python3
JOBS ?= auto
SUITE ?= all
FUZZ_EXAMPLES ?= 5000
ARGS ?=

BIN := .venv/bin
UV := $(BIN)/uv
MAIN := .venv/.installed
BENCH := .venv/.installed-bench

.PHONY: demo test test-ipu bench fuzz wheel lint setup clean

demo: setup
	$(BIN)/python examples/train_digits.py $(ARGS)

test: setup
	$(BIN)/python -m pytest -n $(JOBS) --dist worksteal $(ARGS)

test-ipu: setup
	UV=$(UV) REFERENCE_PYTHON=$(BIN)/python tests/ipu/run $(ARGS)

bench: setup $(BENCH)
	$(BIN)/python -m benchmarks $(SUITE) $(ARGS)

fuzz: setup
	FUZZ_EXAMPLES=$(FUZZ_EXAMPLES) $(BIN)/python -m pytest -m hypothesis --hypothesis-profile fuzz --timeout 0 -n $(JOBS) $(ARGS)

wheel: setup
	shim=$$($(BIN)/python -c 'from tf_ipu_ops.custom_ops.cpu import build; print(build.shim_path())') && \
	TF_IPU_OPS_WHEEL_SHIM=$$shim $(BIN)/python -m build

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

setup: $(MAIN)

clean:
	rm -rf .venv .venv-ipu .venv-sdk build dist *.egg-info

$(UV):
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

$(MAIN): setup.cfg | $(UV)
	$(UV) pip install --quiet --python .venv --editable '.[examples,test,dev]'
	touch $@

$(BENCH): $(MAIN)
	$(UV) pip install --quiet --python .venv --editable '.[bench]'
	touch $@
