PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TREE := build/tree

# Each process that a test or a benchmark starts would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test gpu slurm faults chaos bench lint format docs

demo: $(VENV)/runtime
	$(BIN)/shardfit demo

# The processes fill the cores, so idle threads of PyTorch would only spin.
test: $(VENV)/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

# It needs a CUDA device and no network. The suite runs the same tests on the CPU.
gpu: $(VENV)/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 4 -m gpu tests/gpu
	cd benchmarks && $(abspath $(BIN))/python -m speed.gpu

# The tests start a SLURM that asks for no password, so they get a network of their own.
slurm: $(VENV)/installed
	$(if $(filter 0,$(shell id -u)),,sudo) unshare --net --uts $(BIN)/pytest -p no:cacheprovider -m slurm tests/tasks/test_slurm.py

# FAULTS=15 is one of each kind that fits a table. CHAOS takes further options, such as --seed 1.
FAULTS ?= 120
faults: $(VENV)/installed
	PYTHONPATH=tests/support $(BIN)/python -m chaos --faults $(FAULTS) $(CHAOS)

chaos: faults
	$(BIN)/pytest -m thorough

# BENCH takes further options, such as --sections reference text.
bench: $(VENV)/peers
	$(BIN)/python benchmarks/bench.py $(if $(DATA),--data $(DATA)) $(BENCH)

# mypy and import-linter cannot follow an editable install of this layout, so they read a built tree.
lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build
	$(BIN)/pip install --quiet --no-deps --target $(TREE) .
	MYPYPATH=$(TREE) $(BIN)/mypy -p shardfit
	PYTHONPATH=$(TREE) $(BIN)/lint-imports --no-cache

format: $(VENV)/installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: $(VENV)/installed
	$(BIN)/python docs/generate_references.py

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/runtime: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@ $(VENV)/runtime

$(VENV)/peers: $(VENV)/installed
	$(BIN)/pip install --constraint constraints.txt --editable '.[bench]'
	touch $@
