"""The text of Word, PowerPoint and OpenDocument files, as it shows with every tracked change accepted.

pandoc and anydoc read these too, but both lose the words under ruby in Word's files. anydoc turns 10⁸ into 108, and
pandoc takes a gigabyte and ten seconds for five megabytes of text.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from lehr.data.extraction import markup, web
from lehr.data.extraction.markup import Markup, Role, attribute, block, cell, paragraph, row, tag, written
from lehr.data.extraction.packages import Package, beside

_OFF = ("0", "false", "off", "none", "noStrike")
Properties = dict[str, str]


class _OfficeMarkup(Markup):
    """What the formats share: styles that inherit from others, and notes and text boxes inside paragraphs."""

    def __init__(self, styles: Mapping[str, tuple[str, Properties]]) -> None:
        """`styles` has the parent and the own properties of each, by its name."""
        self._styles = styles
        self._inserts: list[str] | None = None

    def style(self, name: str) -> Properties:
        """Return a style's properties, with those that it inherits."""
        lineage: dict[str, Properties] = {}
        while name in self._styles and name not in lineage:
            parent, lineage[name] = self._styles[name]
            name = parent
        return {key: value for properties in reversed(lineage.values()) for key, value in properties.items()}

    def marked(self, element: Any) -> str:
        """A paragraph or a table inside a paragraph comes after it, where it cuts no sentence in two."""
        role = self.roles.get(tag(element))
        if role not in (paragraph, block):
            return super().marked(element)
        outer = self._inserts
        self._inserts = [] if role is paragraph else None
        text = super().marked(element) + "".join(self._inserts or [])
        self._inserts = outer
        if outer is None:
            return text
        outer.append(text)
        return ""


class _OfficeOpenXml(_OfficeMarkup):
    """Word's and PowerPoint's."""

    roles = {
        "p": paragraph,
        "tbl": block,
        "tr": row,
        "tc": cell,
        "tab": written("\t"),
        "ptab": written("\t"),
        "noBreakHyphen": written("-"),
        **dict.fromkeys(("br", "cr"), written(markup.LINE_BREAK)),
        # Formatting, deleted text, ruby's readings, and the second copy of a text box that is kept for older programs.
        **dict.fromkeys(("pPr", "rPr", "lstStyle", "del", "moveFrom", "rt", "Fallback")),
    }

    def characters(self, text: str, parent: Any) -> str:
        if tag(parent) != "t":
            return ""
        fonts = (each for look in parent.itersiblings("{*}rPr", preceding=True) for each in look)
        is_symbol = any(
            "Symbol" in (attribute(each, "ascii"), each.get("typeface")) for each in fonts if tag(each) != "sym"
        )
        return markup.symbols(text) if is_symbol else text

    def role(self, element: Any) -> Role | None:
        name = tag(element)
        if name == "r":
            return self._role_of_run(element)
        if name == "p" and self._runs_on(element):
            return markup.start_of_next
        if name == "sym" and attribute(element, "font") == "Symbol":
            return written(markup.symbols(chr(int(attribute(element, "char"), 16))))
        if name == "tc":
            return partial(cell, columns=int(attribute(element.find("{*}tcPr/{*}gridSpan"), "val", "1")))
        if name == "sp" and attribute(element.find(".//{*}ph"), "type") in ("sldNum", "dt", "ftr", "hdr"):
            return None
        return super().role(element)

    def _role_of_run(self, run: Any) -> Role | None:
        own = _properties(run.find("{*}rPr"))
        paragraph_style = attribute(run.getparent().find("{*}pPr/{*}pStyle"), "val")
        found = self.style(paragraph_style) | self.style(own.get("rStyle", "")) | own
        if any(found.get(key, "0") not in _OFF for key in ("vanish", "strike", "dstrike")):
            return None
        rise = {"superscript": 1, "subscript": -1}.get(found.get("vertAlign", ""), 0)
        return _script(rise or float(found.get("baseline", "0").rstrip("%")))

    @staticmethod
    def _runs_on(element: Any) -> bool:
        """Whether a paragraph is the start of the next: a drop cap, or one whose end a tracked change deleted."""
        is_drop_cap = attribute(element.find("{*}pPr/{*}framePr"), "dropCap", "none") != "none"
        return is_drop_cap or element.find("{*}pPr/{*}rPr/{*}del") is not None


def _properties(element: Any) -> Properties:
    """Word writes a run's properties as elements, and PowerPoint as attributes."""
    if element is None:
        return {}
    return {tag(child): attribute(child, "val", "on") for child in element} | dict(element.attrib)


def _script(rise: float) -> Role:
    return markup.raised if rise > 0 else markup.lowered if rise < 0 else markup.inline


def _main_part(package: Package) -> str:
    for name in package.related("", "officeDocument").values():
        return name
    raise ValueError("it has no body")


def docx_text(content: bytes) -> str:
    """Return a Word file's body, and then its diagrams and notes. Headers, footers and comments are left out."""
    package = Package(content)
    body = _main_part(package)
    styles = {
        attribute(style, "styleId"): (attribute(style.find("{*}basedOn"), "val"), _properties(style.find("{*}rPr")))
        for name in package.related(body, "styles").values()
        for style in package.xml(name).iterfind("{*}style")
    }
    word = _OfficeOpenXml(styles)
    notes = [name for name in ("word/footnotes.xml", "word/endnotes.xml") if name in package]
    parts = [body, *package.related(body, "diagramData").values(), *notes]
    texts = [markup.plain_text(word.marked(package.xml(name))) for name in parts]
    # A program that exports to Word may only wrap a file of another format.
    wrapped = package.related(body, "aFChunk").values()
    readers: dict[str, Callable[[bytes], str]]
    readers = {"htm": web.page_text, "html": web.page_text, "mht": web.saved_page_text}
    reader_of = {name: readers.get(name.rpartition(".")[2]) for name in wrapped}
    text = "\n\n".join([*texts, *(read(package.read(name)) for name, read in reader_of.items() if read)])
    package.require_most(text, unread=[name for name, read in reader_of.items() if not read])
    return text


def pptx_text(content: bytes) -> str:
    """Return the slides that a presentation shows, each with its speaker's notes."""
    package = Package(content)
    index = _main_part(package)
    slides = package.related(index, "slide")

    def shown() -> Iterator[Any]:
        for entry in package.xml(index).iterfind("{*}sldIdLst/{*}sldId"):
            name = next(slides[value] for key, value in entry.items() if key.endswith("}id"))
            slide = package.xml(name)
            if slide.get("show") not in _OFF:
                yield slide
                yield from map(package.xml, package.related(name, "diagramData", "notesSlide").values())

    return markup.plain_text("".join(map(_OfficeOpenXml({}).marked, shown())))


class _OpenDocument(_OfficeMarkup):
    roles = {
        "p": paragraph,
        "h": paragraph,
        "table": block,
        "table-row": row,
        "table-cell": cell,
        "covered-table-cell": cell,
        "tab": written("\t"),
        "line-break": written(markup.LINE_BREAK),
        **dict.fromkeys(("tracked-changes", "annotation", "hidden-text", "ruby-text", "note-citation", "page-number")),
        **dict.fromkeys(("title", "desc", "binary-data", "index-title-template")),
        **dict.fromkeys(("header-decl", "footer-decl", "date-time-decl")),
    }

    def __init__(self, package: Package, content: Any) -> None:
        self._package = package
        styles = {}
        for root in (*([package.xml("styles.xml")] if "styles.xml" in package else []), content):
            for style in root.iter("{*}style"):
                parts = style.iterchildren("{*}text-properties", "{*}drawing-page-properties")
                settings = [each for part in parts for each in part.items()]
                properties = {key.rpartition("}")[2]: value for key, value in settings}
                styles[attribute(style, "name")] = attribute(style, "parent-style-name"), properties
        super().__init__(styles)

    def characters(self, text: str, parent: Any) -> str:
        is_symbol = re.fullmatch(r"Symbol\d*", self.style(attribute(parent, "style-name")).get("font-name", ""))
        text = super().characters(text, parent)
        return markup.symbols(text) if is_symbol else text

    def role(self, element: Any) -> Role | None:
        name = tag(element)
        if name == "page" and self.style(attribute(element, "style-name")).get("visibility") == "hidden":
            return None
        if name == "frame" and attribute(element, "class") in ("header", "footer", "date-time", "page-number"):
            return None
        if name == "object":  # An equation is a document of its own, in a folder.
            part = beside("", f"{attribute(element, 'href')}/content.xml")
            if part in self._package and tag(root := self._package.xml(part)) == "math":
                return written(markup.formula(root))
        if name == "s":
            return written(" " * int(attribute(element, "c") or 1))
        if name == "section" and attribute(element, "display") == "none":
            return None
        if name not in ("span", "p", "h"):
            return super().role(element)
        style = self.style(attribute(element, "style-name"))
        if style.get("display") == "none" or style.get("text-line-through-style", "none") != "none":
            return None
        position = style.get("text-position", "0").split()[0]
        rise = {"super": 1, "sub": -1}.get(position) or float(position.rstrip("%"))
        return _script(rise) if name == "span" else paragraph


def open_document_text(content: bytes) -> str:
    """Return the body of an OpenDocument text or presentation, with each note after its paragraph."""
    package = Package(content)
    if "META-INF/manifest.xml" in package and b"encryption-data" in package.read("META-INF/manifest.xml"):
        raise ValueError("it has a password")
    root = package.xml("content.xml")
    return markup.plain_text("".join(map(_OpenDocument(package, root).marked, root.iterfind("{*}body"))))
