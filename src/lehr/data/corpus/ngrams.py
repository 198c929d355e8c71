"""Hashes of words and of n-grams, which are runs of n words, whatever their case, spacing and punctuation."""

import unicodedata
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from lehr.data.tokens.shuffle import scrambled

Hashes = NDArray[np.uint64]
Indices = NDArray[np.int64]

# The kinds of character: one that sets words apart, one that is part of a word, and one that is a word by itself.
_GAP, _LETTER, _WORD = range(3)
_UNSPACED_SCRIPTS = ((0x3040, 0x3100), (0x3400, 0xA000), (0xF900, 0xFB00))  # Kana and Chinese characters.
_UNSPACED_ALPHABETS = ((0x0E00, 0x0F00), (0x1000, 0x10A0), (0x1780, 0x1800))  # Thai, Lao, Burmese and Khmer.
_OPERATORS = "+*/×÷^"
_QUESTION_MARKS = "?？؟"
_SENTENCE_ENDS = "\n\t.:!。：！" + _QUESTION_MARKS
_BASIC_PLANE = 0x10000
# An odd factor for each place in a word or an n-gram, so that a hash depends on the order. Sums wrap at 2**64.
_FACTORS = scrambled(np.arange(1, 129, dtype=np.uint64)) | np.uint64(1)


@cache
def _kind_by_code_point(fine: bool) -> NDArray[np.uint8]:
    """Return the kind of every character. Those past the basic plane, such as emoji, share the last entry."""
    categories = np.array([unicodedata.category(chr(code_point))[0] for code_point in range(_BASIC_PLANE)])
    kinds = np.where(np.isin(categories, ["L", "M", "N"]), _LETTER, _GAP).astype(np.uint8)
    for start, stop in _UNSPACED_SCRIPTS:
        kinds[start:stop] = _WORD
    kinds[-1] = _WORD
    if fine:
        kinds[_code_points(_OPERATORS)] = _WORD
        for start, stop in _UNSPACED_ALPHABETS:  # Their vowel and tone marks come about as often as words end.
            kinds[start:stop][categories[start:stop] == "M"] = _GAP
    return kinds


def _code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le", "replace"), "<u4")


def _run_hashes(values: NDArray[np.unsignedinteger], starts: Indices) -> tuple[Hashes, Indices]:
    """Cut some values into runs at `starts`, and return each run's hash and its length."""
    lengths = np.diff(starts, append=len(values))
    places_in_run = np.arange(len(values)) - np.repeat(starts, lengths)
    return np.add.reduceat(values * _FACTORS[places_in_run & 127], starts), lengths


class Words:
    """The words of some texts, in order.

    With `fine`, 2+3 differs from 2*3, and alphabets that are written without spaces are cut into syllables.
    """

    def __init__(self, texts: Sequence[str], fine: bool = True) -> None:
        # All texts are hashed as one string, with a line break before each.
        lowered = [text.lower() for text in texts]
        self._code_points = _code_points("\n".join(["", *lowered]))
        kinds = _kind_by_code_point(fine).take(self._code_points, mode="clip")
        in_words = np.flatnonzero(kinds != _GAP)  # Indices into the code points.
        starts_word = (kinds[in_words] == _WORD) | (kinds[in_words - 1] != _LETTER)
        word_starts = np.flatnonzero(starts_word)  # Indices into `in_words`.
        self._offsets = in_words[word_starts]

        self.hashes = scrambled(_run_hashes(self._code_points[in_words], word_starts)[0])
        text_ends = np.cumsum([len(text) + 1 for text in lowered])
        self.texts: Indices = np.searchsorted(text_ends, self._offsets, side="right")
        """For each word, the index of its text."""

    def ngrams(self, length: int, owners: Indices) -> tuple[Hashes, Indices]:
        """Return the hash and the first word of every run of `length` words with one owner, such as a text."""
        count = max(0, len(self.hashes) - length + 1)
        hashes = np.zeros(count, np.uint64)
        for place in range(length):
            hashes += self.hashes[place : place + count] * _FACTORS[place]
        starts = np.flatnonzero(owners[:count] == owners[length - 1 :])
        return hashes[starts], starts

    def short_runs(self, length: int, owners: Indices) -> tuple[Hashes, Indices, Indices]:
        """Return the hash, the first word and the count of words of each owner that is too short for an n-gram."""
        starts = np.flatnonzero(np.diff(owners, prepend=-1))
        hashes, lengths = _run_hashes(self.hashes, starts)
        is_short = lengths < length
        return hashes[is_short], starts[is_short], lengths[is_short]

    def fingerprints(self, length: int) -> Hashes:
        """Return the hashes of all n-grams, and of the texts, lines and questions that are too short for one.

        Any other short run of words may well occur by chance.
        """
        line_of_word = np.searchsorted(np.flatnonzero(self._code_points == ord("\n")), self._offsets)
        sentence_ends = np.flatnonzero(np.isin(self._code_points, _code_points(_SENTENCE_ENDS), kind="table"))
        sentence_of_word = np.searchsorted(sentence_ends, self._offsets)
        is_question = np.append(np.isin(self._code_points[sentence_ends], _code_points(_QUESTION_MARKS)), False)
        sentences, first_words, _ = self.short_runs(length, sentence_of_word)
        return np.concatenate(
            [
                self.ngrams(length, self.texts)[0],
                self.short_runs(length, self.texts)[0],
                self.short_runs(length, line_of_word)[0],
                sentences[is_question[sentence_of_word[first_words]]],
            ]
        )


def ngrams(texts: Sequence[str], length: int) -> tuple[Hashes, Indices]:
    """Return the hash of every run of `length` words, and the index of the text that each run is in."""
    words = Words(texts, fine=False)
    hashes, starts = words.ngrams(length, words.texts)
    return hashes, words.texts[starts]
