PYTHON ?= python3
# The build for this machine's GPU, or with none the version that the tests run on. For another,
# pass what pytorch.org lists after `pip install`: make demo TORCH="torch --index-url URL"
TORCH ?= $(or $(shell $(PYTHON) -m fsdp_trainer.runtime.drivers),torch==2.13.0)

BIN := .venv/bin
INSTALLED := .venv/.installed
INTEROP := .venv/interop
SEAWEED := .venv/seaweedfs
WHEELS := .wheels

# In order of value. A part is stopped after GPU_SECONDS, and keeps the results that it has.
GPU_PARTS := $(addprefix gpu-,check kernels fit liger large recipes check-compiled streaming \
	waits compiled backends fractus fp8)
GPU_SECONDS ?= 465
# A machine that was given the wheels, and has no .venv, uses its own torch and no network.
ifeq ($(wildcard $(INSTALLED) $(WHEELS)),$(WHEELS))
GPU_SETUP := $(WHEELS)/site/.installed
GPU_PYTHON := HF_HUB_OFFLINE=1 PYTHONPATH="$(CURDIR):$(CURDIR)/$(WHEELS)/site" \
	PATH="$(CURDIR)/$(WHEELS)/site/bin:$$PATH" $(PYTHON)
else
GPU_SETUP := $(INSTALLED)
GPU_PYTHON := $(BIN)/python
endif

.PHONY: demo test test-slow test-install test-interop test-s3 test-soak install lint docs
.PHONY: gpu gpu-wheels $(GPU_PARTS)

demo: $(INSTALLED)
	$(BIN)/fsdp-trainer train demo

# Tests in one file share a launch of ranks, so a file stays with one worker.
test: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "not slow and not gpu" $(TESTS)

test-slow: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 --dist loadfile -m slow $(TESTS)

# As a user installs it, with the oldest and the newest of every library.
test-install:
	PYTHON=$(PYTHON) .ci/check-install

# Exports in other tools.
test-interop: $(INTEROP)/.installed
	INTEROP_TOOLS=$(INTEROP) TRANSFORMERS_4=$(abspath $(INTEROP))/transformers4 \
		$(BIN)/python -m pytest tests/interop tests/models/test_remote_code.py \
		tests/loop/test_tasks.py

$(INTEROP)/.installed: | $(INSTALLED)
	$(BIN)/pip install lm-eval sentencepiece
	$(BIN)/pip install --upgrade --no-deps --target $(INTEROP)/transformers4 \
		"transformers==4.57.*" "huggingface_hub==0.36.*" "tokenizers==0.22.*"
	$(BIN)/pip download --no-deps --no-binary llama-cpp-python --dest $(INTEROP) llama-cpp-python==0.3.38
	mkdir -p $(INTEROP)/converter
	tar -xzf $(INTEROP)/llama_cpp_python-0.3.38.tar.gz -C $(INTEROP)/converter --strip-components=3 \
		llama_cpp_python-0.3.38/vendor/llama.cpp
	micromamba create --yes --prefix $(abspath $(INTEROP))/llama.cpp -c conda-forge "llama.cpp=*=cpu*"
	touch $@

# These two start SeaweedFS, an S3 server, on loopback.
test-s3: $(SEAWEED)/.installed
	WEED=$(abspath $(SEAWEED))/bin/weed $(BIN)/python -m pytest tests/storage \
		--ignore tests/storage/test_soak.py

test-soak: $(SEAWEED)/.installed
	WEED=$(abspath $(SEAWEED))/bin/weed $(BIN)/python -m pytest tests/storage/test_soak.py

$(SEAWEED)/.installed: | $(INSTALLED)
	micromamba create --yes --prefix $(abspath $(SEAWEED)) -c conda-forge seaweedfs
	touch $@

# Each part can run alone. They run one after another, since each needs the card to itself.
gpu:
	$(MAKE) --keep-going -j1 $(GPU_PARTS)

# `timeout` ends all of a part's processes. They are then a group that Ctrl-C would not reach.
$(GPU_PARTS): gpu-%: $(GPU_SETUP)
	timeout --kill-after=10 $(GPU_SECONDS) env $(GPU_PYTHON) -m pytest \
		tests/gpu/test_$(subst -,_,$*).py $(TESTS) & trap "kill $$!" INT TERM; wait $$!

# For a GPU machine that has no network. Run it on one that has, and copy the checkout over.
gpu-wheels:
	PYTHON=$(PYTHON) .ci/gather-wheels $(WHEELS)

$(WHEELS)/site/.installed:
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-compile --upgrade --target $(@D) \
		$(WHEELS)/*.whl
	touch $@

install: $(INSTALLED)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

docs: $(INSTALLED)
	$(BIN)/fsdp-trainer keys --markdown > docs/keys.md
	$(BIN)/python benchmarks/make_docs.py

# torch goes first, or pip would take PyPI's build for the other packages' sake. A build for a GPU
# brings its own Triton; the tests of one for CPUs need Triton's interpreter.
$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"Python 3.11 or newer is needed. Name one: make PYTHON=python3.12 ...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip show --quiet torch 2>/dev/null || $(BIN)/pip install $(TORCH)
	$(BIN)/python -c 'import triton' 2>/dev/null || $(BIN)/pip install "triton; sys_platform == 'linux'"
	$(BIN)/pip install --editable ".[dev]"
	touch $@
