"""JSON Lines and JSON arrays, a value at a time.

The json module parses every value. It cannot stream an array, so `_Cursor` steps over the brackets and commas between
the items. ijson streams, but it tells no line, refuses the NaN that Python writes, and turns a lone surrogate into `?`.
"""

import json
import re
from collections.abc import Sequence
from typing import Any, TextIO

from lehr.data.io import text_stream
from lehr.data.io.files import File
from lehr.data.io.text_stream import BadRow, Rows, bounded_lines, too_large
from lehr.errors import LehrError

MAX_DEPTH = 100
_DECODER = json.JSONDecoder(strict=False)  # A raw tab in a string can mean only one thing.
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_NOT_BLANK = re.compile(r"[^\s\ufeff]")
# After an optional byte-order mark: an array of records, or a record that goes on in the next line.
_NOT_JSON_LINES = re.compile(rb"(\xef\xbb\xbf)?\s*(\[\s*\{|\{\s*\n)")
_CHUNK_CHARACTERS = 1 << 16
_MARGIN = 16
"""Within this many characters of the buffer's end, a number or a word such as `-Infinity` may be cut in two."""


def json_lines(text: TextIO, file: File) -> Rows:
    """Yield the value on each line. A blank line gives None."""
    for number, line in enumerate(bounded_lines(text, file), 1):
        line = line.lstrip("\ufeff").strip()  # Files that were joined with `cat` keep their byte-order marks.
        try:
            value = _checked(_DECODER.decode(line), line) if line else None
        except (ValueError, RecursionError) as error:
            value = _bad_row(error)
        yield number, value


def is_misnamed_json(text: TextIO) -> bool:
    """Tell whether a file that is named as JSON Lines holds ordinary JSON. Nothing is consumed."""
    head = text.buffer.peek(64)  # type: ignore[attr-defined]
    return _NOT_JSON_LINES.match(head) is not None


def json_values(text: TextIO, file: File, wanted: Sequence[str]) -> Rows:
    """Yield the items of an array, of the one list in a wrapper such as {"data": [...]}, or values in sequence."""
    cursor = _Cursor(text, file)
    is_first = True
    while cursor.peek():
        if cursor.take("["):
            while not cursor.take("]"):
                yield cursor.next_value()
                if not cursor.take(",") and cursor.peek() != "]":
                    cause = "a comma is missing before this" if cursor.peek() else "the file ends inside an array"
                    raise LehrError(f"{file}, line {cursor.line}: this is not valid JSON: {cause}.")
        else:
            line, value = cursor.next_value()
            is_whole_file = is_first and not cursor.peek()
            for item in _unwrapped(value, wanted) if is_whole_file else [value]:
                yield line, item
        is_first = False


def _unwrapped(value: Any, wanted: Sequence[str]) -> list[Any]:
    """Return the records in a wrapper such as {"data": [...]}, or the value alone if it is itself a record."""
    record_fields = {name.casefold() for name in (*wanted, "text", "messages", "conversations")}
    if not isinstance(value, dict) or any(key.casefold() in record_fields for key in value):
        return [value]
    lists = [member for member in value.values() if member and isinstance(member, list)]
    record_lists = [items for items in lists if isinstance(items[0], dict)]
    return record_lists[0] if len(record_lists) == 1 else [value]


def _checked(value: Any, source: str) -> Any:
    """Return a value, or a BadRow if it is nested too deep or holds a lone surrogate, which UTF-8 cannot encode."""
    # Nearly every row is cleared by a look at its source, which is much faster than a walk through its value.
    has_surrogates = "\\u" in source and _SURROGATE_ESCAPE.search(source)
    if has_surrogates or source.count("[") + source.count("{") > MAX_DEPTH:
        try:
            _walk(value, MAX_DEPTH)
        except (UnicodeEncodeError, RecursionError) as error:
            return _bad_row(error)
    return value


def _walk(value: Any, depth_left: int) -> None:
    if isinstance(value, str):
        value.encode()
    elif isinstance(value, dict | list):
        if depth_left == 0:
            raise RecursionError
        for member in value.values() if isinstance(value, dict) else value:
            _walk(member, depth_left - 1)


def _bad_row(error: Exception) -> BadRow:
    """Word an error of the parser. Quoting what it stopped at shows a comment, or a code fence copied from a chat."""
    if isinstance(error, RecursionError):
        return BadRow(f"this is nested deeper than the limit of {MAX_DEPTH}.", "too deep")
    if isinstance(error, UnicodeEncodeError):
        surrogate = ascii(error.object[error.start])
        return BadRow(f"this holds a lone surrogate, {surrogate}, which is half of a character.", "lone surrogate")
    cause = str(error)
    if isinstance(error, json.JSONDecodeError):
        cause = f"{error.msg}: {error.doc[error.pos : error.pos + 20]!r}"
    return BadRow(f"this is not valid JSON ({cause}).", "invalid JSON")


class _Cursor:
    """A place in a JSON text that is never held whole: at `position` in `buffer`, and on `line` of the file."""

    def __init__(self, text: TextIO, file: File) -> None:
        self.text = text
        self.file = file
        self.buffer = ""
        self.position = 0
        self.line = 1

    def peek(self) -> str:
        """Move to the next character that is not blank, and return it. At the end of the text, return ""."""
        while not (match := _NOT_BLANK.search(self.buffer, self.position)):
            self._move_to(len(self.buffer))
            if not self._read_more():
                return ""
        self._move_to(match.start())
        return match[0]

    def take(self, mark: str) -> bool:
        """Step over a bracket or a comma if it comes next, and tell whether it did."""
        if self.peek() != mark:
            return False
        self.position += 1
        return True

    def next_value(self) -> tuple[int, Any]:
        """Step over the next value. Return the line on which it starts, and the value or a BadRow."""
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self.buffer, self.position)
            except (ValueError, RecursionError) as error:
                place = getattr(error, "pos", self.position)
                may_go_on = str(error).startswith("Unterminated") or place > len(self.buffer) - _MARGIN
                if may_go_on and self._read_more():
                    continue
                self._move_to(place)
                raise LehrError(f"{self.file}, line {self.line}: {_bad_row(error)}") from None
            if end < len(self.buffer) - _MARGIN or not self._read_more():
                row = self.line, _checked(value, self.buffer[self.position : end])
                self._move_to(end)
                return row

    def _move_to(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        """Add a chunk to the buffer, and drop what lies before the cursor. Return False at the end of the text."""
        unparsed = len(self.buffer) - self.position
        room = text_stream.MAX_RECORD + 1 - unparsed
        if room <= 0:
            raise too_large(f"{self.file}, line {self.line}")
        # A long value is parsed anew after each chunk. Chunks that grow with it keep the total time linear.
        chunk = self.text.read(min(max(_CHUNK_CHARACTERS, 3 * unparsed), room))
        if chunk:
            self.buffer = self.buffer[self.position :] + chunk
            self.position = 0
        return bool(chunk)
