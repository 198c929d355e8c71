"""The text of mail, notebooks and subtitles, which are text files that hold much besides."""

import email
import email.policy
import html
import json
import re
from email.message import EmailMessage
from typing import Any, cast

import webencodings

from lehr.data.extraction import web

_EMBEDDED_FILE = re.compile(r"data:[\w.+-]+/[\w.+-]+;base64,[\w+/=]+")
_CUE_MARKUP = re.compile(r"<rt>.*?</rt>|</?[a-zA-Z][^<>]*>|<\d[\d:.]+>|\{\\[^{}]*\}")
_CUE_TIMES = re.compile(r"^(?:\d+[ \t]*\n)?[ \t]*(\d[\d:,.]+)[ \t]*-->[ \t]*(\d[\d:,.]+).*\n", re.MULTILINE)


def mail_text(content: bytes, encoding: str) -> str:
    """Return a message's subject and body. Addresses, other headers and attachments are left out."""
    message = cast(EmailMessage, email.message_from_bytes(content, policy=email.policy.default))
    return f"{message.get('subject', '')}\n\n{_body(message, encoding)}"


def _body(part: Any, encoding: str) -> str:
    """Return what a mail program shows of a part. Its text may go on after a picture."""
    if part.get_filename() or part.is_attachment():
        return ""
    if part.get_content_type() == "multipart/alternative":
        plain_first = sorted(part.iter_parts(), key=lambda each: each.get_content_type() != "text/plain")
        return next((text for each in plain_first if (text := _body(each, encoding)).strip()), "")
    if part.get_content_maintype() == "multipart":
        return "\n\n".join(_body(each, encoding) for each in part.iter_parts())
    if part.get_content_type() not in ("text/plain", "text/html"):
        return ""
    text = _decoded(part, encoding).replace("\r\n", "\n")
    if part.get_content_subtype() == "html":
        return web.whole_text(text)
    if part.get_param("format") == "flowed":  # A space at the end of a line says that the paragraph goes on.
        return re.sub(r"(?<!\n--) \n(?=[^\n>])", "" if part.get_param("delsp") == "yes" else " ", text)
    return text


def _decoded(part: Any, encoding: str) -> str:
    """Decode a part as it declares, or else in `encoding`. Programs declare ASCII for any text, so that means UTF-8."""
    content, declared = part.get_payload(decode=True), part.get_content_charset("us-ascii")
    if declared == "us-ascii":
        declared = "utf-8"
    elif (known := webencodings.lookup(declared)) and known.name != "replacement":
        declared = known.codec_info.name  # As in pages, Latin-1 stands for Windows' extension of it.
    try:
        return content.decode(declared)
    except (LookupError, UnicodeDecodeError):
        return content.decode(encoding)


def notebook_text(content: bytes) -> str:
    """Return a Jupyter notebook's cells, with its code in fences, and without their outputs."""
    notebook = json.loads(content)
    if "cells" not in notebook:
        raise ValueError("it has no cells. If it is from before 2015, save it again in Jupyter")
    language = notebook.get("metadata", {}).get("language_info", {}).get("name", "")
    cells = []
    for cell in notebook["cells"]:
        source = _EMBEDDED_FILE.sub("", "".join(cell["source"])).strip("\n")
        cells.append(f"```{language}\n{source}\n```" if source and cell["cell_type"] == "code" else source)
    return "\n\n".join(cells)


def subtitles_text(content: bytes, encoding: str) -> str:
    """Return the lines of an SRT or a WebVTT file. Captions that roll show each several times, and it stands once."""
    text = re.sub(r"\r*\n|\r", "\n", web.decoded_page(content, encoding))
    _, *cues = _CUE_TIMES.split(text)
    lines: list[str] = []
    last_end = ""
    for start, end, cue in zip(cues[::3], cues[1::3], cues[2::3], strict=True):
        said = html.unescape(_CUE_MARKUP.sub("", f"\n{cue}".partition("\n\n")[0]))
        new = [line.strip() for line in said.splitlines() if line.strip()]
        rolls_on = start <= last_end and new[:1] == lines[-1:]
        lines += new[rolls_on:]
        last_end = end
    return "\n".join(lines)
