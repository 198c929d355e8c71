"""The one reader of users' files: sources, pairs and evaluation sets all come through here."""

import io
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any, BinaryIO, TextIO

from lehr.data.extraction.extract import document_text, extract
from lehr.data.io import text_stream
from lehr.data.io.archives import mail_messages, members
from lehr.data.io.files import File
from lehr.data.io.formats import data_files, document_kind, format_of, is_archive, require_plain_text
from lehr.data.io.json_rows import is_misnamed_json, json_lines, json_values
from lehr.data.io.table_rows import arrow_batches, csv_rows, spelling
from lehr.data.io.text_stream import BadRow, NotText, bounded_lines, decoded, too_large, unpacked
from lehr.errors import LehrError
from lehr.params.data import Reading

HOW_TO_SKIP = "To leave out what cannot be read, set `bad_rows: skip`."
UNREAD_PAGE = "page with no text"
_ARROW_FORMATS = ("parquet", "arrow")
_ARROW_ROWS_AT_ONCE = 256
"""How many rows become Python objects together. An Arrow file's batches may have any size."""
_DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;"}
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}\"\n]+)\}")
_spelling = lru_cache(maxsize=4096)(spelling)  # Every row has the same few names.
_ABSENT: Any = object()
"""Stands for a missing field, since None is a value that a field can have."""


@dataclass(frozen=True)
class Record:
    """A row of a file, as `Reader` yields it. A plain text file is one record, whose field is `text`."""

    fields: dict[str, Any]
    where: str
    """The file and line, for messages."""
    from_header: bool = False
    """Whether its fields are named after a table's first row, which may not have been meant as a header."""
    file: str = ""
    """The name of its file, below the path that named it."""

    def get(self, field: str, default: Any = _ABSENT) -> Any:
        """Return a field's value. Without a default, a missing field raises a BadRow that lists the row's fields.

        `Text` serves for `text`, and `First name` for `first_name`. `meta.book` and `choices[0]` reach inside.
        """
        value = self._member(self.fields, field)
        if value is _ABSENT and len(steps := re.findall(r"[^.\[\]]+", field)) > 1:
            value = reduce(self._member, steps, self.fields)
        if value is not _ABSENT:
            return value
        if default is not _ABSENT:
            return default
        names = ", ".join(f"{name!r:.60}" for name in list(self.fields)[:30])
        message = f"{self.where} has no field '{field}'. Its fields are: {names}."
        if self.from_header:
            message += " If the table has no header, name its columns in `columns`."
        raise BadRow(message, "missing field")

    def has(self, field: str) -> bool:
        """Tell whether `get` would find a field."""
        missing = object()
        return self.get(field, missing) is not missing

    def text(self, field: str) -> str:
        """Return a field that must hold text. Null is the empty text."""
        value = self.get(field)
        if isinstance(value, str):
            return value
        if value is None:
            return ""
        if isinstance(value, bytes):
            with suppress(UnicodeDecodeError):
                return value.decode()
        raise BadRow(f"{self.where}: '{field}' should be text, not {value!r:.60}.", "not text")

    def fill(self, template: str) -> str:
        """Return a template with each `{field}` replaced. `{{` and `}}` stand for braces, and nothing is evaluated."""

        def replacement(match: re.Match[str]) -> str:
            field = match[1]
            if field is None:
                doubled_brace = match[0]
                return doubled_brace[0]
            value = self.get(field)
            if isinstance(value, bytes):
                return self.text(field)  # Unlike that of `as_text`, its error names the file and the line.
            return as_text(value)

        return _PLACEHOLDER.sub(replacement, template)

    def _member(self, container: Any, key: str) -> Any:
        """Return a list's item or a dictionary's value, or _ABSENT. An exact key wins over one spelled alike."""
        if isinstance(container, list):
            is_index = key.isdecimal() and int(key) < len(container)
            return container[int(key)] if is_index else _ABSENT
        if not isinstance(container, dict):
            return _ABSENT
        if key in container:
            return container[key]
        alike = [name for name in container if _spelling(name) == _spelling(key)]
        if len(alike) > 1:
            raise BadRow(f"{self.where}: both '{alike[0]}' and '{alike[1]}' could be '{key}'.", "ambiguous field")
        return container[alike[0]] if alike else _ABSENT


def fields_in(template: str) -> list[str]:
    """Return the names between a template's braces."""
    return [name for name in _PLACEHOLDER.findall(template) if name]


def only_names_a_field(template: str) -> bool:
    """Whether a template has no words of its own."""
    names = fields_in(template)
    return len(names) == 1 and template == f"{{{names[0]}}}"


def as_text(value: Any) -> str:
    """Return a value as a template writes it. Null, and the NaN that pandas has in its place, are empty."""
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise BadRow("a field holds bytes that are not UTF-8.", "not text") from None
    is_nan = isinstance(value, float) and math.isnan(value)
    if value is None or is_nan:
        return ""
    return str(value)


class Reader:
    """Turns files into records, and counts in `dropped` whatever it leaves out.

    The module of each format yields numbered rows. This class makes records of them, and applies `bad_rows` to the
    rest. Callers pass the rows that they cannot use to `reject`, so that those are treated alike.

    `wanted` names the fields that will be used, if they are known. It helps to find a table's header, and spares
    the other columns of a Parquet file. With `documents`, it reads documents such as PDF files, and opens archives.
    Without, those are binary files, so that a paper beside a set of examples is not taken for one of them.
    """

    def __init__(
        self,
        options: Reading | None = None,
        dropped: Counter[str] | None = None,
        wanted: Sequence[str] = (),
        documents: bool = False,
    ) -> None:
        self.documents = documents
        self.options = options or Reading()
        self.wanted = wanted
        self.dropped: Counter[str] = Counter() if dropped is None else dropped
        self.share: Callable[[], float] = lambda: 0.0
        """Returns the share of the current file that has been read."""
        self.left_out: list[str] = []
        """What `all` has to say of each file that it left out."""
        self.pages = 0
        """Those of the last document."""

    def reject(self, error: BadRow) -> None:
        """Count a bad row or raise it, as the options say."""
        if self.options.bad_rows == "stop":
            raise BadRow(f"{error} {HOW_TO_SKIP}", error.reason) from None
        self.dropped[error.reason] += 1

    def all(self, files: Sequence[File]) -> Iterator[Record]:
        """Yield the records of several files. Binary files among others are counted and left out."""
        files = data_files(files, self.dropped)
        for file in files:
            try:
                if self.opens(file):
                    with members(file, self.dropped) as inside:
                        yield from self.all(inside)
                else:
                    yield from self.records(file)
            except NotText as error:
                if len(files) == 1:
                    raise
                self.left_out.append(str(error))
                self.dropped[error.reason] += 1

    def opens(self, file: File) -> bool:
        """Tell whether a file is an archive whose files are read. One inside another is not."""
        return self.documents and is_archive(file, self.options) and not file.in_archive

    def document_kind(self, file: File) -> str | None:
        """Return the kind of document whose text is extracted from a file, or None."""
        return document_kind(file, self.options) if self.documents else None

    def records(self, file: File) -> Iterator[Record]:
        """Yield the records of one file. Empty rows are counted and left out."""
        file_format = format_of(file, self.options)
        unit = "row" if file_format in _ARROW_FORMATS else "line"
        prefix, name = f"{file}, {unit} ", file.stored_name
        has_header = file_format in _DELIMITERS and not self.options.columns
        rows_before = file.slice.rows_before if file.slice else 0
        for number, value in self._rows(file, file_format):
            where = str(file) if file_format == "text" else f"{prefix}{rows_before + number}"
            if isinstance(value, list) and self.options.columns:
                value = _named_items(value, self.options.columns)
            if isinstance(value, dict) and value:
                yield Record(value, where, has_header, name)
            elif isinstance(value, str) and value.strip():
                yield Record({"text": value}, where, file=name)
            elif isinstance(value, BadRow):
                self.reject(BadRow(f"{where}: {value}", value.reason))
            elif isinstance(value, str | dict | None):
                self.dropped["empty"] += 1
            else:
                self.reject(BadRow(f"{where}: this should be a record with fields, not {value!r:.60}.", "not a record"))

    @contextmanager
    def opened(self, file: File) -> Iterator[TextIO]:
        """Open a file's text, and let `share` follow it."""
        if file.in_archive and is_archive(file, self.options):
            raise NotText(f"{file} is an archive in an archive. Unpack the outer one.", "archive in an archive")
        kind = self.document_kind(file)
        if kind is not None:
            self.share = lambda: 1.0
            text, self.pages, unread_pages = document_text(file, kind, self.options.encoding)
            self.dropped += Counter({UNREAD_PAGE: unread_pages})
            yield io.StringIO(text)
            return
        with decoded(file, self.options.encoding) as (stream, stored):
            self._follow(file, stored)
            yield stream

    def _follow(self, file: File, stored: BinaryIO) -> None:
        self.share = lambda: 1.0 if stored.closed else min(1.0, stored.tell() / max(file.bytes_to_read, 1))

    def _rows(self, file: File, file_format: str) -> Iterator[tuple[int, Any]]:
        """Yield each row's number, with its value or a BadRow."""
        if file_format in _ARROW_FORMATS:
            yield from enumerate(self._arrow_rows(file), 1)
            return
        if file_format == "mail":
            yield from self._mail_rows(file)
            return
        with self.opened(file) as text:
            if file_format == "text":
                content = text.read(text_stream.MAX_RECORD + 1)
                if len(content) > text_stream.MAX_RECORD:
                    raise too_large(str(file))
                require_plain_text(file, content, self.options)
                yield 1, content
            elif file_format == "lines":
                yield from enumerate((line.removesuffix("\n") for line in bounded_lines(text, file)), 1)
            elif file_format in _DELIMITERS:
                delimiters = self.options.csv_delimiter or _DELIMITERS[file_format]
                yield from csv_rows(text, file, delimiters, self.wanted, self.dropped, self.options.columns)
            elif file_format == "json" or (not file.slice and is_misnamed_json(text)):
                yield from json_values(text, file, self.wanted)
            else:
                yield from json_lines(text, file)

    def _mail_rows(self, file: File) -> Iterator[tuple[int, Any]]:
        """Yield the text of each message of a mailbox, or of the one in a file of its own."""
        if not self.documents:
            raise NotText(f"{file} is mail, which only a source reads.")
        with unpacked(file) as (stream, stored):
            self._follow(file, stored)
            for line, message in mail_messages(stream):
                try:
                    text = extract(message, "mail", "this message", self.options.encoding).text
                    yield line, {(self.wanted or ["text"])[0]: text}
                except NotText as error:
                    self.dropped[error.reason] += 1
                except BadRow as error:
                    yield line, error

    def _arrow_rows(self, file: File) -> Iterator[Any]:
        self.share = lambda: share_read  # This sees each value that the loop gives the variable.
        for batch, share_read in arrow_batches(file, self.wanted):  # noqa: B007
            for start in range(0, len(batch), _ARROW_ROWS_AT_ONCE):
                try:
                    yield from batch.slice(start, _ARROW_ROWS_AT_ONCE).to_pylist()
                except (ValueError, OverflowError) as error:
                    raise LehrError(f"{file} holds a value that cannot be read: {error}") from None


def _named_items(items: list[Any], columns: Sequence[str]) -> dict[str, Any] | BadRow:
    """Return the fields of a JSON row that is a list, such as ["question", "answer"]."""
    if len(items) > len(columns):
        return BadRow(f"this row has {len(items)} items, and `columns` has {len(columns)}.", "too many cells")
    return {name: item for name, item in zip(columns, items, strict=False) if name}


def read_lines(files: Sequence[File], options: Reading | None = None) -> Iterator[str]:
    """Yield the lines of text files, without their ends. Blank ones stay, so that aligned files stay aligned."""
    for file in files:
        with Reader(options).opened(file) as text:
            for line in bounded_lines(text, file):
                yield line.removesuffix("\n")
