"""From a tree of elements to its text. A format says what each element does to the text inside it: its role.

Roles mark where the text breaks by control characters, which no document's text has. Where several meet, as at the end
of a paragraph in a cell in a row, the strongest counts.
"""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

Role = Callable[[str], str]

_BLOCK, _ROW, _CELL, _PARAGRAPH, LINE_BREAK, SPACE, _NO_BREAK = "\1\2\3\4\5\6\7"
_BREAKS = re.compile("\6[\1-\6]+|[\1-\5][\1-\6]*")
_SUPERSCRIPTS = dict(zip("0123456789+-−–=()ni", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁻⁼⁽⁾ⁿⁱ", strict=True))
_SUBSCRIPTS = dict(zip("0123456789+-−–=()", "₀₁₂₃₄₅₆₇₈₉₊₋₋₋₌₍₎", strict=True))
# These mean the same on the line: the ends of ordinals and of abbreviations, and marks such as †.
_NO_EXPONENT = re.compile(r"st|nd|rd|th|er|[eè]?re|[eè]?me|nde|lle|TM|\W*")
# What the Symbol font draws for each code. Word also writes those codes from U+F000 on.
_SYMBOLS = {
    0x20: " !∀#∃%&∋()∗+,−./0123456789:;<=>?≅ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ[∴]⊥_‾αβχδεφγηιϕκλμνοπθρστυϖωξψζ{|}∼",
    0xA1: "ϒ′≤⁄∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…⏐⎯↵ℵℑℜ℘⊗⊕∅∩∪⊃⊇⊄⊂⊆∈∉∠∇®©™∏√⋅¬∧∨⇔⇐⇑⇒⇓◊⟨®©™∑",
    0xF1: "⟩∫",
}
_SYMBOL_OF = {
    plane + code: symbol
    for start, run in _SYMBOLS.items()
    for code, symbol in enumerate(run, start)
    for plane in (0, 0xF000)
}
# TeX for the elements of MathML and of Office's equations, from that of their children in order.
_FORMULAS = {
    ("mfrac", "f"): r"\frac{{{0}}}{{{1}}}",
    ("msup", "mover", "sSup", "limUpp"): "{base}^{{{1}}}",
    ("msub", "munder", "sSub", "limLow"): "{base}_{{{1}}}",
    ("msubsup", "munderover", "sSubSup"): "{base}_{{{1}}}^{{{2}}}",
    ("sPre",): "{{}}_{{{0}}}^{{{1}}}{2}",
    ("msqrt",): r"\sqrt{{{all}}}",
    ("mroot",): r"\sqrt[{1}]{{{0}}}",
    ("rad",): r"\sqrt[{0}]{{{1}}}",
    ("nary",): "{operator}_{{{0}}}^{{{1}}} {2}",
    ("func",): "{0} {1}",
    ("bar",): r"\overline{{{0}}}",
    ("acc",): "{base}{accent}",
    ("mfenced", "d"): "{open}{listed}{close}",
    ("mtable", "m", "eqArr"): r"\begin{{matrix}}{rows}\end{{matrix}}",
    ("mtr", "mr"): "{cells}",
    ("semantics",): "{0}",
    ("del", "moveFrom", "mphantom"): "",
}
_FORMULA_OF = {name: template for names, template in _FORMULAS.items() for name in names}


def inline(text: str) -> str:
    """The role of any element that has no other."""
    return text


def paragraph(text: str) -> str:
    """Set a text apart by blank lines, unless it is all of a cell or of a list's item."""
    return f"{_PARAGRAPH}{text}{_PARAGRAPH}"


def start_of_next(text: str) -> str:
    """Start a paragraph that the next one goes on with."""
    return f"{_PARAGRAPH}{text}{_NO_BREAK}"


def block(text: str) -> str:
    """Set a table or a list apart."""
    return f"{_BLOCK}{text}{_BLOCK}"


def row(text: str) -> str:
    """Give a table's row or a list's item a line of its own."""
    return f"{_ROW}{text}{_ROW}"


def cell(text: str, columns: int = 1) -> str:
    """End a cell with a tab for each column that it takes."""
    return text + _CELL * columns


def written(characters: str) -> Role:
    """Return the role of an element that stands for some characters."""
    return lambda text: characters + text


def symbols(text: str) -> str:
    """Write what the Symbol font shows. There, 5 mg reads 5 μg."""
    return text.translate(_SYMBOL_OF)


def raised(text: str) -> str:
    """Write a superscript so that it cannot join the number before it: 10⁸, or e^(2x)."""
    return text if _NO_EXPONENT.fullmatch(text.strip(f" {SPACE}")) else _script(text, _SUPERSCRIPTS, "^")


def lowered(text: str) -> str:
    """Do the same for a subscript: H₂O, or v_(max)."""
    return _script(text, _SUBSCRIPTS, "_")


def _script(text: str, characters: Mapping[str, str], sign: str) -> str:
    script = text.strip(f" {SPACE}")
    if not script or _BREAKS.search(script):  # An unclosed <sup> holds the rest of its page.
        return text
    if set(script) <= characters.keys():
        return text.replace(script, "".join(map(characters.__getitem__, script)))
    return text.replace(script, sign + script if len(script) == 1 else f"{sign}({script})")


def tag(element: Any) -> str:
    """Return an element's name without its namespace, which differs between the versions of a format."""
    return _local_name(element.tag) if isinstance(element.tag, str) else ""


@lru_cache(maxsize=4096)
def _local_name(name: str) -> str:
    return name.rpartition("}")[2].rpartition(":")[2]


def attribute(element: Any, name: str, default: str = "") -> str:
    """Return an attribute of any namespace. The element may be None."""
    items = () if element is None else element.items()
    return next((value for key, value in items if _local_name(key) == name), default)


class Markup:
    """A format. A subclass gives its `roles`, and extends `role` for those that depend on more than a name."""

    roles: Mapping[str, Role | None] = {}
    """By an element's name. None leaves it out."""

    def role(self, element: Any) -> Role | None:
        """Return what an element does to its text."""
        return self.roles.get(tag(element), inline)

    def characters(self, text: str, parent: Any) -> str:
        """Return what the characters directly inside an element stand for. As in HTML, white space is one space."""
        return re.sub(r"[ \t\r\n\f]+", SPACE, text)

    def marked(self, element: Any) -> str:
        """Return an element's text, with its breaks as marks."""
        if tag(element) in ("math", "oMath"):
            return formula(element)
        role = self.role(element)
        if role is None:
            return ""
        pieces = [self.characters(element.text, element)] if element.text else []
        for child in element:
            pieces.append(self.marked(child))
            if child.tail:
                pieces.append(self.characters(child.tail, element))
        return role("".join(pieces))


def plain_text(marked: str) -> str:
    """Turn the marks of breaks into white space."""
    marked = re.sub(f"{_NO_BREAK}{_PARAGRAPH}?", "", marked)
    return _BREAKS.sub(_white_space, marked).replace(SPACE, " ").strip(" \n")


def _white_space(match: re.Match[str]) -> str:
    marks = match[0]
    if _BLOCK in marks or _ROW in marks:
        empty_cells = marks.rpartition(_ROW)[2].count(_CELL) if _ROW in marks else 0
        return ("\n\n" if _BLOCK in marks else "\n") + "\t" * empty_cells
    if _CELL in marks:
        return "\t" * marks.count(_CELL)
    return "\n\n" if _PARAGRAPH in marks else "\n" * marks.count(LINE_BREAK) or " "


def formula(element: Any) -> str:
    """Return an equation as TeX between dollars. Its bare characters would turn 1/2 into 12."""
    sources = [each.text or "" for each in element.iter() if each.get("encoding") == "application/x-tex"]
    tex = " ".join((sources[0] if sources else _tex(element)).split())
    return f"${tex}$" if tex else ""


def _tex(element: Any) -> str:
    name = tag(element)
    # Office keeps an element's settings in a child whose name ends in Pr.
    children = [_tex(child) for child in element if not tag(child).endswith("Pr")]
    if name not in _FORMULA_OF:
        own = re.sub(r"([{}])", r"\\\1", re.sub("[\u2061-\u2064]", " ", element.text or ""))  # Invisible operators.
        return "".join(children) if children else own
    settings = {tag(each): attribute(each, "val") for each in element.iterfind(f"{{*}}{name}Pr/*")}
    settings |= element.attrib
    if name == "rad" and len(children) == 1:
        children.insert(0, "")
    template = _FORMULA_OF[name]
    if settings.get("type") == "noBar" or settings.get("linethickness") in ("0", "0pt", "0px"):
        template = r"{{{0}\atop {1}}}"
    if name == "eqArr" and len(children) == 1:
        template = "{0}"
    first = children[0] if children else ""
    tex = template.format(
        *children,
        *[""] * 3,
        base=first if len(first) == 1 else f"{{{first}}}",
        all="".join(children),
        rows=r" \\ ".join(children),
        cells=" & ".join(children),
        listed=settings.get("sepChr", "|" if name == "d" else ",").join(children),
        open=settings.get("begChr", settings.get("open", "(")).replace("{", r"\{"),
        close=settings.get("endChr", settings.get("close", ")")).replace("}", r"\}"),
        operator=settings.get("chr", "∫"),
        accent=settings.get("chr", "\u0302"),
    )
    return re.sub(r"[_^]\{\}|(?<=\\sqrt)\[\]", "", tex)
