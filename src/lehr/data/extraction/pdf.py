"""The text of a PDF. PDFium, Chromium's engine, gives each line with its place, and the lines are joined into
paragraphs here, since a PDF records only where they stand.
"""

import ctypes
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

import pypdfium2
import pypdfium2.raw

from lehr.data.extraction.zipped_xml import MAX_PAGES, TooLarge

# PDFium writes a hyphen that ends a line as one of two marks, and no line break after it.
_LINE = re.compile("[^\r\n\x02\ufffe]+[\x02\ufffe]?")
_LIGATURE = re.compile("[\ufb00-\ufb06]")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\uffff]")
_LEAST_TEXT = 20  # Characters a page. A scanner may stamp a page number or a word on each image.

BROKEN_WORD = "\ufffe"
"""Stands for a hyphen at the end of a line, until it is known whether the word has one of its own."""

_PAGE_NUMBER = re.compile(r"[-–—(\[ ]*(page )?(\d{1,5}|[ivx]{1,6})( ?(/|of) ?\d{1,5})?[-–—)\] ]*", re.IGNORECASE)
_NUMBER = re.compile(r"\d{1,9}")
_NOTE_MARK = re.compile(r"[\d*†‡]")
_SENTENCE_END = re.compile(r"[.!?:…。！？][\"'’”»)\]]*$")
_WORD = re.compile(r"\w+(?:-\w+)*")
_BROKEN = re.compile(rf"\b(\w*){BROKEN_WORD}(\w*)")
_OUTER_MARGIN = 0.035  # Of a page's height. Browsers print the date and the address there, and no body text.
_NEAR_PAGES = 2  # In a book, left and right pages have heads of their own.
_WIDE_GAP = 1.2  # Times the usual step from one line to the next.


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


Page = Sequence[Line]


def pdf_text(content: bytes) -> str | None:
    """Return a PDF's paragraphs, or None if its pages are images with no text to speak of."""
    try:
        document = pypdfium2.PdfDocument(content)
    except pypdfium2.PdfiumError as error:
        raise ValueError("it has a password" if "password" in str(error) else "it is damaged or cut short") from None
    with closing(document):
        if len(document) > MAX_PAGES:
            raise TooLarge(f"it has more than the limit of {MAX_PAGES:,} pages. Split it")
        pages = []
        has_images = False
        for page in document:
            with closing(page):
                pages.append(list(_lines(page)))
                images = page.get_objects(filter=[pypdfium2.raw.FPDF_PAGEOBJ_IMAGE])
                has_images = has_images or next(images, None) is not None
    text = "\n\n".join(_paragraphs(_without_running_heads(pages)))
    is_scan = has_images and len(text) < _LEAST_TEXT * len(pages)
    return None if is_scan else text


def _lines(page: Any) -> Iterator[Line]:
    """Yield a page's lines in the order in which the file draws them, which is nearly always that of reading."""
    _, page_bottom, _, page_top = page.get_bbox()
    with closing(page.get_textpage()) as text_page:
        characters = _characters(text_page)
        for match in _LINE.finditer(characters):
            text = match[0].strip()
            if not _plain(text):
                continue
            first = match.start() + match[0].index(text[0])
            last = first + len(text) - 1
            left_of_first, _, right_of_first, _ = text_page.get_charbox(first, loose=True)
            left_of_last, _, right_of_last, _ = text_page.get_charbox(last, loose=True)
            # A line may start or end with a note's mark, which is small and raised.
            middle = first + len(text[: len(text) // 2 + 1].rstrip()) - 1
            size, baseline = sorted(_size_and_baseline(text_page, place) for place in (first, middle, last))[1]
            yield Line(
                text=_plain(text),
                left=min(left_of_first, left_of_last),
                right=max(right_of_first, right_of_last),
                y=page_top - baseline,
                height=max(1.0, size),
                edge=min(page_top - baseline, baseline - page_bottom) / max(1.0, page_top - page_bottom),
            )


def _size_and_baseline(text_page: Any, index: int) -> tuple[float, float]:
    """Return the size of a character's font as it is printed, and the height at which the character stands."""
    matrix = pypdfium2.raw.FS_MATRIX()
    x, y = ctypes.c_double(), ctypes.c_double()
    pypdfium2.raw.FPDFText_GetMatrix(text_page.raw, index, matrix)
    pypdfium2.raw.FPDFText_GetCharOrigin(text_page.raw, index, x, y)
    return pypdfium2.raw.FPDFText_GetFontSize(text_page.raw, index) * math.hypot(matrix.c, matrix.d), y.value


def _characters(text_page: Any) -> str:
    """Return a page's text with one character for each that PDFium counts, so that an index finds its place."""
    count = text_page.count_chars()
    text = text_page.get_text_range()
    if len(text) == count:
        return text
    return "".join(chr(pypdfium2.raw.FPDFText_GetUnicode(text_page.raw, index)) for index in range(count))


def _plain(text: str) -> str:
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "ignore")  # PDFium counts an emoji's halves apart.
    text = _LIGATURE.sub(lambda ligature: unicodedata.normalize("NFKC", ligature[0]), text)
    is_broken = text.endswith(("\x02", "\ufffe"))
    text = " ".join(_UNPRINTABLE.sub("", text.rstrip("\ufffe")).split())
    return text + BROKEN_WORD if is_broken else text


def _without_running_heads(pages: Sequence[Page]) -> list[Page]:
    """Return the pages without their headers, footers and page numbers."""
    body_height = _body_height(pages)
    step = _usual_step(pages)
    outer = [_outer_lines(page, step) for page in pages]

    def is_running_head(line: Line, number: int) -> bool:
        if line.height > 1.15 * body_height:  # A chapter's heading.
            return False
        if line.edge < _OUTER_MARGIN or _PAGE_NUMBER.fullmatch(line.text):
            return True
        nearby = range(max(0, number - _NEAR_PAGES), min(len(pages), number + _NEAR_PAGES + 1))
        return any(_recurs(line, other, near - number) for near in nearby if near != number for other in outer[near])

    kept: list[Page] = []
    for number, page in enumerate(pages):
        heads = {line for line in outer[number] if is_running_head(line, number)}
        kept.append([line for line in page if line not in heads])
    return kept


def _body_height(pages: Sequence[Page]) -> float:
    return median([line.height for page in pages for line in page] or [1.0])


def _outer_lines(page: Page, step: float) -> list[Line]:
    """Return the one or two rows at the top and at the bottom of a page, where a gap sets them apart from the rest."""
    outer = [line for line in page if line.edge < _OUTER_MARGIN]
    for from_edge in (sorted(page, key=lambda line: line.y), sorted(page, key=lambda line: -line.y)):
        for count, (line, following) in enumerate(pairwise(from_edge), 1):
            if abs(line.y - from_edge[0].y) > 1.5 * step * line.height:
                break
            if abs(following.y - line.y) > _WIDE_GAP * step * line.height:
                outer += from_edge[:count]
                break
    return outer if len(page) > 1 else list(page)


def _recurs(line: Line, other: Line, pages_later: int) -> bool:
    """Whether a line of another page stands at the same height, and has the same words or its page's number."""
    if abs(line.y - other.y) > line.height / 2:
        return False
    if any(number + pages_later in _numbers_at_ends(other) for number in _numbers_at_ends(line)):
        return True
    same_words = _NUMBER.sub("", line.text) == _NUMBER.sub("", other.text)
    numbers = zip(_NUMBER.findall(line.text), _NUMBER.findall(other.text), strict=False)
    return same_words and all(int(there) - int(here) in (0, pages_later) for here, there in numbers)


def _numbers_at_ends(line: Line) -> list[int]:
    words = line.text.split()
    return [int(word) for word in (words[0], words[-1]) if _NUMBER.fullmatch(word)]


def _usual_step(pages: Sequence[Page]) -> float:
    """Return the distance from one line of a paragraph to the next, in heights of a line."""
    steps: Counter[float] = Counter()
    for page in pages:
        for line, following in pairwise(page):
            step = round((following.y - line.y) / line.height, 1)
            if 0.7 < step < 3 and following.text[:1].islower():  # Such a line surely goes on with a paragraph.
                steps[step] += 100
            elif 0.7 < step < 2:
                steps[step] += 1
    return steps.most_common(1)[0][0] if steps else 1.2


class _Columns:
    """Where the text's columns end on the right."""

    def __init__(self, lines: Sequence[Line]) -> None:
        self.rights_by_left: dict[int, list[float]] = defaultdict(list)
        for line in lines:
            self.rights_by_left[self._band(line)].append(line.right)
        self.ends: dict[int, float] = {}

    @staticmethod
    def _band(line: Line) -> int:
        return round(line.left / 20)

    def end_for(self, line: Line) -> float:
        """Return how far the full lines reach that start about where this one does. A few may stick out further."""
        band = self._band(line)
        if band not in self.ends:
            rights = sorted(right for near in range(band - 2, band + 3) for right in self.rights_by_left[near])
            self.ends[band] = rights[len(rights) * 9 // 10]
        return self.ends[band]


def _paragraphs(pages: Sequence[Page]) -> Iterator[str]:
    """Yield whole paragraphs, also where one runs on into the next column or page."""
    lines = _with_notes_last(pages)
    step = _usual_step(pages)
    columns = _Columns(lines)
    groups: list[list[Line]] = []
    for line in lines:
        if groups and not _starts_paragraph(groups[-1], line, step, columns):
            groups[-1].append(line)
        else:
            groups.append([line])
    yield from _with_words_mended([_joined(group) for group in groups])


def _with_notes_last(pages: Sequence[Page]) -> list[Line]:
    """Return the lines of all pages, with the footnotes at the end. In place, they would cut a paragraph in two."""
    body_height = _body_height(pages)
    body: list[Line] = []
    notes: list[Line] = []
    for page in pages:
        first_small = len(page)
        while first_small > 0 and page[first_small - 1].height < 0.92 * body_height:
            first_small -= 1
        has_notes = 0 < first_small < len(page) and _NOTE_MARK.match(page[first_small].text)
        end_of_body = first_small if has_notes else len(page)
        body += page[:end_of_body]
        notes += page[end_of_body:]
    return body + notes


def _starts_paragraph(paragraph: Sequence[Line], line: Line, step: float, columns: _Columns) -> bool:
    last = paragraph[-1]
    if last.text.endswith(BROKEN_WORD):
        return False
    drop = (line.y - last.y) / max(line.height, last.height)
    if abs(drop) < 0.5:  # It goes on in the same row, as after a note's mark.
        return False
    is_below = drop > 0
    if is_below and drop > _WIDE_GAP * step:
        return True
    ends_sentence = _SENTENCE_END.search(last.text) is not None
    if line.text[0].islower() and not ends_sentence:
        return False
    if not 0.87 < line.height / last.height < 1.15:
        return True
    # The second line of a list's item is indented too, so an indent counts only after a sentence has ended.
    if is_below and ends_sentence and line.left - last.left > line.height / 2:
        return True
    first_word = line.text[0] if _is_wide(line.text[0]) else line.text.split()[0]
    # The first word would have fitted on the line before. Its width is only estimated, so it gets room to spare.
    first_word_width = (line.right - line.left) * (len(first_word) + 1) / len(line.text)
    return last.right + 1.3 * first_word_width + line.height / 2 < columns.end_for(last)


def _is_wide(character: str) -> bool:
    """Whether a character is Chinese or Japanese. Their lines break anywhere, and not at spaces as Korean ones do."""
    is_korean = unicodedata.name(character, "").startswith("HANGUL")
    return unicodedata.east_asian_width(character) in "WF" and not is_korean


def _joined(lines: Sequence[Line]) -> str:
    pieces = [lines[0].text]
    for last, line in pairwise(lines):
        ends_in_dash = last.text[-1] in f"{BROKEN_WORD}-—" and not last.text[-2:].startswith(" ")
        needs_no_space = ends_in_dash or line.text[0] == "—" or _is_wide(last.text[-1]) or _is_wide(line.text[0])
        pieces.append(line.text if needs_no_space else f" {line.text}")
    return "".join(pieces)


def _with_words_mended(texts: Sequence[str]) -> Iterator[str]:
    """Decide for each hyphen at the end of a line whether it belongs to the word, by the rest of the document."""
    words = {word for text in texts for word in _WORD.findall(_BROKEN.sub(" ", text).lower())}
    breaks = [(start + end).lower() for text in texts for start, end in _BROKEN.findall(text)]
    # Many programs never hyphenate, and break a line only at a hyphen that the author wrote.
    hyphenates = 4 * sum(word in words for word in breaks) > len(breaks)

    def mended(match: re.Match[str]) -> str:
        start, end = match.groups()
        whole, hyphenated = start + end, f"{start}-{end}"
        if whole.lower() in words:
            return whole
        are_words = start.lower() in words and end.lower() in words
        return whole if hyphenates and hyphenated.lower() not in words and not are_words else hyphenated

    for text in texts:
        yield _BROKEN.sub(mended, text).replace(BROKEN_WORD, "-")
