"""The Makefile, run with stand-ins for its tools in a folder whose name has a space."""

import os
import shutil
import subprocess

import pytest
from helpers import REPOSITORY

MAKE = shutil.which("make")
pytestmark = pytest.mark.skipif(MAKE is None, reason="needs make")

TOOLS_OF_TARGET = {
    "run": ["snakemake"],
    "test": ["pytest"],
    "test-slow": ["pytest"],
    "lint": ["ruff", "ruff", "mypy", "lint-imports", "snakemake"],
    "docs": ["lehr", "lehr", "lehr"],
    "bench": ["python"] * 5,
}


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "my checkout"
    for name in ("workflow", "docs"):
        (folder / name).mkdir(parents=True)
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(REPOSITORY / name, folder)
    return folder


def write_script(path, line):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)


def make(checkout, *arguments):
    """Run make, and return the lines that the stand-ins wrote to the file `calls`."""
    # A `make test` around these tests would hand its own flags down.
    environment = {"PATH": os.environ["PATH"]}
    subprocess.run([MAKE, *arguments], cwd=checkout, env=environment, check=True)
    return (checkout / "calls").read_text().splitlines()


@pytest.mark.parametrize("target", TOOLS_OF_TARGET)
def test_a_target_finds_its_tools_where_make_ignores_the_makefiles_path(checkout, target):
    tools = TOOLS_OF_TARGET[target]
    for tool in {"python", *tools}:
        write_script(checkout / ".venv/bin" / tool, f"echo {tool} >> calls")
    already_installed = ["--old-file=.venv/.installed", "--old-file=.venv/.installed-dev"]
    # A variable on the command line overrides the Makefile's, which gives the behaviour of Apple's make 3.81.
    assert make(checkout, target, "PATH=/nowhere", *already_installed) == tools


def test_the_targets_for_an_offline_gpu_host_pass_their_arguments_and_install_nothing(checkout):
    write_script(checkout / "scripts/gpu-wheels.sh", 'echo "wheels with $PYTHON" >> calls')
    write_script(checkout / "scripts/gpu-check.sh", 'echo "check with $*" >> calls')
    (checkout / "wheels").mkdir()  # Left by an earlier run, which must not pass for an up-to-date target.
    calls = make(checkout, "wheels", "gpu-check", "PYTHON=python3.12", "ARGS=--help")
    assert calls == ["wheels with python3.12", "check with --help"]
    assert not (checkout / ".venv").exists()
