PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
KERNELS := .venv/kernels
GPU_PYTHON := $(if $(filter file,$(origin PYTHON)),$(or $(wildcard $(BIN)/python),$(PYTHON)),$(PYTHON))

.PHONY: test lint quick kernels demo bench gpu

# With `kernels`, everything that CI checks.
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

# Triton has a folder of its own, as PyTorch and TRL take other ways once they can import it.
kernels: $(INSTALLED)
	test -d $(KERNELS) || $(BIN)/pip install --no-deps --target $(KERNELS) triton==3.9.0 liger-kernel==0.8.7
	TRITON_INTERPRET=1 PYTHONPATH="$(CURDIR)/$(KERNELS)" $(BIN)/pytest tests/integrations/test_triton.py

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
