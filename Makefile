# Each target sets up what it needs: .venv with the current TensorFlow, or .venv-ipu with Graphcore's versions.
PYTHON ?= python3
JOBS ?= auto
SUITE ?= all
FUZZ_EXAMPLES ?= 5000
VERSIONS ?=
ARGS ?=

BIN := .venv/bin
UV := $(BIN)/uv
MAIN := .venv/.installed
BENCH := .venv/.installed-bench
HUB := .venv-hub/.installed
HUB_SUITES := inference pretrained architectures precision int8_inference
ON_HUB := $(filter $(HUB_SUITES),$(patsubst all,$(HUB_SUITES),$(SUITE)))
ON_MAIN := $(filter-out $(HUB_SUITES),$(SUITE))

.PHONY: demo test test-tf-keras test-ipu test-versions test-install test-pretrained bench fuzz asan tsan wheel lint setup clean

demo: setup
	$(BIN)/python examples/train_digits.py $(ARGS)

test: setup
	$(BIN)/python -m pytest -n $(JOBS) --dist worksteal $(ARGS)

# The layers, the functions and Keras's calls on Keras 2.
test-tf-keras: setup
	TF_USE_LEGACY_KERAS=1 $(BIN)/python -m pytest tests/layers tests/test_functions.py tests/keras_calls/test_same.py $(ARGS)

test-ipu: setup
	UV=$(UV) REFERENCE_PYTHON=$(BIN)/python tests/ipu/run $(ARGS)

# A short suite on each TensorFlow release from 2.16, or on some: VERSIONS="oldest 2.19".
test-versions: $(UV)
	UV=$(UV) PYTHON=$(BIN)/python VERSIONS="$(VERSIONS)" tests/versions/run $(ARGS)

# Installs the package with pip and uv, beside real TensorFlows and beside none.
test-install: setup
	$(BIN)/python -m pytest tests/installing/real_installers.py $(ARGS)

# A pretrained model through keras-hub, which is downloaded.
test-pretrained: $(HUB)
	.venv-hub/bin/python -m pytest tests/test_pretrained.py $(ARGS)

bench: $(if $(ON_HUB),$(HUB)) $(if $(ON_MAIN),$(BENCH))
	$(if $(ON_HUB),.venv-hub/bin/python -m benchmarks $(ON_HUB) $(ARGS))
	$(if $(ON_MAIN),$(BIN)/python -m benchmarks $(ON_MAIN) $(ARGS))

fuzz: setup
	FUZZ_EXAMPLES=$(FUZZ_EXAMPLES) $(BIN)/python -m pytest -m hypothesis --hypothesis-profile fuzz --timeout 0 -n $(JOBS) $(ARGS)

# Headers must not see the sanitizer, or their classes differ from TensorFlow's. Without oneDNN, tensors come from malloc.
asan: export CXXFLAGS += -fsanitize=address -U__SANITIZE_ADDRESS__ -fno-omit-frame-pointer
asan: export XDG_CACHE_HOME = $(CURDIR)/build/asan
asan: setup
	$(BIN)/python -c 'from tf_ipu_ops.custom_ops.cpu import build; build.shim_path()'
	LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 TF_ENABLE_ONEDNN_OPTS=0 $(BIN)/python -m pytest --capture sys $(or $(ARGS),tests/grappler)

# The shim's waves, teams and kept weights under ThreadSanitizer, in a harness without TensorFlow's runtime.
tsan: setup
	$(BIN)/python -m tests.races

wheel: setup
	shim=$$($(BIN)/python -c 'from tf_ipu_ops.custom_ops.cpu import build; print(build.shim_path())') && \
	TF_IPU_OPS_WHEEL_SHIM=$$shim $(BIN)/python -m build

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

setup: $(MAIN)

clean:
	rm -rf .venv .venv-hub .venv-ipu .venv-sdk .venv-versions build dist *.egg-info

$(UV):
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

$(MAIN): setup.cfg | $(UV)
	$(UV) pip install --quiet --python .venv --editable '.[tensorflow,examples,test,dev]'
	touch $@

$(BENCH): $(MAIN)
	$(UV) pip install --quiet --python .venv --editable '.[bench]'
	touch $@

# keras-hub needs an older Keras, so it has an environment of its own. OpenVINO's dependencies are its telemetry and NumPy.
$(HUB): setup.cfg | $(UV)
	$(UV) venv --quiet --allow-existing --python $(BIN)/python .venv-hub
	$(UV) pip install --quiet --python .venv-hub --editable '.[tensorflow,pretrained,runtimes]' pytest pytest-timeout
	$(UV) pip install --quiet --python .venv-hub --no-deps openvino
	touch $@
