"""Hashes of files, which are remembered while the files stay untouched, and hashes of lehr's own code."""

import ast
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from lehr.disk import digest, file_digest, read_json, write_json
from lehr.errors import LehrError
from lehr.pipeline.project import PACKAGE
from lehr.registry.source_hash import code_lines

# These carry a stage's inputs and outputs, or its messages, and cannot change its result.
_PLUMBING = {"lehr", "lehr.console", "lehr.errors", "lehr.pipeline.context", "lehr.pipeline.kinds"}


@contextmanager
def remembered(
    cache_file: Path, compute: Callable[[Any], Any] = file_digest, links: bool = False
) -> Iterator[Callable[[Path | str], Any]]:
    """`compute`, cached in a file by each argument's inode, size and times.

    The change time catches an edit that restores the modification time. Making a hard link moves it too, so with
    `links` it is left out.
    """
    known: dict[str, Any] = {}
    with suppress(LehrError):
        known = read_json(cache_file)
    used: dict[str, Any] = {}

    def lookup(path: Path | str) -> Any:
        stat = os.stat(path)
        key = f"{stat.st_ino}:{stat.st_size}:{stat.st_mtime_ns}:{0 if links else stat.st_ctime_ns}"
        if key not in used:
            used[key] = known[key] if key in known else compute(path)
        return used[key]

    yield lookup
    if not used.keys() <= known.keys():
        mostly_stale = len(known) > 2 * len(used) + 1000
        with suppress(OSError):  # The answers are right without the cache, as on a full disk.
            write_json(cache_file, used if mostly_stale else known | used, indent=None)


def code_hashes(modules: Iterable[str], cache_file: Path) -> dict[str, str]:
    """Return for each module a hash of it and of all that it imports from lehr, without comments."""
    hashes = {}
    with remembered(cache_file, _scan) as scan:
        look_up = cache(lambda module: _module(module, scan))
        for start in set(modules):
            seen: dict[str, str] = {}
            waiting = [start]
            while waiting:
                module = waiting.pop()
                if module not in seen:
                    files, imports = look_up(module)
                    seen |= files
                    waiting += imports
            hashes[start] = digest(seen)[:12]
    return hashes


def _module(module: str, scan: Callable[[Path], Any]) -> tuple[dict[str, str], list[str]]:
    """The hashes of a module's files, and its imports. A package or a name within a module has neither."""
    stem = f"{PACKAGE.parent}/{module.replace('.', '/')}"  # A plan asks for a thousand names, and `Path` is slow.
    if module in _PLUMBING or not os.path.exists(f"{stem}.py"):
        return {}, []
    checksum, imports = scan(Path(f"{stem}.py"))
    # A page's template is code too: it lies in a folder with its module's name and `_files`.
    assets = Path(f"{stem}_files").glob("*")
    return {module: checksum} | {f"{module}/{asset.name}": scan(asset)[0] for asset in assets}, imports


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
