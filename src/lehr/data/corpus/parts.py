"""The files of a corpus, which is a source after it was read and split. Its documents are stored in parts.

corpus.json              the list of the parts that have training documents
00000.parquet            a part: every document that was read, so that a new split copies nothing
00000.train.npy          the row and hash of each of that part's training documents
validation/text.parquet  the held-out documents
validation/hashes.npy    their hashes, sorted

In the cache, before the split, a part has these beside its Parquet file:

00000.index.npy          its documents' hashes and sizes
00000.bands.npy          their MinHash bands, if near duplicates are to be removed
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from lehr.data.corpus.documents import Document
from lehr.data.corpus.leaks import Mask, band_hashes
from lehr.data.hashing import content_hash
from lehr.data.io.text_stream import take
from lehr.data.pieces import Piece, in_parallel
from lehr.disk import digest, file_digest, link, read_json, write_json

FORMAT = 1
HELD_OUT = "validation"
PART_BYTES = 32 << 20
GROUP_BYTES = 1 << 20
"""The text in one row group of a part."""
SCHEMA = pa.schema([("text", pa.string())])
INDEX = np.dtype([("hash", "<u8"), ("key", "<u8"), ("bytes", "<u4"), ("at_end", "?")])
_ROWS = np.dtype([("row", "<u4"), ("hash", "<u8")])
# The status of a document. Those up to VALIDATION are kept.
TRAIN, VALIDATION, DUPLICATE, NEAR_DUPLICATE, EMPTIED, COPY_OF_HELD_OUT = range(6)


class Part(NamedTuple):
    """Some of a corpus's training documents. Each part is tokenised into one shard."""

    stem: Path
    """The path of its files, without a suffix."""
    digest: str
    """The hash of its documents, and of which of them are for training."""
    bytes: int

    def rows(self) -> NDArray[np.void]:
        """Return each training document's `row` in the Parquet file, and its `hash`."""
        return np.load(self.stem.with_suffix(".train.npy"))

    def batches(self, skipped: Sequence[int] = ()) -> Iterator[list[str]]:
        """Yield the training documents, about a megabyte at a time, without those whose numbers are in `skipped`."""
        for table in _row_groups(self.stem.with_suffix(".parquet"), np.delete(self.rows()["row"], list(skipped))):
            yield table["text"].to_pylist()


def parts(folder: Path) -> list[Part]:
    """Return a corpus's training parts, in order."""
    entries = read_json(folder / "corpus.json", FORMAT)["parts"]
    return [Part(folder / entry["name"], entry["digest"], entry["bytes"]) for entry in entries]


def held_out_hashes(folder: Path) -> NDArray[np.uint64]:
    """Return the sorted hashes of a corpus's held-out documents."""
    return np.load(folder / HELD_OUT / "hashes.npy")


def documents(folder: Path, split: str) -> Iterator[str]:
    """Yield a corpus's documents. `split` is `train` or `validation`."""
    if split == HELD_OUT:
        yield from _texts(folder / HELD_OUT / "text.parquet")
        return
    for part in parts(folder):
        for texts in part.batches():
            yield from texts


class CachedPart:
    """A part as it was read, with what the split makes of it. Only a byte for each document stays in memory."""

    def __init__(self, piece: Piece, number: int) -> None:
        self.stem = piece.folder / f"{number:05d}"
        self.digest = piece.files[f"{number:05d}.parquet"]
        self.end: int | None = None
        """In a slice of a file, the row from which `split: end` holds documents out."""
        self.status: NDArray[np.uint8] = np.where(self.index()["bytes"] == 0, EMPTIED, TRAIN).astype(np.uint8)

    def index(self) -> NDArray[np.void]:
        """Return the hashes and sizes of its documents."""
        index = np.load(self.stem.with_suffix(".index.npy"))
        if self.end is not None:
            index["at_end"][self.end :] = True
        return index

    def identity(self) -> object:
        """Return what tells it from other parts. Its folder is named by the hash of all that went into it."""
        return [*self.stem.parts[-2:], self.end]

    def bands(self) -> NDArray[np.uint64]:
        """Return the MinHash bands of its documents, as [bands, documents]."""
        return np.load(self.stem.with_suffix(".bands.npy"), mmap_mode="r")

    def tables(self, chosen: Mask) -> Iterator[pa.Table]:
        """Yield some of its documents, a row group at a time."""
        return _row_groups(self.stem.with_suffix(".parquet"), np.flatnonzero(chosen))

    def documents(self) -> Iterator[Document]:
        """Yield all of its documents."""
        texts = _texts(self.stem.with_suffix(".parquet"))
        for text, (text_hash, key, _, at_end) in zip(texts, self.index().tolist(), strict=True):
            yield Document(text.encode(), text_hash, key, at_end)


def cached_parts(pieces: Sequence[Piece]) -> list[CachedPart]:
    """Return the parts of some pieces. Two copies of a file give the same part twice."""
    return [CachedPart(piece, number) for piece in pieces for number in range(piece.facts["parts"])]


def write_part(
    documents: Iterator[Document],
    stem: Path,
    similarity: float | None,
    after_group: Callable[[], None] = lambda: None,
    most_bytes: int | None = None,
) -> None:
    """Take documents until the part is full, and write its files."""
    room = most_bytes or PART_BYTES
    indexes = []
    bands = []
    with _parquet_writer(stem.with_suffix(".parquet")) as writer:
        while room > 0 and (group := take(documents, min(GROUP_BYTES, room), lambda document: len(document.data))):
            texts = [document.data for document in group]
            room -= sum(map(len, texts))
            writer.write_table(_text_table(texts))
            rows = [(document.hash, document.key, len(document.data), document.at_end) for document in group]
            indexes.append(np.array(rows, INDEX))
            if similarity:
                bands.append(band_hashes([text.decode() for text in texts], indexes[-1]["hash"], similarity))
            after_group()
    np.save(stem.with_suffix(".index.npy"), np.concatenate(indexes))
    if similarity:
        # Deduplication reads one band of all documents at a time.
        np.save(stem.with_suffix(".bands.npy"), np.ascontiguousarray(np.concatenate(bands).T))


def write_training(all_parts: Sequence[CachedPart], folder: Path) -> dict[str, int]:
    """Link the parts that have training documents into the corpus, and return the counts of those documents."""
    entries: list[dict[str, Any]] = []
    document_count = 0
    for part in all_parts:
        rows = np.flatnonzero(part.status == TRAIN)
        if len(rows) == 0:
            continue
        name = f"{len(entries):05d}"
        link(part.stem.with_suffix(".parquet"), folder / f"{name}.parquet")

        index = part.index()[rows]
        training_rows = np.empty(len(rows), _ROWS)
        training_rows["row"] = rows
        training_rows["hash"] = index["hash"]
        rows_file = folder / f"{name}.train.npy"
        np.save(rows_file, training_rows)

        content = digest([part.digest, file_digest(rows_file)])
        entries.append({"name": name, "digest": content, "bytes": int(index["bytes"].sum())})
        document_count += len(rows)
    write_json(folder / "corpus.json", {"format": FORMAT, "parts": entries})
    return {"documents": document_count, "bytes": sum(entry["bytes"] for entry in entries)}


def held_out_tables(all_parts: Sequence[CachedPart]) -> Iterator[pa.Table]:
    """Yield the held-out documents, in order. They are few, but nearly every row group must be unpacked for them."""
    return chain.from_iterable(in_parallel(lambda part: list(part.tables(part.status == VALIDATION)), all_parts))


def write_validation(all_parts: Sequence[CachedPart], folder: Path) -> dict[str, int]:
    """Copy the held-out documents of all parts into one file, and return their counts."""
    (folder / HELD_OUT).mkdir()
    with _parquet_writer(folder / HELD_OUT / "text.parquet") as writer:
        for table in held_out_tables(all_parts):
            writer.write_table(table)
    index = np.concatenate([part.index()[part.status == VALIDATION] for part in all_parts])
    np.save(folder / HELD_OUT / "hashes.npy", np.sort(index["hash"]))
    return {"documents": len(index), "bytes": int(index["bytes"].sum())}


def write_held_out(texts: Sequence[str], folder: Path) -> None:
    """Write only a corpus's validation set, for a source of ready-made tokens."""
    (folder / HELD_OUT).mkdir()
    with _parquet_writer(folder / HELD_OUT / "text.parquet") as writer:
        writer.write_table(_text_table([text.encode() for text in texts]), row_group_size=256)
    hashes = np.array([content_hash(text) for text in texts], np.uint64)
    np.save(folder / HELD_OUT / "hashes.npy", np.sort(hashes))


def _parquet_writer(path: Path) -> pq.ParquetWriter:
    """Open a Parquet file of documents for writing."""
    return pq.ParquetWriter(
        path, SCHEMA, compression="zstd", compression_level=3, use_dictionary=False, write_statistics=False
    )


def _text_table(texts: Sequence[bytes]) -> pa.Table:
    """Return a table of UTF-8 documents. It is built from buffers, as `pa.array` would import pandas into workers."""
    offsets = pa.py_buffer(np.cumsum([0, *map(len, texts)], dtype=np.int32))
    column = pa.StringArray.from_buffers(len(texts), offsets, pa.py_buffer(b"".join(texts)))
    return pa.Table.from_arrays([column], schema=SCHEMA)


def _texts(path: Path) -> Iterator[str]:
    with pq.ParquetFile(path) as parquet:
        for group in range(parquet.num_row_groups):
            yield from parquet.read_row_group(group, use_threads=False)["text"].to_pylist()


def _row_groups(path: Path, rows: NDArray[np.integer]) -> Iterator[pa.Table]:
    """Yield some rows of a Parquet file, which must be sorted, a row group at a time."""
    with pq.ParquetFile(path) as parquet:
        start = 0
        for group in range(parquet.num_row_groups):
            stop = start + parquet.metadata.row_group(group).num_rows
            first, last = np.searchsorted(rows, [start, stop])
            if last > first:
                yield _rows_of(parquet.read_row_group(group, use_threads=False), rows[first:last] - start)
            start = stop


def _rows_of(table: pa.Table, rows: NDArray[np.integer]) -> pa.Table:
    if len(rows) == len(table):
        return table
    # `take` would import pyarrow.compute and pandas into every stage that reads text, so runs of rows are sliced.
    run_starts = np.flatnonzero(np.diff(rows) != 1) + 1
    slices = [table.slice(int(run[0]), len(run)) for run in np.split(rows, run_starts)]
    # One slice alone would not be copied, and so would keep its whole row group in memory.
    return pa.Table.from_arrays([pa.concat_arrays([each["text"].chunk(0) for each in slices])], schema=SCHEMA)
