"""A record's right answers, and whether a reply contains one, as words, whatever their case and punctuation."""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

from lehr.data.corpus.leaks import UNSPACED_ALPHABETS, UNSPACED_SCRIPTS
from lehr.data.records import Record, as_text, only_names_a_field
from lehr.data.sft.messages import Unusable, parse_cell
from lehr.params.data import Reading

_HANGUL = (0xAC00, 0xD7A4)  # Korean has spaces, but joins its particles to the word before.
_UNSPACED = "".join(
    f"{chr(start)}-{chr(stop - 1)}" for start, stop in (*UNSPACED_SCRIPTS, *UNSPACED_ALPHABETS, _HANGUL)
)
UNSPACED_CHARACTER = re.compile(f"[{_UNSPACED}]")
_THOUSANDS = r"[,\u00a0\u202f](?=\d{3}(?!\d))"
_IDLE_IN_A_NUMBER = re.compile(rf"{_THOUSANDS}|^0+(?=\d)|\.0+$|(?<=\.\d)0+$|(?<=\.\d\d)0+$")
_CLAUSE_END = re.compile(r"[,;:.!?\n，；：。！？]")
_IN_A_LIST = re.compile(r"[ ,/，、]*(\w+ ?)?")  # Between two entries stands at most one word, such as "or".


class Word(NamedTuple):
    """A word, a number with its sign and decimals, or one character of a script that has no spaces."""

    text: str
    """In lower case. A number has no marks between thousands, and no zeros that add nothing."""
    start: int
    end: int


@cache
def _word_pattern() -> re.Pattern[str]:
    # To `re`, a vowel sign or a combining accent is no part of a word.
    marks = "".join(mark for mark in map(chr, range(0x10000)) if unicodedata.category(mark)[0] == "M")
    apart = rf"(?<![^\W{_UNSPACED}])(?<![).])"  # After a word or a number, these are a hyphen and a full stop.
    number = rf"(?:{apart}[-−–])?(?:(?<![\w.])\.)?\d+(?:(?:[.,:/]|{_THOUSANDS})\d+)*"
    suffix = r"(?:(?:\+\+?|#|-)(?![\w-]))?"  # As in C++ and B-.
    return re.compile(
        rf"(?P<number>{number})|[{_UNSPACED}]|(?:[^\W\d_{_UNSPACED}]|(?![{_UNSPACED}])[{marks}])+{suffix}"
    )


def words_of(text: str) -> list[Word]:
    """Return the words of a text, with their places in it."""
    words = []
    for match in _word_pattern().finditer(text):
        plain = re.sub("^[−–]", "-", _IDLE_IN_A_NUMBER.sub("", match[0])) if match["number"] else match[0]
        plain = unicodedata.normalize("NFKC", plain).casefold()
        words.append(Word(re.sub(r"^(-?)\.", r"\g<1>0.", plain), *match.span()))
    return words


def _with_letters(text: str) -> tuple[str, ...]:
    """Return a text's words, of which a single letter keeps its case. So the article "a" is not the choice A."""
    return tuple(
        text[word.start] if word.end - word.start == 1 and word.text.isalpha() else word.text for word in words_of(text)
    )


def _is_number(words: tuple[str, ...]) -> bool:
    return len(words) == 1 and words[0][-1].isdigit()


def spaced(text: str) -> str:
    """Return a text's words with a space on both sides of each, so that `in` finds only whole words."""
    return f" {' '.join(word.text for word in words_of(text))} "


def contains(reply: str, answer: str) -> bool:
    """Whether a reply has an answer's words in a row. "It was 1987." has `1987`, and has neither `19` nor `87`."""
    if len(answer) == 1 and answer.isupper():
        return answer in _with_letters(reply)
    if not words_of(answer):
        return answer in reply
    return spaced(answer) in spaced(reply)


class KnownAnswers:
    """The right answers of all of a task's questions, to tell which of them a reply gives.

    If they are all numbers, any number is taken for one of them.
    """

    def __init__(self, answers: Iterable[str]) -> None:
        self._phrases = set(map(_with_letters, answers)) - {()}
        self._lengths = sorted({len(phrase) for phrase in self._phrases}, reverse=True)
        self._are_numbers = bool(self._phrases) and all(map(_is_number, self._phrases))

    def named_in(self, text: str) -> list[str]:
        """Return those that a text names, in order. Of two that start at one word, the longer counts."""
        return [mention.text for mention in self._mentions(text)]

    def _mentions(self, text: str) -> list[Word]:
        spans, words, mentions, place = words_of(text), _with_letters(text), [], 0
        while place < len(words):
            starts = (words[place : place + length] for length in self._lengths)
            phrase = next(filter(self._is_known, starts), ())
            if phrase:
                mentions.append(Word(" ".join(phrase), spans[place].start, spans[place + len(phrase) - 1].end))
            place += len(phrase) or 1
        return mentions

    def _is_known(self, phrase: tuple[str, ...]) -> bool:
        return phrase in self._phrases or (self._are_numbers and _is_number(phrase))

    def given_in(self, reply: str, question: str) -> str | None:
        """Return the one answer that a reply gives: the last that it names, unless that only restates the question.

        The first mention of one of the question's own gives way to what its clause names before. So "5 is the sum of 2
        and 3" gives 5, "28 is smaller than 42" gives 28, and a mere list of them, such as "28 or 42", gives none. The
        right answer plays no part in this, so no reply can do better than a single guess.
        """
        mentions, asked = self._mentions(reply), self.named_in(question)
        named = [mention.text for mention in mentions]
        gaps = [reply[first.end : second.start] for first, second in pairwise(mentions)]
        is_listed = False
        for place in reversed(range(len(named))):
            if named[place] not in asked or named[place] in named[:place]:
                return named[place]
            follows_in_list = place > 0 and bool(_IN_A_LIST.fullmatch(gaps[place - 1]))
            if place == 0 or (_CLAUSE_END.search(gaps[place - 1]) and not follows_in_list):
                return None if is_listed else named[place]
            is_listed = follows_in_list
        return None

    def gives_another(self, reply: str, question: str, answers: Iterable[str]) -> bool:
        """Whether a reply names some of them, and yet the one that it gives is none of `answers`."""
        return bool(self.named_in(reply)) and not self.is_among(self.given_in(reply, question), answers)

    @staticmethod
    def is_among(named: str | None, answers: Iterable[str]) -> bool:
        """Whether one that was named is any of some answers."""
        return any(named == " ".join(_with_letters(answer)) for answer in answers)


def answers_in(record: Record, template: str, options: Reading) -> list[str]:
    """Return the right answers that a template gives. If it is just one field, and that holds a list, each entry is."""
    value = record.get(template[1:-1]) if only_names_a_field(template) else None
    if isinstance(value, float) and value.is_integer():  # pandas saves 4 as 4.0 in a column with gaps or fractions.
        return [str(int(value))]
    if isinstance(value, list):
        return [as_text(entry) for entry in value]
    in_table = record.from_header or bool(options.columns)  # Then every cell is text.
    listed = list_in_text(value) if in_table and isinstance(value, str) else None
    # A cell such as [1, 2, 3] is more likely one answer than three.
    if isinstance(listed, list) and listed and all(isinstance(entry, str) for entry in listed):
        return listed
    return [record.fill(template)]


def list_in_text(text: str) -> Any:
    """Return the list that a table's cell spells out, or else None."""
    with suppress(Unusable):
        return parse_cell(text, "the cell") if text.lstrip().startswith("[") else None
    return None
