"""Remote shards, of which only a few are on disk at a time.

The ranks of a job share one folder. A read depends on nothing but the shard's content, so whatever is fetched or
deleted when, the stream is the same.
"""

import fcntl
import shutil
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from lehr.data.io import remote
from lehr.data.io.files import File
from lehr.data.io.network import DOWNLOAD_ATTEMPTS, Outage, retrying
from lehr.data.tokens.ready_made import Layout, bin_ids, check_ids
from lehr.disk import flush
from lehr.errors import LehrError


class ShardCache:
    """A folder that caches remote shards. It holds at most `limit`, counting the one that is being fetched.

    The token stream reads through `shards()`, and calls `expect` to have the next ones fetched ahead of time.
    """

    def __init__(self, entries: Sequence[dict[str, Any]], vocab_size: int, folder: Path, limit: int | None) -> None:
        self.entries = entries
        self.vocab_size = vocab_size
        self.folder = folder
        self.limit = limit or len(entries)
        self.wanted: Sequence[int] = ()
        self.fetcher: threading.Thread | None = None
        # A killed job leaves its shards for the resume. One that ends has no more use for them.
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)

    def shards(self) -> list["RemoteShard"]:
        """Return every shard, whether it is on disk or not."""
        return [RemoteShard(self, number) for number in range(len(self.entries))]

    def expect(self, numbers: Sequence[int]) -> None:
        """Say which shards are in use or come next. Those that are missing are fetched in the background."""
        if numbers is not self.wanted and numbers != self.wanted:
            self.wanted = numbers
            self.fetcher = threading.Thread(target=self._prefetch, args=[numbers], daemon=True)
            self.fetcher.start()

    def open(self, number: int) -> BinaryIO:
        """Open a shard's file, fetching it if need be. It stays readable even if another rank deletes it."""
        with suppress(FileNotFoundError):
            return self._path(number).open("rb")
        with self._locked():
            self._fetch(number)
            return self._path(number).open("rb")

    def _prefetch(self, numbers: Sequence[int]) -> None:
        with suppress(LehrError, OSError):  # The read that needs the shard tries again, and reports the failure.
            for number in numbers[: self.limit]:
                if self._path(number).exists():
                    continue
                with self._locked():
                    if self.wanted is numbers:  # Otherwise a later `expect` has taken over.
                        self._fetch(number)

    def _path(self, number: int) -> Path:
        return self.folder / f"{number:05d}.ids"

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Keep all other ranks and threads from fetching or deleting."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _fetch(self, number: int) -> None:
        if self._path(number).exists():
            return
        self._make_room()
        try:
            self._download(number)
        except Outage as error:
            raise LehrError(f"{error} Run the same command again to go on from the last checkpoint.") from None

    def _make_room(self) -> None:
        """Delete shards until one more fits. Those that are not wanted go first, and among them the oldest."""
        wanted = set(self.wanted)
        present = sorted(self.folder.glob("*.ids"), key=lambda path: (int(path.stem) in wanted, path.stat().st_mtime))
        excess = max(0, len(present) + 1 - self.limit)
        for path in present[:excess]:
            path.unlink()

    def _download(self, number: int) -> None:
        entry = self.entries[number]
        file = File(entry["name"], entry["url"], 0)
        layout = Layout(entry["dtype"], entry["offset"], entry["tokens"])
        version = retrying(DOWNLOAD_ATTEMPTS)(remote.current_version, file.location)
        if entry["version"] not in (version, ""):  # A pin without a version cannot tell.
            raise LehrError(f"{file} has changed since it was pinned. Put it back, or run `lehr repin` to start anew.")
        partial = self.folder / "partial"
        tokens_written = 0
        with partial.open("wb") as target:
            for ids in bin_ids(file, layout, 0, layout.tokens):
                check_ids(ids, self.vocab_size, file, tokens_written)
                target.write(ids.tobytes())
                tokens_written += len(ids)
        flush(partial)
        partial.replace(self._path(number))


class RemoteShard:
    """One shard of a ShardCache. It is read, not mapped, since a map would keep a deleted file's space in use."""

    def __init__(self, cache: ShardCache, number: int) -> None:
        self.cache = cache
        self.number = number
        self.dtype = np.dtype(cache.entries[number]["dtype"]).newbyteorder("<")

    def __len__(self) -> int:
        return self.cache.entries[self.number]["tokens"]

    def read(self, start: int, stop: int) -> NDArray[np.integer]:
        """Read the token ids in a range."""
        with self.cache.open(self.number) as file:
            file.seek(start * self.dtype.itemsize)
            return np.frombuffer(file.read((stop - start) * self.dtype.itemsize), self.dtype)
