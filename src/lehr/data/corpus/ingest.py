"""Reading a source's files into parts, in parallel.

Small files are read in bundles, and large ones in slices. Each gives one piece in the cache, so it is read once,
whatever else changes.
"""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from contextlib import closing, nullcontext
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from lehr.console import Progress
from lehr.data.corpus.documents import MOST_BAD_FILES, Document, DocumentReader
from lehr.data.corpus.parts import write_part
from lehr.data.hashing import content_hash
from lehr.data.io import slices
from lehr.data.io.files import File
from lehr.data.io.formats import document_kind, format_of, is_archive
from lehr.data.pieces import Piece, Pieces, granted_cores, worker_pool
from lehr.errors import LehrError
from lehr.params.data import Reading, Source
from lehr.registry.lookup import named_files, naming

BUNDLE_BYTES = 4 << 20
"""The stored size of an average bundle of small files."""
POOL_BYTES = 16 << 20
"""Below this, starting processes costs more than they save."""
_FILE_COST = 1024
"""A smaller file counts as this many bytes, since opening it takes time too."""
_EXPANSION = 4
"""How many times its stored size a whole file is taken to unpack to, until some have been read."""

Bundle = list[tuple[File, str]]
"""Some files or one slice, each with what identifies its content."""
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
    return max(file.bytes_to_read, _FILE_COST)


def _sliced(source: Source, all_bundles: Sequence[Bundle], stored_bytes: int) -> Generator[Bundle, None, None]:
    """Yield the bundles, with each large file's slices in its place."""
    for bundle in all_bundles:
        file, content_id = bundle[0]
        if len(bundle) > 1 or (source.max_bytes or math.inf) <= slices.LARGE_BYTES:
            yield bundle
            continue
        # One process would unpack for all the others. Among several such files, each process had better take its own.
        may_unpack = file.size > stored_bytes / 2
        yield from ([(each, content_id)] for each in slices.slices(file, source, source.fields(), may_unpack))


def ingest(source: Source, files: Sequence[File], ids: Mapping[str, str], pieces: Pieces, label: str) -> list[Piece]:
    """Return a piece for each bundle or slice, up to `max_bytes`. `ids` identifies each file's content, by location."""
    stored_bytes = sum(map(_cost, files))
    whole = bundles(files, ids)
    has_documents = len(whole) > 1 and any(document_kind(file, source) for file in files)
    is_much = min(stored_bytes, source.max_bytes or math.inf) > POOL_BYTES
    with worker_pool(processes=True) if granted_cores() > 1 and (is_much or has_documents) else nullcontext() as pool:
        reading = _Reading(source, pieces, pool, Progress(label, 1), stored_bytes)
        with closing(_sliced(source, whole, stored_bytes)) as all_bundles:
            for bundle in pieces.mine("read", all_bundles):
                if not reading.add(bundle):
                    break
        return reading.finish()


class _Reading:
    """Takes bundles in order, while a pool reads ahead as far as the text should fit within `max_bytes`."""

    def __init__(self, source: Source, pieces: Pieces, pool: Executor | None, progress: Progress, stored: int) -> None:
        self.source, self.pieces, self.pool, self.progress = source, pieces, pool, progress
        jobs = pieces.share.jobs if pieces.share and pieces.is_sharing("read") else 1
        self.limit = (source.max_bytes or math.inf) / jobs
        self.stored_total = stored / jobs
        self.stored_bytes = self.text_bytes = 0
        self.ahead: deque[tuple[Bundle, Future[Piece | BadFiles]]] = deque()
        self.done: list[Piece] = []
        self.problems: list[str] = []
        self.is_over = False

    def add(self, bundle: Bundle) -> bool:
        """Read a bundle, or start to. Return whether more are wanted."""
        # The content of a slice that was unpacked waits in memory.
        holds_content = any(file.slice and file.slice.content for file, _ in bundle)
        most_ahead = granted_cores() + 1 if holds_content else 16 * granted_cores()
        while self.ahead and not self.is_over and (len(self.ahead) >= most_ahead or not self._should_fit(bundle)):
            self._take_next()
        if self.is_over:
            return False
        if not self._should_fit(bundle):
            self._take(bundle, None)
        elif self.pool is None:
            self._take(bundle, _piece(self.source, self.pieces, bundle, math.inf, partial(self._show_progress, bundle)))
        else:
            future = self.pool.submit(_piece_in_worker, named_files(), self.source, self.pieces, bundle)
            self.ahead.append((bundle, future))
        return not self.is_over

    def finish(self) -> list[Piece]:
        while self.ahead and not self.is_over:
            self._take_next()
        if self.problems:
            raise BadFiles(*self.problems)
        return self.done

    def _should_fit(self, bundle: Bundle) -> bool:
        if self.limit == math.inf:
            return True
        stored = sum(_cost(file) for each in (bundle, *(each for each, _ in self.ahead)) for file, _ in each)
        guess = 1 if bundle[0][0].slice else _EXPANSION
        expansion = self.text_bytes / self.stored_bytes if self.stored_bytes else guess
        return self.text_bytes + expansion * stored <= self.limit

    def _take_next(self) -> None:
        bundle, future = self.ahead.popleft()
        self._take(bundle, future.result())

    def _take(self, bundle: Bundle, piece: Piece | BadFiles | None) -> None:
        """Add the next piece. A bundle that was not read yet, or that proved too long, is read up to the limit."""
        bytes_left = self.limit - self.text_bytes
        on_progress = partial(self._show_progress, bundle)
        if piece is None or (isinstance(piece, Piece) and piece.facts["bytes"] > bytes_left):
            if self.pieces.is_sharing("read"):  # Only the stage itself knows where exactly the limit falls.
                self.is_over = True
                return
            piece = _piece(self.source, self.pieces, bundle, bytes_left, on_progress)
        file, content_id = bundle[0]
        if isinstance(piece, BadFiles) and file.slice:
            piece = _piece(
                self.source, self.pieces, [(slices.with_lines_counted(file), content_id)], bytes_left, on_progress
            )
        stored = sum(_cost(file) for file, _ in bundle)
        self.stored_bytes += stored
        if isinstance(piece, BadFiles):
            self.problems += piece.args
            self.text_bytes += stored  # Its text is not known, and the files beyond the limit are not wanted.
            self.is_over = file.slice is not None or len(self.problems) >= MOST_BAD_FILES
        else:
            self.done.append(piece)
            self.text_bytes += piece.facts["bytes"]
            self.is_over = piece.facts["stopped"]
        self.is_over |= self.text_bytes >= self.limit
        self._show_progress(bundle, 0, 0)

    def _show_progress(self, bundle: Bundle, share: float, text_bytes: int) -> None:
        stored = self.stored_bytes + share * _cost(bundle[0][0])
        # The slices of a compressed file come to more than its size.
        self.progress.update(min(0.99, max(stored / self.stored_total, (self.text_bytes + text_bytes) / self.limit)))


def _piece_in_worker(plugin_files: Sequence[Path], source: Source, pieces: Pieces, bundle: Bundle) -> Piece | BadFiles:
    with naming(plugin_files):  # A new process must be told where the project's filters are.
        return _piece(source, pieces, bundle, math.inf, lambda share, text_bytes: None)


def _piece(source: Source, pieces: Pieces, bundle: Bundle, limit: float, on_progress: OnProgress) -> Piece | BadFiles:
    """Return a bundle's piece, with at most `limit` bytes of text. It is built only if the cache lacks it.

    An error is returned and not raised, so that the other bundles are still read, and their errors found.
    """
    # A split by hash is made later, so a new share reuses the piece. `split: end` cuts documents as they are read.
    end_share = source.validation if source.split == "end" else None
    reading = [getattr(source, name) for name in Reading.model_fields]
    settings = [reading, source.field, source.group_by, source.near_duplicates, end_share, limit]
    settings += source.chosen().get("filters", [])
    contents = [(_way_of_reading(file, source), content_id) for file, content_id in bundle]
    try:
        return pieces.get(["documents", settings, contents], partial(_write_piece, source, bundle, limit, on_progress))
    except BadFiles as error:
        return error


def _way_of_reading(file: File, source: Source) -> object:
    """Return all that a file's name decides of its documents."""
    if file.slice:
        return [file.slice.format, file.slice.start, file.slice.stop]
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
        "slice": bundle[0][0].slice and bundle[0][0].slice.start,
        "stopped": reading.stopped,
        "bytes": reading.bytes,
        "long": reading.long,
        "files": outcomes_by_file,
        "dropped": dict(reading.dropped),
    }
