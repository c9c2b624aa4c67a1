PYTHON ?= python3
BIN := .venv/bin
JOBS ?= 3
# Packages are installed uncompiled, and only what is used gets compiled.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: bench demo test long quick lint format lock schema services

demo: .venv/ready
	$(BIN)/reprise run examples/language_model/nightly.yaml job.scheduler.mode=local

test: .venv/ready services
	$(BIN)/pytest --numprocesses $(JOBS) --dist loadgroup -m "not long"

long: .venv/ready services
	$(BIN)/hf download --quiet distilbert/distilgpt2 --include '*.json' --include '*.txt' --include model.safetensors
	$(BIN)/pytest --numprocesses $(JOBS) --dist loadgroup -m long

quick: .venv/ready
	$(BIN)/pytest --numprocesses 2 -m "not slow"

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

schema: .venv/ready
	$(BIN)/python docs/make_schema.py

services:
	tests/install-services

lock: .venv/ready
	$(BIN)/pip freeze --exclude-editable | sed 's/^\(torch==[^+]*\)+.*/\1/' > constraints.txt

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@
