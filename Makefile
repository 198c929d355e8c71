# `make` installs lehr into .venv and runs the default pipeline.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
# This PATH is for what the tools start. Recipes name each tool in full, since Apple's make looks them up without it.
export PATH := $(BIN):$(PATH)

.PHONY: run install test test-slow lint docs bench wheels gpu-check

run: .venv/.installed
	"$(BIN)/snakemake" --cores all

install: .venv/.installed

test: .venv/.installed-dev
	"$(BIN)/pytest" -n 2 --dist loadgroup -m "not slow"

test-slow: .venv/.installed-dev
	"$(BIN)/pytest" -n 2 --dist loadgroup -m slow

lint: .venv/.installed-dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"
	"$(BIN)/snakemake" --lint

docs: .venv/.installed
	"$(BIN)/lehr" schema > workflow/params.schema.json
	"$(BIN)/lehr" schema --markdown > docs/settings.md
	"$(BIN)/lehr" init --update

bench: .venv/.installed-dev
	"$(BIN)/python" benchmarks/race.py
	"$(BIN)/python" benchmarks/generation.py
	"$(BIN)/python" benchmarks/sft.py loop
	"$(BIN)/python" benchmarks/dpo.py --loop
	"$(BIN)/python" benchmarks/on_policy.py

# Gathers into wheels/ the few small packages that an offline GPU host lacks.
wheels:
	PYTHON="$(PYTHON)" scripts/gpu-wheels.sh

# Needs no .venv, because an offline host cannot install one.
gpu-check:
	scripts/gpu-check.sh $(ARGS)

.venv/bin/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "lehr needs Python 3.11 or newer: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | .venv/bin/python
	"$(BIN)/python" -m pip install --quiet --constraint constraints.txt --editable '.[dedup,documents,hf]'
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | .venv/bin/python
	"$(BIN)/python" -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@ .venv/.installed
