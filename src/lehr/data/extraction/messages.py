"""The text of mail, notebooks and subtitles, which are text files that hold much besides."""

import email
import email.policy
import html
import json
import re
from email.message import EmailMessage
from itertools import groupby
from typing import cast

import webencodings

from lehr.data.extraction import web

_EMBEDDED_FILE = re.compile(r"data:[\w.+-]+/[\w.+-]+;base64,[\w+/=]+")
_CUE_MARKUP = re.compile(r"<rt>.*?</rt>|</?[a-zA-Z\d][^<>]*>|\{\\[^{}]*\}")


def mail_text(content: bytes) -> str:
    """Return a message's subject and body. Addresses, other headers and attachments are left out."""
    message = cast(EmailMessage, email.message_from_bytes(content, policy=email.policy.default))
    part = message.get_body(("plain", "html"))
    if part is None:
        return ""
    # Mail that declares ASCII or Latin-1 is often in Windows' extension of it, as pages are.
    charset = webencodings.lookup(part.get_content_charset("utf-8")) or webencodings.UTF8
    body = webencodings.decode(part.get_payload(decode=True), charset)[0].replace("\r\n", "\n")
    if part.get_content_subtype() == "html":
        body = web.whole_text(body)
    elif part.get_param("format") == "flowed":  # A space at the end of a line says that the paragraph goes on.
        body = re.sub(r"(?<!\n--) \n(?=[^\n>])", "" if part.get_param("delsp") == "yes" else " ", body)
    return f"{message.get('subject', '')}\n\n{body}"


def notebook_text(content: bytes) -> str:
    """Return a Jupyter notebook's cells, with its code in fences, and without their outputs."""
    notebook = json.loads(content)
    language = notebook.get("metadata", {}).get("language_info", {}).get("name", "")
    cells = []
    for cell in notebook["cells"]:
        source = _EMBEDDED_FILE.sub("", "".join(cell["source"])).strip("\n")
        cells.append(f"```{language}\n{source}\n```" if source and cell["cell_type"] == "code" else source)
    return "\n\n".join(cells)


def subtitles_text(content: bytes, encoding: str) -> str:
    """Return the lines of an SRT or a WebVTT file. Captions that roll show each several times, and it stands once."""
    cues = re.findall(
        r"\d[ \t]*-->[ \t]*\d.*\n((?:.+\n)*)", "\n".join([*web.decoded_page(content, encoding).splitlines(), ""])
    )
    lines = [html.unescape(_CUE_MARKUP.sub("", line)).strip() for cue in cues for line in cue.splitlines()]
    return "\n".join(line for line, _ in groupby(filter(None, lines)))
