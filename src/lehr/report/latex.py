"""Tables as LaTeX that fits the text width of a plain `article`, and a document of all tables and figures.

A table needs booktabs alone. It is never scaled, which would make it illegible. One that is too wide wraps its text,
then goes without its optional columns, and at last continues in a further part that repeats the first column.
"""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lehr.report.layout import Column, Record, Table, one_line

# Widths are in ems of \small. An article's line has 35.6 of them at 12 points, and more at 10 and 11.
_LINE = 35.4
_GAP = 0.9
_NARROWEST_TEXT = 6.0
_COMFORTABLE_TEXT = 10.0  # Optional columns give way before text is wrapped to less than this.
_LINES_A_PART = 38  # A tabular cannot break across pages, so a long table is several.
# Computer Modern's widths, rounded up. Digits and all else that is not listed count as 0.51 em or, beyond Latin, as 1.
_WIDTHS = {
    **dict.fromkeys("il.,:;!|'[]", 0.28),
    **dict.fromkeys(" fj-", 0.34),
    **dict.fromkeys("rst()I_", 0.4),
    **dict.fromkeys("cez", 0.45),
    **dict.fromkeys("bdhknpquvxy", 0.56),
    **dict.fromkeys("ABCDEFGHJKLNOPQRSTUVXYZw+=<>&@−±×", 0.79),
    **dict.fromkeys("m%#", 0.84),
    **dict.fromkeys("MW", 1.03),
}
_BOLD, _ITALIC = 1.16, 1.15
_GREEK = {
    letter: rf"$\{unicodedata.name(letter).split()[-1].lower().replace('lamda', 'lambda')}$"
    for letter in "αβγδεζηθικλμνξπρστυφχψω"
}
_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "−": "$-$",
    "–": r"\textendash{}",
    "≤": r"$\le$",
    "≥": r"$\ge$",
    "≈": r"$\approx$",
    "Δ": r"$\Delta$",
    **_GREEK,
    # At the start of a row, these would be read as options of the line break before it.
    **{character: f"{{{character}}}" for character in "[]*"},
    **{character: f"\\{character}" for character in "&%$#_{}"},
}
_MARKS = {"best": r"\textbf{{{}}}", "tie": r"\underline{{{}}}", None: "{}"}
_POWER = re.compile(r"(?<=\d)e\+?(-?)0*(\d+)")


def escape(text: str) -> str:
    """Return LaTeX that prints a text as it is."""
    return re.sub("-(?=-)", "-{}", "".join(_ESCAPES.get(character, character) for character in text))


def _width(text: str) -> float:
    return sum(_WIDTHS.get(character, 0.51 if character < "\u0250" else 1) for character in text)


def _pieces(text: str, room: float) -> list[str]:
    """Cut a text where a line may break. A name breaks after its punctuation, and anywhere if it has none."""
    pieces = re.findall(r".+?(?:[ /]|[-_.:](?=[^\d ])|$)", text)
    return [part for piece in pieces for part in (piece if _width(piece.strip()) > room else [piece])]


class _Cell(NamedTuple):
    """Some LaTeX, such as a cell or a whole tabular, and the lines that it takes."""

    latex: str
    lines: int


def _wrapped(text: str, room: float, place: str, is_figure: bool) -> _Cell:
    """Return a text that takes at most some room. `place` aligns its top or its bottom line with the row."""
    if _width(text) <= room:
        return _Cell(escape(text), 1)
    pieces, lines, used = _pieces(text, room), 1, 0.0
    for piece in pieces:
        if used + _width(piece.strip()) > room:
            lines, used = lines + 1, 0.0
        used += _width(piece)
    breakable = "".join(escape(piece) + ("" if piece.endswith(" ") else r"\allowbreak{}") for piece in pieces[:-1])
    ragged = r"\raggedleft" if is_figure else r"\raggedright"
    return _Cell(rf"\parbox[{place}]{{{room:.1f}em}}{{{ragged}\strut {breakable}{escape(pieces[-1])}\strut}}", lines)


class _Sized(NamedTuple):
    """A column, with the width that it would like and the width that it needs."""

    column: Column
    natural: float
    needed: float

    @classmethod
    def of(cls, column: Column, table: Table) -> "_Sized":
        heading = one_line(column.heading)
        cells = [(column.typeset(record), column.mark(record)) for record in table.records]
        if column.write:  # A power of ten is set wider than it is typed.
            cells = [(_POWER.sub(r" × 10\2", text), mark) for text, mark in cells]
        widest = max((_width(text) * (_BOLD if mark == "best" else 1) for text, mark in cells), default=0)
        longest_word = max((_width(piece.strip()) for piece in _pieces(heading, _LINE)), default=0)
        natural = max(widest, _width(heading)) + 0.1
        needed = max(widest if column.write else _NARROWEST_TEXT, min(longest_word, _COMFORTABLE_TEXT)) + 0.1
        return cls(column, natural, min(natural, needed))

    def room(self, most_for_text: float) -> float:
        """Return its width, if no column of text, and no heading, gets more than so much."""
        return max(self.needed, min(self.natural, most_for_text / 3 if self.column.write else most_for_text))


def _fits(columns: Sequence[_Sized], most_for_text: float) -> bool:
    return sum(each.room(most_for_text) + _GAP for each in columns) - _GAP <= _LINE


def _parts(table: Table) -> list[list[_Sized]]:
    """Return the columns of each part of a table."""
    shown = [each for each in table.columns if any(each.text(record) not in ("", "-") for record in table.records)]
    shown = [each for each in shown if each.key != table.grouped_by]
    all_columns = [_Sized.of(column, table) for column in shown or table.columns]
    columns = [each for each in all_columns if not each.column.is_optional]
    for optional in (each for each in all_columns if each.column.is_optional):
        if _fits([*columns, optional], _COMFORTABLE_TEXT):
            columns = [each for each in all_columns if each in columns or each is optional]
    if _fits(columns, _NARROWEST_TEXT):
        return [columns]
    first, *others = columns
    parts = [[first]]
    for each in others:
        if not _fits([*parts[-1], each], _COMFORTABLE_TEXT):
            parts.append([first])
        parts[-1].append(each)
    return parts


def _tabulars(table: Table, columns: list[_Sized]) -> list[_Cell]:
    most_for_text = next((half / 2 for half in range(200, 0, -1) if _fits(columns, half / 2)), 0)
    rooms = [(each.column, int(10 * each.room(most_for_text)) / 10) for each in columns]
    headings = [_wrapped(one_line(column.heading), room, "b", bool(column.write)) for column, room in rooms]

    heading = _row(headings)
    pages: list[list[_Cell]] = [[]]
    group = ""
    for record in table.records:
        row = _row([_cell(column, record, room) for column, room in rooms])
        previous, group = group, one_line(record.get(table.grouped_by) or "")
        text = _wrapped(group, _LINE / _ITALIC, "t", is_figure=False)
        title = _Cell(rf"\multicolumn{{{len(rooms)}}}{{@{{}}l@{{}}}}{{\itshape {text.latex}}} \\", text.lines)
        rows = [title, row] if group != previous else [row]
        if pages[-1] and _height([heading, *pages[-1], *rows]) > _LINES_A_PART:
            pages.append([])
            rows = [title, row] if group else [row]
        pages[-1] += rows

    alignments = "".join("r" if column.write else "l" for column, _ in rooms)
    head = [rf"\begin{{tabular}}{{@{{}}{alignments}@{{}}}}", r"\toprule", heading.latex, r"\midrule"]
    foot = [r"\bottomrule", r"\end{tabular}"]
    texts = ["\n".join([*head, *(row.latex for row in rows), *foot]) for rows in pages]
    # The rules and the space below them take two lines.
    return [_Cell(text, _height([heading, *rows]) + 2) for text, rows in zip(texts, pages, strict=True)]


def _cell(column: Column, record: Record, room: float) -> _Cell:
    if not column.write:
        return _wrapped(column.typeset(record), room, "t", is_figure=False)
    figure = _POWER.sub(r"$\\times10^{\1\2}$", escape(column.typeset(record)))
    return _Cell(_MARKS[column.mark(record)].format(figure), 1)


def _row(cells: Sequence[_Cell]) -> _Cell:
    return _Cell(" & ".join(cell.latex for cell in cells) + r" \\", max(cell.lines for cell in cells))


def _height(cells: Sequence[_Cell]) -> int:
    return sum(cell.lines for cell in cells)


def _laid_out(table: Table) -> list[_Cell]:
    return [each for part in _parts(table) for each in _tabulars(table, part)]


def tabular(table: Table) -> str:
    """Write a table for a document that uses booktabs. The caption is a comment."""
    body = "\\par\\medskip\n\\noindent".join(each.latex for each in _laid_out(table))
    comment = f"% {table.full_caption}\n" if table.caption else ""
    return f"{comment}{{\\small\\setlength{{\\tabcolsep}}{{{_GAP / 2}em}}%\n\\noindent{body}\\par}}\n"


def document(tables: Mapping[str, Table], figures: Mapping[str, str]) -> str:
    """Write an article of some tables, and of figures with their captions. Both are given by their paths."""
    lines = [
        "% Every table and figure, as it will be printed. In results/, run: pdflatex tables/report.tex",
        r"\documentclass{article}",
        r"\usepackage{booktabs,caption,graphicx}",
        r"\captionsetup[table]{position=top}",
        r"\setlength{\emergencystretch}{\linewidth}",
        r"\begin{document}",
    ]

    def caption(text: str) -> str:
        return r"\allowbreak{}".join(map(escape, _pieces(one_line(text), 20)))

    for path, table in tables.items():
        is_short = _height(_laid_out(table)) <= _LINES_A_PART  # A float cannot hold a table of several pages.
        place, heading = ("table", r"\caption") if is_short else ("center", r"\captionof{table}")
        start = r"\begin{table}[htp]\centering" if is_short else r"\clearpage\begin{center}"
        lines += [start, f"{heading}{{{caption(table.full_caption)}}}", rf"\input{{{path}}}", rf"\end{{{place}}}"]
    for number, (path, text) in enumerate(figures.items()):
        if number % 12 == 0:  # LaTeX holds only so many floats.
            lines.append(r"\clearpage")
        # 3.25 inches is a column's width in most papers that have two.
        image = rf"\includegraphics[width=3.25in,height=0.85\textheight,keepaspectratio]{{{path}}}"
        lines += [r"\begin{figure}[htp]\centering", image, rf"\caption{{{caption(text)}}}", r"\end{figure}"]
    return "\n".join([*lines, r"\end{document}", ""])
