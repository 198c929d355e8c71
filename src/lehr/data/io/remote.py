"""Files behind URLs, which fsspec and the Hub's client list and stream.

Their files either stream, and then cannot resume or seek, or make a request for every block, and then fail on a server
without ranges. A `_Download` keeps one of their streams for as long as the reading goes forward.
"""

import io
import re
import shutil
import tempfile
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import unquote

from lehr.data.io.network import DOWNLOAD_ATTEMPTS, Outage, retrying, translated
from lehr.errors import LehrError

WEB = ("http://", "https://")
BUCKETS = "hf://buckets/"
SILENCE_SECONDS = 120.0
"""How long a web server may send nothing before the request is made again."""
_CHUNK_BYTES = 1 << 20
_PARTIAL_CONTENT = 206
BLOCK_BYTES = 8 << 20
"""The least that a jump in a file fetches. The Hub allows 3,000 requests in five minutes."""
_CACHED_BLOCKS = 8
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
        with translated(self.at(self.revision or "main")):
            info = HfApi().repo_info(self.repository, repo_type=self.kind, revision=self.revision, timeout=20)
        return str(info.sha)

    def at(self, revision: str) -> str:
        """Return this path's URL at another revision."""
        prefix = "" if self.kind == "model" else f"{self.kind}s/"
        suffix = "" if self.kind == "bucket" else f"@{revision}"
        return f"hf://{prefix}{self.repository}{suffix}/{self.inside}".rstrip("/")


def file_system_of(url: str) -> tuple[Any, str]:
    """Return a URL's fsspec file system, and its path there."""
    import fsspec

    if url.startswith("hf://"):
        from huggingface_hub import HfFileSystem, constants

        # What the file system remembers of a repository stays true, as the URL names a commit. A bucket can change.
        file_system = HfFileSystem(endpoint=constants.ENDPOINT, skip_instance_cache=url.startswith(BUCKETS))
        return file_system, url.removeprefix("hf://")
    # A web address may also be the last link of a chain, as in zip://a.txt::https://host/b.zip.
    protocols = [link.partition("://")[0] for link in url.split("::") if link.startswith(WEB)]
    options = {protocol: {"get_client": _web_client} for protocol in protocols}
    return fsspec.core.url_to_fs(url, **options)


async def _web_client(**configured: Any) -> Any:
    """Make the session for web requests. `configured` holds the `client_kwargs` of the user's fsspec configuration."""
    import aiohttp  # DVC depends on it.

    # By default, aiohttp ends any request after five minutes, and ignores HTTPS_PROXY and ~/.netrc.
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=SILENCE_SECONDS)
    options: dict[str, Any] = {"timeout": timeout, "trust_env": True, **configured}
    return aiohttp.ClientSession(**options)


def listing(url: str, revision: str | None = None) -> list[tuple[str, str, int, str]]:
    """List the name, URL, size and version of each file that a URL names. A Hub file's URL is pinned to a commit."""
    if _PASSWORD.search(url):
        raise LehrError("a password in a URL would end up in git. Put it in ~/.netrc or in fsspec's configuration.")
    if url.startswith("hf://"):
        hub_path = HubPath.parse(url)
        url = hub_path.at(revision or hub_path.commit())
    with translated(url):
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
    return _version(_details(url))


def _details(url: str) -> dict[str, Any]:
    with translated(url):
        file_system, path = file_system_of(url)
        return file_system.info(path)


def _version(info: dict[str, Any]) -> str:
    for key in _VERSION_KEYS:
        if info.get(key):
            return str(info[key])
    if info.get("Last-Modified"):
        return f"{DATED}{info['Last-Modified']}"
    return ""


@contextmanager
def opened(url: str, seekable: bool) -> Iterator[Any]:
    """Open a remote file's bytes. A read resumes after an outage, and raises a LehrError if that lasts.

    `seekable` is for a reader that jumps about, as Parquet's does. The blocks that it fetched last stay in memory.
    """
    from fsspec.spec import AbstractBufferedFile

    with _Download(url) as download:
        if not seekable:
            yield io.BufferedReader(download)  # Unlike a raw stream, it gives as many bytes as are asked for.
        elif download.size is None:  # Such a reader starts at the end, which only the whole file can then tell.
            with tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(download, copy)
                copy.seek(0)
                yield copy
        else:
            cache = {"cache_type": "blockcache", "cache_options": {"maxblocks": _CACHED_BLOCKS}}
            with AbstractBufferedFile(download, url, block_size=BLOCK_BYTES, size=download.size, **cache) as blocks:
                yield blocks
                vars(blocks.cache).clear()  # It refers to itself, so its blocks would wait for the garbage collector.


class _Download(io.RawIOBase):
    """Reads from the network. Each read has its own attempts, so a file may take any time and any number of outages."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.position = 0
        self.chunks: Generator[bytes, None, None] | None = None
        """What the open request has yet to give."""
        self.unread = memoryview(b"")
        """The rest of the last chunk."""
        details = retrying(DOWNLOAD_ATTEMPTS)(_details, url)
        self.version = _version(details)
        self.size: int | None = details.get("size")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = {io.SEEK_SET: 0, io.SEEK_CUR: self.position}[whence] + offset
        if position != self.position:
            self._hang_up()
        self.position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if not self.unread and (self.size is None or self.position < self.size):
            self.unread = memoryview(retrying(DOWNLOAD_ATTEMPTS)(self._next_chunk))
        count = min(len(buffer), len(self.unread))
        buffer[:count] = self.unread[:count]
        self.unread = self.unread[count:]
        self.position += count
        return count

    def cat_file(self, path: str, start: int, end: int) -> bytes:
        """Return a range of bytes. This is all that fsspec's cache of blocks asks of a file system."""
        self.seek(start)
        return b"".join(iter(lambda: self.read(min(end - self.position, _CHUNK_BYTES)), b""))

    def close(self) -> None:
        self._hang_up()
        super().close()

    def _next_chunk(self) -> bytes:
        self.chunks = self.chunks or self._request(self.position)
        try:
            with translated(self.url):
                chunk = next(self.chunks, b"")
            if not chunk and self.size is not None:
                raise Outage(f"{self.url} broke off after {self.position:,} of {self.size:,} bytes.")
        except LehrError:
            self._hang_up()
            raise
        return chunk

    def _request(self, start: int) -> Generator[bytes, None, None]:
        if start and current_version(self.url) != self.version:  # The halves of two files must not be joined.
            raise LehrError(f"{self.url} changed while it was being read. Run `lehr repin` to take it as it is now.")
        with _stream(self.url, start, self.size) as (chunks, is_from_start):
            to_skip = 0 if is_from_start else start  # A server without ranges sends the whole file.
            for chunk in chunks:
                if len(chunk) > to_skip:
                    yield chunk[to_skip:]
                to_skip = max(0, to_skip - len(chunk))

    def _hang_up(self) -> None:
        if self.chunks:
            self.chunks.close()
        self.chunks = None
        self.unread = memoryview(b"")


@contextmanager
def _stream(url: str, start: int, size: int | None) -> Iterator[tuple[Iterator[bytes], bool]]:
    """Ask for a file from `start` on. Gives the reply's chunks, and whether they do begin there."""
    file_system, path = file_system_of(url)
    headers = {"Accept-Encoding": "identity"}  # Positions must count the file's own bytes.
    if start and size:  # No size may mean that the server compresses the file all the same.
        headers["Range"] = f"bytes={start}-"
    if url.startswith("hf://"):
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

        # The Hub's client knows how long to wait when the rate limit is reached. `_Download` retries other failures.
        options: dict[str, Any] = {"timeout": SILENCE_SECONDS, "retry_on_status_codes": 429, "retry_on_exceptions": ()}
        headers |= build_hf_headers()
        with http_stream_backoff("GET", file_system.url(path), headers=headers, **options) as response:
            hf_raise_for_status(response)
            yield response.iter_bytes(), response.status_code == _PARTIAL_CONTENT
    elif url.startswith(WEB):
        headers = file_system.kwargs.get("headers", {}) | headers  # With those of the user's fsspec configuration.
        with file_system.open(path, block_size=0, size=size, headers=headers) as file:
            yield iter(lambda: file.read(_CHUNK_BYTES), b""), file.r.status == _PARTIAL_CONTENT
    else:
        with file_system.open(path, block_size=BLOCK_BYTES) as file:
            if start:  # Some files cannot seek.
                file.seek(start)
            yield iter(lambda: file.read(_CHUNK_BYTES), b""), True
