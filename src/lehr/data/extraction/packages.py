"""Documents that are zip files of XML."""

import io
import posixpath
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote
from zipfile import ZipFile

from lxml import etree

from lehr.data.extraction.limits import MAX_BYTES, MostlyUnread

# The first bytes of Microsoft's old container. Word wraps a .docx in one when it encrypts it.
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"
_LITTLE_TEXT = 1000
# Entities stay unexpanded, so a document can neither name other files nor balloon.
_PARSER = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True, huge_tree=True)


class Package(ZipFile):
    """A document's parts, by name."""

    def __init__(self, content: bytes) -> None:
        if content.startswith(_OLD_OFFICE):
            raise ValueError("it has a password, or is in Office's old format. Save it again, with no password")
        super().__init__(io.BytesIO(content))
        self._bytes_left = MAX_BYTES

    def read(self, name: Any, pwd: bytes | None = None) -> bytes:
        """Unpack a part, unless the parts come to more than the limit. `zipfile` never gives more than it lists."""
        self._bytes_left -= self.getinfo(name).file_size
        if self._bytes_left < 0:
            raise MemoryError
        return super().read(name, pwd)

    def require_most(self, text: str, unread: Iterable[str]) -> None:
        """Raise if the parts of the body that could not be read hold more than the text that could."""
        held = sum(len(re.sub(rb"<[^<>]*>|\s+(?=\s)", b"", self.read(name))) for name in unread if name in self)
        if held > max(len(text.encode()), _LITTLE_TEXT):
            raise MostlyUnread

    def __contains__(self, name: str) -> bool:
        return name in self.NameToInfo

    def xml(self, name: str) -> Any:
        """Return a part's root element."""
        return etree.fromstring(self.read(name), _PARSER)

    def related(self, name: str, *kinds: str) -> dict[str, str]:
        """Return the parts of some kinds that a part of an Office file refers to, by their ids. "" is the package."""
        listing = posixpath.join(posixpath.dirname(name), "_rels", f"{posixpath.basename(name)}.rels")
        relations = self.xml(listing) if listing in self else []
        found = [each for each in relations if each.get("Type", "").rpartition("/")[2] in kinds]
        return {each.get("Id"): target for each in found if (target := beside(name, each.get("Target", ""))) in self}


def beside(name: str, link: str) -> str:
    """Return the name of the part that a link in another part leads to."""
    return posixpath.normpath(posixpath.join("/", posixpath.dirname(name), unquote(link))).lstrip("/")
