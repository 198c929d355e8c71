"""Whether a reply contains an answer. Both are compared as words, whatever their case, spacing and punctuation."""

import re
import unicodedata
from functools import cache
from typing import NamedTuple

from lehr.data.corpus.leaks import UNSPACED_ALPHABETS, UNSPACED_SCRIPTS

_THOUSANDS = re.compile(r",(?=\d{3}(?!\d))")


class Word(NamedTuple):
    """A word, a number with its sign and decimals, or one character of a script that has no spaces."""

    text: str
    """In lower case, and without commas between thousands."""
    start: int
    end: int


@cache
def _word_pattern() -> re.Pattern[str]:
    unspaced = "".join(f"{chr(start)}-{chr(stop - 1)}" for start, stop in (*UNSPACED_SCRIPTS, *UNSPACED_ALPHABETS))
    # To `re`, a vowel sign or a combining accent is no part of a word.
    marks = "".join(mark for mark in map(chr, range(0x10000)) if unicodedata.category(mark)[0] == "M")
    number = r"(?:(?<![\w)])[-−])?\d+(?:[.,:/]\d+)*"
    return re.compile(rf"{number}|[{unspaced}]|(?:(?![{unspaced}])(?:[^\W\d_]|[{marks}]))+")


def words_of(text: str) -> list[Word]:
    """Return the words of a text, with their places in it."""
    words = []
    for match in _word_pattern().finditer(text):
        plain = unicodedata.normalize("NFKC", match[0]).casefold().replace("−", "-")
        words.append(Word(_THOUSANDS.sub("", plain), *match.span()))
    return words


def spaced(text: str) -> str:
    """Return a text's words with a space on both sides of each, so that `in` finds only whole words."""
    return f" {' '.join(word.text for word in words_of(text))} "


def contains(reply: str, answer: str) -> bool:
    """Whether a reply has an answer's words in a row. "It was 1987." has `1987`, and has neither `19` nor `87`."""
    if len(answer) == 1 and answer.isupper():  # A choice's letter, which the article "a" must not pass for.
        return any(reply[word.start : word.end] == answer for word in words_of(reply))
    if not words_of(answer):
        return answer in reply
    return spaced(answer) in spaced(reply)
