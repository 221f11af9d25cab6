# Each target sets up what it needs: .venv with the current TensorFlow, or .venv-ipu with Graphcore's versions.
PYTHON ?= python3
PYTHON38 ?= 3.8
JOBS ?= auto
SUITE ?= all
FUZZ_EXAMPLES ?= 5000
ARGS ?=

BIN := .venv/bin
UV := $(BIN)/uv
MAIN := .venv/.installed
BENCH := .venv/.installed-bench
IPU := .venv-ipu/.installed

.PHONY: demo test test-ipu bench fuzz wheel lint setup setup-ipu clean

demo: setup
	$(BIN)/python examples/train_digits.py $(ARGS)

test: setup
	$(BIN)/python -m pytest -n $(JOBS) --dist worksteal $(ARGS)

test-ipu: setup-ipu
	.venv-ipu/bin/python -m pytest -n $(JOBS) --dist loadfile $(ARGS)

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

setup-ipu: $(IPU)

clean:
	rm -rf .venv .venv-ipu build dist *.egg-info

$(UV):
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

$(MAIN): setup.cfg | $(UV)
	$(UV) pip install --quiet --python .venv --editable '.[examples,test,dev]'
	touch $@

$(BENCH): $(MAIN)
	$(UV) pip install --quiet --python .venv --editable '.[bench]'
	touch $@

# uv takes a Python 3.8 from PATH (PYENV_VERSION wakes pyenv's), or else downloads one.
$(IPU): setup.cfg | $(UV)
	PYENV_VERSION=3.8 $(UV) venv --quiet --allow-existing --python $(PYTHON38) .venv-ipu
	$(UV) pip install --quiet --python .venv-ipu tensorflow==2.6.3 keras==2.6.0 'protobuf<3.20' --editable '.[test]'
	touch $@
