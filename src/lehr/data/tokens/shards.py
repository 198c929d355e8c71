"""Token shards: numpy files in which the boundary token comes before every document.

shards.json         the format, the type of the ids, the vocabulary's size, and each shard's file and length
00000.npy           a shard's tokens, memory-mapped
00000.starts.npy    the offsets at which its documents start
"""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lehr.console import Progress
from lehr.data.pieces import Piece, Pieces, granted_cores, in_parallel, one_ahead
from lehr.data.tokenizer.bulk_encode import BulkEncoder
from lehr.data.tokenizer.tokenizer import Tokenizer
from lehr.disk import file_digest, link, read_json, write_json

if TYPE_CHECKING:
    from lehr.data.corpus.parts import Part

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


def tokenise(parts: Sequence["Part"], tokenizer: Tokenizer, pieces: Pieces, label: str) -> list[Piece]:
    """Return a cached piece for each part, with its tokens and the offsets at which its documents start."""
    encoder = BulkEncoder(tokenizer)
    tokenizer_identity = [file_digest(tokenizer.folder / "tokenizer.json"), tokenizer.boundary]
    progress = Progress(label, sum(part.bytes for part in parts))

    def piece_for(part: "Part") -> Piece:
        key = ["shard", tokenizer_identity, part.digest]
        return pieces.get(key, lambda folder: _tokenise_part(part, encoder, encoding_pool, folder))

    tokenised = []
    bytes_done = 0
    # The parts' own threads only read and write. They share this pool, so encoding keeps to the granted cores.
    with ThreadPoolExecutor(granted_cores()) as encoding_pool:
        for part, piece in zip(parts, in_parallel(piece_for, parts), strict=True):
            tokenised.append(piece)
            bytes_done += part.bytes
            progress.update(bytes_done)
    return tokenised


def _tokenise_part(part: "Part", encoder: BulkEncoder, pool: Executor, folder: Path) -> dict[str, Any]:
    """Write a part's tokens.npy and starts.npy, and return its count of tokens."""
    dtype = dtype_for(encoder.tokenizer.size)
    document_lengths = [np.zeros(1, np.int64)]  # After a 0, their running sum gives the documents' starts.

    def chunks() -> Iterator[NDArray[np.integer]]:
        for documents in one_ahead(pool, encoder.encode, part.batches()):
            lengths = np.array([len(ids) + 1 for ids in documents], np.int64)
            document_lengths.append(lengths)
            tokens = np.full(lengths.sum(), encoder.tokenizer.boundary, dtype)
            for ids, end in zip(documents, np.cumsum(lengths).tolist(), strict=True):
                tokens[end - len(ids) : end] = ids  # One boundary token stays before each document.
            yield tokens

    count = write_tokens(chunks(), dtype, folder / "tokens.npy")
    starts = np.cumsum(np.concatenate(document_lengths))[:-1]
    np.save(folder / "starts.npy", starts.astype("<u4"))
    return {"tokens": count}


def write_shards(
    parts: Sequence["Part"], tokenizer: Tokenizer, pieces: Pieces, folder: Path, label: str
) -> dict[str, Any]:
    """Write a shard for each part, and return their counts."""
    shards = []
    for number, piece in enumerate(tokenise(parts, tokenizer, pieces, label)):
        link(piece.folder / "tokens.npy", folder / f"{number:05d}.npy")
        link(piece.folder / "starts.npy", folder / f"{number:05d}.starts.npy")
        shards.append({"file": f"{number:05d}.npy", "tokens": piece.facts["tokens"]})
    facts = write_listing(shards, dtype_for(tokenizer.size).name, tokenizer.size, folder)
    return facts | {"bytes": sum(part.bytes for part in parts)}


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
    return np.load(path, mmap_mode="r")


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
