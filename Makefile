# `make` installs lehr into .venv and runs the default pipeline.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: run install test test-slow lint docs bench

run: .venv/.installed
	snakemake --cores all

install: .venv/.installed

test: .venv/.installed-dev
	pytest -n 2 --dist loadgroup -m "not slow"

test-slow: .venv/.installed-dev
	pytest -n 2 --dist loadgroup -m slow

lint: .venv/.installed-dev
	ruff check .
	ruff format --check .
	mypy
	lint-imports
	snakemake --lint

docs: .venv/.installed
	lehr schema > workflow/params.schema.json
	lehr schema --markdown > docs/settings.md

bench: .venv/.installed-dev
	python benchmarks/race.py

.venv/bin/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "lehr needs Python 3.11 or newer: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | .venv/bin/python
	"$(BIN)/python" -m pip install --quiet --constraint constraints.txt --editable '.[hf]'
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | .venv/bin/python
	"$(BIN)/python" -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@ .venv/.installed
