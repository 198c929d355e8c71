"""Private names of torch stand in one module."""

import ast

import pytest
import torch
from helpers import SOURCE

from lehr.errors import LehrError
from lehr.model.kernels import torch_private

ROOTS = {"torch", "nn", "F", "dist", "dcp"}


def dotted_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def is_private(name):
    root, *parts = name.split(".")
    return root in ROOTS and any(part.startswith("_") and not part.endswith("__") for part in parts)


def test_no_other_module_uses_one():
    found = [
        f"{file.relative_to(SOURCE)}: {name}"
        for file in SOURCE.rglob("*.py")
        for name in dotted_names(ast.parse(file.read_text()))
        if is_private(name)
    ]
    assert found == []


def test_one_that_has_gone_or_changed_says_what_to_install(monkeypatch):
    with pytest.raises(LehrError, match=r"torch._foreach_norm, which is private .* pip install 'torch>=2.11"):
        torch_private.foreach_norm(unknown=1)
    monkeypatch.delattr(torch, "_foreach_mul_")
    torch_private._resolved.cache_clear()
    with pytest.raises(LehrError, match=r"torch._foreach_mul_, which is private"):
        torch_private.foreach_mul_([torch.ones(1)], 2.0)
