"""Writing, linking and hashing files so that a kill never leaves half of one."""

import errno
import hashlib
import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from lehr.errors import LehrError, check_format

# The errors by which a file system refuses a hard link where a copy would work.
_CANNOT_LINK = (errno.EXDEV, errno.EPERM, errno.EMLINK, errno.ENOTSUP, errno.ENOSYS)


def digest(value: Any) -> str:
    """Return a short hash of anything that JSON can hold. The order of a mapping's keys does not count."""
    canonical = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()[:32]


def file_digest(path: Path | str) -> str:
    """Return the SHA-256 of a file."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_text(path: Path, text: str) -> None:
    """Replace a file atomically. The old one may be a hard link into the store, so it is never written through."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def write_json(path: Path, value: Any, indent: int | None = 1) -> None:
    """Write JSON atomically. NaN and infinity are refused, as JSON has neither."""
    write_text(path, json.dumps(value, indent=indent, allow_nan=False) + "\n")


def read_json(path: Path, known_format: int | None = None) -> Any:
    """Read JSON. With `known_format`, the file must carry a format number no higher than that."""
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise LehrError(f"{path} does not exist.") from None
    except (ValueError, RecursionError) as error:
        raise LehrError(f"{path} is not valid JSON: {error}") from None
    if known_format is not None:
        stored_format = value.get("format") if isinstance(value, dict) else None
        check_format(stored_format, known_format, path)
    return value


def link(source: Path, target: Path) -> None:
    """Hard-link a file, or copy it where the file system can't."""
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    try:
        os.link(source.resolve(), target)
    except OSError as error:
        if error.errno not in _CANNOT_LINK:
            raise
        shutil.copy2(source, target)


def cache_folder() -> Path:
    """Return the user's folder for what any project can reuse, and none depends on.

    Where that cannot be written, as on many clusters' nodes, a temporary folder of the user's own takes its place.
    """
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    usual = Path(os.environ.get("LEHR_CACHE") or home / "lehr")
    with suppress(OSError):
        usual.mkdir(parents=True, exist_ok=True)
        if os.access(usual, os.W_OK):
            return usual
    temporary = Path(tempfile.gettempdir(), f"lehr-cache-{os.getuid()}")
    with suppress(OSError):
        temporary.mkdir(mode=0o700, exist_ok=True)
        status = temporary.lstat()
        if status.st_uid == os.getuid() and not status.st_mode & 0o077:  # Or another user could plant files in it.
            return temporary
    return usual


def files_under(folder: Path) -> list[str]:
    """List the files below a folder, as sorted relative paths."""
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def link_tree(source: Path, target: Path) -> None:
    """Hard-link every file of a folder."""
    for name in files_under(source):
        link(source / name, target / name)


def remove(path: Path) -> None:
    """Delete a file or a folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def flush(path: Path) -> None:
    """Force a file, or a folder's list of names, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
