"""Files behind URLs: the Hub through huggingface_hub, and everything else through fsspec."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import unquote

from lehr.data.io.download import BlockCache, Chunks, Download
from lehr.data.io.hub import hub_token
from lehr.data.io.network_errors import Outage as Outage  # Programs import it from here too.
from lehr.data.io.network_errors import translated
from lehr.data.io.retries import DOWNLOAD_ATTEMPTS, retrying
from lehr.data.io.transports import WEB, chunks_from, file_system_of
from lehr.errors import LehrError

_HUB_URL = re.compile(
    r"""
    hf://
    (?: (?P<kind> dataset|space|model|bucket ) s/ )?
    (?P<repository> [^/@]+ (?:/[^/@]+)? )
    (?: @ (?P<revision> refs/\w+/[\w.-]+ | [^/]+ ) )?  # A pull request's revision has slashes: refs/pr/4.
    (?: / (?P<inside> .* ) )?
    """,
    re.VERBOSE,
)
_PASSWORD = re.compile(r"://[^/@]*:[^/@]*@")
# Each file system has its own name for what changes with a file's content. The best come first.
_VERSION_KEYS = (
    "blob_id",
    "xet_hash",
    "ETag",
    "etag",
    "md5Hash",
    "Content-MD5",
    "LastModified",
    "last_modified",
    "mtime",
    "created",
)
DATED = "Last-Modified: "
"""Starts the version of a web file for which the server tells only a date."""


class HubPath(NamedTuple):
    """The parts of an hf:// URL. `kind` is the Hub's repository type or `bucket`, and `inside` is a path in it."""

    kind: str
    repository: str
    revision: str | None
    inside: str

    @classmethod
    def parse(cls, url: str) -> "HubPath":
        """Take a URL apart."""
        match = _HUB_URL.fullmatch(url)
        if not match:
            raise LehrError(f"'{url}' should look like hf://datasets/OWNER/NAME@REVISION/PATH.")
        revision = unquote(match["revision"]) if match["revision"] else None
        if revision and match["kind"] == "bucket":
            raise LehrError(f"'{url}' names a revision, and a bucket has none.")
        return cls(match["kind"] or "model", match["repository"], revision, match["inside"] or "")

    def commit(self) -> str:
        """Ask the Hub which commit the revision stands for now. A bucket has no commits, and gives ""."""
        from huggingface_hub import HfApi

        if self.kind == "bucket":
            return ""
        with explained(self.at(self.revision or "main")):
            info = HfApi().repo_info(self.repository, repo_type=self.kind, revision=self.revision, timeout=20)
        return str(info.sha)

    def at(self, revision: str) -> str:
        """Return this path's URL at another revision."""
        prefix = "" if self.kind == "model" else f"{self.kind}s/"
        suffix = "" if self.kind == "bucket" else f"@{revision}"
        return f"hf://{prefix}{self.repository}{suffix}/{self.inside}".rstrip("/")


@contextmanager
def explained(url: str) -> Iterator[None]:
    """Wrap the requests for a URL, so that the Hub's client finds its token and any error becomes a LehrError."""
    with translated(url):
        if url.startswith("hf://"):
            hub_token()
        yield


def listing(url: str, revision: str | None = None) -> list[tuple[str, str, int, str]]:
    """List the name, URL, size and version of each file that a URL names. A Hub file's URL is pinned to a commit."""
    if _PASSWORD.search(url):
        raise LehrError("a password in a URL would end up in git. Put it in ~/.netrc or in fsspec's configuration.")
    if url.startswith("hf://"):
        hub_path = HubPath.parse(url)
        url = hub_path.at(revision or hub_path.commit())
    with explained(url):
        file_system, path = file_system_of(url)
        entries, folder = _matching_entries(file_system, path, on_web=url.startswith(WEB))
        files = []
        for entry_path, info in entries.items():
            if info["type"] != "file":
                continue
            if info.get("size") is None:  # A web page's links come without sizes.
                info = file_system.info(entry_path)
            name = entry_path.removeprefix(folder).lstrip("/")
            files.append((name, _url_of(entry_path, url), info.get("size") or 0, _version(info)))
        return files


def _matching_entries(file_system: Any, path: str, on_web: bool) -> tuple[dict[str, Any], str]:
    """Return fsspec's details of what a glob, folder or file names, and the folder that the names are relative to."""
    # In a web address, `?` starts the query and is no wildcard.
    wildcard = re.search(r"\*", path.partition("?")[0]) if on_web else re.search(r"[*?[]", path)
    if wildcard:
        fixed_start = path[: wildcard.start()]
        return file_system.glob(path, detail=True), fixed_start.rpartition("/")[0]
    info = file_system.info(path)
    if info["type"] == "directory" or (on_web and path.endswith("/")):
        return file_system.find(path, detail=True), path.rstrip("/")
    return {path: info}, path.rpartition("/")[0]


def _url_of(entry_path: str, listed_url: str) -> str:
    """Put back what fsspec leaves off a path: the protocol, and the rest of a chain such as zip://a::s3://b.zip."""
    if listed_url.startswith(WEB):
        return entry_path
    first_link, separator, other_links = listed_url.partition("::")
    protocol = first_link.partition("://")[0]
    return f"{protocol}://{entry_path}{separator}{other_links}"


def current_version(url: str) -> str:
    """Return a file's version, as `listing` would give it now."""
    with explained(url):
        file_system, path = file_system_of(url)
        return _version(file_system.info(path))


@contextmanager
def opened(url: str, seekable: bool) -> Iterator[BinaryIO]:
    """Open a remote file's bytes. A read resumes after an outage, and raises a LehrError if that lasts.

    `seekable` is for a reader that jumps about. What it has fetched then stays in a temporary file.
    """

    def look_up() -> tuple[Any, str, dict[str, Any]]:
        with explained(url):
            file_system, path = file_system_of(url)
            return file_system, path, file_system.info(path)

    file_system, path, info = retrying(DOWNLOAD_ATTEMPTS)(look_up)
    size = info.get("size")

    def request(start: int) -> Chunks:
        if start and current_version(url) != _version(info):  # The halves of two files must not be joined.
            raise LehrError(f"{url} changed while it was being read. Run `lehr repin` to take it as it is now.")
        return chunks_from(url, file_system, path, start, size)

    with Download(url, size, request) as download:
        raw = BlockCache(download) if seekable else download
        with io.BufferedReader(raw) as stream:  # Unlike a raw stream, this gives as many bytes as are asked for.
            yield stream


def _version(info: dict[str, Any]) -> str:
    for key in _VERSION_KEYS:
        if info.get(key):
            return str(info[key])
    if info.get("Last-Modified"):
        return f"{DATED}{info['Last-Modified']}"
    return ""
