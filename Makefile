PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint benchmark gpu-check

demo: $(VENV)/.product
	$(BIN)/featcache demo

test: $(VENV)/.test
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.benchmark
	$(BIN)/python -m benchmarks $(ARGS)

# The features against the CPU's and open_clip's, then the speed. It stops if there is no usable GPU.
gpu-check: $(VENV)/.test
	$(BIN)/python -c "import featcache; print(featcache.pick_device('cuda'))"
	$(BIN)/pytest -k cuda
	$(BIN)/python -m benchmarks extraction --device cuda $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.product: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.benchmark: $(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e ".[$*]"
	touch $@
