"""Files behind URLs: listing them through fsspec, and reading them through outages.

fsspec's own files either stream, and then cannot resume or seek, or make a request for every block, and then fail on
a server without ranges. A `Download` has one request for as long as the reading goes forward.
"""

import io
import os
import re
import tempfile
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import unquote

from lehr.data.io.network import DOWNLOAD_ATTEMPTS, Outage, retrying, translated
from lehr.errors import LehrError

WEB = ("http://", "https://")
BUCKETS = "hf://buckets/"
SILENCE_SECONDS = 120.0
"""How long a web server may send nothing before the request is made again."""
_CHUNK_BYTES = 1 << 20
_PARTIAL_CONTENT = 206
BLOCK_BYTES = 16 << 20
"""The least that a jump in a file fetches. The Hub allows 3,000 requests in five minutes."""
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

Chunks = Generator[bytes, None, None]
"""A file's bytes from some position to its end. Closing the generator hangs up."""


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
    _, _, info = _look_up(url)
    return _version(info)


def _look_up(url: str) -> tuple[Any, str, dict[str, Any]]:
    with translated(url):
        file_system, path = file_system_of(url)
        return file_system, path, file_system.info(path)


def _version(info: dict[str, Any]) -> str:
    for key in _VERSION_KEYS:
        if info.get(key):
            return str(info[key])
    if info.get("Last-Modified"):
        return f"{DATED}{info['Last-Modified']}"
    return ""


@contextmanager
def opened(url: str, seekable: bool) -> Iterator[BinaryIO]:
    """Open a remote file's bytes. A read resumes after an outage, and raises a LehrError if that lasts.

    `seekable` is for a reader that jumps about. What it has fetched then stays in a temporary file.
    """
    download = Download(url)
    # Unlike a raw stream, a buffered one gives as many bytes as are asked for.
    with download, io.BufferedReader(BlockCache(download) if seekable else download) as stream:
        yield stream


class _Seekable(io.RawIOBase):
    """A read-only stream for which seeking only notes the position. `size` is None if the server does not tell it."""

    def __init__(self, size: int | None) -> None:
        self.size = size
        self.position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self.position, os.SEEK_END: self.size}
        origin = origins[whence]
        if origin is None:
            raise io.UnsupportedOperation("the server does not tell the file's size")
        self.position = origin + offset
        return self.position


class Download(_Seekable):
    """Reads from the network. Each read has its own attempts, so a file may take any time and any number of outages."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.chunks: Chunks | None = None
        self.unread = memoryview(b"")
        """The rest of the last chunk."""
        self.unread_position = 0
        self.file_system, self.path, info = retrying(DOWNLOAD_ATTEMPTS)(_look_up, url)
        self.version = _version(info)
        super().__init__(info.get("size"))

    def readinto(self, buffer: Any) -> int:
        if self.size is not None and self.position >= self.size:
            return 0
        if self.position != self.unread_position:
            self._hang_up()
        if not self.unread:
            self.unread = memoryview(retrying(DOWNLOAD_ATTEMPTS)(self._next_chunk))
        count = min(len(buffer), len(self.unread))
        buffer[:count] = self.unread[:count]
        self.unread = self.unread[count:]
        self.position += count
        self.unread_position = self.position
        return count

    def close(self) -> None:
        self._hang_up()
        super().close()

    def _next_chunk(self) -> bytes:
        try:
            with translated(self.url):
                if self.chunks is None:
                    self.chunks = self._request(self.position)
                chunk = next(self.chunks, b"")
            if not chunk and self.size is not None:
                raise Outage(f"{self.url} broke off after {self.position:,} of {self.size:,} bytes.")
        except BaseException:
            self._hang_up()
            raise
        return chunk

    def _request(self, start: int) -> Chunks:
        if start and current_version(self.url) != self.version:  # The halves of two files must not be joined.
            raise LehrError(f"{self.url} changed while it was being read. Run `lehr repin` to take it as it is now.")
        if self.url.startswith("hf://"):
            return _hub_chunks(self.file_system, self.path, start)
        if self.url.startswith(WEB):
            # No size may mean that the server compresses the file, and a range would then count compressed bytes.
            return _web_chunks(self.file_system, self.path, start, ask_for_range=self.size is not None)
        return _fsspec_chunks(self.file_system, self.path, start)

    def _hang_up(self) -> None:
        if self.chunks is not None:
            self.chunks.close()
        self.chunks = None
        self.unread = memoryview(b"")


class BlockCache(_Seekable):
    """Keeps the blocks of a Download in a temporary file, for a reader that jumps about as Parquet's does."""

    def __init__(self, download: Download) -> None:
        super().__init__(download.size)
        self.download = download
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.fetched: set[int] = set()
        if self.size is None:  # Parquet is read from its end, which only the whole file can then tell.
            self.size = 0
            while count := self._fetch(len(self.fetched)):
                self.size += count

    def readinto(self, buffer: Any) -> int:
        block, offset = divmod(self.position, BLOCK_BYTES)
        if block not in self.fetched:
            self._fetch(block)
        self.file.seek(self.position)
        count = self.file.readinto(memoryview(buffer)[: BLOCK_BYTES - offset])
        self.position += count
        return count

    def close(self) -> None:
        self.file.close()
        super().close()

    def _fetch(self, block: int) -> int:
        """Copy a block into the file, and return its size."""
        self.download.seek(block * BLOCK_BYTES)
        self.file.seek(block * BLOCK_BYTES)
        size = 0
        while size < BLOCK_BYTES and (data := self.download.read(min(BLOCK_BYTES - size, _CHUNK_BYTES))):
            size += self.file.write(data)
        self.fetched.add(block)
        return size


def _hub_chunks(file_system: Any, path: str, start: int) -> Chunks:
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

    headers = build_hf_headers() | _range_headers(start)
    # The Hub's client knows how long to wait when the rate limit is reached. Other failures are retried by the caller.
    with http_stream_backoff(
        "GET",
        file_system.url(path),
        headers=headers,
        timeout=SILENCE_SECONDS,
        retry_on_status_codes=429,
        retry_on_exceptions=(),
    ) as response:
        hf_raise_for_status(response)
        yield from _from_start(response.iter_bytes(), start, response.status_code)


def _web_chunks(file_system: Any, url: str, start: int, ask_for_range: bool) -> Chunks:
    from fsspec.asyn import sync

    options = dict(file_system.kwargs)  # What the user's fsspec configuration adds to each request.
    options["headers"] = options.get("headers", {}) | _range_headers(start if ask_for_range else 0)

    async def get() -> Any:
        session = await file_system.set_session()
        return await session.get(file_system.encode_url(url), **options)

    def next_chunk() -> bytes:
        return sync(file_system.loop, response.content.read, _CHUNK_BYTES)

    response = sync(file_system.loop, get)
    try:
        response.raise_for_status()
        yield from _from_start(iter(next_chunk, b""), start, response.status)
    finally:
        file_system.loop.call_soon_threadsafe(response.close)


def _fsspec_chunks(file_system: Any, path: str, start: int) -> Chunks:
    with file_system.open(path, "rb", block_size=BLOCK_BYTES) as stream:
        if start:
            stream.seek(start)
        yield from iter(lambda: stream.read(_CHUNK_BYTES), b"")


def _range_headers(start: int) -> dict[str, str]:
    headers = {"Accept-Encoding": "identity"}  # Positions must count the file's own bytes.
    if start:
        headers["Range"] = f"bytes={start}-"
    return headers


def _from_start(chunks: Iterable[bytes], start: int, status: int) -> Chunks:
    """Yield a response's bytes from `start` on. A server without ranges sends the whole file."""
    to_skip = 0 if status == _PARTIAL_CONTENT else start
    for chunk in chunks:
        if len(chunk) > to_skip:
            yield chunk[to_skip:]
        to_skip = max(0, to_skip - len(chunk))
