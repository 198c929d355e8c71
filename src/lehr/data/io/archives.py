"""The files inside zip and tar archives, and the messages inside a mailbox."""

import re
import shutil
import stat
import tarfile
import tempfile
import unicodedata
import zipfile
import zlib
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from io import TextIOWrapper
from lzma import LZMAError
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from lehr.data.io.files import File, is_hidden
from lehr.data.io.text_stream import BadRow, unpacked

MAX_BYTES = 4_000_000_000
"""The most that one archive may unpack to."""
MAX_FILES = 200_000
STARTS_MESSAGE = re.compile(rb"From \S+ .*\d:\d\d.*\n")
"""The line before each message of a mailbox, with its sender and its time."""
_MOST_MESSAGE_BYTES = 64 << 20  # What follows is an attachment.
_MALFORMED = (zipfile.BadZipFile, tarfile.TarError, zlib.error, LZMAError, EOFError, NotImplementedError, ValueError)


class _Entry(NamedTuple):
    name: str
    size: int
    open: Callable[[], Any] | None
    """None for a link or a device."""


@contextmanager
def members(archive: File, dropped: Counter[str]) -> Iterator[list[File]]:
    """Unpack an archive into a temporary folder, and give its files in the order of their names, as a folder would.

    The copies are named by number, so a name in the archive never decides where anything is written.
    """
    with tempfile.TemporaryDirectory(prefix="lehr-archive-") as folder:
        try:
            files = list(_unpack(archive, Path(folder), dropped))
        except _MALFORMED as error:
            raise BadRow(f"{archive} cannot be unpacked: {str(error).rstrip('.')}.", "unreadable file") from None
        yield sorted(files)


def _unpack(archive: File, folder: Path, dropped: Counter[str]) -> Iterator[File]:
    entries = _zip_entries if archive.base_name.lower().endswith(".zip") else _tar_entries
    total = 0
    for number, entry in enumerate(entries(archive)):
        total += entry.size
        _require_within_limits(archive, number + 1, total)
        # tarfile gives bytes that are not UTF-8 as lone surrogates.
        name = unicodedata.normalize("NFC", entry.name.encode(errors="replace").decode())
        parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".", "..")]
        if any(map(is_hidden, parts)):
            dropped["hidden file"] += 1
        elif entry.open is None:
            dropped["link in an archive"] += 1
        else:
            copy = folder / str(number)
            with entry.open() as source, copy.open("wb") as target:
                shutil.copyfileobj(source, target)
            inside = "/".join(parts)
            yield File(f"{archive.name}/{inside}", str(copy), entry.size, in_archive=f"{archive}/{inside}")


def _zip_entries(archive: File) -> Iterator[_Entry]:
    with archive.open() as stream, zipfile.ZipFile(stream) as package:
        listed = [info for info in package.infolist() if not info.is_dir()]
        _require_within_limits(archive, len(listed), sum(info.file_size for info in listed))
        for info in listed:
            if info.flag_bits & 1:
                raise ValueError("it has a password")
            is_link = stat.S_ISLNK(info.external_attr >> 16)
            yield _Entry(info.filename, info.file_size, None if is_link else partial(package.open, info))


def _tar_entries(archive: File) -> Iterator[_Entry]:
    with unpacked(archive) as (stream, _), tarfile.open(fileobj=stream, mode="r|") as package:
        for info in package:
            if not info.isdir():
                yield _Entry(info.name, info.size, partial(package.extractfile, info) if info.isfile() else None)
        # tarfile stops in silence where a header should be. A whole archive has zeros there, and perhaps a checksum.
        if package.fileobj.tell() < package.offset + tarfile.BLOCKSIZE:  # type: ignore[union-attr]
            raise EOFError("it is cut short")
        stream.read(1 << 20)


def _require_within_limits(archive: File, files: int, size: int) -> None:
    if files > MAX_FILES or size > MAX_BYTES:
        limit = f"an archive's limit of {MAX_BYTES:,} bytes or {MAX_FILES:,} files"
        raise BadRow(f"{archive} holds more than {limit}. Unpack it yourself, and name the folder.", "too large")


def mail_messages(stream: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Yield each message with the line on which it starts. The mailbox module takes only a local, unpacked file."""
    first_line, message = 1, bytearray()
    is_mailbox = False
    text = TextIOWrapper(stream, "latin-1")  # It knows every kind of line ending, and keeps all other bytes.
    for number, characters in enumerate(iter(partial(text.readline, 1 << 20), ""), 1):
        line = characters.encode("latin-1").removeprefix(BOM_UTF8)
        if (is_mailbox or number == 1) and STARTS_MESSAGE.match(line):
            if message:
                yield first_line, bytes(message)
            first_line, message, is_mailbox = number, bytearray(), True
        elif len(message) < _MOST_MESSAGE_BYTES:
            message += line[1:] if is_mailbox and line.startswith(b">From ") else line
    text.detach()
    yield first_line, bytes(message)
