"""From a file's bytes to its text. The standard library and Arrow decompress it, and decode it."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, TextIO, TypeVar

from lehr.data.io.files import File
from lehr.errors import LehrError

MAX_RECORD = 256_000_000
"""The most characters that one record may have."""
COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|xz|bz2)$", re.IGNORECASE)
"""The extension of a compressed file."""
LFS_POINTER = b"version https://git-lfs"

_TEXT_EXTENSION = re.compile(r"\.(txt|md|jsonl?|csv|tsv)\b", re.IGNORECASE)
# How these files start: PDF, zip, PNG, JPEG, GIF, old Microsoft Office, pickle and Parquet.
_BINARY_SIGNATURE = re.compile(
    rb"%PDF-\d|PK\x03\x04|\x89PNG|\xff\xd8\xff|GIF8[79]a|\xd0\xcf\x11\xe0|\x80[\x02-\x05]|PAR1\x15"
)
_HEAD_BYTES = 4096
_BUFFER_BYTES = 1 << 16
T = TypeVar("T")

Rows = Iterator[tuple[int, Any]]
"""Each row's line, and its value or the BadRow that says why it has none."""


class BadRow(LehrError):
    """A row that cannot be used. With `bad_rows: skip`, it is counted under its reason."""

    def __init__(self, message: str, reason: str = "bad row") -> None:
        super().__init__(message)
        self.reason = reason


class NotText(LehrError):
    """A file that gives no text, such as a binary one. Among others, it is counted under its reason and left out."""

    def __init__(self, message: str, reason: str = "binary file") -> None:
        super().__init__(message)
        self.reason = reason


def _open_zstd(stream: BinaryIO) -> Any:
    import pyarrow as pa

    return pa.CompressedInputStream(stream, "zstd")  # Unlike the zstandard package, it notices a truncated stream.


# By a file's first bytes. Its name does not tell: a browser may unpack a download, and still call it `.gz`.
_DECOMPRESSORS: dict[bytes, Callable[[BinaryIO], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\xfd7zXZ": lzma.open,
    rb"BZh\d(1AY&SY|\x17rE8P)": bz2.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _open_zstd,  # A frame, or a skippable one as pzstd writes.
}


def is_compressed(file: File) -> bool:
    """Tell whether a file starts as a compressed one does."""
    with file.open(seekable=False) as stream:
        head = stream.read(16)
    return any(re.match(signature, head) for signature in _DECOMPRESSORS)


@contextmanager
def unpacked(file: File) -> Iterator[tuple[Any, BinaryIO]]:
    """Open a file's bytes, decompressed. Also gives the stored bytes under them, whose position shows the progress."""
    if file.slice:
        content = io.BytesIO(file.slice.content or _range_of(file, file.slice.start, file.slice.size))
        yield io.BufferedReader(content), content
        return
    with file.open(seekable=False) as stored:
        try:
            stream: Any = io.BufferedReader(stored, _BUFFER_BYTES)  # type: ignore[type-var]
            head = stream.peek()
            if head.startswith(LFS_POINTER):
                raise LehrError(f"{file} is a Git LFS pointer, not the data. Run `git lfs pull`.")
            if len(head) < 10 and COMPRESSED.search(file.base_name):  # gzip's header alone has 10 bytes.
                raise EOFError("it is too short to be compressed data")
            for signature, decompressor in _DECOMPRESSORS.items():
                if re.match(signature, head):
                    stream = io.BufferedReader(decompressor(stream), _BUFFER_BYTES)
            yield stream, stored
        except LehrError:  # An Outage is an OSError too.
            raise
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise LehrError(f"{file} is cut short or damaged: {error}. Fetch or copy it again.") from None


def _range_of(file: File, start: int, size: int) -> bytes:
    with file.open() as stream:
        stream.seek(start)
        return stream.read(size)


@contextmanager
def decoded(file: File, encoding: str) -> Iterator[tuple[TextIO, BinaryIO]]:
    """Do what `unpacked` does for text, with every kind of line end as \\n. A byte-order mark overrides `encoding`."""
    with unpacked(file) as (stream, stored):
        head = stream.peek()[:_HEAD_BYTES]
        detected = json.detect_encoding(head)
        if detected in ("utf-8-sig", "utf-16", "utf-32"):  # It gives these three only for a byte-order mark.
            encoding = detected
        if not (file.slice or encoding.startswith(("utf-16", "utf-32"))):  # Text in these is full of NUL bytes.
            _refuse_binary(file, head, detected)
        try:
            yield io.TextIOWrapper(stream, encoding, newline=None), stored
        except UnicodeError:
            encoding = encoding.removesuffix("-sig")
            remedy = "Save it as UTF-8, or set `encoding`, as in `encoding: cp1252`."
            message = f"{_first_bad_byte(file._replace(slice=None), encoding)}: this is not {encoding}. {remedy}"
            raise BadRow(message, "undecodable file") from None


def _refuse_binary(file: File, head: bytes, detected: str) -> None:
    """Raise if a file's first bytes are not text. NUL is valid UTF-8, so the decoder would not notice."""
    is_named_as_text = _TEXT_EXTENSION.search(file.base_name)
    too_many_nuls = max(len(head) / 100, 2) if is_named_as_text else 1  # Text may hold a stray one.
    if head.count(0) < too_many_nuls and not _BINARY_SIGNATURE.match(head):
        return
    if is_named_as_text and detected.startswith(("utf-16", "utf-32")):
        raise BadRow(f"{file} has no byte-order mark. If it is text, set `encoding: {detected}`.", "undecodable file")
    raise NotText(f"{file} is a binary file. Save it as UTF-8 text, JSON Lines, CSV or Parquet, or set `encoding`.")


def _first_bad_byte(file: File, encoding: str) -> str:
    """Read a file again to say where it cannot be decoded, which keeps the first reading free of bookkeeping."""
    decoder = codecs.getincrementaldecoder(encoding)()
    bytes_read = 0
    line = 1
    with unpacked(file) as (stream, _):
        try:
            while chunk := stream.read(1 << 20):
                bytes_read += len(chunk)
                line += decoder.decode(chunk).count("\n")
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            # `error.object` is the last chunk, after any half character that the chunk before left over.
            line += error.object[: error.start].decode(encoding, "ignore").count("\n")
            offset = bytes_read - len(error.object) + error.start
            return f"{file}, line {line}, byte offset {offset} (0x{error.object[error.start]:02x})"
        except UnicodeError:
            pass  # An error such as a missing byte-order mark has no place.
    return str(file)


def bounded_lines(text: TextIO, file: File) -> Iterator[str]:
    """Yield a text's lines with their ends, and refuse a line past the limit before it fills the memory."""
    number = 0
    while line := text.readline(MAX_RECORD + 1):
        number += 1
        if len(line) > MAX_RECORD:
            raise too_large(f"{file}, line {number + (file.slice.rows_before if file.slice else 0)}")
        yield line


def too_large(where: str) -> LehrError:
    """Return the error for a record past the limit."""
    return LehrError(f"{where}: this record is larger than the limit of {MAX_RECORD:,} characters.")


def take(items: Iterator[T], size: int, size_of: Callable[[Any], int] = len) -> list[T]:
    """Take items until their sizes add up to `size`, or there are no more."""
    taken = []
    for item in items:
        taken.append(item)
        size -= size_of(item)
        if size <= 0:
            break
    return taken
