"""From a `path` setting to the files that it names, on this machine or behind a URL.

The names and their order are in fingerprints. fnmatch matches them, but the walk through local folders is lehr's own.
glob and fsspec heed case. glob and wcmatch list a file dozens of times if they follow a link that leads in a circle,
pass over an unreadable folder in silence, and miss an accented name in the decomposed form that macOS writes.
"""

import glob
import importlib.util
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import BinaryIO, NamedTuple

from lehr.data.io import remote
from lehr.errors import LehrError, MissingFiles
from lehr.url_secrets import masked_url

# Names that start with a dot, Microsoft Office's lock files, and what operating systems and Python leave in folders.
_HIDDEN = re.compile(r"\.|~\$|(__MACOSX|__pycache__|Thumbs\.db|desktop\.ini)$")


class Slice(NamedTuple):
    """Some rows of a large file, which can be read without the others. `slices` cuts them."""

    format: str
    start: int
    stop: int
    """With `start`, the range of unpacked bytes, or of a Parquet file's row groups."""
    size: int
    rows_before: int = 0
    """For messages. It is 0 in a range of lines, where counting them would take a pass through the file."""
    content: bytes | None = None
    """Its bytes, where the file cannot be entered in the middle."""


class File(NamedTuple):
    """One of the files that a path names. Readers open it in the same way whether it is local or remote."""

    name: str
    """Its name below that path."""
    location: str
    """A local path, or a URL."""
    size: int
    version: str = ""
    """Something that changes whenever its content does, and is known without reading it."""
    in_archive: str = ""
    """For a file that was unpacked: the archive's location, followed by the file's name there."""
    slice: Slice | None = None
    """With this, only so much of the file is read."""

    def __str__(self) -> str:
        if self.in_archive:
            return self.in_archive
        if self.remote:
            return masked_url(self.location)
        return self.location.removeprefix(f"{os.getcwd()}{os.sep}")

    @property
    def remote(self) -> bool:
        """Whether it lies behind a URL."""
        return is_remote(self.location)

    @property
    def bytes_to_read(self) -> int:
        """Its size, or that of its slice."""
        return self.slice.size if self.slice else self.size

    @property
    def base_name(self) -> str:
        """Its name without folders, and without the query of a web address. The extension is at its end."""
        on_web = self.location.startswith(remote.WEB)
        path = self.location.partition("?")[0] if on_web else self.name
        return path.rpartition("/")[2]

    @property
    def stored_name(self) -> str:
        """Its name as results may hold it: without a URL's query, which may be a secret."""
        return self.base_name if self.remote and "?" in self.location else self.name

    @contextmanager
    def open(self, seekable: bool = True) -> Iterator[BinaryIO]:
        """Open its bytes. A remote file is fetched as it is read, in one request unless it must be `seekable`."""
        if self.remote:
            with remote.opened(self.location, seekable) as stream:
                yield stream
            return
        try:
            stream = open(self.location, "rb")  # noqa: SIM115
        except OSError as error:
            raise LehrError(f"{self} cannot be read: {error.strerror}.") from None
        with stream:
            self._require_unchanged()
            yield stream
            self._require_unchanged()

    def _require_unchanged(self) -> None:
        """Stop if a local file was edited after it was listed. What is built from it would bear the old text's hash."""
        if not self.version:
            return
        stat = os.stat(self.location)
        if stat.st_size != self.size or f":{stat.st_mtime_ns}:" not in self.version:
            raise LehrError(f"{self} changed while it was being read. Run the same command again.")


def is_hidden(name: str) -> bool:
    """Tell whether a file or a folder is hidden, or is the litter of an operating system."""
    return _HIDDEN.match(name) is not None


def is_remote(path: str) -> bool:
    """Tell whether a path is a URL that needs fsspec."""
    has_protocol = re.match(r"[A-Za-z][\w+.-]*(://|::)", path) is not None
    return has_protocol and not path.startswith(("package://", "file://"))


def list_files(path: str, root: Path, revision: str | None = None, dropped: Counter[str] | None = None) -> list[File]:
    """Return the files that a path names, in the order of their names. Raises if there are none.

    Relative paths start at `root`, and `revision` replaces that of an hf:// path. Hidden files and the litter of
    operating systems are left out, and counted in `dropped`.
    """
    if is_remote(path):
        listed = [File(*entry) for entry in remote.listing(path, revision)]
        files = [file for file in listed if not any(map(is_hidden, file.name.split("/")))]
        hidden_count = len(listed) - len(files)
    else:
        try:
            files, hidden_count = _local_files(local_path(path, root))
        except OSError as error:
            raise LehrError(f"{error.filename} cannot be read: {error.strerror}.") from None
    if dropped is not None:
        dropped += Counter({"hidden file": hidden_count})  # Unlike `update`, this stores no count of zero.
    if not files:
        raise MissingFiles(f"no file matches '{masked_url(path)}'.")
    return sorted(files)


def without(files: Sequence[File], patterns: Sequence[str]) -> list[File]:
    """Return the files of which neither the name nor a folder matches any pattern, at any depth.

    As in a `path`, neither case, nor the Unicode form, nor the kind of slash matters.
    """
    globs = []
    for pattern in patterns:
        pattern = _composed(pattern).lower().replace("\\", "/")
        pattern = pattern.removeprefix("./").removeprefix("**/").rstrip("/")
        globs += [pattern, f"{pattern}/*", f"*/{pattern}", f"*/{pattern}/*"]

    def is_excluded(file: File) -> bool:
        name = _composed(file.name).lower()
        return any(fnmatchcase(name, pattern) for pattern in globs)

    return [file for file in files if not is_excluded(file)]


def local_path(path: str, root: Path) -> Path:
    """Return where a path that is not remote points."""
    if path.startswith("package://"):
        package, _, path = path.removeprefix("package://").partition("/")
        root = _package_folder(package)
    path = os.path.expanduser(path.removeprefix("file://"))
    # A project may have been typed on one system and run on another, with other slashes and another Unicode form.
    with_slashes = path.strip().replace("\\", "/")
    for spelling in (path, _composed(with_slashes), unicodedata.normalize("NFD", with_slashes)):
        if os.path.exists(root / spelling):
            return root / spelling
    return root / with_slashes


def _package_folder(package: str) -> Path:
    # This finds a top-level package without running it. A dotted name would import its parent.
    spec = importlib.util.find_spec(package) if package.isidentifier() else None
    if spec is None or not spec.submodule_search_locations:
        raise MissingFiles(f"the package '{package}' is not installed.")
    return Path(spec.submodule_search_locations[0])


def _local_files(target: Path) -> tuple[list[File], int]:
    """Return the files that a file, a folder or a glob names, and the number of hidden ones that are left out."""
    if target.is_file():
        return [_local_file(target.name, str(target), target.stat())], 0
    # The longest start of the path that exists is taken literally, so a folder may have brackets in its name.
    base = target
    pattern: list[str] = []
    while not base.is_dir():
        pattern.insert(0, base.name)
        base = base.parent
    if not pattern:
        pattern = ["**"]
    if not glob.has_magic("/".join(pattern)):
        return [], 0
    if pattern[-1] == "**":
        pattern.append("*")
    pattern = [_composed(part).lower() for part in pattern]

    hidden: set[str] = set()
    matches = _walk(str(base), "", pattern, hidden, ancestors=frozenset())
    files = {file.name: file for file in matches}  # A pattern with `**` may reach a file in several ways.
    return list(files.values()), len(hidden)


def _walk(folder: str, prefix: str, pattern: list[str], hidden: set[str], ancestors: frozenset[str]) -> Iterator[File]:
    """Yield the files below a folder that match a glob, whatever their case: `*.jsonl` finds `A.JSONL`.

    `pattern` has the glob's parts in lower case, and `prefix` starts each file's name. The paths of hidden matches are
    added to `hidden`. `ancestors` has the real paths of the folders above, to stop at a link that leads in a circle.
    """
    real_path = os.path.realpath(folder)
    if real_path in ancestors:
        return
    ancestors = ancestors | {real_path}
    any_depth = pattern[0] == "**"
    part, *later_parts = pattern[1:] if any_depth else pattern
    with os.scandir(folder) as entries:
        for entry in entries:
            name = prefix + entry.name
            matches = part == "*" or fnmatchcase(_composed(entry.name).lower(), part)
            asked_for_by_dot = matches and part.startswith(".")
            if is_hidden(entry.name) and not asked_for_by_dot:
                if matches:
                    hidden.add(entry.path)
            elif entry.is_dir():
                if any_depth:
                    yield from _walk(entry.path, f"{name}/", pattern, hidden, ancestors)
                if matches and later_parts:
                    yield from _walk(entry.path, f"{name}/", later_parts, hidden, ancestors)
            elif matches and not later_parts and (entry.is_file() or entry.is_symlink()):
                # `stat` raises for a broken link, so that missing data is not passed over.
                yield _local_file(name, entry.path, entry.stat())


def _local_file(name: str, location: str, stat: os.stat_result) -> File:
    version = f"{stat.st_ino}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"
    return File(_composed(name), location, stat.st_size, version)


def _composed(name: str) -> str:
    """Return a name in the Unicode form NFC. macOS may store "é" as two characters, where other systems have one."""
    return unicodedata.normalize("NFC", name)
