PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install train test lint format docs benchmark benchmark-gpu reproduce

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[hub,transformers,chinese,wordnet,parallel,slurm,search,mlflow,wandb,docs,dev]"
	touch $@

# Overrides go in ARGS: make train ARGS="dataset=ptb"
train: $(INSTALLED)
	$(BIN)/python train.py $(ARGS)

# Without cached bytecode, each subprocess of a test would compile the package again.
test: $(INSTALLED)
	PYTHONDONTWRITEBYTECODE= OMP_WAIT_POLICY=passive \
		$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 nlpexp
	$(BIN)/lint-imports --no-cache

format: $(INSTALLED)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# The manual and the API reference, in site/
docs: $(INSTALLED)
	$(BIN)/mkdocs build

benchmark: $(INSTALLED)
	$(BIN)/python scripts/benchmark.py $(ARGS)

benchmark-gpu: $(INSTALLED)
	$(BIN)/python scripts/benchmark_gpu.py $(ARGS)

reproduce: $(INSTALLED)
	$(BIN)/python scripts/reproduce.py $(ARGS)
