PYTHON ?= python3
# The version that the tests run on. For another build, such as ROCm's, pass what pytorch.org
# lists after `pip install`: make demo TORCH="torch --index-url URL"
TORCH ?= torch==2.13.0

BIN := .venv/bin
INSTALLED := .venv/.installed

GPU_PARTS := $(addprefix gpu-,check kernels waits compiled fractus fp8 liger fit backends)

.PHONY: demo test test-slow gpu $(GPU_PARTS) install lint docs

demo: $(INSTALLED)
	$(BIN)/fsdp-trainer train demo

# Tests in one file share a launch of ranks, so a file stays with one worker.
test: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "not slow" $(TESTS)

test-slow: $(INSTALLED)
	$(BIN)/python -m pytest -m slow $(TESTS)

# Each part can run alone. They run one after another, since each needs the card to itself.
gpu:
	$(MAKE) --keep-going -j1 $(GPU_PARTS)

$(GPU_PARTS): gpu-%: $(INSTALLED)
	$(BIN)/python -m pytest tests/gpu/test_$*.py

install: $(INSTALLED)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

docs: $(INSTALLED)
	$(BIN)/fsdp-trainer keys --markdown > docs/keys.md
	$(BIN)/python benchmarks/make_docs.py

# torch goes first, or pip would take the newest release for the other packages' sake.
$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"Python 3.11 or newer is needed. Name one: make PYTHON=python3.12 ...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip show --quiet torch 2>/dev/null || $(BIN)/pip install $(TORCH)
	$(BIN)/pip install --editable ".[dev]"
	touch $@
