PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
GPU_PYTHON := $(if $(filter file,$(origin PYTHON)),$(or $(wildcard $(BIN)/python),$(PYTHON)),$(PYTHON))

.PHONY: test lint quick demo bench gpu

# Everything that CI checks.
test: lint
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests that start no processes.
quick: $(INSTALLED)
	$(BIN)/pytest -m "not slow" $(ARGS)

demo: $(INSTALLED)
	$(BIN)/torchrun --standalone --nproc-per-node 2 examples/finetune.py $(ARGS)

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(ARGS)

# It installs nothing: a machine with GPUs has its own build of PyTorch, and may have no network.
gpu:
	PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" $(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev]"
	touch $@
