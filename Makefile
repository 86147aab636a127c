PYTHON ?= python3
VENV ?= .venv
# The torch that the published figures were measured on. Any from 2.11 to 2.14 works.
TORCH ?= torch==2.13.0
PORT ?= 8501
BIN := $(VENV)/bin
CUDA_VENV ?= .venv-cuda
# The null driver needs a CUDA 13 build, which this is on PyPI.
CUDA_TORCH ?= torch==2.14.1
CUDA_BIN := $(CUDA_VENV)/bin
ON_CUDA := $(CUDA_BIN)/python tests/nullcuda/run.py
# Each worker has a null GPU to itself, but two would share a real one's memory.
CUDA_WORKERS ?= $$($(ON_CUDA) -c 'import os; print(2 if "NULL_CUDA" in os.environ else 1)')

.PHONY: demo test test-fast test-cuda lint benchmark benchmark-cuda

demo: $(VENV)/.demo
	$(BIN)/python examples/train_llama.py
	$(BIN)/compile-budget compare examples/train_llama.py:workload --budgets 0.3 --compiler eager
	$(BIN)/compile-budget dashboard compile_budget_logs --example --port $(PORT)

test: lint
	$(BIN)/pytest -n 2 --dist worksteal --ignore tests/cuda

test-fast: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist worksteal --ignore tests/cuda -m "not slow" -k "not inductor"

test-cuda: $(CUDA_VENV)/.dev
	$(ON_CUDA) -m pytest -n $(CUDA_WORKERS) --dist worksteal tests/cuda

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.benchmarks
	$(BIN)/python -m benchmarks $(PARTS)

benchmark-cuda: $(CUDA_VENV)/.dev
	$(ON_CUDA) -m benchmarks.race $(RACE)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install "$(TORCH)" -e ".[models]"
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install "$(TORCH)" -e ".[models,dev]"
	touch $@ $(VENV)/.demo

$(VENV)/.benchmarks: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install "$(TORCH)" -e ".[benchmarks]"
	touch $@

$(CUDA_BIN)/pip:
	$(PYTHON) -m venv $(CUDA_VENV)

$(CUDA_VENV)/.torch: | $(CUDA_BIN)/pip
	$(CUDA_BIN)/pip install "$(CUDA_TORCH)"
	touch $@

$(CUDA_VENV)/.dev: pyproject.toml | $(CUDA_BIN)/pip
	$(CUDA_BIN)/pip install "$(CUDA_TORCH)" -e ".[models,dev,cuda-dev]"
	touch $@
