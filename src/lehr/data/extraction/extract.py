"""The text of a document: paragraphs, with a blank line between them."""

import io
import re
import zipfile
import zlib
from functools import lru_cache

from lehr.data.extraction.zipped_xml import MAX_BYTES, TooLarge, require_size
from lehr.data.io.files import File
from lehr.data.io.text_stream import BadRow, NotText, decoded, unpacked
from lehr.errors import LehrError, missing_extra

# The first bytes of Microsoft's old container. Word wraps a .docx in one when it encrypts it.
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"
# Soft hyphens and zero-width spaces only mark where a line may break.
_LAYOUT_MARKS = re.compile("[\u00ad\u200b\ufeff]")
# What the libraries raise for a file that is not as its format says. lxml's errors are SyntaxErrors.
_MALFORMED = (ValueError, LookupError, SyntaxError, RuntimeError, EOFError, zipfile.BadZipFile, zlib.error)


@lru_cache(maxsize=1)  # `split: end` reads each file twice. A File holds its version, so an edit is noticed.
def document_text(file: File, kind: str, encoding: str) -> str:
    """Return the text of a file of one of `formats.DOCUMENT_KINDS`. `encoding` is for a page that declares none."""
    try:
        require_size(file.size)
        with unpacked(file) as (stream, _):
            content = stream.read(MAX_BYTES + 1)
        require_size(len(content))
        text = _extract(file, content, kind, encoding) if content else ""
    except ImportError:
        remedy = "To do without such files, `exclude` them."
        raise LehrError(f"{missing_extra('documents', 'Reading PDF, Word, EPUB or HTML files')} {remedy}") from None
    except TooLarge as error:
        raise TooLarge(f"{file}: {error}.") from None
    except _MALFORMED as error:
        cause = str(error).strip("'\"").rstrip(".")
        raise BadRow(f"{file} cannot be read as {kind.upper()}: {cause}.", "unreadable file") from None
    text = _LAYOUT_MARKS.sub("", text)
    lines = [line.rstrip() for line in text.splitlines()]
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip("\n")


def _extract(file: File, content: bytes, kind: str, encoding: str) -> str:
    from lehr.data.extraction import office, pdf, web

    if kind == "html":
        with decoded(file, web.declared_encoding(content) or encoding) as (page, _):
            return web.main_text(page.read())
    if kind == "mhtml":
        return web.saved_page_text(content)
    if kind == "rtf":
        return office.rtf_text(content)
    if kind == "pdf":
        text = pdf.pdf_text(content)
        if text is None:
            raise NotText(f"{file} is a scan with no text. OCR, as by ocrmypdf, would add some.", "scan with no text")
        return text
    if content.startswith(_OLD_OFFICE):
        raise ValueError("it has a password, or is in Word's old format. Save it again, as .docx with no password")
    read = {"docx": office.docx_text, "odt": office.odt_text, "epub": web.epub_text}[kind]
    with zipfile.ZipFile(io.BytesIO(content)) as package:
        return read(package)
