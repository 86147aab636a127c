PYTHON ?= python3
VENV ?= .venv
# The torch that the published figures were measured on. Any from 2.11 to 2.14 works.
TORCH ?= torch==2.13.0
PORT ?= 8501
BIN := $(VENV)/bin

.PHONY: demo test lint benchmark

demo: $(VENV)/.demo
	$(BIN)/python examples/train_llama.py
	$(BIN)/compile-budget compare examples/train_llama.py:workload --budgets 0.3 --rounds 15
	$(BIN)/compile-budget dashboard --port $(PORT)

test: lint
	$(BIN)/pytest -n 2 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.benchmarks
	$(BIN)/python -m benchmarks $(PARTS)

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
