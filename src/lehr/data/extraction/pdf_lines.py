"""The lines of a PDF's page. PDFium, Chromium's engine, gives its characters, and their places tell the rest: which
letter an accent stands over, which digits are an exponent, and which letters are one ligature.
"""

import ctypes
import math
import re
import unicodedata
from collections.abc import Iterator
from contextlib import closing
from itertools import groupby
from typing import Any, NamedTuple

from pypdfium2 import raw

from lehr.data.extraction.markup import lowered, raised

BROKEN_WORD = "\ufffe"
"""Stands for a hyphen at the end of a line, until it is known whether the word has one of its own."""

# PDFium writes a hyphen that ends a line as one of two marks, and no line break after it.
_LINE = re.compile("[^\r\n\x02\ufffe]+[\x02\ufffe]?")
# It also ends a line where the baseline jumps, as around an exponent.
_NEW_LINE = re.compile("(?<=\\S)\r\n(?= ?\\S)")
_NUMBERS_AT_ENDS = re.compile(r"^\s*\d{1,5}(?= )|(?<= )\d{1,5}\s*$")
_LIGATURE = re.compile("[\ufb00-\ufdff\ufe70-\ufefc]")  # With the forms that Arabic letters take within a word.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\uffff]")
_RIGHT_TO_LEFT = re.compile("[\u05d0-\u05f2\u0621-\u064a\u066e-\u06d3]{2,}")
_COMBINING = dict(
    zip("`´ˆ˜¯˘˙¨˚˝ˇ¸˛", "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327\u0328", strict=True)
)
_ACCENT = re.compile(f"[{''.join(_COMBINING)}]")
_WORD_OR_NUMBER = re.compile(r"\W?([A-Z]?[a-z]*[aeiouy][a-z'-]*|\d[\d.,]*)\W{0,2}")
_DIGITS = re.compile(r"[-−–+]?\d+")


class Line(NamedTuple):
    """A line of a page. Lengths are in points."""

    text: str
    left: float
    right: float
    y: float
    """From the top of the page down to the line's baseline."""
    height: float
    """The size of its font."""
    edge: float
    """Its distance from the top or the bottom of the page, as a share of the page's height."""
    is_legible: bool
    """False if its characters are the numbers of glyphs, in a font that does not say which letters they show."""


def lines_of(page: Any) -> Iterator[Line]:
    """Yield a page's lines in the order in which the file draws them, which is nearly always that of reading.

    A number that stands apart at a line's start or end is a line of its own.
    """
    _, page_bottom, _, page_top = page.get_bbox()
    with closing(page.get_textpage()) as text_page:
        characters = _Characters(text_page)
        for start, stop in characters.spans():
            text = _plain("".join(characters.mended[start:stop]))
            if not text:
                continue
            first, last = start, stop - 1
            # A line may start or end with a note's mark, which is small and raised.
            middle = first + len(characters.text[start : (start + stop) // 2 + 1].rstrip()) - 1
            places = (first, middle, last)
            size, baseline = sorted((characters.size(place), characters.origin(place)[1]) for place in places)[1]
            ends = [*characters.extent(first), *characters.extent(last)]
            is_unmapped = sum(raw.FPDFText_HasUnicodeMapError(text_page.raw, place) == 1 for place in places) > 1
            yield Line(
                text=text,
                left=min(ends),
                right=max(ends),
                y=page_top - baseline,
                height=max(1.0, size),
                edge=min(page_top - baseline, baseline - page_bottom) / max(1.0, page_top - page_bottom),
                is_legible=not is_unmapped or _is_like_words(text),
            )


def _is_like_words(text: str) -> bool:
    """TeX's bitmap fonts have no map either, but number their glyphs as ASCII does."""
    words = [word for word in text.split() if _WORD_OR_NUMBER.fullmatch(word)]
    return len(text) < 12 or sum(len(word) + 1 for word in words) > len(text) / 3


class _Characters:
    """A page's characters, by PDFium's index."""

    def __init__(self, text_page: Any) -> None:
        self._page = text_page
        self.text = text_page.get_text_range()
        if len(self.text) != text_page.count_chars():  # The index must find a character's place.
            codes = (raw.FPDFText_GetUnicode(text_page.raw, index) for index in range(text_page.count_chars()))
            self.text = "".join(chr(min(code, 0x10FFFF)) for code in codes)
        self.text = _NEW_LINE.sub(self._line_break, self.text)
        self.mended = list(self.text)
        """What each stands for, which may be nothing."""
        self._join_accents()
        self._order_ligatures()
        self._mark_scripts()

    def origin(self, index: int) -> tuple[float, float]:
        x, y = ctypes.c_double(), ctypes.c_double()
        raw.FPDFText_GetCharOrigin(self._page.raw, index, x, y)
        return x.value, y.value

    def extent(self, index: int) -> tuple[float, float]:
        left, _, right, _ = self._page.get_charbox(index, loose=True)
        return left, right

    def size(self, index: int) -> float:
        """Return the size of a character's font as it is printed."""
        matrix = raw.FS_MATRIX()
        raw.FPDFText_GetMatrix(self._page.raw, index, matrix)
        return raw.FPDFText_GetFontSize(self._page.raw, index) * math.hypot(matrix.c, matrix.d)

    def spans(self) -> Iterator[tuple[int, int]]:
        """Yield where each line starts and stops, without the spaces at its ends."""
        for line in _LINE.finditer(self.text):
            start = line.start()
            for number in _NUMBERS_AT_ENDS.finditer(line[0]):
                space = line.start() + (number.end() if number.start() == 0 else number.start() - 1)
                before, after = self._trimmed(start, space), self._trimmed(space, line.end())
                if before[0] < before[1] and after[0] < after[1] and self._gap(before[1] - 1, after[0]) > 0.6:
                    yield before
                    start = space
            yield self._trimmed(start, line.end())

    def _trimmed(self, start: int, stop: int) -> tuple[int, int]:
        text = self.text[start:stop]
        return start + len(text) - len(text.lstrip()), start + len(text.rstrip())

    def _gap(self, before: int, after: int) -> float:
        """Return the room between two characters, in sizes of the larger one's font."""
        return (self.extent(after)[0] - self.extent(before)[1]) / max(1.0, self.size(before), self.size(after))

    def _line_break(self, match: re.Match[str]) -> str:
        """Where the row goes on after a break, blank that out. The text keeps its length."""
        before, after = match.start() - 1, match.end() + (self.text[match.end()] == " ")
        rise = self.origin(after)[1] - self.origin(before)[1]
        if (
            abs(rise) > 0.6 * max(self.size(before), self.size(after))
            or not -0.2 < (gap := self._gap(before, after)) < 0.6
        ):
            return match[0]
        return "\0 " if gap > 0.12 else "\0\0"

    def _join_accents(self) -> None:
        """TeX's first fonts draw an accent apart from its letter, before it or after it."""
        for accent in _ACCENT.finditer(self.text):
            index = accent.start()
            centre = sum(self.extent(index)) / 2
            for letter in (index + 1, index - 1):
                if self.text[letter : letter + 1].isalpha() and self.text[letter] not in _COMBINING:
                    left, right = self.extent(letter)
                    if left < centre < right:
                        accented = self.mended[letter].replace("ı", "i") + _COMBINING[accent[0]]
                        self.mended[index], self.mended[letter] = "", unicodedata.normalize("NFC", accented)
                        break

    def _order_ligatures(self) -> None:
        """PDFium turns right-to-left text round by characters, which also reverses the letters of one glyph."""
        for word in _RIGHT_TO_LEFT.finditer(self.text):
            for _, of_glyph in groupby(range(*word.span()), self.origin):
                first, *others = of_glyph
                glyph = slice(first, first + 1 + len(others))
                self.mended[glyph] = reversed(self.mended[glyph])

    def _mark_scripts(self) -> None:
        """Find the digits that are smaller than the character before them, and stand above or below its baseline."""
        for number in _DIGITS.finditer(self.text):
            start, stop = number.span()
            baseline = self.origin(stop - 1)[1]
            first = stop - 1
            while first > start and abs(self.origin(first - 1)[1] - baseline) < 0.5:
                first -= 1
            base = first - 3 if self.text[first - 2 : first] == "\0\0" else first - 1
            if base < 0 or self.text[base].isspace():
                continue
            size, rise = self.size(base), baseline - self.origin(base)[1]
            if 0.05 * size < abs(rise) < 0.7 * size and self.size(first) < 0.9 * size:
                script = (raised if rise > 0 else lowered)(self.text[first:stop])
                self.mended[first:stop] = [script, *[""] * (stop - first - 1)]


def _plain(text: str) -> str:
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "ignore")  # PDFium counts an emoji's halves apart.
    text = _LIGATURE.sub(lambda ligature: unicodedata.normalize("NFKC", ligature[0]), text)
    is_broken = text.endswith(("\x02", "\ufffe"))
    text = " ".join(_UNPRINTABLE.sub("", text.rstrip("\ufffe")).split())
    return text + BROKEN_WORD if is_broken else text
