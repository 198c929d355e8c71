"""How captioned media lie in files: the Hugging Face folder, WebDataset, Parquet, and LibriSpeech."""

import json
import posixpath
import re
import tarfile
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from lehr.data.io.files import File
from lehr.data.io.formats import data_files, format_of
from lehr.data.io.text_stream import BadRow
from lehr.data.records import Reader, Record, read_lines
from lehr.errors import LehrError

MAX_FILE_BYTES = 1 << 30
_EXTENSIONS = {
    "image": "jpg jpeg png webp gif bmp tif tiff avif ppm pgm",
    "audio": "wav flac mp3 ogg opus m4a aac aif aiff wma au sph",
    "video": "mp4 mkv webm mov avi mpg mpeg m4v flv ts gif npy",
}
_CAPTION_FIELDS = ("text", "caption", "transcript", "transcription", "sentence")
_METADATA = re.compile(r"(^|/)metadata\.(jsonl|json|csv|tsv|parquet)$", re.IGNORECASE)
_ARCHIVE = re.compile(r"\.(tar|tgz|tar\.(gz|xz|bz2))$", re.IGNORECASE)


@dataclass(frozen=True)
class Item:
    """A piece of media and its caption, not yet decoded."""

    where: str
    """Its file or row, for messages."""
    caption: str
    content: bytes | File | None
    """None for a file that the metadata names and the folder lacks."""
    record: Record
    """Its other fields, such as `split` or the one that `group_by` names."""
    size: int


class _Member(NamedTuple):
    """A file in a tar archive. One past MAX_FILE_BYTES is not read, so its content is empty."""

    content: bytes
    size: int


class Layouts:
    """Finds the items in a source's files, for `Preparation` to decode. A source may mix layouts."""

    def __init__(self, modality: str, field: str | None, reader: Reader, drop: Callable[[str, str], None]) -> None:
        """`field` is the caption's, or None to try the usual names. `drop` takes a reason and what is dropped."""
        self.modality = modality
        self.field = field
        self.reader = reader
        self.drop = drop
        self.extensions = _EXTENSIONS[modality].split()

    def items(self, files: Sequence[File]) -> Iterator[Item]:
        """Yield every item, in the order of the files. Media that nothing captions is dropped by name."""
        files = data_files(files, self.reader.dropped)
        files_by_name = {file.name: file for file in files}
        captioned_files = set()
        for file in files:
            for item in self._items_in(file, files_by_name):
                if isinstance(item.content, File):
                    captioned_files.add(item.content)
                yield item

        for file in files:
            if file in captioned_files or not self._is_media(file.name):
                continue
            caption_file = files_by_name.get(_with_extension(file.name, "txt"))  # An unpacked WebDataset.
            if caption_file:
                caption = "\n".join(read_lines([caption_file], self.reader.options))
                yield Item(str(file), caption, file, Record({}, str(file)), file.size)
            else:
                self.drop("no caption", str(file))

    def _items_in(self, file: File, files_by_name: Mapping[str, File]) -> Iterator[Item]:
        """Yield the items that one file holds or lists."""
        if _METADATA.search(file.name):
            for record, caption in self._captioned_records(file):
                yield _listed_item(file, record.text("file_name"), caption, record, files_by_name)
        elif file.name.lower().endswith(".trans.txt"):
            yield from self._librispeech(file, files_by_name)
        elif _ARCHIVE.search(file.name):
            yield from self._web_dataset(file)
        elif format_of(file, self.reader.options) in ("parquet", "arrow"):
            # img2dataset writes 00000.parquet, a list of what it fetched, beside 00000.tar.
            describes_archive = _with_extension(file.name, "tar") in files_by_name
            if not describes_archive:
                for record, caption in self._captioned_records(file):
                    yield self._embedded_item(record, caption)

    def _is_media(self, name: str) -> bool:
        return _extension(name) in self.extensions

    def _caption(self, record: Record) -> str:
        field = self.field or next((name for name in _CAPTION_FIELDS if record.has(name)), "text")
        value = record.get(field)
        if type(value) is int:  # A class label. A bool is not one.
            return str(value)
        return record.text(field)

    def _captioned_records(self, file: File) -> Iterator[tuple[Record, str]]:
        for record in self.reader.records(file):
            try:
                if _METADATA.search(file.name):
                    record.text("file_name")  # A record without it is a bad row.
                caption = self._caption(record)
            except BadRow as error:
                self.reader.reject(error)
            else:
                yield record, caption

    def _librispeech(self, transcripts: File, files_by_name: Mapping[str, File]) -> Iterator[Item]:
        """Each line has SPEAKER-CHAPTER-UTTERANCE, which names an audio file in the same folder, and then its words."""
        folder = posixpath.dirname(transcripts.name)
        for number, line in enumerate(read_lines([transcripts], self.reader.options), 1):
            utterance, _, caption = line.strip().partition(" ")
            if not utterance:
                continue
            candidates = (f"{utterance}.{extension}" for extension in self.extensions)
            present = (name for name in candidates if posixpath.join(folder, name) in files_by_name)
            name = next(present, f"{utterance}.flac")
            record = Record({"speaker": utterance.partition("-")[0]}, f"{transcripts}, line {number}")
            yield _listed_item(transcripts, name, caption, record, files_by_name)

    def _embedded_item(self, record: Record, caption: str) -> Item:
        """Return the item of a Parquet or Arrow row, which holds the media file's bytes."""
        if record.has(self.modality):
            contents = [_cell_content(record.get(self.modality))]
        else:
            cells = [_cell_content(value) for value in record.fields.values()]
            contents = [cell for cell in cells if isinstance(cell, bytes)]
        if len(contents) != 1 or not isinstance(contents[0], bytes | None):
            raise LehrError(
                f"{record.where} needs one column of embedded files, or one named '{self.modality}'. "
                f"Its fields are: {', '.join(record.fields)}."
            )
        content = contents[0]
        return Item(record.where, caption, content, record, len(content or b""))

    def _web_dataset(self, file: File) -> Iterator[Item]:
        """Files whose names agree up to the first dot are one sample, and lie next to each other."""
        try:
            with file.open(seekable=False) as stream, tarfile.open(fileobj=stream, mode="r|*") as archive:
                visible_files = filter(_is_visible_file, archive)
                for name, members in groupby(visible_files, _sample_name):
                    by_extension = {_extension(member.name): _read_member(archive, member) for member in members}
                    item = self._web_dataset_item(f"{file}: {name}", by_extension)
                    if item:
                        yield item
                # tarfile takes a cut for the end. A whole archive ends with at least one block of zeros.
                bytes_after_last_member = archive.fileobj.tell() - archive.offset
                if bytes_after_last_member < tarfile.BLOCKSIZE:
                    raise tarfile.ReadError("it ends early")
        except (tarfile.TarError, EOFError) as error:
            raise LehrError(f"{file} is not a whole tar file: {error}.") from None

    def _web_dataset_item(self, where: str, members: Mapping[str, _Member]) -> Item | None:
        """Return the item in one sample's files, which are given by extension, or None if it is dropped."""
        try:
            fields = dict(json.loads(members["json"].content)) if "json" in members else {}
            record = Record(fields, where)
            if "txt" in members and not self.field:
                caption = members["txt"].content.decode("utf-8-sig")
            else:
                caption = self._caption(record)
        except BadRow:
            self.drop("no caption", where)
            return None
        except (ValueError, TypeError, RecursionError) as error:
            self.drop("corrupt", f"{where}: its caption: {error}")
            return None
        for extension in self.extensions:
            if extension in members:
                return Item(where, caption, members[extension].content, record, members[extension].size)
        return Item(where, caption, None, record, 0)


def _listed_item(listing: File, name: str, caption: str, record: Record, files_by_name: Mapping[str, File]) -> Item:
    """Return the item for a file that `listing` names, relative to its own folder."""
    relative_path = name.strip().replace("\\", "/")
    path = posixpath.normpath(posixpath.join(posixpath.dirname(listing.name), relative_path))
    file = files_by_name.get(unicodedata.normalize("NFC", path))
    if file is None:
        return Item(f"{record.where}: {name}", caption, None, record, 0)
    return Item(str(file), caption, file, record, file.size)


def _cell_content(value: Any) -> Any:
    """Hugging Face's datasets embed a file as a struct of `bytes` and `path`."""
    return value.get("bytes") if isinstance(value, dict) else value


def _extension(name: str) -> str:
    return name.rpartition(".")[2].lower()


def _with_extension(name: str, extension: str) -> str:
    return f"{name.rpartition('.')[0]}.{extension}"


def _is_visible_file(member: tarfile.TarInfo) -> bool:
    return member.isfile() and not posixpath.basename(member.name).startswith(".")


def _sample_name(member: tarfile.TarInfo) -> str:
    folder, name = posixpath.split(member.name)
    return posixpath.join(folder, name.partition(".")[0])


def _read_member(archive: tarfile.TarFile, member: tarfile.TarInfo) -> _Member:
    stream = archive.extractfile(member) if member.size <= MAX_FILE_BYTES else None
    content = stream.read() if stream else b""
    return _Member(content, member.size)
