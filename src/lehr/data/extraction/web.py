"""The text of web pages, and of EPUB books, whose chapters are pages.

Resiliparse finds a page's main text by its structure. trafilatura, which goes by statistics, drops headings and keeps
the navigation of short pages. EPUB's own library, EbookLib, is under the AGPL, so lehr reads a book's index itself.
"""

import email
import email.policy
import posixpath
import re
from email.message import EmailMessage
from typing import Any, cast
from urllib.parse import unquote
from zipfile import ZipFile

from resiliparse.extract.html2text import extract_plain_text
from resiliparse.parse.encoding import map_encoding_to_html5
from resiliparse.parse.html import HTMLTree

from lehr.data.extraction.zipped_xml import parse, read_parts

_DECLARATION = re.compile(rb"""<(?:meta[^>]*?charset|\?xml[^>]*?encoding)\s*=\s*["']?\s*([\w-]+)""", re.IGNORECASE)
_HEAD_BYTES = 1 << 14
# The marks of notes and the links back from them, and the names that EPUB 3 has for these and for page numbers.
_NOTE_MARKS = ['[role="doc-noteref"]', '[role="doc-backlink"]', '[role="doc-pagebreak"]', "sup.reference", "sup > a"]
_MOST_LINKS = 0.2  # The share of a list's text that may be links, before Resiliparse takes it for navigation.


def declared_encoding(page: bytes) -> str | None:
    """Return the encoding that a page names for itself, as a browser understands that name."""
    declaration = _DECLARATION.search(page, 0, _HEAD_BYTES)
    if declaration is None:
        return None
    encoding = map_encoding_to_html5(declaration[1].decode(), fallback_utf8=False)
    if encoding is not None and encoding.startswith("utf-16"):  # It cannot be, as the name was legible as ASCII.
        return "utf-8"
    return encoding


def main_text(page: str) -> str:
    """Return a page's text without its navigation, sidebars, footers, forms and scripts."""
    tree: Any = HTMLTree.parse(page)
    marked = tree.document.query_selector_all("main, [role=main]")
    if len(marked) == 1 and marked[0].text.strip():
        tree = HTMLTree.parse(marked[0].html)
    _protect_lists(tree)
    site_banner = "body > header:has(a):not(:has(h1))"
    return _text(tree, main_content=True, skipped=[*_NOTE_MARKS, site_banner])


def _protect_lists(tree: Any) -> None:
    """Turn lists of plain text into ordered ones. Resiliparse takes any `<ul>` near the top of the tree for a menu."""
    if tree.body is None:
        return
    for bullets in tree.body.query_selector_all("ul"):
        linked = sum(len(link.text) for link in bullets.query_selector_all("a"))
        if linked <= _MOST_LINKS * len(bullets.text) and not bullets.attrs:
            ordered = tree.create_element("ol")
            for item in list(bullets.child_nodes):
                ordered.append_child(item)
            bullets.parent.replace_child(ordered, bullets)


def _text(tree: HTMLTree, main_content: bool, skipped: list[str]) -> str:
    return extract_plain_text(
        tree, main_content=main_content, list_bullets=False, alt_texts=False, skip_elements=skipped
    )


def saved_page_text(content: bytes) -> str:
    """Return the main text of an MHTML file, in which browsers save a page together with its images."""
    message = cast(EmailMessage, email.message_from_bytes(content, policy=email.policy.default))
    part = message.get_body(("html",))
    if part is None:
        raise ValueError("it holds no page")
    page = cast(bytes, part.get_payload(decode=True))
    return main_text(page.decode(part.get_content_charset() or declared_encoding(page) or "utf-8"))


def epub_text(package: ZipFile) -> str:
    """Return a book's chapters in reading order, without its table of contents."""
    (container,) = read_parts(package, ["META-INF/container.xml"])
    index_names = [entry.get("full-path") for entry in parse(container).iter("{*}rootfile")]
    index = parse(read_parts(package, index_names[:1])[0])
    items = {item.get("id"): item for item in index.iter("{*}item")}
    names = []
    for entry in index.iter("{*}itemref"):
        item = items[entry.get("idref")]
        if "html" in item.get("media-type", "") and "nav" not in item.get("properties", "").split():
            relative = unquote(item.get("href", ""))
            names.append(posixpath.normpath(posixpath.join(posixpath.dirname(index_names[0]), relative)))
    if _encrypted(package).intersection(names):
        raise ValueError("it is locked with DRM")
    return "\n\n".join(_chapter_text(chapter) for chapter in read_parts(package, names))


def _encrypted(package: ZipFile) -> set[str]:
    """Return the names of a book's encrypted parts. A book without DRM may still have its fonts among them."""
    if "META-INF/encryption.xml" not in package.namelist():
        return set()
    (listing,) = read_parts(package, ["META-INF/encryption.xml"])
    return {unquote(entry.get("URI", "")) for entry in parse(listing).iter("{*}CipherReference")}


def _chapter_text(chapter: bytes) -> str:
    page = chapter.decode(declared_encoding(chapter) or "utf-8")
    # Chapters are XHTML. An HTML parser would take all that follows an empty `<title/>` or `<script/>` for its content.
    page = re.sub(r"<(title|script|style|a|span)\b[^<>]*/>", "", page)
    return _text(HTMLTree.parse(page), main_content=False, skipped=[*_NOTE_MARKS, "nav"])
