"""A cache for the work that a stage does on each input file, and the pool of workers that does it.

A killed stage resumes from this cache, and a stage that gets one more file reuses its work on the others.
"""

import multiprocessing
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from lehr import hardware
from lehr.disk import digest, file_digest, read_json, remove, write_json
from lehr.errors import LehrError

FORMAT = 1
_MANIFEST = "piece.json"
T = TypeVar("T")


class Piece(NamedTuple):
    """One entry of the cache: a finished folder."""

    folder: Path
    facts: dict[str, Any]
    """What the function that built the piece returned."""
    files: dict[str, str]
    """The SHA-256 of each file, by its name."""


@dataclass(frozen=True)
class Pieces:
    """The cache: folders that are named by the hash of what went into them.

    A stage gets its pieces here, and puts hard links to their files into its result, so they take no more disk.
    """

    folder: Path
    salt: object = None
    """What every key also depends on, such as the code."""

    def get(self, key: object, build: Callable[[Path], dict[str, Any]]) -> Piece:
        """Return the piece for a key. If there is no intact one, `build` fills a folder and returns its facts."""
        target = self.folder / digest([self.salt, key])
        cached = _intact_piece(target)
        if cached is not None:
            return cached
        self.folder.mkdir(parents=True, exist_ok=True)
        partial = Path(tempfile.mkdtemp(dir=self.folder, prefix="partial-"))
        try:
            partial.chmod(self.folder.stat().st_mode)  # mkdtemp closes the folder to all other users.
            facts = build(partial)
            files = {file.name: file_digest(file) for file in sorted(partial.iterdir())}
            write_json(partial / _MANIFEST, {"format": FORMAT, "facts": facts, "files": files})
            _move_into_place(partial, target)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return Piece(target, facts, files)

    def array(self, key: object, compute: Callable[[], NDArray[Any]]) -> NDArray[Any]:
        """Return the array for a key. It is computed only if the cache lacks it."""

        def build(folder: Path) -> dict[str, Any]:
            np.save(folder / "array.npy", compute())
            return {}

        return np.load(self.get(key, build).folder / "array.npy")


def _move_into_place(partial: Path, target: Path) -> None:
    """Rename a finished folder. It replaces a damaged piece, but yields to one that another job has just built."""
    if target.exists() and _intact_piece(target) is None:
        remove(target)
    try:
        partial.rename(target)
    except OSError:
        if not target.exists():
            raise


def _intact_piece(folder: Path) -> Piece | None:
    """Return the piece in a folder, or None if it is missing or changed."""
    try:
        manifest = read_json(folder / _MANIFEST, FORMAT)
        # An edit of a file under results/ reaches the piece through its hard link, so the content is checked.
        for name, sha256 in manifest["files"].items():
            if file_digest(folder / name) != sha256:
                return None
    except (LehrError, OSError):
        return None
    return Piece(folder, manifest["facts"], manifest["files"])


def unused_pieces(folder: Path, idle_seconds: float = 86_400) -> list[Path]:
    """Return the pieces that no result links to. Recent ones stay, since a running or killed stage may want them."""
    unused = []
    for piece in sorted(folder.glob("*")):
        is_old = piece.stat().st_mtime <= time.time() - idle_seconds
        if is_old and all(file.stat().st_nlink == 1 for file in piece.iterdir()):
            unused.append(piece)
    return unused


def granted_cores() -> int:
    """Return the number of cores that the workflow engine gave this job, or else that of the machine."""
    granted = os.environ.get("LEHR_CORES", "")
    if granted.isdecimal():
        return max(1, int(granted))
    return hardware.cores()


def in_parallel(function: Callable[[Any], T], items: Sequence[Any], processes: bool = False) -> Iterator[T]:
    """Do what `map` does, on the granted cores. Threads suit work that releases the GIL, and `processes` the rest."""
    workers = min(granted_cores(), len(items))
    if workers <= 1:
        yield from map(function, items)
        return
    pool: Executor
    if processes:
        spawn = multiprocessing.get_context("spawn")  # A forked worker would inherit the stage's lock.
        pool = ProcessPoolExecutor(workers, mp_context=spawn, initializer=_die_with_parent)
    else:
        pool = ThreadPoolExecutor(workers)
    try:
        yield from pool.map(function, items)
    except BrokenProcessPool:
        raise LehrError("a process that read the files died, perhaps for want of memory. Try fewer cores.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def one_ahead(pool: Executor, function: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
    """Do what `map` does, with the pool at work on the next item while the caller has this one's result.

    `pool.map` would take all the items at once, and hold them in memory.
    """
    running = None
    for item in items:
        following = pool.submit(function, item)
        if running is not None:
            yield running.result()
        running = following
    if running is not None:
        yield running.result()


def _die_with_parent() -> None:
    """Make a worker end when its stage is killed. It would otherwise wait for more work forever."""

    def wait_for_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()
