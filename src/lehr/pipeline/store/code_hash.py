"""The hash of the code that a stage kind runs: its module and all of lehr that it imports, without comments."""

import ast
from collections.abc import Iterable
from pathlib import Path

from lehr.disk import digest
from lehr.pipeline.kinds import KINDS
from lehr.pipeline.project import PACKAGE
from lehr.pipeline.store.file_hashes import remembered
from lehr.registry.source_hash import code_lines

# These carry a stage's inputs and outputs, or its messages, and cannot change its result.
_PLUMBING = {"lehr", "lehr.console", "lehr.errors", "lehr.pipeline.context", "lehr.pipeline.kinds"}


def code_hashes(kinds: Iterable[str], cache: Path) -> dict[str, str]:
    """The hash for each stage kind."""
    hashes = {}
    with remembered(cache, _scan) as scan:
        for kind in set(kinds):
            seen: dict[str, str] = {}
            waiting = [KINDS[kind].module]
            while waiting:
                module = waiting.pop()
                file = PACKAGE.parent / f"{module.replace('.', '/')}.py"
                if module not in seen and module not in _PLUMBING and file.exists():
                    seen[module], imports = scan(file)
                    waiting += imports
                    # A page's template is code too: it lies in a folder with its module's name and `_files`.
                    assets = sorted(file.with_name(f"{file.stem}_files").glob("*"))
                    seen |= {f"{module}/{asset.name}": scan(asset)[0] for asset in assets}
            hashes[kind] = digest(seen)[:12]
    return hashes


def _scan(file: Path) -> tuple[str, list[str]]:
    """A file's hash and its imports."""
    source = file.read_text(encoding="utf-8")
    if file.suffix != ".py":
        return digest(source), []
    imports = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith("lehr"):
            # Each name may be a module too.
            imports += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return digest(list(code_lines(source).values())), imports
