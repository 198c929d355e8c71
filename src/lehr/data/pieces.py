"""A cache for the work that a stage does on each input file, and the pool of workers that does it.

A killed stage resumes from this cache, and a stage that gets one more file reuses its work on the others.
It is also how a cluster's jobs share a stage: each fills in some of the pieces, and the stage then finds them all.
"""

import multiprocessing
import os
import shutil
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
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


class Share(NamedTuple):
    """What one of several jobs does ahead of a stage: every `jobs`-th item of one step of its work."""

    step: str
    job: int
    """It counts from 0."""
    jobs: int


class ShareDone(Exception):
    """Ends a job that has done its share. It leaves the rest of the stage undone."""


@dataclass(frozen=True)
class Pieces:
    """The cache: folders that are named by the hash of what went into them.

    A stage gets its pieces here, and puts hard links to their files into its result, so they take no more disk.
    """

    folder: Path
    salt: object = None
    """What every key also depends on, such as the code."""
    share: Share | None = None
    """Given in a job that works ahead. It runs the stage's own code, and finds the earlier steps in the cache."""

    def is_sharing(self, step: str) -> bool:
        """Tell whether this is a job that does only its share of a step."""
        return self.share is not None and self.share.step == step

    def mine(self, step: str, items: Iterable[T]) -> Iterator[T]:
        """Yield the items of a step that this process is to do."""
        if self.share is not None and self.share.step == step:
            return islice(items, self.share.job, None, self.share.jobs)
        return iter(items)

    def end(self, step: str | None = None) -> None:
        """Mark the end of a step, or of all that can be shared. A job that works ahead goes no further."""
        if self.share is not None and step in (None, self.share.step):
            raise ShareDone

    def spread(self, step: str, function: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
        """Do what `map` does, over cores and jobs. `function` must keep its result in the cache."""
        results = in_parallel(function, self.mine(step, items))
        if self.is_sharing(step):
            deque(results, maxlen=0)
            self.end(step)
        return results

    def get(self, key: object, build: Callable[[Path], dict[str, Any]]) -> Piece:
        """Return the piece for a key. If there is no intact one, `build` fills a folder and returns its facts."""
        target = self.folder / digest([self.salt, key])
        cached = _intact_piece(target, check_content=self.share is None)  # Or every job would read all of a source.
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


def _intact_piece(folder: Path, check_content: bool = True) -> Piece | None:
    """Return the piece in a folder, or None if it is missing or changed."""
    try:
        manifest = read_json(folder / _MANIFEST, FORMAT)
        # An edit of a file under results/ reaches the piece through its hard link, so the content is checked.
        for name, sha256 in manifest["files"].items():
            if check_content and file_digest(folder / name) != sha256:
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


@contextmanager
def worker_pool(processes: bool = False) -> Iterator[Executor]:
    """Give a worker for each granted core. Threads suit work that releases the GIL, and `processes` the rest."""
    pool: Executor
    if processes:
        spawn = multiprocessing.get_context("spawn")  # A forked worker would inherit the stage's lock.
        pool = ProcessPoolExecutor(granted_cores(), mp_context=spawn, initializer=_die_with_parent)
    else:
        pool = ThreadPoolExecutor(granted_cores())
    try:
        yield pool
    except BrokenProcessPool:
        raise LehrError("a process that read the files died, perhaps for want of memory. Try fewer cores.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def in_parallel(function: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
    """Do what `map` does, in threads. Only a few items and results for each are in memory at once."""
    most_ahead = 2 * granted_cores()
    with worker_pool() as pool:
        running: deque[Future[T]] = deque()
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) >= most_ahead:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def _die_with_parent() -> None:
    """Make a worker end when its stage is killed. It would otherwise wait for more work forever."""

    def wait_for_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()
