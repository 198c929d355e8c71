"""Which format a file is read in, and which files of a folder only accompany its data.

The format comes from the `format` setting, else from the extension, else from how the file starts.
"""

import json
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from lehr.data.io.files import File
from lehr.data.io.text_stream import COMPRESSED, NotText, unpacked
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
    "eml": "mail",
    "mbox": "mail",
}
DOCUMENT_KINDS = {
    "pdf": "pdf",
    "docx": "docx",
    "docm": "docx",
    "pptx": "pptx",
    "odt": "odt",
    "odp": "odp",
    "rtf": "rtf",
    "epub": "epub",
    "html": "html",
    "htm": "html",
    "xhtml": "html",
    "mhtml": "mhtml",
    "mht": "mhtml",
    "ipynb": "notebook",
    "srt": "subtitles",
    "vtt": "subtitles",
}
"""By extension, the files whose text must be extracted. Their format is `text`: each is one document."""
CODE = "code"
"""The `format` that `auto` comes to for a tree of programs. It is `text`, but notebooks are still read as documents."""
_ARCHIVE_EXTENSIONS = ("zip", "tar", "tgz", "tbz2", "txz")
# What follows the last dot is not always an extension: train.00, wiki.en_000, part-3.1b2c-77d0.
_EXTENSION = re.compile(r"[a-z][a-z0-9]{0,9}")
_STARTS_AS_RECORD = re.compile(r'\{\s*"')
_STARTS_AS_ARRAY = re.compile(r'\[\s*\{\s*"')
_MAIL_HEADERS = re.compile(r"(From .*\n)?([\w-]+:.*\n([ \t].*\n)*){3,}")
# Control characters, a font's private ones, and the mark for a byte that could not be decoded.
_ILLEGIBLE = re.compile("[\0-\x08\x0e-\x1a\x1c-\x1f\x80-\x9f\ue000-\uf8ff\ufffd]+")
_LONG_RUN = re.compile(r"(?<![A-Za-z0-9+/])[A-Za-z0-9+/]{60,}")
_HEAD_BYTES = 1 << 16
_DATA_SET_DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")
# What other programs keep beside a file: DVC's pointer, the marks of a download that Windows and Dropbox leave on other
# file systems, checksums, a photo's settings, and a download that is not finished.
_SIDECAR = re.compile(
    r"(\.(dvc|md5|sha1|sha256|sha512|xmp|crdownload)|Zone\.Identifier(:\$DATA)?|com\.dropbox\.attr\w*|\b(MD5|SHA\d+)SUMS)$"
)
_PAGE = re.compile(r"(.*)\.x?html?", re.IGNORECASE)
# Firefox names the folder of a page's scripts and images in the user's language.
_IN_ASSETS = re.compile(r"(.*?)[_-](?:files|Dateien|fichiers|archivos|arquivos|bestanden|file|pliki|filer)/")


def format_of(file: File, options: Reading) -> str:
    """Return the format in which a file is read. One with no extension is opened to find out."""
    if file.slice:
        return file.slice.format
    if options.format != "auto":
        return "text" if options.format == CODE else options.format
    suffixes = _suffixes(file)
    # Windows hides extensions, so Notepad saves data.jsonl as data.jsonl.txt.
    extension = suffixes[-2] if suffixes[-1] == "txt" else suffixes[-1]
    if extension in _FORMAT_BY_EXTENSION:
        return _FORMAT_BY_EXTENSION[extension]
    if options.columns:  # Tables without a header often have names such as iris.data or pairs.txt.
        return "csv"
    is_split = suffixes[-2] in _FORMAT_BY_EXTENSION  # `split` writes train.jsonl.aa.
    return _format_by_content(file) if is_split or not _EXTENSION.fullmatch(suffixes[-1]) else "text"


def document_kind(file: File, options: Reading) -> str | None:
    """Return the kind of document that a file is read as, or None. `format: text` takes markup as it is."""
    kind = DOCUMENT_KINDS.get(_suffixes(file)[-1])
    return kind if options.format == "auto" or (options.format, kind) == (CODE, "notebook") else None


def is_archive(file: File, options: Reading) -> bool:
    """Tell whether a file is read as the files inside it. Under `format: text`, as for source code, none is."""
    return options.format not in ("text", CODE) and _suffixes(file)[-1] in _ARCHIVE_EXTENSIONS


def _suffixes(file: File) -> list[str]:
    """Return the last two extensions of a file's name, before that of its compression. Those that it lacks are ""."""
    _, *suffixes = COMPRESSED.sub("", file.base_name.lower()).split(".")
    return ["", "", *suffixes][-2:]


@lru_cache(maxsize=1 << 14)  # A File holds its version, so a file that changes is opened again.
def _format_by_content(file: File) -> str:
    with unpacked(file) as (stream, _):
        head = stream.read(_HEAD_BYTES)
    holds_no_rows = file.base_name.startswith("_")  # Spark's _metadata starts as Parquet does.
    if head.startswith((b"PAR1\x15", b"ARROW1\0")) and not holds_no_rows:
        return "parquet" if head.startswith(b"PAR1") else "arrow"
    start = head.decode(json.detect_encoding(head), "ignore").lstrip()
    if _STARTS_AS_ARRAY.match(start):
        return "json"
    headers = _MAIL_HEADERS.match(start)  # Thunderbird's mailboxes and Maildir's messages have no extension.
    if headers and re.search(r"^(message-id|mime-version|received):", headers[0], re.IGNORECASE | re.MULTILINE):
        return "mail"
    first_line, line_end, _ = start.partition("\n")
    is_long_record = len(head) == _HEAD_BYTES and not line_end and _STARTS_AS_RECORD.match(start)
    return "jsonl" if is_long_record or _is_record(first_line) else "text"


def _is_record(line: str) -> bool:
    try:
        return bool(_STARTS_AS_RECORD.match(line.lstrip()) and json.loads(line, strict=False))
    except (ValueError, RecursionError):
        return False


def require_plain_text(file: File, text: str, options: Reading) -> None:
    """Refuse a file that is plain text only by its name, if its start is no language or is mostly lines of JSON."""
    if options.format != "text":
        require_language(text[: 1 << 16], str(file))
    lines = [line for line in text[: 1 << 16].split("\n", 10)[:10] if line.strip()]
    record_count = sum(_is_record(line) for line in lines)
    if options.format == "auto" and record_count > 0 and record_count >= len(lines) / 2:
        raise LehrError(
            f"{file} looks like JSON Lines, but its name says plain text. To read its records, name it .jsonl or set "
            "`format: jsonl`. To read it as it is, braces and all, set `format: text`."
        )


def require_language(text: str, name: str) -> None:
    """Refuse a text of which most is base64, or characters that mean nothing without their font."""
    runs = _LONG_RUN.findall(text)
    # Unlike base64, a sequence of genes or a long number is in one case, and a long word has no digit.
    encoded = [run for run in runs if run != run.lower() and run != run.upper() and not run.isalpha()]
    if sum(map(len, [*encoded, *_ILLEGIBLE.findall(text)])) > len(text) / 2:
        raise NotText(f"{name} is mostly base64 or illegible characters.", "not language")


def is_sidecar(file: File) -> bool:
    """Tell whether a file only describes another."""
    return _SIDECAR.search(file.name) is not None


def data_files(files: Sequence[File], dropped: Counter[str] | None = None) -> list[File]:
    """Return the files without sidecars, and without the descriptions and caches that the `datasets` library saves.

    This is no part of `list_files`, since sources.lock pins all files of a path, and the pins must stay as they are.
    """
    if len(files) > 1:
        listed, files = files, [file for file in files if not is_sidecar(file)]
        if dropped is not None:
            dropped += Counter({"hidden file": len(listed) - len(files)})
    by_name = {file.name: file for file in files}
    tables = [name for name in by_name if name.endswith((".arrow", ".parquet"))]
    if not tables:
        return list(files)
    left_out = {name for name in by_name if posixpath.basename(name) in _DATA_SET_DESCRIPTIONS}
    table_folders = sorted({posixpath.dirname(name) for name in tables})
    for folder in table_folders:
        state = posixpath.join(folder, "state.json")
        if state in by_name and posixpath.join(folder, "dataset_info.json") in by_name:
            in_use = {posixpath.join(folder, name) for name in _listed_files(by_name[state])}
            left_out.add(state)
            left_out.update(name for name in tables if posixpath.dirname(name) == folder and name not in in_use)
    for file in files:
        if posixpath.basename(file.name) == "dataset_dict.json":
            _require_one_split(file, table_folders)
    if dropped is not None and left_out:
        dropped["data set metadata"] += len(left_out)
    return [file for file in files if file.name not in left_out]


def _listed_files(state: File) -> list[str]:
    """Return the files that hold a split's rows. Others beside them are what a `map` or a `shuffle` left behind."""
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


def without_page_assets(files: Sequence[File], dropped: Counter[str]) -> list[File]:
    """Return the files without the folder NAME_files beside a saved NAME.html, which would pass for source code."""
    pages = {match[1] for file in files if (match := _PAGE.fullmatch(file.name))}

    def is_asset(file: File) -> bool:
        return any(file.name[: match.end(1)] in pages for match in _IN_ASSETS.finditer(file.name))

    kept = [file for file in files if not (pages and is_asset(file))]
    dropped["file of a saved web page"] += len(files) - len(kept)
    return kept
