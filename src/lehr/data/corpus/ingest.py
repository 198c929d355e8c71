"""Reading a source's files into compressed parts, which are cached.

Files are read in bundles. Each bundle gives one piece in the cache, so it is read once, whatever else changes. A piece
holds any number of parts, and a part has these files:

    00000.parquet    its documents
    00000.index.npy  their hashes and sizes
    00000.bands.npy  their MinHash bands, if near duplicates are to be removed
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from lehr.console import Progress
from lehr.data.corpus.documents import MOST_BAD_FILES, Document, Documents
from lehr.data.corpus.minhash import band_hashes
from lehr.data.hashing import content_hash
from lehr.data.io.files import File
from lehr.data.io.formats import document_kind, format_of, is_archive
from lehr.data.pieces import Piece, Pieces, granted_cores, in_parallel
from lehr.errors import LehrError
from lehr.params.data import Source
from lehr.registry.lookup import named_files, naming

BUNDLE_BYTES = 4 << 20
"""The stored size of an average bundle of small files."""
PART_BYTES = 32 << 20
GROUP_BYTES = 1 << 20
"""The text in one row group of a part."""
POOL_BYTES = 16 << 20
"""Below this, starting processes costs more than they save."""
SCHEMA = pa.schema([("text", pa.string())])
INDEX = np.dtype([("hash", "<u8"), ("key", "<u8"), ("bytes", "<u4"), ("at_end", "?")])
_FILE_COST = 1024
"""A smaller file counts as this many bytes, since opening it takes time too."""
_MOST_EXPANSION = 8
"""How many times its stored size a file is assumed to unpack to, at most."""

Bundle = list[tuple[File, str]]
"""Some files, each with what identifies its content."""
OnProgress = Callable[[float, int], None]
"""Takes the share of a bundle that has been read, and the bytes of text that it gave so far."""


class BadFiles(LehrError):
    """Files that cannot be read. Its arguments are the message of each, so that the user can mend them all at once."""

    def __str__(self) -> str:
        messages = [str(LehrError(message)) for message in dict.fromkeys(self.args)]
        if len(messages) == 1:
            return messages[0]
        count = f"at least {len(messages):,}" if len(self.args) >= MOST_BAD_FILES else f"{len(messages):,}"
        return "\n  ".join([f"{count} files cannot be read:", *messages])


def bundles(files: Sequence[File], ids: Mapping[str, str]) -> list[Bundle]:
    """Group files: each large one alone, and small ones in runs.

    A file's own name and size decide whether a run ends with it. So adding a file changes only the bundle that it
    joins, where counting bytes would shift all later bundles.
    """
    found: list[Bundle] = [[]]
    for file in files:
        if file.size >= BUNDLE_BYTES:
            found.append([])
        found[-1].append((file, ids[file.location]))
        chance_of_ending = _cost(file) / BUNDLE_BYTES
        if content_hash(ascii(file.name)) < chance_of_ending * 2**64:
            found.append([])
    return [bundle for bundle in found if bundle]


def _cost(file: File) -> int:
    return max(file.size, _FILE_COST)


def ingest(source: Source, files: Sequence[File], ids: Mapping[str, str], pieces: Pieces, label: str) -> list[Piece]:
    """Return a piece for each bundle of files, up to `max_bytes`. `ids` identifies each file's content, by location."""
    return _Ingestion(source, bundles(files, ids), pieces, label).run()


class _Ingestion:
    """Reads bundles in order, in parallel where that fetches no file beyond `max_bytes`."""

    def __init__(self, source: Source, bundles: Sequence[Bundle], pieces: Pieces, label: str) -> None:
        self.source = source
        self.bundles = bundles
        self.pieces = pieces
        self.stored_bytes = [sum(_cost(file) for file, _ in bundle) for bundle in bundles]
        self.done: list[Piece | BadFiles] = []
        self.problems: list[str] = []
        self.bytes_left = source.max_bytes
        """How much more text may be read, or None if there is no limit."""
        # With a limit, progress counts bytes of text. Without one, their total is unknown, so it counts stored bytes.
        self.progress = Progress(label, source.max_bytes or sum(self.stored_bytes))
        self.progress_made = 0

    def run(self) -> list[Piece]:
        while len(self.done) < len(self.bundles) and self.bytes_left != 0:
            for piece in self._next_pieces():
                self._accept(piece)
                if len(self.problems) >= MOST_BAD_FILES:
                    raise BadFiles(*self.problems)
                if self.bytes_left == 0:
                    break
        if self.problems:
            raise BadFiles(*self.problems)
        return [piece for piece in self.done if isinstance(piece, Piece)]

    def _next_pieces(self) -> Iterator[Piece | BadFiles]:
        """Read the next bundles that should fit whole. If there is none, read one up to the limit."""
        start = len(self.done)
        stop = len(self.bundles)
        if self.bytes_left is not None:
            most_text = _MOST_EXPANSION * np.cumsum(self.stored_bytes[start:])
            stop = start + int(np.searchsorted(most_text, self.bytes_left))
        fitting = self.bundles[start:stop]

        workers = min(len(fitting), granted_cores())
        if not fitting:
            yield self._next_piece_within_limit()
        elif workers > 1 and sum(self.stored_bytes[start:stop]) > POOL_BYTES:
            read = partial(_piece_in_worker, named_files(), self.source, self.pieces)
            yield from in_parallel(read, fitting, processes=True)
        else:
            for bundle in fitting:
                yield _piece(self.source, self.pieces, bundle, None, self._show_progress)

    def _next_piece_within_limit(self) -> Piece | BadFiles:
        return _piece(self.source, self.pieces, self.bundles[len(self.done)], self.bytes_left, self._show_progress)

    def _accept(self, piece: Piece | BadFiles) -> None:
        if self.bytes_left is not None and isinstance(piece, Piece) and piece.facts["bytes"] > self.bytes_left:
            piece = self._next_piece_within_limit()  # It unpacked to more than was assumed.
        if isinstance(piece, BadFiles):
            self.problems += piece.args
            if self.bytes_left is not None:  # Its text is not known, and the files beyond the limit are not wanted.
                self.bytes_left = max(0, self.bytes_left - self.stored_bytes[len(self.done)])
        elif self.bytes_left is None:
            self.progress_made += self.stored_bytes[len(self.done)]
        else:
            self.progress_made += piece.facts["bytes"]
            self.bytes_left = 0 if piece.facts["stopped"] else self.bytes_left - piece.facts["bytes"]
        self.progress.update(self.progress_made)
        self.done.append(piece)

    def _show_progress(self, share: float, text_bytes: int) -> None:
        if self.bytes_left is None:
            self.progress.update(self.progress_made + share * self.stored_bytes[len(self.done)])
        else:
            self.progress.update(self.progress_made + text_bytes)


def _piece_in_worker(plugin_files: Sequence[Path], source: Source, pieces: Pieces, bundle: Bundle) -> Piece | BadFiles:
    with naming(plugin_files):  # A new process must be told where the project's filters are.
        return _piece(source, pieces, bundle, None, None)


def _piece(
    source: Source, pieces: Pieces, bundle: Bundle, budget: int | None, on_progress: OnProgress | None
) -> Piece | BadFiles:
    """Return a bundle's piece, with at most `budget` bytes of text. It is built only if the cache lacks it.

    An error is returned and not raised, so that the other bundles are still read, and their errors found.
    """
    # A split by hash is made later, so a new share reuses the piece. `split: end` cuts documents as they are read.
    end_share = source.validation if source.split == "end" else None
    settings = [source.reading().chosen(), source.field, source.group_by, source.near_duplicates, end_share, budget]
    settings += source.chosen().get("filters", [])
    contents = [(_way_of_reading(file, source), content_id) for file, content_id in bundle]
    try:
        return pieces.get(["documents", settings, contents], partial(_write_piece, source, bundle, budget, on_progress))
    except BadFiles as error:
        return error


def _way_of_reading(file: File, source: Source) -> object:
    """Return all that a file's name decides of its documents."""
    if is_archive(file, source):
        return ["archive", file.name, source.exclude]
    try:
        return document_kind(file, source) or format_of(file, source)
    except LehrError:  # Reading it gives the same error, which is then reported with the others.
        return None


def _write_piece(
    source: Source, bundle: Bundle, budget: int | None, on_progress: OnProgress | None, folder: Path
) -> dict[str, Any]:
    problems: list[str] = []
    reading = Documents(source, budget, problems)
    outcomes_by_file = []

    def bundle_documents() -> Iterator[Document]:
        for file, _ in bundle:
            if not reading.finished:
                start = len(reading.outcomes)
                yield from reading.of(file)
                outcomes_by_file.append(reading.outcomes[start:])

    def report_progress() -> None:
        if on_progress is not None:
            share = reading.reader.share() if len(bundle) == 1 else 0.0  # The reader's share is that of one file.
            on_progress(share, reading.bytes)

    documents = bundle_documents()
    part_count = 0
    for first in documents:  # `write_part` takes from the same iterator, so this runs once for each part.
        stem = folder / f"{part_count:05d}"
        write_part(chain([first], documents), stem, source.near_duplicates, report_progress)
        part_count += 1
    if problems:
        raise BadFiles(*problems)
    return {
        "parts": part_count,
        "stopped": reading.stopped,
        "bytes": reading.bytes,
        "long": reading.long,
        "files": outcomes_by_file,
        "dropped": dict(reading.reader.dropped),
    }


def write_part(
    documents: Iterator[Document],
    stem: Path,
    similarity: float | None,
    report_progress: Callable[[], None] = lambda: None,
    most_bytes: int | None = None,
) -> None:
    """Take documents until the part is full, and write its files."""
    most_bytes = most_bytes or PART_BYTES
    indexes = []
    bands = []
    size = 0
    with parquet_writer(stem.with_suffix(".parquet")) as writer:
        while size < most_bytes:
            group = _take(documents, min(GROUP_BYTES, most_bytes - size))
            if not group:
                break
            size += sum(len(document.data) for document in group)
            writer.write_table(text_table([document.data for document in group]))
            rows = [(document.hash, document.key, len(document.data), document.at_end) for document in group]
            indexes.append(np.array(rows, INDEX))
            if similarity:
                bands.append(band_hashes(group, similarity))
            report_progress()
    np.save(stem.with_suffix(".index.npy"), np.concatenate(indexes))
    if similarity:
        # Deduplication reads one band of all documents at a time.
        np.save(stem.with_suffix(".bands.npy"), np.ascontiguousarray(np.concatenate(bands).T))


def _take(documents: Iterator[Document], size: int) -> list[Document]:
    """Take documents until they hold `size` bytes, or there are no more."""
    taken = []
    for document in documents:
        taken.append(document)
        size -= len(document.data)
        if size <= 0:
            break
    return taken


def parquet_writer(path: Path) -> pq.ParquetWriter:
    """Open a Parquet file of documents for writing."""
    return pq.ParquetWriter(
        path, SCHEMA, compression="zstd", compression_level=3, use_dictionary=False, write_statistics=False
    )


def text_table(texts: Sequence[bytes]) -> pa.Table:
    """Return a table of UTF-8 documents. It is built from buffers, as `pa.array` would import pandas into workers."""
    offsets = pa.py_buffer(np.cumsum([0, *map(len, texts)], dtype=np.int32))
    column = pa.StringArray.from_buffers(len(texts), offsets, pa.py_buffer(b"".join(texts)))
    return pa.Table.from_arrays([column], schema=SCHEMA)


def row_groups(path: Path, rows: NDArray[np.integer] | None = None) -> Iterator[pa.Table]:
    """Yield a Parquet file's row groups: whole, or only the given rows, which must be sorted."""
    with pq.ParquetFile(path) as parquet:
        start = 0
        for group in range(parquet.num_row_groups):
            stop = start + parquet.metadata.row_group(group).num_rows
            if rows is None:
                yield parquet.read_row_group(group, use_threads=False)
            else:
                first, last = np.searchsorted(rows, [start, stop])
                if last > first:
                    table = parquet.read_row_group(group, use_threads=False)
                    yield _rows_of(table, rows[first:last] - start)
            start = stop


def _rows_of(table: pa.Table, rows: NDArray[np.integer]) -> pa.Table:
    if len(rows) == len(table):
        return table
    # `take` would import pyarrow.compute and pandas into every stage that reads text, so runs of rows are sliced.
    run_starts = np.flatnonzero(np.diff(rows) != 1) + 1
    slices = [table.slice(int(run[0]), len(run)) for run in np.split(rows, run_starts)]
    return pa.concat_tables(slices).combine_chunks()
