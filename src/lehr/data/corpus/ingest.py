"""Reading a source's files into parts, in parallel.

Files are read in bundles. Each bundle gives one piece in the cache, so it is read once, whatever else changes.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from lehr.console import Progress
from lehr.data.corpus.documents import MOST_BAD_FILES, Document, DocumentReader
from lehr.data.corpus.parts import write_part
from lehr.data.hashing import content_hash
from lehr.data.io.files import File
from lehr.data.io.formats import document_kind, format_of, is_archive
from lehr.data.pieces import Piece, Pieces, granted_cores, in_parallel
from lehr.errors import LehrError
from lehr.params.data import Source
from lehr.registry.lookup import named_files, naming

BUNDLE_BYTES = 4 << 20
"""The stored size of an average bundle of small files."""
POOL_BYTES = 16 << 20
"""Below this, starting processes costs more than they save."""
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
    all_bundles = bundles(files, ids)
    sizes = [sum(_cost(file) for file, _ in bundle) for bundle in all_bundles]
    limit = source.max_bytes or math.inf
    progress = Progress(label, 1)
    stored_total = sum(sizes)
    stored_done = text_done = 0
    done: list[Piece] = []
    problems: list[str] = []

    def show_progress(share: float, text_bytes: int) -> None:
        progress.update(max((stored_done + share * sizes[number]) / stored_total, (text_done + text_bytes) / limit))

    def read_ahead(start: int) -> Iterator[Piece | BadFiles]:
        """Read whole bundles from one on, as far as they should fit, so that no file beyond the limit is fetched."""
        stop = start + int(np.searchsorted(_MOST_EXPANSION * np.cumsum(sizes[start:]), limit - text_done))
        if min(stop - start, granted_cores()) > 1 and sum(sizes[start:stop]) > POOL_BYTES:
            read = partial(_piece_in_worker, named_files(), source, pieces)
            return in_parallel(read, all_bundles[start:stop], processes=True)
        return (_piece(source, pieces, bundle, math.inf, show_progress) for bundle in all_bundles[start:stop])

    ahead: Iterator[Piece | BadFiles] = iter(())
    for number, bundle in enumerate(all_bundles):
        piece = next(ahead, None)
        if piece is None:
            ahead = read_ahead(number)
            piece = next(ahead, None)
        if piece is None or (isinstance(piece, Piece) and piece.facts["bytes"] > limit - text_done):
            piece = _piece(source, pieces, bundle, limit - text_done, show_progress)
        stored_done += sizes[number]
        if isinstance(piece, BadFiles):
            problems += piece.args
            text_done += sizes[number]  # Its text is not known, and the files beyond the limit are not wanted.
        else:
            done.append(piece)
            text_done += piece.facts["bytes"]
        show_progress(0, 0)
        if text_done >= limit or (done and done[-1].facts["stopped"]) or len(problems) >= MOST_BAD_FILES:
            break
    if problems:
        raise BadFiles(*problems)
    return done


def _piece_in_worker(plugin_files: Sequence[Path], source: Source, pieces: Pieces, bundle: Bundle) -> Piece | BadFiles:
    with naming(plugin_files):  # A new process must be told where the project's filters are.
        return _piece(source, pieces, bundle, math.inf, lambda share, text_bytes: None)


def _piece(source: Source, pieces: Pieces, bundle: Bundle, limit: float, on_progress: OnProgress) -> Piece | BadFiles:
    """Return a bundle's piece, with at most `limit` bytes of text. It is built only if the cache lacks it.

    An error is returned and not raised, so that the other bundles are still read, and their errors found.
    """
    # A split by hash is made later, so a new share reuses the piece. `split: end` cuts documents as they are read.
    end_share = source.validation if source.split == "end" else None
    settings = [source.reading().chosen(), source.field, source.group_by, source.near_duplicates, end_share, limit]
    settings += source.chosen().get("filters", [])
    contents = [(_way_of_reading(file, source), content_id) for file, content_id in bundle]
    try:
        return pieces.get(["documents", settings, contents], partial(_write_piece, source, bundle, limit, on_progress))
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


def _write_piece(source: Source, bundle: Bundle, limit: float, on_progress: OnProgress, folder: Path) -> dict[str, Any]:
    reading = DocumentReader(source, limit)
    outcomes_by_file = []

    def bundle_documents() -> Iterator[Document]:
        for file, _ in bundle:
            start = len(reading.outcomes)
            yield from reading.of(file)
            if len(reading.outcomes) > start:  # Else the limit was reached before it.
                outcomes_by_file.append(reading.outcomes[start:])

    def report_progress() -> None:
        share = reading.reader.share() if len(bundle) == 1 else 0.0  # The reader's share is that of one file.
        on_progress(share, reading.bytes)

    documents = bundle_documents()
    part_count = 0
    for first in documents:  # `write_part` takes from the same iterator, so this runs once for each part.
        write_part(chain([first], documents), folder / f"{part_count:05d}", source.near_duplicates, report_progress)
        part_count += 1
    if reading.problems:
        raise BadFiles(*reading.problems)
    return {
        "parts": part_count,
        "stopped": reading.stopped,
        "bytes": reading.bytes,
        "long": reading.long,
        "files": outcomes_by_file,
        "dropped": dict(reading.dropped),
    }
