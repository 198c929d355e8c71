"""From a source's files to its documents, each with the hashes that deduplication and the split go by."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from itertools import chain
from typing import NamedTuple

from lehr.data.hashing import content_hash, tolerated_bytes
from lehr.data.io.archives import members
from lehr.data.io.files import File, without
from lehr.data.io.formats import data_files, format_of, is_archive, refuse_json_lines, without_page_assets
from lehr.data.io.text_stream import COMPRESSED, BadRow, NotText
from lehr.data.records import Reader, Record, as_text
from lehr.errors import LehrError
from lehr.params.data import Source
from lehr.params.plugin_use import PluginUse
from lehr.registry.loading import blaming
from lehr.registry.lookup import find

LONG = 1 << 20
"""A document of more characters is cut into passages, which bounds memory and lets a few huge files be split."""
PASSAGE = 1 << 16
"""The most characters in one passage."""
MOST_BAD_FILES = 100
"""After so many files that cannot be read, the rest are not tried."""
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


def settled(source: Source, files: Sequence[File]) -> Source:
    """Return a source's settings, with each `auto` that depends on its files decided."""
    changes: dict[str, str] = {}
    if source.format == "auto" and _is_source_code(source, files):
        changes["format"] = "text"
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


class Documents:
    """Reads files into documents, one file after another, up to `budget` bytes of text in all."""

    def __init__(self, source: Source, budget: int | None = None, problems: list[str] | None = None) -> None:
        """Given a list of `problems`, a file that cannot be read adds its message there, and the reading goes on."""
        self.problems = problems
        self.outcomes: list[FileOutcome] = []
        self.source = source
        self.budget = budget
        wanted = [source.field, source.group_by] if source.group_by else [source.field]
        self.reader = Reader(source, wanted=wanted, documents=not source.group_by)
        self.filters = TextFilters(source.filters, self.reader.dropped)
        self.bytes = 0
        """The text read so far, before any filter."""
        self.long = 0
        """How many documents were cut into passages."""
        self.stopped = False
        """Whether the budget ran out."""

    def of(self, file: File) -> Iterator[Document]:
        """Yield the documents of a file, or of the files in an archive. A binary file has none."""
        yield from self._recorded(file, member="")

    def _recorded(self, file: File, member: str) -> Iterator[Document]:
        """Yield a file's documents, and note its outcome."""
        is_opened = self.reader.opens(file)
        dropped_before = self.reader.dropped.copy()
        outcomes_before = len(self.outcomes)
        count = 0
        with self._handling_errors():
            for document in self._of_archive(file) if is_opened else self._of_file(file):
                count += 1
                yield document
        if len(self.outcomes) == outcomes_before:  # Else it is an archive, whose files have their own.
            dropped = dict(self.reader.dropped - dropped_before)
            self.outcomes.append(FileOutcome(member, self.reader.kind(file) if count else "", count, dropped))

    @contextmanager
    def _handling_errors(self) -> Iterator[None]:
        """Leave out a file that holds no text, and treat one that cannot be read as the settings say."""
        bytes_before = self.bytes
        try:
            try:
                yield
            except NotText as error:
                self.reader.dropped[error.reason] += 1
            except BadRow as error:
                is_partly_read = self.bytes > bytes_before  # Then it is too late to skip the file as a whole.
                if error.reason not in _OF_WHOLE_FILES or is_partly_read:
                    raise
                self.reader.reject(error)
        except LehrError as error:
            if self.problems is None or isinstance(error, ConnectionError):  # An outage would hit every later file.
                raise
            self.problems.append(str(error))

    @property
    def finished(self) -> bool:
        """Whether no further file should be read."""
        return self.stopped or len(self.problems or ()) >= MOST_BAD_FILES

    def _of_archive(self, archive: File) -> Iterator[Document]:
        """Read an archive's files as those of a folder."""
        dropped, of_source = self.reader.dropped, self.source
        with members(archive, dropped) as all_files:
            # The patterns are for the names below `path`, and a member's name starts with the archive's location.
            prefix = f"{archive}/"
            below_path = {
                file._replace(name=f"{archive.name}/{file.name.removeprefix(prefix)}"): file for file in all_files
            }
            files = [below_path[file] for file in without(list(below_path), of_source.exclude)]
            dropped["excluded file"] += len(all_files) - len(files)
            files = text_files(of_source, files, dropped)
            self.source = self.reader.options = settled(of_source, files) if files else of_source
            try:
                for file in files:
                    if not self.finished:
                        yield from self._recorded(file, file.name.removeprefix(prefix))
            finally:
                self.source = self.reader.options = of_source

    def _of_file(self, file: File) -> Iterator[Document]:
        texts = self._texts_within_budget(file)
        if self.source.split == "end" and self.source.validation:
            texts = self._with_end_marked(file, texts)
        return self._hashed_and_filtered(file, texts)

    def _hashed_and_filtered(self, file: File, texts: Iterator[_Text]) -> Iterator[Document]:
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

            filtered = self.filters.apply(text, file)
            if filtered is None:
                continue
            if filtered != text:
                data = filtered.encode()
                if starts_document:
                    text_hash = content_hash(filtered)
            yield Document(data, text_hash, key, at_end)

    def _bytes_left(self) -> int | None:
        return None if self.budget is None else self.budget - self.bytes

    def _texts_within_budget(self, file: File) -> Iterator[_Text]:
        """Yield a file's texts until the budget runs out. Plain text is cut there, but a record is never cut."""
        bytes_left = self._bytes_left()
        if bytes_left is None:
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
                head = data[:bytes_left].decode(errors="ignore")  # The cut may fall inside a character.
                if head:
                    yield item._replace(text=head)
            return

    def _with_end_marked(self, file: File, texts: Iterator[_Text]) -> Iterator[_Text]:
        """Mark the texts that `split: end` holds out. The file is read twice, first to count its characters."""
        counting = Documents(self.source, self._bytes_left())
        total = sum(len(item.text) for item in counting._texts_within_budget(file))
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
            head = stream.read(PASSAGE)
            refuse_json_lines(file, head, self.source)
            yield from self._passages(chain([head], iter(lambda: stream.read(PASSAGE), "")), None)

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
            self.reader.dropped["empty"] += 1
            return []
        return [_Text(text, True, group)]

    def _passages(self, chunks: Iterator[str], group: str | None) -> Iterator[_Text]:
        """Yield the document that arrives in these chunks: whole, or in passages once it proves to be long."""
        head = ""
        for chunk in chunks:
            head += chunk
            if len(head) > LONG:
                self.long += 1
                for index, passage in enumerate(cut(chain([head], chunks), PASSAGE)):
                    yield _Text(passage, index == 0, group)
                return
        if head.strip():
            yield _Text(head, True, group)
        else:
            self.reader.dropped["empty"] += 1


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


def share_for_size(source: Source, files: Sequence[File], size: int, sample_bytes: int = 16 << 20) -> float:
    """Return the `validation` share that holds out about `size` bytes.

    It is exact for a source of up to `sample_bytes` of text. For a larger one, it is estimated from the start.
    """
    files = text_files(source, files, Counter())
    source = settled(source, files)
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
    source = settled(source, files).model_copy(update={"filters": [], "max_bytes": None})
    shuffled = sorted(files, key=lambda file: content_hash(ascii(file.name)))
    keys_and_sizes, estimated_total = _sample(source, shuffled, sample_bytes)
    return round(estimated_total or sum(size for _, size in keys_and_sizes))


def _sample(source: Source, files: Sequence[File], sample_bytes: int) -> tuple[list[tuple[int, int]], float | None]:
    """Read the start of a source, and return the key and size of each distinct document.

    If text remains after `sample_bytes`, also return an estimate of the bytes of distinct text in all files.
    """
    reading = Documents(source.model_copy(update={"validation": 0.0}), source.max_bytes)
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
        if reading.stopped:
            break
        stored_before += file.size
    return list(by_hash.values()), None


# A source's text filters, which are plug-ins.


class TextFilters:
    """Passes each document through the filters in order, and counts in `dropped` what each of them drops."""

    def __init__(self, uses: Sequence[PluginUse], dropped: Counter[str]) -> None:
        plugins = [find("text filter", use) for use in uses]
        self.filters = [(plugin, plugin.with_settings(use)) for plugin, use in zip(plugins, uses, strict=True)]
        self.dropped = dropped

    def apply(self, text: str, file: File) -> str | None:
        """The text to use, or None for a document that is dropped."""
        for plugin, function in self.filters:
            with blaming(plugin.file, f"{plugin.name} fails on a document of {file} that starts {text[:40]!r}"):
                result = function(text)
            if isinstance(result, str):
                text, keep = result, bool(result.strip())
            elif result in (True, False, None):
                keep = bool(result)
            else:
                raise LehrError(f"{plugin} must return text, True, False or None, and returns {result!r:.60}.")
            if not keep:
                self.dropped[f"filter {plugin.name}"] += 1
                return None
        return text
