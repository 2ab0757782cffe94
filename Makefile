PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
MODEL_DIR ?= runs/mnist
BENCHMARKS ?= run start growth unchanged ipu keras pipeline sparse hosts memory planning finetune data

.PHONY: install train test test-full lint benchmark benchmark-gpu benchmark-programs

install: $(READY)

$(READY): setup.py pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

train: $(READY)
	$(BIN)/meshipu train --flagfile=flags/mnist.flags --model_dir=$(MODEL_DIR)

test: $(READY)
	$(BIN)/pytest --numprocesses=2 --dist=loadfile -m 'not full'

# Hugging Face's own models, which ours are tested and timed against. They stay apart from our packages.
$(VENV)/oracle/.installed: | $(READY)
	$(BIN)/pip install --quiet --upgrade --no-compile --target=$(@D) torch==2.13.0 'transformers>=5,<6'
	touch $@

test-full: $(READY) $(VENV)/oracle/.installed
	$(BIN)/pytest --numprocesses=2

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The `peers` extra stays apart too, because TensorFlow imports JAX wherever it finds it.
$(VENV)/peers/.installed: | $(READY)
	$(BIN)/pip install --quiet --upgrade --target=$(@D) torch==2.13.0 'jax>=0.10,<0.11'
	touch $@

benchmark: $(READY) $(VENV)/peers/.installed $(VENV)/oracle/.installed
	for part in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$part || exit; done

# It installs nothing, and takes JAX and PyTorch from the machine's own Python.
benchmark-gpu:
	$(PYTHON) -m benchmarks.gpu

benchmark-programs: $(READY)
	$(BIN)/python -m benchmarks.gpu.stored
