"""Documents that are zip files of XML, and the limits that are checked before anything is unpacked or parsed."""

from typing import Any
from zipfile import ZipFile

from lehr.data.io.text_stream import BadRow

MAX_BYTES = 200_000_000
"""For a document's file, and for the markup that it unpacks to. Parsing takes several times that in memory."""
MAX_PAGES = 20_000


class TooLarge(BadRow):
    """A document past a limit."""

    def __init__(self, message: str) -> None:
        super().__init__(message, "too large")


def require_size(size: int) -> None:
    """Refuse a document of too many bytes."""
    if size > MAX_BYTES:
        raise TooLarge(f"it holds more than a document's limit of {MAX_BYTES:,} bytes. Split it, or save it as text")


def read_parts(package: ZipFile, names: list[str]) -> list[bytes]:
    """Unpack some parts of a document that is a zip file. `zipfile` never gives more than the sizes that it lists."""
    require_size(sum(package.getinfo(name).file_size for name in names))
    return [package.read(name) for name in names]


def parse(content: bytes) -> Any:
    """Return the root element. Entities stay unexpanded, so a document can neither name other files nor balloon."""
    from lxml import etree  # `extract` imports this module also where the extra is missing.

    parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
    return etree.fromstring(content, parser)


def tag(element: Any) -> str:
    """Return an element's name without its namespace, which differs between the versions of a format."""
    return element.tag.rpartition("}")[2] if isinstance(element.tag, str) else ""
