PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
PEERS := .venv/peers/.ready
# One thread each: two test workers with two threads apiece would spin against each other.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadgroup

.PHONY: setup peers demo lint test test-slow test-all benchmark gpu-check

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "lit-dlm needs Python 3.11 or later: make PYTHON=...")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev,harness,mteb]'
	touch $@

# What the exported drafters are compared with. It pins older libraries than ours, so it lies apart, without them.
# So does torchao, which peft would otherwise import in every test.
peers: $(PEERS)

$(PEERS): $(READY)
	$(BIN)/pip install --no-deps --upgrade --target $(@D) \
		speculators==0.9.0 hs-connectors==0.9.0 loguru==0.7.3 pydantic-settings python-dotenv torchao==0.18.0
	touch $@

demo: $(READY)
	$(BIN)/python main.py demo

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(PYTEST) -m 'not slow'

test-slow: $(PEERS)
	$(PYTEST) -m slow

test-all: test test-slow

benchmark: $(READY)
	$(BIN)/python -m benchmarks cpu $(FLAGS)

# On a machine that has its own packages and no network: make gpu-check GPU_PYTHON=python3
GPU_PYTHON ?= $(BIN)/python

gpu-check: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),$(READY))
	$(GPU_PYTHON) -m benchmarks.gpu_check $(FLAGS)
