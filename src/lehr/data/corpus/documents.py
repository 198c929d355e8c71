"""From a source's files to its documents, each with the hashes that deduplication and the split go by."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import chain
from typing import NamedTuple

from lehr.data.hashing import content_hash
from lehr.data.io.archives import members
from lehr.data.io.files import File, without
from lehr.data.io.formats import CODE, data_files, format_of, is_archive, require_plain_text, without_page_assets
from lehr.data.io.text_stream import COMPRESSED, BadRow, NotText
from lehr.data.records import HOW_TO_SKIP, Reader, Record, as_text
from lehr.errors import LehrError
from lehr.params.data import Source
from lehr.registry.lookup import blaming, find

LONG = 1 << 20
"""A document of more characters is cut into passages, which bounds memory and lets a few huge files be split."""
PASSAGE = 1 << 16
"""The most characters in one passage."""
MOST_BAD_FILES = 100
"""After so many files that cannot be read, the rest are not tried."""
_TOLERANCE = 4 / 3
_LEAST_BYTES = 1000
"""Less held-out text gives too few passages for an interval. It takes at most a twentieth of a source to reach this."""
_OF_WHOLE_FILES = ("undecodable file", "unreadable file", "too large")  # Reasons for which a file can be skipped.
_PROGRAM_EXTENSIONS = "c cc cpp cs css go h hpp hs java jl js jsx kt lua m php pl py r rb rs scala sh sql swift ts tsx"
# Where a passage may end, from best to worst: the mark, and how much of it stays in that passage.
_BREAKS = (("\n\n", 2), ("\n", 1), (" ", 0))


class Document(NamedTuple):
    """A document, or a passage of a long one."""

    data: bytes
    hash: int
    """Tells copies apart. A passage's hash covers its document from the start, so one that recurs is not a copy."""
    key: int
    """The hash that decides its side of the split."""
    at_end: bool
    """Whether `split: end` holds it out."""


class FileOutcome(NamedTuple):
    """What one file gave."""

    member: str
    """Its name inside an archive, or "" for a file of the source itself."""
    format: str
    documents: int
    dropped: dict[str, int]
    """Its rows that were left out, by reason. A file that is left out whole counts as one."""
    pages: int = 0

    def joined(self, other: "FileOutcome") -> "FileOutcome":
        """Return the outcome of two slices of one file."""
        dropped = Counter(self.dropped) + Counter(other.dropped)
        return FileOutcome("", self.format or other.format, self.documents + other.documents, dict(dropped))


class _Text(NamedTuple):
    """A document or a passage, before it is hashed and filtered."""

    text: str
    starts_document: bool
    group: str | None
    """Its value of the `group_by` field."""
    at_end: bool = False


def text_files(source: Source, files: Sequence[File], dropped: Counter[str]) -> list[File]:
    """Return the files without those that only accompany a saved data set or a saved web page."""
    files = data_files(files, dropped)
    return without_page_assets(files, dropped) if source.format == "auto" else files


def resolved(source: Source, files: Sequence[File]) -> Source:
    """Return a source's settings, with each `auto` that depends on its files decided."""
    changes: dict[str, str] = {}
    if source.format == "auto" and _is_source_code(source, files):
        changes["format"] = CODE
    if source.split == "auto":
        is_one_text = len(files) == 1 and format_of(files[0], source) == "text" and not is_archive(files[0], source)
        has_validation_files = isinstance(source.validation, str)
        changes["split"] = "end" if is_one_text and not has_validation_files else "hash"
    return source.model_copy(update=changes)


def _is_source_code(source: Source, files: Sequence[File]) -> bool:
    """Tell whether files are a tree of programs, in which package.json is one more text and not a file of records."""
    chosen = source.chosen()
    if "field" in chosen or "group_by" in chosen:
        return False
    extensions = [COMPRESSED.sub("", file.name).rpartition(".")[2].lower() for file in files]
    program_extensions = set(_PROGRAM_EXTENSIONS.split())
    program_count = sum(extension in program_extensions for extension in extensions)
    if program_count < len(files) / 2:
        return False
    # A data set may come with a few scripts that load it. Then the records are most of the bytes.
    record_bytes = sum(file.size for file in files if format_of(file, source) != "text")
    return record_bytes < sum(file.size for file in files) / 2


class DocumentReader:
    """Reads files into documents, one file after another, up to `max_bytes` of text in all."""

    def __init__(self, source: Source, max_bytes: float = math.inf) -> None:
        self.source = source
        self.max_bytes = max_bytes
        self.reader = Reader(source, wanted=source.fields(), documents=not source.group_by)
        self.dropped = self.reader.dropped
        plugins = [find("text filter", use) for use in source.filters]
        self.filters = [
            (plugin, plugin.with_settings(use)) for plugin, use in zip(plugins, source.filters, strict=True)
        ]
        self.outcomes: list[FileOutcome] = []
        self.problems: list[str] = []
        """The message for each file that could not be read. The reading goes on, so that one error names them all."""
        self.bytes = 0
        """The text read so far, before any filter."""
        self.long = 0
        """How many documents were cut into passages."""
        self.stopped = False
        """Whether `max_bytes` was reached."""

    def of(self, file: File, member: str = "") -> Iterator[Document]:
        """Yield the documents of a file, or of the files in an archive, and note its outcome."""
        if self.stopped or len(self.problems) >= MOST_BAD_FILES:
            return
        dropped_before = self.dropped.copy()
        outcomes_before = len(self.outcomes)
        bytes_before = self.bytes
        count = self.reader.pages = 0
        try:
            for document in self._of_archive(file) if self.reader.opens(file) else self._of_file(file):
                count += 1
                yield document
        except ConnectionError:  # An outage would hit every later file.
            raise
        except LehrError as error:
            self._leave_out(error, is_partly_read=self.bytes > bytes_before or file.slice is not None)
        if len(self.outcomes) == outcomes_before:  # Else it is an archive, whose files have their own.
            kind = (self.reader.document_kind(file) or format_of(file, self.source)) if count else ""
            self.outcomes.append(
                FileOutcome(member, kind, count, dict(self.dropped - dropped_before), self.reader.pages)
            )

    def _leave_out(self, error: LehrError, is_partly_read: bool) -> None:
        """Count a file that holds no text, and treat one that cannot be read as `bad_rows` says."""
        can_skip = isinstance(error, BadRow) and error.reason in _OF_WHOLE_FILES and not is_partly_read
        if isinstance(error, NotText) or (isinstance(error, BadRow) and can_skip and self.source.bad_rows == "skip"):
            self.dropped[error.reason] += 1
        else:
            self.problems.append(f"{error} {HOW_TO_SKIP}" if can_skip else str(error))

    def _of_archive(self, archive: File) -> Iterator[Document]:
        """Read an archive's files as those of a folder."""
        of_source = self.source
        with members(archive, self.dropped) as all_files:
            files = without(all_files, of_source.exclude)
            self.dropped["excluded file"] += len(all_files) - len(files)
            files = text_files(of_source, files, self.dropped)
            self.source = self.reader.options = resolved(of_source, files)
            try:
                for file in files:
                    yield from self.of(file, file.name.removeprefix(f"{archive.name}/"))
            finally:
                self.source = self.reader.options = of_source

    def _of_file(self, file: File) -> Iterator[Document]:
        texts = self._texts_within_limit(file)
        if self.source.split == "end" and self.source.validation and not file.slice:  # See `split.mark_ends`.
            texts = self._with_end_marked(file, texts)
        document_so_far = hashlib.sha256()
        for text, starts_document, group, at_end in texts:
            data = text.encode()
            self.bytes += len(data)
            if starts_document:
                document_so_far = hashlib.sha256()
            document_so_far.update(data)
            text_hash = int.from_bytes(document_so_far.digest()[:8], "big")

            # The key comes from the text as it was read, so no filter moves a document across the split.
            if group is not None:
                key = content_hash(group)
            elif starts_document:
                key = text_hash  # This equals `content_hash(text)`, without hashing the text again.
            else:
                key = content_hash(text)

            filtered = self._filtered(text, file)
            if filtered is None:
                continue
            if filtered != text:
                data = filtered.encode()
                if starts_document:
                    text_hash = content_hash(filtered)
            yield Document(data, text_hash, key, at_end)

    def _filtered(self, text: str, file: File) -> str | None:
        """Pass a document through the plug-in filters in order. Return its text, or None if one of them drops it."""
        for plugin, function in self.filters:
            with blaming(plugin.file, f"{plugin.name} fails on a document of {file} that starts {text[:40]!r}"):
                result = function(text)
            if isinstance(result, str):
                text = result
            elif result not in (True, False, None):
                raise LehrError(f"{plugin} must return text, True, False or None, and returns {result!r:.60}.")
            if not result or (isinstance(result, str) and result.isspace()):
                self.dropped[f"filter {plugin.name}"] += 1
                return None
        return text

    def _texts_within_limit(self, file: File) -> Iterator[_Text]:
        """Yield a file's texts up to `max_bytes`. Plain text is cut there, but a record is never cut."""
        bytes_left = self.max_bytes - self.bytes
        if bytes_left == math.inf:
            yield from self._texts(file)
            return
        for item in self._texts(file):
            data = item.text.encode()
            if len(data) < bytes_left:
                bytes_left -= len(data)
                yield item
                continue
            self.stopped = True
            if len(data) == bytes_left or format_of(file, self.source) == "text":
                head = data[: int(bytes_left)].decode(errors="ignore")  # The cut may fall inside a character.
                if head:
                    yield item._replace(text=head)
            return

    def _with_end_marked(self, file: File, texts: Iterator[_Text]) -> Iterator[_Text]:
        """Mark the texts that `split: end` holds out. The file is read twice, first to count its characters."""
        counting = DocumentReader(self.source, self.max_bytes - self.bytes)
        total = sum(len(item.text) for item in counting._texts_within_limit(file))
        training_share = 1 - Fraction(str(self.source.validation))  # Exact, where a float could be a character off.
        training_left = int(total * training_share)
        is_plain_text = format_of(file, self.source) == "text"
        for index, item in enumerate(texts):
            if is_plain_text and 0 < training_left < len(item.text):
                yield item._replace(text=item.text[:training_left])
                yield _Text(item.text[training_left:], starts_document=False, group=None, at_end=True)
            else:
                # The first text always stays, so that there is something to train on.
                yield item._replace(at_end=index > 0 and training_left < len(item.text))
            training_left -= len(item.text)

    def _texts(self, file: File) -> Iterator[_Text]:
        if format_of(file, self.source) != "text":
            for record in self.reader.records(file):
                yield from self._texts_of_record(record)
            return
        with self.reader.opened(file) as stream:
            if self.source.group_by:
                raise LehrError(f"{file} is plain text, which has no field '{self.source.group_by}' to group by.")
            chunks = iter(lambda: stream.read(PASSAGE), "")
            if file.slice:
                self.long += file.slice.start == 0
                yield from _as_passages(chunks, None)
                return
            head = stream.read(PASSAGE)
            require_plain_text(file, head, self.source)
            yield from self._passages(chain([head], chunks), None)

    def _texts_of_record(self, record: Record) -> Iterable[_Text]:
        group = None
        try:
            text = record.text(self.source.field)
            if self.source.group_by and text:
                group = as_text(record.get(self.source.group_by)).strip() or None
        except BadRow as error:
            message = str(error)
            if error.reason == "missing field":
                message += " Set `field`, or `format: text` to take files whole, or `exclude` this one."
            self.reader.reject(BadRow(message, error.reason))
            return []
        if len(text) > LONG:
            chunks = (text[start : start + PASSAGE] for start in range(0, len(text), PASSAGE))
            return self._passages(chunks, group)
        if not text or text.isspace():
            self.dropped["empty"] += 1
            return []
        return [_Text(text, True, group)]

    def _passages(self, chunks: Iterator[str], group: str | None) -> Iterator[_Text]:
        """Yield the document that arrives in these chunks: whole, or in passages once it proves to be long."""
        head = ""
        for chunk in chunks:
            head += chunk
            if len(head) > LONG:
                self.long += 1
                yield from _as_passages(chain([head], chunks), group)
                return
        if head.strip():
            yield _Text(head, True, group)
        else:
            self.dropped["empty"] += 1


def _as_passages(chunks: Iterable[str], group: str | None) -> Iterator[_Text]:
    return (_Text(passage, index == 0, group) for index, passage in enumerate(cut(chunks, PASSAGE)))


def cut(chunks: Iterable[str], most: int) -> Iterator[str]:
    """Yield a text in passages of at most `most` characters, each ending at a paragraph, line or word if it can."""
    rest = ""
    for chunk in chunks:
        rest += chunk
        start = 0
        while len(rest) - start > most:
            end = _end_of_passage(rest, start, most)
            yield rest[start:end]
            start = end
        rest = rest[start:]
    if rest:
        yield rest


def _end_of_passage(text: str, start: int, most: int) -> int:
    for mark, kept in _BREAKS:
        place = text.rfind(mark, start + most // 2, start + most)  # An earlier break would leave a short passage.
        if place > start:
            return place + kept
    return start + most


def tolerated_bytes(share: float, total: float) -> tuple[float, float]:
    """Return the least and the most held-out text that counts as this share of a source."""
    least = max(share * total / _TOLERANCE, min(_LEAST_BYTES, total / 20))
    return least, max(share * total, least) * _TOLERANCE


def share_for_size(source: Source, files: Sequence[File], size: int, sample_bytes: int = 16 << 20) -> float:
    """Return the `validation` share that holds out about `size` bytes.

    It is exact for a source of up to `sample_bytes` of text. For a larger one, it is estimated from the start.
    """
    files = text_files(source, files, Counter())
    source = resolved(source, files)
    keys_and_sizes, estimated_total = _sample(source, files, sample_bytes)
    if estimated_total:
        total = min(estimated_total, source.max_bytes or estimated_total)
    else:
        total = sum(document_size for _, document_size in keys_and_sizes)
    if size > total / 2:
        raise LehrError(f"{size:,} bytes is more than half of the source's text, which is about {total:,.0f} bytes.")
    if estimated_total or source.split == "end":
        return size / total

    # Documents are held out from the lowest key up. The share ends midway to the first key that is not needed.
    bytes_needed = size
    last_key = 0
    for key, document_size in sorted(keys_and_sizes):
        if bytes_needed <= 0 and key > last_key:
            break
        bytes_needed -= document_size
        last_key = key
    share = (last_key + key) / 2**65
    # Among few documents, that share may be far from the text's. An adjusted split would then not keep to it.
    least, most = tolerated_bytes(share, total)
    is_kept = least <= size - bytes_needed <= most and max(each for _, each in keys_and_sizes) <= size / 8
    return share if is_kept or not source.adjust_split else size / total


def text_size(source: Source, files: Sequence[File], sample_bytes: int = 4 << 20) -> int:
    """Return the bytes of a source's distinct text, before any filter. Above `sample_bytes`, that is an estimate."""
    files = text_files(source, files, Counter())
    source = resolved(source, files).model_copy(update={"filters": [], "max_bytes": None})
    shuffled = sorted(files, key=lambda file: content_hash(ascii(file.name)))
    keys_and_sizes, estimated_total = _sample(source, shuffled, sample_bytes)
    return round(estimated_total or sum(size for _, size in keys_and_sizes))


def _sample(source: Source, files: Sequence[File], sample_bytes: int) -> tuple[list[tuple[int, int]], float | None]:
    """Read the start of a source, and return the key and size of each distinct document.

    If text remains after `sample_bytes`, also return an estimate of the bytes of distinct text in all files.
    """
    reading = DocumentReader(source.model_copy(update={"validation": 0.0}), source.max_bytes or math.inf)
    by_hash: dict[int, tuple[int, int]] = {}
    stored_before = 0
    for file in files:
        for document in reading.of(file):
            by_hash[document.hash] = (document.key, len(document.data))
            if reading.bytes > sample_bytes:
                stored_read = max(1, stored_before + file.size * reading.reader.share())
                stored_total = sum(each.size for each in files)
                distinct_bytes = sum(size for _, size in by_hash.values())
                return list(by_hash.values()), distinct_bytes * stored_total / stored_read
        if reading.problems:
            raise LehrError(reading.problems[0])
        stored_before += file.size
    return list(by_hash.values()), None
