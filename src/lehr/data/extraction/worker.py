"""The process that reads documents, one after another, within limits. Whatever one does to it, the stage goes on.

It gets a line of JSON and then the document's bytes on standard input, and answers with a line of JSON.
"""

import json
import os
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lehr.data.extraction.limits import MAX_DEPTH, MAX_MEMORY, MostlyUnread


def _answer(kind: str, content: bytes, encoding: str) -> dict[str, Any]:
    from lehr.data.extraction import messages, office, pdf, rtf, web

    if kind == "pdf":
        return pdf.pdf_text(content)._asdict()
    readers: dict[str, Callable[[bytes], str]] = {
        "docx": office.docx_text,
        "pptx": office.pptx_text,
        "odt": office.open_document_text,
        "odp": office.open_document_text,
        "rtf": rtf.rtf_text,
        "html": lambda page: web.page_text(page, encoding),
        "mhtml": web.saved_page_text,
        "epub": web.epub_text,
        "mail": lambda message: messages.mail_text(message, encoding),
        "notebook": messages.notebook_text,
        "subtitles": lambda lines: messages.subtitles_text(lines, encoding),
    }
    return {"text": readers[kind](content)}


def _failure(error: Exception) -> dict[str, Any]:
    cause = str(error).strip("'\"").rstrip(".") or type(error).__name__
    if isinstance(error, ImportError):
        return {"failure": "import"}
    if isinstance(error, MostlyUnread):
        return {"failure": "unread"}
    if isinstance(error, MemoryError) or "alloc" in cause:
        return {"failure": "memory"}
    if isinstance(error, RecursionError) or "Excessive depth" in cause:
        return {"failure": "depth"}
    if isinstance(error, UnicodeDecodeError):
        line = error.object.count(b"\n", 0, error.start) + 1
        return {"failure": "encoding", "cause": f"line {line}: this is not {error.encoding}"}
    return {"failure": "malformed", "cause": cause}


def serve() -> None:
    """Answer requests until the input ends."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What a library prints is no answer.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.setrecursionlimit(8 * MAX_DEPTH)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # The job's own limit is lower, or macOS has none.
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))
    for line in sys.stdin.buffer:
        request = json.loads(line)
        content = sys.stdin.buffer.read(request["bytes"])
        # This timer counts the processor's time, so a busy machine refuses no more documents than an idle one.
        # Its signal has no handler, and ends the process even inside a library.
        signal.setitimer(signal.ITIMER_PROF, request["seconds"])
        try:
            answer = _answer(request["kind"], content, request["encoding"])
        except Exception as error:  # The libraries raise all kinds for a file that is not as its format says.
            answer = _failure(error)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    serve()
