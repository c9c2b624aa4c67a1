PYTHON ?= python3
BIN := .venv/bin
JOBS ?= 3
# Packages are installed uncompiled, and only what is used gets compiled.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: bench demo test long new-slurm nfs versions quick lint format lock docs public soak services

demo: .venv/ready
	$(BIN)/reprise run examples/language_model/nightly.yaml job.scheduler.mode=local

test: .venv/ready services
	$(BIN)/pytest --numprocesses $(JOBS) --dist loadgroup -m "not long"

# The tests' user cannot read a cache in your home folder.
long: export HF_HUB_CACHE = $(CURDIR)/build/huggingface
long: .venv/ready services
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,long]'
	$(BIN)/hf download --quiet distilbert/distilgpt2 --include '*.json' --include '*.txt' --include model.safetensors
	$(BIN)/pytest --numprocesses $(JOBS) --dist loadgroup -m long

SITE_TESTS := --numprocesses $(JOBS) --dist loadgroup -m "not long" tests/faults tests/site tests/end_to_end/test_launchers.py

new-slurm: .venv/ready services
	tests/with-new-slurm $(BIN)/pytest $(SITE_TESTS)

nfs: .venv/ready services
	TEST_CACHING_CLIENTS=1 $(BIN)/pytest $(SITE_TESTS)

versions: services
	tests/with-versions 3.11 2.9 'lightning==2.4.*' 'transformers==4.57.*'
	tests/with-versions 3.13 2.10 lightning transformers

quick: .venv/ready
	$(BIN)/pytest --numprocesses 2 -m "not slow and not long"

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: .venv/ready
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: .venv/ready services
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,bench]'
	$(BIN)/python -m benchmarks $(ROWS)

public: .venv/ready
	$(BIN)/python -m benchmarks.public

soak: .venv/ready services
	$(BIN)/python -m benchmarks.soak --faults 1000
	$(BIN)/python -m benchmarks.chaos --faults 60
	$(BIN)/python -m benchmarks.chaos --faults 25 --script with_lightning.py
	$(BIN)/python -m benchmarks.chaos --faults 25 --script with_transformers.py

docs: .venv/ready
	$(BIN)/python docs/make_reference.py
	$(BIN)/python docs/make_schema.py

services:
	tests/install-services

lock: .venv/ready
	$(BIN)/pip freeze --exclude-editable | sed 's/^\(torch==[^+]*\)+.*/\1/' > constraints.txt

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@
