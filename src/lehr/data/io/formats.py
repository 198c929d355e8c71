"""Which format a file is read in: by the `format` setting, else by its extension, else by how it starts."""

import json
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from lehr.data.io.files import File
from lehr.data.io.text_stream import COMPRESSED, BadRow, NotText, decoded, unpacked
from lehr.errors import LehrError
from lehr.params.data import Reading

_FORMAT_BY_EXTENSION = {
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "jsonlines": "jsonl",
    "json": "json",
    "csv": "csv",
    "tsv": "tsv",
    "tab": "tsv",
    "parquet": "parquet",
    "pq": "parquet",
    "arrow": "arrow",
    "feather": "arrow",
    "ipc": "arrow",
}
DOCUMENT_KINDS = {
    "pdf": "pdf",
    "docx": "docx",
    "docm": "docx",
    "odt": "odt",
    "rtf": "rtf",
    "epub": "epub",
    "html": "html",
    "htm": "html",
    "xhtml": "html",
    "mhtml": "mhtml",
    "mht": "mhtml",
}
"""By extension, the files whose text must be extracted. Their format is `text`: each is one document."""
_ARCHIVE_EXTENSIONS = ("zip", "tar", "tgz", "tbz2", "txz")
# What follows the last dot is not always an extension: train.00, wiki.en_000, part-3.1b2c-77d0.
_EXTENSION = re.compile(r"[a-z][a-z0-9]{0,9}")
_STARTS_AS_RECORD = re.compile(r'\s*\{\s*"')
_STARTS_AS_ARRAY = re.compile(r'\s*\[\s*\{\s*"')
_HEAD_CHARACTERS = 4096
_LONGEST_FIRST_LINE = 1 << 24


def format_of(file: File, options: Reading) -> str:
    """Return the format in which a file is read. One with no extension is opened to find out."""
    if options.format != "auto":
        return options.format
    name = COMPRESSED.sub("", file.base_name.lower())
    name = name.removesuffix(".txt")  # Windows hides extensions, so Notepad saves data.jsonl as data.jsonl.txt.
    extension = name.rpartition(".")[2] if "." in name else ""
    if extension in _FORMAT_BY_EXTENSION:
        return _FORMAT_BY_EXTENSION[extension]
    if options.columns:  # Tables without a header often have names such as iris.data or pairs.txt.
        return "csv"
    if _name_says_nothing(file):
        return _format_by_content(file, options.encoding)
    return "text"


def document_kind(file: File, options: Reading) -> str | None:
    """Return the kind of document that a file is read as, or None. `format: text` takes markup as it is."""
    if options.format != "auto":
        return None
    return DOCUMENT_KINDS.get(_extension(file))


def is_archive(file: File, options: Reading) -> bool:
    """Tell whether a file is read as the files inside it. Under `format: text`, as for source code, none is."""
    return options.format != "text" and _extension(file) in _ARCHIVE_EXTENSIONS


def _extension(file: File) -> str:
    _, dot, extension = COMPRESSED.sub("", file.base_name.lower()).rpartition(".")
    return extension if dot else ""


def _name_says_nothing(file: File) -> bool:
    _, *suffixes = COMPRESSED.sub("", file.base_name.lower()).split(".")
    if not suffixes or not _EXTENSION.fullmatch(suffixes[-1]):
        return True
    return len(suffixes) > 1 and suffixes[-2] in _FORMAT_BY_EXTENSION  # `split` writes train.jsonl.aa.


@lru_cache(maxsize=1 << 14)  # A File holds its version, so a file that changes is opened again.
def _format_by_content(file: File, encoding: str) -> str:
    try:
        return _json_format(file, encoding) or "text"
    except (NotText, BadRow):  # If it is no table either, the reader reports it.
        pass
    if file.base_name.startswith("_"):  # Spark's _metadata starts as Parquet does, and holds no rows.
        return "text"
    with unpacked(file) as (stream, _):
        magic = stream.read(6)
    if magic.startswith(b"PAR1"):
        return "parquet"
    return "arrow" if magic == b"ARROW1" else "text"


def _json_format(file: File, encoding: str) -> str | None:
    """Return `json` for an array of records, `jsonl` if the first line is a whole record, and else None."""
    with decoded(file, encoding) as (text, _):
        head = text.read(_HEAD_CHARACTERS).lstrip()
        if _STARTS_AS_ARRAY.match(head):
            return "json"
        if not _STARTS_AS_RECORD.match(head):
            return None
        if "\n" not in head:
            head += text.readline(_LONGEST_FIRST_LINE)
    first_line = head.partition("\n")[0]
    return "jsonl" if _is_record(first_line) else None


def _is_record(line: str) -> bool:
    if not _STARTS_AS_RECORD.match(line):
        return False
    try:
        json.loads(line, strict=False)
    except (ValueError, RecursionError):
        return False
    return True


def refuse_json_lines(file: File, text: str, options: Reading) -> None:
    """Stop at a file that is plain text by its name, if at least half of its first lines are each a JSON object."""
    lines = [line for line in text[: 1 << 16].split("\n", 10)[:10] if line.strip()]
    record_count = sum(_is_record(line) for line in lines)
    if options.format == "auto" and record_count > 0 and record_count >= len(lines) / 2:
        raise LehrError(
            f"{file} looks like JSON Lines, but its name says plain text. To read its records, name it .jsonl or set "
            "`format: jsonl`. To read it as it is, braces and all, set `format: text`."
        )


# Folders that the `datasets` library wrote, in which only some files hold the rows.
#
# dataset_dict.json                 the names of the splits, if a DatasetDict was saved
# SPLIT/data-00000-of-00001.arrow   the rows
# SPLIT/state.json                  the list of those files
# SPLIT/dataset_info.json           a description
# SPLIT/cache-HASH.arrow            what a later `map` or `shuffle` left behind


_DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")


def data_files(files: Sequence[File], dropped: Counter[str] | None = None) -> list[File]:
    """Return the files without the descriptions and caches of saved data sets, which are counted in `dropped`.

    This is no part of `list_files`, since sources.lock pins all files of a path, and the pins must stay as they are.
    """
    by_name = {file.name: file for file in files}
    tables = [name for name in by_name if name.endswith((".arrow", ".parquet"))]
    if not tables:
        return list(files)
    left_out = {name for name in by_name if posixpath.basename(name) in _DESCRIPTIONS}
    table_folders = sorted({posixpath.dirname(name) for name in tables})
    for folder in table_folders:
        state = posixpath.join(folder, "state.json")
        if state in by_name and posixpath.join(folder, "dataset_info.json") in by_name:
            listed = {posixpath.join(folder, name) for name in _listed_files(by_name[state])}
            left_out.add(state)
            left_out.update(name for name in tables if posixpath.dirname(name) == folder and name not in listed)
    for file in files:
        if posixpath.basename(file.name) == "dataset_dict.json":
            _require_one_split(file, table_folders)
    if dropped is not None and left_out:
        dropped["data set metadata"] += len(left_out)
    return [file for file in files if file.name not in left_out]


def _listed_files(state: File) -> list[str]:
    with state.open(seekable=False) as stream:
        content = stream.read()
    try:
        return [entry["filename"] for entry in json.loads(content)["_data_files"]]
    except (ValueError, LookupError, TypeError):
        raise LehrError(f"{state} does not list the files of a saved data set. Save the data set again.") from None


def _require_one_split(index: File, table_folders: Sequence[str]) -> None:
    """Refuse to read a DatasetDict whole, which would mix its test set into training, or the reverse."""
    root = posixpath.dirname(index.name)
    splits = [posixpath.basename(folder) for folder in table_folders if folder and posixpath.dirname(folder) == root]
    if len(splits) > 1:
        folder = posixpath.dirname(str(index)) or "."
        example = "train" if "train" in splits else splits[0]
        raise LehrError(
            f"{folder} is a saved data set with the splits {', '.join(splits)}. Name one, as in {folder}/{example}."
        )


# Web pages that a browser has saved "complete": NAME.html, beside a folder NAME_files of its scripts and images.


_PAGE = re.compile(r"(.*)\.x?html?", re.IGNORECASE)
# Firefox names the folder in the user's language.
_IN_ASSETS = re.compile(r"(.*?)[_-](?:files|Dateien|fichiers|archivos|arquivos|bestanden|file|pliki|filer)/")


def without_page_assets(files: Sequence[File], dropped: Counter[str]) -> list[File]:
    """Return the files without such folders, whose scripts would make a folder of pages look like source code."""
    pages = {match[1] for match in (_PAGE.fullmatch(file.name) for file in files) if match}
    if not pages:
        return list(files)
    kept = []
    for file in files:
        folder_starts = [file.name[: match.end(1)] for match in _IN_ASSETS.finditer(file.name)]
        if pages.isdisjoint(folder_starts):
            kept.append(file)
        else:
            dropped["file of a saved web page"] += 1
    return kept
