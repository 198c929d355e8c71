"""Token shards: numpy files in which the boundary token comes before every document.

shards.json         the format, the type of the ids, the vocabulary's size, and each shard's file and length
00000.npy           a shard's tokens, memory-mapped
00000.starts.npy    the offsets at which its documents start
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lehr.disk import read_json, write_json

FORMAT = 1


def dtype_for(vocab_size: int) -> np.dtype:
    """Return the smallest type that holds every id."""
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


def write_tokens(chunks: Iterable[NDArray[np.integer]], dtype: np.dtype, path: Path) -> int:
    """Write a numpy file without holding all of it, and return its length."""
    header = {"descr": dtype.str, "fortran_order": False}
    count = 0
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header | {"shape": (0,)})  # It leaves room for any length.
        for chunk in chunks:
            file.write(chunk.astype(dtype, copy=False).tobytes())
            count += len(chunk)
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header | {"shape": (count,)})
    return count


def write_listing(shards: list[dict[str, Any]], dtype: str, vocab_size: int, folder: Path) -> dict[str, Any]:
    """Write shards.json. Each shard has `tokens`, and a `file` or a `url`."""
    write_json(folder / "shards.json", {"format": FORMAT, "dtype": dtype, "vocab_size": vocab_size, "shards": shards})
    return {"tokens": sum(shard["tokens"] for shard in shards), "dtype": dtype}


def read_listing(folder: Path) -> dict[str, Any]:
    """Return the content of shards.json."""
    return read_json(folder / "shards.json", FORMAT)


@lru_cache(maxsize=256)
def _mapped(path: Path, owner: object) -> NDArray[np.integer]:
    """Memory-map a shard's file, and keep only the most recently used maps.

    Each map holds a file open, and a source may have more shards than a process may have open files. `owner` is part
    of the cache's key, so a new Shard never gets the map of an older file at the same path.
    """
    return np.asarray(np.load(path, mmap_mode="r"))  # A plain view of the map is faster to slice.


class Shard:
    """A shard on the local disk, as the training stream reads it.

    It holds the first `length` tokens of a memory-mapped file, less the documents whose numbers are in `skipped`.
    """

    def __init__(self, path: Path, length: int, skipped: Sequence[int] = ()) -> None:
        self.path = path
        gaps = np.empty((0, 2), np.int64)  # [skipped documents, 2]: the start and the end of each in the file.
        if len(skipped):
            starts = np.load(path.with_suffix(".starts.npy")).astype(np.int64)
            ends = np.append(starts[1:], length)
            gaps = np.stack([starts[list(skipped)], ends[list(skipped)]], axis=1)
        # A span is a stretch of the file between two gaps. The shard's tokens are its spans, end to end.
        spans = np.concatenate([[0], gaps.ravel(), [length]]).reshape(-1, 2)
        self._span_starts_in_file = spans[:, 0]
        self._span_edges = np.cumsum([0, *(spans[:, 1] - spans[:, 0])])

    def __len__(self) -> int:
        return int(self._span_edges[-1])

    def read(self, start: int, stop: int) -> NDArray[np.integer]:
        """Return the tokens in a range."""
        tokens = _mapped(self.path, self)
        stop = min(stop, len(self))
        chunks = [tokens[:0]]  # An empty range has the file's type too.
        while start < stop:
            span = int(np.searchsorted(self._span_edges, start, side="right")) - 1
            start_in_file = self._span_starts_in_file[span] + start - self._span_edges[span]
            count = min(stop, self._span_edges[span + 1]) - start
            chunks.append(tokens[start_in_file : start_in_file + count])
            start += int(count)
        return np.concatenate(chunks)


def open_shards(folder: Path, skipped: dict[str, list[int]] | None = None) -> list[Shard]:
    """Open the training shards in a folder. `skipped` lists documents by the number of their shard."""
    skipped = skipped or {}
    entries = enumerate(read_listing(folder)["shards"])
    return [Shard(folder / entry["file"], entry["tokens"], skipped.get(str(number), ())) for number, entry in entries]
