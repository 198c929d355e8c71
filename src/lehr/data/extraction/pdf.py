"""The text of a PDF. It records only where its lines stand, so they are joined into paragraphs here."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import pypdfium2

from lehr.data.extraction.pdf_lines import BROKEN_WORD, Line, lines_of

_LEAST_TEXT = 20  # Characters a page. A scanner may stamp a page number or a word on each image.
_MOST_RULES = 100  # A page without text that draws more has its letters as outlines.
_PAGE_NUMBER = re.compile(r"[-–—(\[ ]*(page )?(\d{1,5}|[ivx]{1,6})( ?(/|of) ?\d{1,5})?[-–—)\] ]*", re.IGNORECASE)
_NUMBER = re.compile(r"\d{1,9}")
_KANA = re.compile("[\u3041-\u30ff ]+")
_NOTE_MARK = re.compile(r"[\d*†‡¹²³⁴-⁹]")
_SENTENCE_END = re.compile(r"[.!?:…。！？؟][\"'’”»)\]⁰¹²³⁴-⁹]*$")
_WORD = re.compile(r"\w+(?:-\w+)*")
_INNER_HYPHEN = re.compile(r"[^\W\d]-[^\W\d]")
_BROKEN = re.compile(rf"\b(\w*){BROKEN_WORD}(\w*)")
_OUTER_MARGIN = 0.035  # Of a page's height. Browsers print the date and the address there, in small type.
_WIDEST_MARGIN = 0.25
_NEAR_PAGES = 2  # In a book, left and right pages have heads of their own.
_WIDE_GAP = 1.2  # Times the usual step from one line to the next.


Page = Sequence[Line]


class PdfText(NamedTuple):
    """A PDF's paragraphs, and the counts of `extract.Extracted`."""

    text: str
    pages: int
    unread_pages: int


def pdf_text(content: bytes) -> PdfText:
    """Read a PDF. A page is unread if it is an image with next to no text, or if a quarter of it is illegible."""
    try:
        document = pypdfium2.PdfDocument(content)
    except pypdfium2.PdfiumError as error:
        raise ValueError("it has a password" if "password" in str(error) else "it is damaged or cut short") from None
    pages: list[Page] = []
    illegible, pictures = set(), set()
    with closing(document):
        is_by_tex = "TeX" in document.get_metadata_value("Producer") + document.get_metadata_value("Creator")
        for number, page in enumerate(document):
            with closing(page):
                lines = list(lines_of(page))
                if 4 * _length([line for line in lines if not line.is_legible]) > _length(lines):
                    illegible.add(number)
                if len(lines) < 6 and _has_pictures(page):
                    pictures.add(number)
                pages.append([] if number in illegible else [line for line in lines if line.is_legible])
    pages = _without_running_heads([_without_line_numbers(page) for page in pages])
    scans = {number for number in pictures if _length(pages[number]) < _LEAST_TEXT}
    return PdfText("\n\n".join(_paragraphs(pages, is_by_tex)), len(pages), len(illegible | scans))


def _length(lines: Page) -> int:
    return sum(len(line.text) for line in lines)


def _has_pictures(page: pypdfium2.PdfPage) -> bool:
    objects = enumerate(page.get_objects())
    return any(count > _MOST_RULES or isinstance(each, pypdfium2.PdfImage) for count, each in objects)


def _without_line_numbers(page: Page) -> Page:
    """Return a page without the numbers of its lines. They rise evenly in a margin, and sentences run past them."""
    numbers = [line for line in page if _NUMBER.fullmatch(line.text)]
    prose = [line for line in page if not _NUMBER.fullmatch(line.text)]
    long_lines = [line for line in prose if len(line.text) > 30]
    running_on = [line for line in long_lines if line.text[0].isalpha() and not line.text[0].isupper()]
    if 4 * len(running_on) < len(long_lines) or not long_lines:
        return page
    left, right = min(line.left for line in long_lines), max(line.right for line in long_lines)
    counters: set[Line] = set()
    for margin in ([each for each in numbers if each.right < left], [each for each in numbers if each.left > right]):
        steps = [int(below.text) - int(above.text) for above, below in pairwise(sorted(margin, key=lambda at: at.y))]
        step = median(steps or [0])
        counts_most_lines = step * len(margin) >= len(long_lines) / 2
        if step in (1, 5, 10) and len(steps) > 1 and counts_most_lines:
            counters.update(margin)
    return [line for line in page if line not in counters]


def _without_running_heads(pages: Sequence[Page]) -> list[Page]:
    """Return the pages without their headers, footers and page numbers."""
    body_height = _body_height(pages)
    step = _usual_step(pages)
    outer = [_outer_lines(page, step) for page in pages]

    def is_running_head(line: Line, number: int) -> bool:
        if line.height > 1.15 * body_height:  # A chapter's heading.
            return False
        if line.edge < _OUTER_MARGIN and line.height < 0.9 * body_height:
            return True
        is_in_a_row = sum(abs(other.y - line.y) < line.height / 2 for other in outer[number]) > 1
        if _PAGE_NUMBER.fullmatch(line.text) and not (is_in_a_row and line.text.isalnum()):  # Or it is a table's.
            return True
        if line.edge > _WIDEST_MARGIN:
            return False
        nearby = range(max(0, number - _NEAR_PAGES), min(len(pages), number + _NEAR_PAGES + 1))
        return any(_recurs(line, other, near - number) for near in nearby if near != number for other in outer[near])

    kept: list[Page] = []
    for number, page in enumerate(pages):
        heads = {line for line in outer[number] if is_running_head(line, number)}
        kept.append([line for line in page if line not in heads])
    return kept


def _body_height(pages: Sequence[Page]) -> float:
    """Return the size of font that the middle character has."""
    return median([line.height for page in pages for line in page for _ in line.text[::8]] or [1.0])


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


def _paragraphs(pages: Sequence[Page], is_by_tex: bool) -> Iterator[str]:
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
    yield from _with_words_mended([_joined(group) for group in groups], is_by_tex)


def _with_notes_last(pages: Sequence[Page]) -> list[Line]:
    """Return the lines of all pages, with the footnotes at the end. In place, they would cut a paragraph in two."""
    body_height = _body_height(pages)
    body: list[Line] = []
    notes: list[Line] = []
    for page in map(_without_ruby, pages):
        first_small = len(page)
        while first_small > 0 and page[first_small - 1].height < 0.92 * body_height:
            first_small -= 1
        has_notes = 0 < first_small < len(page) and _NOTE_MARK.match(page[first_small].text)
        end_of_body = first_small if has_notes else len(page)
        body += page[:end_of_body]
        notes += page[end_of_body:]
    return body + notes


def _without_ruby(page: Page) -> Page:
    """Return a page without the small kana that stand just above a line, and tell how its words are read."""

    def is_reading(line: Line) -> bool:
        return any(line.height < 0.65 * base.height and 0 < base.y - line.y < 1.4 * base.height for base in page)

    return [line for line in page if not (_KANA.fullmatch(line.text) and is_reading(line))]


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
        touches = abs(line.y - last.y) < line.height / 2 and abs(line.left - last.right) < line.height / 8
        is_unspaced = _is_wide(last.text[-1]) or _is_wide(line.text[0])
        needs_no_space = ends_in_dash or line.text[0] == "—" or touches or is_unspaced
        pieces.append(line.text if needs_no_space else f" {line.text}")
    return "".join(pieces)


def _with_words_mended(texts: Sequence[str], is_by_tex: bool) -> Iterator[str]:
    """Decide for each hyphen at the end of a line whether it belongs to the word, by the rest of the document."""
    words = {word for text in texts for word in _WORD.findall(_BROKEN.sub(" ", text).lower())}
    breaks = [(start + end).lower() for text in texts for start, end in _BROKEN.findall(text)]
    # Many programs never hyphenate, and break a line only at a hyphen that the author wrote. Few of those
    # fall at the end of a line by chance, and their words do not recur without them.
    within_lines = sum(len(_INNER_HYPHEN.findall(text)) for text in texts)
    recur_whole = 4 * sum(word in words for word in breaks) > len(breaks)
    hyphenates = is_by_tex or recur_whole or len(breaks) > 2 + within_lines / 2

    def mended(match: re.Match[str]) -> str:
        start, end = match.groups()
        whole, hyphenated = start + end, f"{start}-{end}"
        if whole.lower() in words:
            return whole
        are_words = start.lower() in words and end.lower() in words
        is_compound = (
            are_words or hyphenated.lower() in words or not whole.isalpha() or (end.istitle() and start.istitle())
        )
        return whole if hyphenates and not is_compound else hyphenated

    for text in texts:
        yield _BROKEN.sub(mended, text).replace(BROKEN_WORD, "-")
