"""The text of word processors' files, as it reads with every tracked change accepted.

DOCX and ODT are walked with lxml. python-docx leaves out tracked insertions, content controls and text boxes, while
docx2python and odfdo write markers for links, images and notes into the text.
"""

import re
from collections.abc import Callable, Collection, Iterator
from typing import Any
from zipfile import ZipFile

from striprtf.striprtf import rtf_to_text

from lehr.data.extraction.zipped_xml import parse, read_parts, tag

# Formatting, deleted text, and the second copy of a text box that Word keeps for older programs.
_NOT_TEXT_IN_DOCX = {"pPr", "del", "moveFrom", "Fallback"}
_DOCX_CHARACTERS = {"tab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
# Deleted text, comments, the marks of notes, and the descriptions and data of images.
_NOT_TEXT_IN_ODT = {"tracked-changes", "annotation", "note-citation", "title", "desc", "binary-data"}
_ODT_CHARACTERS = {"tab": "\t", "line-break": "\n", "s": " "}
_PARAGRAPHS = {"p", "h"}


def docx_text(package: ZipFile) -> str:
    """Return a Word file's body, and then its notes. Headers, footers and comments are left out."""
    (relations,) = read_parts(package, ["_rels/.rels"])
    bodies = [each.get("Target", "") for each in parse(relations) if each.get("Type", "").endswith("/officeDocument")]
    if not bodies:
        raise ValueError("it has no body")
    notes = [name for name in ("word/footnotes.xml", "word/endnotes.xml") if name in package.namelist()]
    parts = read_parts(package, [bodies[0].lstrip("/"), *notes])
    return "\n\n".join(text for part in parts for text in _paragraphs(parse(part), _NOT_TEXT_IN_DOCX, _docx_inline))


def odt_text(package: ZipFile) -> str:
    """Return an OpenDocument file's body, with each note after its paragraph."""
    if b"encryption-data" in read_parts(package, ["META-INF/manifest.xml"])[0]:
        raise ValueError("it has a password")
    (content,) = read_parts(package, ["content.xml"])
    return "\n\n".join(_paragraphs(parse(content), _NOT_TEXT_IN_ODT, _odt_inline))


def rtf_text(content: bytes) -> str:
    """Return an RTF file's body."""
    source = content.decode("latin-1").strip("\0 \r\n")  # RTF is ASCII, and escapes all other characters.
    if not source.startswith("{\\rtf"):
        raise ValueError("it does not start as RTF does")
    if not source.endswith("}"):
        raise ValueError("it is cut short")
    # striprtf ends a paragraph as it does a line, and a table's cell with a bar.
    text = rtf_to_text(re.sub(r"(?<!\\)\\(par|cell)(?![a-z])", r"\\par\\par", source))
    text = re.sub(r"\n\n[ \t]+", "\n\n", text.lstrip())
    return text.encode("utf-16", "surrogatepass").decode("utf-16")  # RTF writes an emoji as two halves.


def _paragraphs(element: Any, skipped: Collection[str], inline: Callable[[Any], str]) -> Iterator[str]:
    """Yield the text of each paragraph below an element. One inside another, as in a text box, comes after it."""
    if tag(element) in skipped:
        return
    if tag(element) in _PARAGRAPHS:
        yield inline(element).strip()
    for child in element:
        yield from _paragraphs(child, skipped, inline)


def _docx_inline(element: Any) -> str:
    if tag(element) == "t":
        return element.text or ""
    pieces = [_DOCX_CHARACTERS.get(tag(element), "")]
    for child in element:
        if tag(child) not in _NOT_TEXT_IN_DOCX and tag(child) not in _PARAGRAPHS:
            pieces.append(_docx_inline(child))
    return "".join(pieces)


def _odt_inline(element: Any) -> str:
    pieces = [_ODT_CHARACTERS.get(tag(element), ""), _collapsed(element.text)]
    for child in element:
        if tag(child) not in _NOT_TEXT_IN_ODT and tag(child) not in _PARAGRAPHS:
            pieces.append(_odt_inline(child))
        pieces.append(_collapsed(child.tail))
    return "".join(pieces)


def _collapsed(text: str | None) -> str:
    """In OpenDocument, as in HTML, any run of white space in the file is one space."""
    return re.sub(r"[ \t\r\n]+", " ", text or "")
