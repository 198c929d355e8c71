"""Finding the text that two sets have in common, by the hashes of their n-grams.

One set is small enough to keep as a `HashSet`. The other is read a batch at a time, and may have any size.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from lehr.data.corpus.ngrams import Hashes, Indices, Words

MOST_CHARACTERS = 50_000_000
"""How much of a held-out set is looked for in order to take it out of the training text."""
_BATCH_CHARACTERS = 1 << 20
_FILTER_BITS = 25
_STRETCH_WORDS = 32
"""A shorter match may be a stock phrase. An edit in a copy leaves a gap of fewer words between two matches."""

Mask = NDArray[np.bool_]


def among(values: Hashes, known: Hashes) -> Mask:
    """Return which of the values are in `known`, which must be sorted."""
    if not len(known):
        return np.zeros(len(values), bool)
    return known.take(np.searchsorted(known, values), mode="clip") == values


def distinct(arrays: Iterable[Hashes]) -> Hashes:
    """Return the values of some arrays, sorted. np.unique is many times slower where nearly all are distinct."""
    values = np.sort(np.concatenate([np.empty(0, np.uint64), *arrays]))
    is_first = np.ones(len(values), bool)
    is_first[1:] = values[1:] != values[:-1]
    return values[is_first]


class HashSet:
    """Hashes among which many others are looked up."""

    def __init__(self, arrays: Iterable[Hashes]) -> None:
        self.hashes = distinct(arrays)
        # A Bloom filter with one hash. It turns away nearly every value with a look-up in place of a search.
        self._bits = min(_FILTER_BITS, len(self.hashes).bit_length() + 5)
        self._filter = np.zeros(1 << self._bits, bool)
        self._filter[self._slots(self.hashes)] = True

    def _slots(self, values: Hashes) -> Indices:
        return (values >> np.uint64(64 - self._bits)).view(np.int64)

    def has(self, values: Hashes) -> Mask:
        """Return which of the values are in the set."""
        found = self._filter[self._slots(values)]
        found[found] = among(values[found], self.hashes)
        return found


def batched(texts: Iterable[str], most_characters: float = np.inf) -> Iterator[list[str]]:
    """Yield texts about a megabyte at a time, since hashing takes many times their memory."""
    batch: list[str] = []
    characters = 0
    for text in texts:
        batch.append(text)
        batches_before = characters // _BATCH_CHARACTERS
        characters += len(text)
        if characters >= most_characters:
            break
        if characters // _BATCH_CHARACTERS > batches_before:
            yield batch
            batch = []
    if batch:
        yield batch


class Passages:
    """Some passages, in order, with the hashes by which they are recognised in other text.

    Those are the n-grams of each document, across its passages. A document too short for one has a hash of its own.
    """

    def __init__(self, texts: Sequence[str], documents: Indices, length: int) -> None:
        """`documents` has the number of each passage's document, and `length` is that of an n-gram."""
        words = Words(texts)
        self._passage_of_word = words.texts
        self._document_of_word = documents[words.texts]
        self._word_counts = np.bincount(words.texts, minlength=len(texts))
        ngrams, ngram_starts = words.ngrams(length, self._document_of_word)
        wholes, whole_starts, whole_lengths = words.short_runs(length, self._document_of_word)
        self.hashes = np.concatenate([ngrams, wholes])
        self._starts = np.concatenate([ngram_starts, whole_starts])
        self._stops = np.concatenate([ngram_starts + length, whole_starts + whole_lengths])

    @classmethod
    def in_batches(cls, texts: Sequence[str], documents: Indices, length: int) -> Iterator["Passages"]:
        """Yield the passages a batch at a time."""
        start = 0
        for batch in batched(texts):
            yield cls(batch, documents[start : start + len(batch)], length)
            start += len(batch)

    def hashes_by_document(self) -> Hashes:
        """Return each hash once for every document that has it."""
        documents = self._document_of_word[self._starts]
        order = np.lexsort((self.hashes, documents))
        is_first = np.ones(len(order), bool)
        is_first[1:] = (np.diff(self.hashes[order]) != 0) | (np.diff(documents[order]) != 0)
        return self.hashes[order][is_first]

    def copies(self, other: HashSet) -> Mask:
        """Return which passages are in good part a copy of other text: by half, or by a fifth and a whole stretch."""
        shared = self._per_passage(self._matched(other))
        needed = np.minimum(self._word_counts / 2, np.maximum(_STRETCH_WORDS, self._word_counts / 5))
        return (shared >= needed) & (shared > 0)

    def seen(self, other: HashSet) -> Mask:
        """Return which passages have over a quarter of their words in stretches of other text.

        Matches with short gaps between them form one stretch. It counts if it is long, or is half of its document.
        """
        matched = np.flatnonzero(self._matched(other))
        if not len(matched):
            return np.zeros(len(self._word_counts), bool)
        documents = self._document_of_word
        is_break = (np.diff(matched) > _STRETCH_WORDS) | (np.diff(documents[matched]) != 0)
        starts = matched[np.r_[True, is_break]]
        stops = matched[np.r_[is_break, True]] + 1
        document_words = np.bincount(documents)[documents[starts]]
        counts = stops - starts >= np.minimum(_STRETCH_WORDS, document_words / 2)
        return self._per_passage(self._words_within(starts[counts], stops[counts])) > self._word_counts / 4

    def _matched(self, other: HashSet) -> Mask:
        """Return which words are part of an n-gram that the other text has."""
        found = other.has(self.hashes)
        return self._words_within(self._starts[found], self._stops[found])

    def _words_within(self, starts: Indices, stops: Indices) -> Mask:
        size = len(self._passage_of_word) + 1
        open_ranges = np.cumsum(np.bincount(starts, minlength=size) - np.bincount(stops, minlength=size))
        return open_ranges[:-1] > 0

    def _per_passage(self, words: Mask) -> Indices:
        return np.bincount(self._passage_of_word[words], minlength=len(self._word_counts))
