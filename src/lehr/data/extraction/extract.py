"""The text of a document: paragraphs, with a blank line between them. One that is not worth training on is refused."""

import atexit
import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, NamedTuple

from lehr.data.extraction import limits, worker
from lehr.data.io.files import File
from lehr.data.io.formats import require_language
from lehr.data.io.text_stream import BadRow, NotText, unpacked
from lehr.errors import LehrError, missing_extra

# Soft hyphens and zero-width spaces only mark where a line may break. A lone surrogate is half of a character.
_NO_CHARACTERS = re.compile("[\u00ad\u200b\ufeff\ud800-\udfff]")
# glibc exits with 127 if it has no memory left to throw an exception with.
_CRASHES = (-signal.SIGABRT, -signal.SIGSEGV, -signal.SIGTRAP, -signal.SIGILL, 127)


class Extracted(NamedTuple):
    """What a document gave."""

    text: str
    pages: int = 0
    unread_pages: int = 0
    """Those of a PDF's pages that show something, but have no legible text."""


@lru_cache(maxsize=1)  # `split: end` reads each file twice. A File holds its version, so an edit is noticed.
def document_text(file: File, kind: str, encoding: str) -> Extracted:
    """Return the text of a file of one of `formats.DOCUMENT_KINDS`. `encoding` is for a page that declares none."""
    _require_size(str(file), file.size)
    with unpacked(file) as (stream, _):
        return extract(stream.read(limits.MAX_BYTES + 1), kind, str(file), encoding)


def extract(content: bytes, kind: str, name: str, encoding: str = "utf-8") -> Extracted:
    """Return a document's text. Raises BadRow if it is damaged, and NotText if it is past a limit or is no language."""
    _require_size(name, len(content))
    seconds = min(limits.SECONDS * (1 + len(content) / 2e6), limits.MAX_SECONDS)
    answer = _ask({"kind": kind, "encoding": encoding, "seconds": seconds}, content) if content else {"text": ""}
    if "failure" in answer:
        raise _refusal(answer, kind, name, seconds)
    found = Extracted(**answer)
    lines = [line.rstrip() for line in _NO_CHARACTERS.sub("", found.text).splitlines()]
    text = re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip("\n")
    if found.pages and found.unread_pages == found.pages:
        raise NotText(f"{name} is a scan with no text, or its fonts hide it. OCR would add some.", "scan with no text")
    require_language(text, name)
    return found._replace(text=text)


def _require_size(name: str, size: int) -> None:
    if size > limits.MAX_BYTES:
        raise NotText(
            f"{name} holds more than a document's limit of {limits.MAX_BYTES:,} bytes. Split it.", "too large"
        )


def _refusal(answer: dict[str, Any], kind: str, name: str, seconds: float) -> LehrError:
    failure = answer["failure"]
    if failure == "import":
        remedy = "To do without such files, `exclude` them."
        return LehrError(f"{missing_extra('documents', 'Reading PDF, Word, EPUB or HTML files')} {remedy}")
    if failure == "malformed":
        return BadRow(f"{name} cannot be read as {kind.upper()}: {answer['cause']}.", "unreadable file")
    if failure == "encoding":
        remedy = "Save it as UTF-8, or set `encoding`, as in `encoding: cp1252`."
        return BadRow(f"{name}, {answer['cause']}. {remedy}", "undecodable file")
    if failure == "unread":
        return NotText(f"{name} has most of its text in parts that lehr cannot read.", "most of its text is unreadable")
    if failure == "time":
        return NotText(f"{name} takes more than its limit of {seconds:.0f} seconds to read.", "too slow to read")
    if failure == "depth":
        return NotText(f"{name} is nested deeper than the limit of {limits.MAX_DEPTH:,}.", "nested too deep")
    return NotText(f"{name} unpacks to more than the limits on memory allow, or crashes its reader.", "too large")


@cache
def _worker() -> Any:
    """Start the worker. It ends with its input, and so with this process."""
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", worker.__name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    )
    atexit.register(_stop, process)
    return process


def _stop(process: Any) -> None:
    _worker.cache_clear()
    with suppress(BrokenPipeError), process:  # Leaving the block closes its pipes, and waits for it.
        process.kill()


def _ask(request: dict[str, Any], content: bytes) -> dict[str, Any]:
    process = _worker()
    answer: dict[str, Any] = {"failure": "memory"}  # A library that gets none aborts.
    try:
        with suppress(BrokenPipeError):
            process.stdin.writelines([json.dumps(request | {"bytes": len(content)}).encode(), b"\n", content])
            process.stdin.flush()
        if line := process.stdout.readline():
            answer = json.loads(line)
        elif process.wait() == -signal.SIGPROF:
            answer = {"failure": "time"}
        elif process.returncode not in _CRASHES:
            # That was not the document's doing, and leaving it out would make the result depend on chance.
            raise LehrError(f"the process that reads documents ended with status {process.returncode}. Try again.")
    finally:
        if answer.get("failure") in ("memory", "time"):
            _stop(process)
    return answer
