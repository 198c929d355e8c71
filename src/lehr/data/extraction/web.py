"""The text of web pages, and of EPUB books, whose chapters are pages.

A page loses only what is plainly not its body. Resiliparse and trafilatura remove more clutter, but also lists,
sections and single characters of the body. EPUB's own library, EbookLib, is under the AGPL.
"""

import codecs
import email
import email.policy
import re
from collections.abc import Callable, Iterable
from email.message import EmailMessage
from itertools import islice
from typing import Any, NamedTuple, cast

import webencodings
from lxml import etree

from lehr.data.extraction import markup
from lehr.data.extraction.markup import Markup, Role, attribute, block, cell, paragraph, row, tag, written
from lehr.data.extraction.packages import Package, beside

_DECLARATION = re.compile(rb"""<(?:meta[^>]*?charset|\?xml[^>]*?encoding)\s*=\s*["']?\s*([\w-]+)""", re.IGNORECASE)
_HEAD_BYTES = 1 << 14
# XHTML may write these as `<title/>`, and an HTML parser would take all that follows for their content.
# A browser also reads on after the end of the body, and passes over control characters. Old pages never close a font.
_MISLEADING = re.compile(
    r"<(?:title|script|style|iframe)\b[^<>]{0,999}/>|</(?:body|html)\s*>|[\0-\x08]|</?font\b[^<>]{0,999}>",
    re.IGNORECASE,
)

_SYMBOL_FONT = re.compile(r"""<font\b[^<>]{0,99}face=["']?symbol\b[^<>]{0,99}>([^<>]*)""", re.IGNORECASE)
_COMMENT = re.compile(rb"<!--.*?-->", re.DOTALL)

_CONTAINERS = "article aside center div dialog figure footer form header main menu nav section"
_PARAGRAPHS = "address blockquote caption details fieldset figcaption h1 h2 h3 h4 h5 h6 hr legend p pre summary"
_NOT_TEXT = {"button", "canvas", "iframe", "object", "script", "select", "style", "svg", "template", "title", "video"}
_GROUPS = ("div", "ul", "ol", "header", "section", "table")
_SENTENCE = 80  # Characters.
_MARKS_OF_NOTES = re.compile(r"noteref|backlink|pagebreak|footnote-?ref|footnote-?back|\b(headerlink|mw-editsection)\b")
_STYLE_RULE = re.compile(r"\.([\w-]+)\s*\{([^{}]*)\}")
_STYLES: dict[str, Role | None] = {
    r"vertical-align:\s*super|\btop:\s*-0?\.\d+em": markup.raised,
    r"vertical-align:\s*sub|(?<!-)\btop:\s*0?\.\d+em": markup.lowered,
    r"line-through": None,
    r"""font-family:\s*["']?Symbol\b""": markup.symbols,
}
_HIDDEN = re.compile(r"display:\s*none|visibility:\s*hidden", re.IGNORECASE)
_AROUND_TAGS = ("nav", "aside", "footer", "menu", "dialog")
_AROUND_ROLES = ("navigation", "complementary", "contentinfo", "banner", "search", "dialog", "menu", "doc-toc")
_CLUTTER_NAMES = re.compile(
    r"menu|side-?bar|footer|masthead|breadcrumb|cookie|consent|comment(?!ary)|recommend|newsletter|subscri|signup|login"
    r"|advert|promo|(?<!elementor-)widget(?!-)|popup|modal|pagination|navig|navbar|sharedaddy"
    # These are also parts of ordinary words.
    r"|(navi?|share|sharing)(?![a-z])|(?<![a-z])(respond|social|related|search|(ads?|tags|meta|toc|author)(?![a-z]))"
)


class _Html(Markup):
    roles = {
        **dict.fromkeys([*_CONTAINERS.split(), *_PARAGRAPHS.split()], paragraph),
        **dict.fromkeys(("table", "ul", "ol", "dl"), block),
        "tr": row,
        "li": row,
        "dt": row,
        "dd": row,
        "td": cell,
        "th": cell,
        "sup": markup.raised,
        "sub": markup.lowered,
        "br": written(markup.LINE_BREAK),
        **dict.fromkeys([*_NOT_TEXT, "textarea", "del", "s", "strike", "rt", "rp", "rtc"]),
    }

    def __init__(self, style_sheets: Iterable[str]) -> None:
        rules = [rule for sheet in style_sheets for rule in _STYLE_RULE.findall(sheet)]
        self._style_of_class = {name: style for name, style in rules if re.search("|".join(_STYLES), style)}
        self._in_pre = False
        self.left_out: set[Any] = set()

    def role(self, element: Any) -> Role | None:
        name, classes = tag(element), element.get("class", "")
        if element in self.left_out:
            return None
        if name == "script" and element.get("type", "").startswith("math/tex"):
            return lambda tex: f"${tex}$"
        if name in ("a", "sup", "span") and _is_mark_of_note(element):
            return None
        if name == "span":  # Word processors and books write these as styles.
            style = " ".join([element.get("style", ""), *filter(None, map(self._style_of_class.get, classes.split()))])
            for pattern, role in _STYLES.items():
                if style and re.search(pattern, style):
                    return role
        if name in ("ul", "ol") and tag(element.getparent()) == "li":
            return row
        return super().role(element)

    def characters(self, text: str, parent: Any) -> str:
        return text if self._in_pre else super().characters(text, parent)

    def marked(self, element: Any) -> str:
        if element.tag != "pre" or self._in_pre:
            return super().marked(element)
        self._in_pre = True
        text = super().marked(element)
        self._in_pre = False
        return text


def _is_mark_of_note(element: Any) -> bool:
    """Whether an element is a raised link within the page, or is named as a note's mark or as a page's number."""
    if element.tag == "sup":
        return any("#" in link.get("href", "") for link in (element.getparent(), *element.iter("a")))
    return bool(_MARKS_OF_NOTES.search(" ".join(element.get(key, "") for key in ("role", "epub:type", "class"))))


def _is_hidden(element: Any) -> bool:
    """MathML is hidden where an image shows the formula, and is its only text."""
    is_marked = element.get("hidden") not in (None, "until-found") or element.get("aria-hidden") == "true"
    is_hidden = is_marked or element.tag == "noscript" or _HIDDEN.search(element.get("style", ""))
    return bool(is_hidden) and element.find(".//math") is None


class _Size(NamedTuple):
    """What an element holds."""

    prose: int
    """The characters outside links."""
    linked: int
    controls: int
    """Links, buttons and the fields of forms."""
    has_sentence: bool


def _sizes(root: Any) -> dict[Any, _Size]:
    sizes: dict[Any, _Size] = {}
    for element in reversed(list(root.iter())):  # Children come before their parents.
        name, inner = element.tag, [sizes[child] for child in element]
        own = len((element.text or "").strip()) + sum(len((child.tail or "").strip()) for child in element)
        prose, linked, controls, sentences = map(sum, zip((own, 0, 0, own > _SENTENCE), *inner, strict=True))
        is_control = name in ("button", "input", "select", "textarea")
        if is_control or name in _NOT_TEXT:
            sizes[element] = _Size(0, 0, is_control, False)
        elif name == "a" and element.get("href") is not None:
            sizes[element] = _Size(0, prose + linked, controls + 1, False)
        elif name == "h1":  # A title may link to its own page.
            sizes[element] = _Size(prose + linked, 0, controls, True)
        else:
            sizes[element] = _Size(prose, linked, controls, sentences > 0)
    return sizes


def _is_list_of_links(element: Any, size: _Size) -> bool:
    return element.tag in _GROUPS and size.linked > 2 * size.prose and not size.has_sentence


def _is_around_the_body(element: Any) -> bool:
    """Whether an element says so itself. Sphinx and pandoc write notes as `aside` too."""
    says_so = element.tag in _AROUND_TAGS or element.get("role") in _AROUND_ROLES
    is_credit = element.tag == "footer" and tag(element.getparent()) in ("blockquote", "figure")
    return (
        says_so
        and not is_credit
        and not re.search("note|admonition", element.get("class", "") + element.get("role", ""))
    )


def _heading(element: Any) -> str:
    return "".join(text for each in islice(element.iterchildren("h1", "h2", "h3", "h4"), 1) for text in each.itertext())


def _is_one_of_sections(element: Any) -> bool:
    """Whether a neighbour or the parent is a section of the same kind, as in a paper or a manual."""
    near = (*islice(element.itersiblings(), 2), *islice(element.itersiblings(preceding=True), 2), element.getparent())
    kind = element.tag, element.get("class")
    return any(each is not None and (each.tag, each.get("class")) == kind and _heading(each) for each in near)


def _is_named_as_clutter(element: Any, size: _Size) -> bool:
    """A name alone is no evidence: a restaurant has a `menu`, and a manual has a section on `search`."""
    if not size.controls or element.tag not in (*_GROUPS, "form", "p"):
        return False
    name = element.get("id", "").lower()
    heading = _heading(element)
    is_named_by_heading = re.findall(r"\w+", name) == re.findall(r"\w+", heading.lower())
    if heading and (is_named_by_heading or (size.has_sentence and _is_one_of_sections(element))):
        name = ""
    return element.tag == "form" or bool(_CLUTTER_NAMES.search(f"{name} {element.get('class', '').lower()}"))


def _outermost(root: Any, is_wanted: Callable[[Any], bool]) -> list[Any]:
    found = []
    walk = etree.iterwalk(root, events=("start",))
    for _, element in walk:
        if is_wanted(element):
            found.append(element)
            walk.skip_subtree()
    return found


def _body(root: Any) -> tuple[Any, list[Any]]:
    """Return the element that holds a page's body, and the parts of it to leave out.

    What is kept is set against the page's prose. While that is under a quarter, the least certain rule is given up.
    """
    sizes = _sizes(root)
    marked = root.xpath("//main[not(ancestor::main)] | //*[@role='main'][not(ancestor::main or .//main)]")
    main = marked[0] if len(marked) == 1 else root
    with_paragraphs = {each.getparent() for each in main.iter("p") if sizes[each].has_sentence} - {root.find("body")}

    def is_no_prose(element: Any) -> bool:
        size = sizes[element]
        is_shown_by_script = size.prose > 0.9 * sizes[root].prose
        is_in_the_text = element.tag in ("ul", "ol", "table") and element.getparent() in with_paragraphs
        return (_is_list_of_links(element, size) and not is_in_the_text) or (
            _is_hidden(element) and not is_shown_by_script
        )

    def is_around(element: Any) -> bool:
        is_the_body = sizes[element].prose > 0.75 * sizes[root].prose
        return is_no_prose(element) or (_is_around_the_body(element) and not is_the_body)

    def is_clutter(element: Any) -> bool:
        is_minor = sizes[element].prose < sizes[main].prose / 2
        return is_around(element) or (is_minor and _is_named_as_clutter(element, sizes[element]))

    def prose_without(body: Any, left_out: list[Any]) -> int:
        return sizes[body].prose - sum(sizes[element].prose for element in left_out)

    no_prose = _outermost(root, is_no_prose)
    for body, is_left_out in ((main, is_clutter), (main, is_around), (root, is_around)):
        left_out = _outermost(body, is_left_out)
        if prose_without(body, left_out) > prose_without(root, no_prose) / 4:
            return body, left_out
    return root, no_prose


def _tree(page: str) -> Any:
    parser = etree.HTMLParser(encoding="utf-8", remove_comments=True, remove_pis=True, huge_tree=True)
    page = _SYMBOL_FONT.sub(r"<span style='font-family: Symbol'>\1</span>", page)
    root = etree.fromstring(_MISLEADING.sub("", page).encode(), parser)
    if parser.error_log.filter_types(etree.ErrorTypes.ERR_RESOURCE_LIMIT):  # The parser has dropped the rest.
        raise RecursionError
    if root is None:
        return etree.Element("html")
    for rows in root.xpath("//*[tr/*[@colspan or @rowspan]]"):
        _fill_merged_cells(rows)
    return root


def _fill_merged_cells(rows: Any) -> None:
    """Add an empty cell for each place that a merged one covers, so that the others stay in their columns."""
    covered_until: dict[int, int] = {}  # By column, the first row that is free again.
    for number, line in enumerate(rows.iterchildren("tr")):
        column = 0
        for each in list(line.iterchildren("td", "th")):
            while covered_until.get(column, 0) > number:
                each.addprevious(etree.Element("td"))
                column += 1
            width, height = (
                int(match[0]) if (match := re.match(r"[1-9]\d?", each.get(key, ""))) else 1
                for key in ("colspan", "rowspan")
            )
            covered_until |= dict.fromkeys(range(column, column + width), number + height)
            column += 1


def _style_sheets(root: Any) -> list[str]:
    return [element.text or "" for element in root.iter("style")]


def decoded_page(page: bytes, encoding: str = "utf-8", errors: str = "strict") -> str:
    """Decode a page as a browser does: by its byte-order mark, else as it declares, else in `encoding`."""
    declaration = _DECLARATION.search(_COMMENT.sub(b"", page[:_HEAD_BYTES]))
    declared = declaration and webencodings.lookup(declaration[1].decode())
    if declared:  # It cannot be UTF-16, as the name was legible as ASCII.
        encoding = "utf-8" if declared.name.startswith("utf-16") else declared.codec_info.name
    return webencodings.decode(page, webencodings.Encoding(encoding, codecs.lookup(encoding)), errors)[0]


def page_text(page: bytes, encoding: str = "utf-8") -> str:
    """Return a page's text without its navigation, sidebars, footers, forms and scripts."""
    text = _main_text(decoded_page(page, encoding, "replace"))
    if "\ufffd" in text:  # A wrong byte does no harm in a script or a menu. For one in the text, this raises.
        decoded_page(page, encoding)
    return text


def _main_text(page: str) -> str:
    root = _tree(page)
    html = _Html(_style_sheets(root))
    body, left_out = _body(root)
    html.left_out.update(left_out)
    return markup.plain_text(html.marked(body))


def whole_text(page: str, style_sheets: Iterable[str] = ()) -> str:
    """Return all that shows of a page that has nothing around its body, as a chapter or a letter."""
    root = _tree(page)
    html = _Html([*style_sheets, *_style_sheets(root)])
    html.left_out.update(_outermost(root, lambda element: element.tag == "nav" or _is_hidden(element)))
    return markup.plain_text(html.marked(root))


def saved_page_text(content: bytes) -> str:
    """Return the main text of an MHTML file, in which browsers save a page together with its images."""
    message = cast(EmailMessage, email.message_from_bytes(content, policy=email.policy.default))
    part = message.get_body(("html",))
    if part is None:
        raise ValueError("it holds no page")
    return page_text(cast(bytes, part.get_payload(decode=True)), part.get_content_charset("utf-8"))


def epub_text(content: bytes) -> str:
    """Return a book's chapters in reading order, without its table of contents."""
    package = Package(content)
    index_name = attribute(package.xml("META-INF/container.xml").find(".//{*}rootfile"), "full-path")
    index = package.xml(index_name)
    items = {item.get("id"): item for item in index.iter("{*}item")}
    names = []
    for entry in index.iter("{*}itemref"):
        item = items[entry.get("idref")]
        if "html" in item.get("media-type", "") and "nav" not in item.get("properties", "").split():
            names.append(beside(index_name, item.get("href", "")))
    if "META-INF/encryption.xml" in package:  # A book without DRM may still have its fonts in there.
        encrypted = package.xml("META-INF/encryption.xml").iter("{*}CipherReference")
        if {beside("", entry.get("URI", "")) for entry in encrypted}.intersection(names):
            raise ValueError("it is locked with DRM")
    sheets = [package.read(name).decode(errors="replace") for name in package.namelist() if name.endswith(".css")]
    text = "\n\n".join(whole_text(decoded_page(package.read(name)), sheets) for name in names)
    chapters = [item for item in items.values() if re.search("html|dtbook", item.get("media-type", ""))]
    unlisted = {
        beside(index_name, item.get("href", "")) for item in chapters if "nav" not in item.get("properties", "")
    }
    package.require_most(text, unread=unlisted.difference(names))
    return text
