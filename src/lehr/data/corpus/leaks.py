"""Finding the text that documents have in common, by the hashes of their n-grams, which are runs of n words.

- `Words` hashes words and n-grams, whatever their case, spacing and punctuation.
- `HashSet` holds those of one set, which must fit in memory. The other is read as `Passages`, and may have any size.
- `band_hashes` finds near duplicates within one set, by MinHash with locality-sensitive hashing (Broder, 1997).
"""

import hashlib
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lehr.data.hashing import scrambled
from lehr.errors import missing_extra
from lehr.params.data import OVERLAP_WORDS

Hashes = NDArray[np.uint64]
Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]

COPY_WORDS = 8
"""The n-grams by which near copies are found. These survive in a copy that has every tenth word changed."""
MOST_CHARACTERS = 50_000_000
"""How much of a held-out set `overlap: drop` looks for."""
_BATCH_CHARACTERS = 1 << 20
_FILTER_BITS = 25
_STRETCH_WORDS = 32
"""A shorter match may be a stock phrase. An edit in a copy leaves a gap of fewer words between two matches."""
_LONGEST_INSERTION = 8
_FEWEST_WORDS = 3
_MOST_WORDS = 10_000_000
"""How much of the originals is kept: about the 64 MB from which a validation set is sampled for scoring."""
_SHINGLE_WORDS = 5
_SHINGLES_AT_ONCE = 8192  # datasketch makes an array of shingles by permutations.

# The kinds of character: one that sets words apart, one that is part of a word, and one that is a word by itself.
_GAP, _LETTER, _WORD = range(3)
UNSPACED_SCRIPTS = ((0x3040, 0x3100), (0x3400, 0xA000), (0xF900, 0xFB00))  # Kana and Chinese characters.
UNSPACED_ALPHABETS = ((0x0E00, 0x0F00), (0x1000, 0x10A0), (0x1780, 0x1800))  # Thai, Lao, Burmese and Khmer.
_OPERATORS = "+*/×÷^"
_QUESTION_MARKS = "?？؟"
_SENTENCE_ENDS = "\n\t.:!。：！" + _QUESTION_MARKS
_BASIC_PLANE = 0x10000
# A word or an n-gram is hashed as a polynomial in this, with sums that wrap at 2**64. It is odd, so it has an inverse.
_BASE = 0x9E3779B97F4A7C15


@cache
def _kind_by_code_point(fine: bool) -> NDArray[np.uint8]:
    """Return the kind of every character. Those past the basic plane, such as emoji, share the last entry."""
    categories = np.array([unicodedata.category(chr(code_point))[0] for code_point in range(_BASIC_PLANE)])
    kinds = np.where(np.isin(categories, ["L", "M", "N"]), _LETTER, _GAP).astype(np.uint8)
    for start, stop in UNSPACED_SCRIPTS:
        kinds[start:stop] = _WORD
    kinds[-1] = _WORD
    if fine:
        kinds[_code_points(_OPERATORS)] = _WORD
        for start, stop in UNSPACED_ALPHABETS:  # Their vowel and tone marks come about as often as words end.
            kinds[start:stop][categories[start:stop] == "M"] = _GAP
    return kinds


def _code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le", "replace"), "<u4")


@cache
def _letter_by_code_point(fine: bool) -> NDArray[np.uint32]:
    """Return the lower case of every character of the basic plane, and 0 for those that set words apart."""
    lowered = np.array([ord(chr(code_point).lower()[0]) for code_point in range(_BASIC_PLANE)], np.uint32)
    lowered[ord("ς")] = ord("σ")  # They have one capital.
    return lowered * (_kind_by_code_point(fine) != _GAP)


@lru_cache(maxsize=2)
def _powers(bits: int) -> tuple[Hashes, Hashes]:
    """Return the first 2**bits powers of the base, and their inverses."""
    powers, inverses = (np.full(1 << bits, base, np.uint64).cumprod() for base in (_BASE, pow(_BASE, -1, 2**64)))
    return powers, inverses * np.uint64(_BASE)


def _run_hashes(values: NDArray[np.unsignedinteger], starts: Indices) -> Hashes:
    """Cut some values into runs at `starts`, and return each run's hash, as Rabin and Karp do.

    That is a difference of two running sums, moved back to the start of the values.
    """
    powers, inverses = _powers(max(len(values), _BATCH_CHARACTERS).bit_length())
    sums = np.zeros(len(values) + 1, np.uint64)
    np.multiply(values, powers[: len(values)], out=sums[1:])
    np.cumsum(sums, out=sums)
    return np.diff(sums[starts], append=sums[-1:]) * inverses[starts]


class Words:
    """The words of some texts, in order.

    With `fine`, 2+3 differs from 2*3, and alphabets that are written without spaces are cut into syllables.
    """

    def __init__(self, texts: Sequence[str], fine: bool = True) -> None:
        # All texts are hashed as one string, with a line break before each.
        self._code_points = _code_points("\n".join(["", *texts]))
        kinds = _kind_by_code_point(fine).take(self._code_points, mode="clip")
        starts_word = (kinds[1:] == _WORD) | ((kinds[1:] == _LETTER) & (kinds[:-1] != _LETTER))
        self._offsets = 1 + np.flatnonzero(starts_word)

        # `str.lower` would hold the GIL. The gap after a word is zeros, and so adds nothing to its hash.
        letters = _letter_by_code_point(fine).take(self._code_points, mode="clip")
        np.copyto(letters, self._code_points, where=self._code_points >= _BASIC_PLANE)
        self.hashes = scrambled(_run_hashes(letters, self._offsets))
        words_so_far = np.searchsorted(self._offsets, np.cumsum([len(text) + 1 for text in texts]))
        self.texts: Indices = np.repeat(np.arange(len(texts)), np.diff(words_so_far, prepend=0))
        """For each word, the index of its text."""

    def ngrams(self, length: int, owners: Indices) -> tuple[Hashes, Indices]:
        """Return the hash and the first word of every run of `length` words with one owner, such as a text."""
        count = max(0, len(self.hashes) - length + 1)
        hashes = np.zeros(count, np.uint64)
        for place in range(length):
            hashes += self.hashes[place : place + count] * np.uint64(pow(_BASE, place + 1, 2**64))
        starts = np.flatnonzero(owners[:count] == owners[length - 1 :])
        return hashes[starts], starts

    def short_runs(self, length: int, owners: Indices) -> tuple[Hashes, Indices, Indices]:
        """Return the hash, the first word and the count of words of each owner that is too short for an n-gram."""
        starts = np.flatnonzero(np.diff(owners, prepend=-1))
        lengths = np.diff(starts, append=len(owners))
        is_short = lengths < length
        starts, lengths, words = starts[is_short], lengths[is_short], self.hashes[np.repeat(is_short, lengths)]
        return _run_hashes(words, np.cumsum(lengths) - lengths), starts, lengths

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


def among(values: Hashes, known: Hashes) -> Mask:
    """Return which of the values are in `known`, which must be sorted."""
    if not len(known):
        return np.zeros(len(values), bool)
    return known.take(np.searchsorted(known, values), mode="clip") == values


def distinct(arrays: Iterable[Hashes]) -> Hashes:
    """Return the values of some arrays, sorted. np.unique is many times slower where nearly all are distinct."""
    values = np.sort(np.concatenate([np.empty(0, np.uint64), *arrays]))
    return values[_is_first(values)]


def _is_first(in_order: Hashes) -> Mask:
    """Return which of some sorted values differ from the one before."""
    is_first = np.ones(len(in_order), bool)
    is_first[1:] = in_order[1:] != in_order[:-1]
    return is_first


def digest_of(hashes: NDArray[np.integer]) -> str:
    """Return one hash of them all, as the key of a search for them."""
    return hashlib.sha256(np.ascontiguousarray(hashes).data).hexdigest()


class HashSet:
    """Hashes among which many others are looked up."""

    def __init__(self, arrays: Iterable[Hashes]) -> None:
        self.hashes = distinct(arrays)
        # A blocked Bloom filter: a hash sets two bits of one byte. It spares nearly every other value a search.
        self._bits = min(_FILTER_BITS, len(self.hashes).bit_length() + 3)
        self._filter = np.zeros(1 << self._bits, np.uint8)
        np.bitwise_or.at(self._filter, *self._marks(self.hashes))

    def _marks(self, values: Hashes) -> tuple[Indices, NDArray[np.integer]]:
        low_bytes, one = values.astype(np.uint8), np.uint8(1)
        return (values >> np.uint64(64 - self._bits)).view(np.int64), one << (low_bytes & 7) | one << (low_bytes >> 5)

    def has(self, values: Hashes) -> Mask:
        """Return which of the values are in the set."""
        slots, marks = self._marks(values)
        found = self._filter.take(slots) & marks == marks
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
        self._word_counts = np.bincount(words.texts, minlength=len(texts))
        document_of_word = documents[words.texts]
        ngrams, ngram_starts = words.ngrams(length, document_of_word)
        wholes, whole_starts, whole_lengths = words.short_runs(length, document_of_word)

        # Each of these has an entry for every hash. Words are numbered through all the passages.
        self.hashes = np.concatenate([ngrams, wholes])
        self.starts = np.concatenate([ngram_starts, whole_starts])
        self.stops = np.concatenate([ngram_starts + length, whole_starts + whole_lengths])
        self.documents = document_of_word[self.starts]
        self.document_words = np.bincount(document_of_word)[self.documents]

    @classmethod
    def in_batches(cls, texts: Sequence[str], documents: Indices, length: int) -> Iterator["Passages"]:
        """Yield the passages a batch at a time."""
        start = 0
        for batch in batched(texts):
            yield cls(batch, documents[start : start + len(batch)], length)
            start += len(batch)

    def seen(self, other: HashSet) -> Mask:
        """Return which passages have over a quarter of their words in stretches of other text."""
        matches = np.flatnonzero(other.has(self.hashes))
        return self._in_stretches(matches, False, self.document_words[matches]) > self._word_counts / 4

    def copies(self, originals: "Originals", share: float) -> Mask:
        """Return which passages have over a share of their words in stretches of the originals.

        Here a stretch must also follow its original in order. The chance matches of repetitive text do not.
        """
        matches = np.flatnonzero(originals.has(self.hashes))
        entries = np.searchsorted(originals.hashes, self.hashes[matches])
        jumps = abs(np.diff(originals.starts[entries] - self.starts[matches])) > _LONGEST_INSERTION
        shorter_document = np.minimum(self.document_words[matches], originals.document_words[entries])
        return self._in_stretches(matches, jumps, shorter_document) > share * self._word_counts

    def _in_stretches(self, matches: Indices, breaks: Mask | bool, document_words: Indices) -> Indices:
        """Count each passage's words that are in a stretch: a run of matches with 32 words, or half a document.

        `breaks` says which matches cannot continue the one before.
        """
        if not len(matches):
            return np.zeros(len(self._word_counts), int)
        starts, stops = self.starts[matches], self.stops[matches]
        breaks = breaks | (starts[1:] - stops[:-1] > _STRETCH_WORDS) | (np.diff(self.documents[matches]) != 0)
        is_first, is_last = np.r_[True, breaks], np.r_[breaks, True]
        new_words = np.where(is_first, stops - starts, np.minimum(stops - starts, np.diff(stops, prepend=0)))
        matched_words = np.add.reduceat(new_words, np.flatnonzero(is_first))
        words = document_words[is_first]
        needed = np.clip(words / 2, np.minimum(words, OVERLAP_WORDS), _STRETCH_WORDS)
        counts = matched_words >= needed
        starts, stops = starts[is_first], stops[is_last]

        size = len(self._passage_of_word) + 1
        depth = np.cumsum(np.bincount(starts[counts], minlength=size) - np.bincount(stops[counts], minlength=size))
        return np.bincount(self._passage_of_word[depth[:-1] > 0], minlength=len(self._word_counts))


class Originals(HashSet):
    """Text whose near copies are sought: its n-grams, each with where it first stands.

    Boilerplate, which many of its documents share, is left out, since it makes no document a copy.
    """

    def __init__(self, batches: Iterable[Passages]) -> None:
        hashes, (starts, documents, document_words), document_count = _joined(batches)
        order = np.argsort(hashes)
        hashes.sort()
        is_first = _is_first(hashes)
        is_kept = is_first.copy()

        # Few n-grams recur, so only those are put in the order of the text, and have their documents counted.
        recurring = np.flatnonzero(~(is_first & np.roll(is_first, -1)))
        order[recurring] = order[recurring][np.lexsort((order[recurring], hashes[recurring]))]
        firsts = is_first[recurring]
        is_new_document = firsts | (np.diff(documents[order[recurring]], prepend=-1) != 0)
        documents_with_it = np.bincount(np.cumsum(firsts) - 1, is_new_document)
        is_kept[recurring[firsts]] = documents_with_it <= max(4, document_count / 4)
        order, hashes = order[is_kept], hashes[is_kept]
        self.starts, self.document_words = starts[order], document_words[order]
        del order, starts, documents, document_words
        super().__init__([hashes])


def _joined(batches: Iterable[Passages]) -> tuple[Hashes, NDArray[np.int32], int]:
    """Return the first hashes, rows with their starts, documents and documents' words, and the count of documents."""
    # Room that is never written to takes no memory, while a list of arrays takes twice its size when it is joined.
    hashes, table = np.empty(_MOST_WORDS, np.uint64), np.empty((3, _MOST_WORDS), np.int32)
    size = words = documents = 0
    for batch in batches:
        numbers = np.unique(batch.documents, return_inverse=True)[1]
        kept = np.flatnonzero(batch.document_words >= _FEWEST_WORDS)[: _MOST_WORDS - size]
        places = slice(size, size + len(kept))
        hashes[places] = batch.hashes[kept]
        table[:, places] = words + batch.starts[kept], documents + numbers[kept], batch.document_words[kept]
        size += len(kept)
        words += int(batch.stops.max(initial=0))
        documents += int(numbers.max(initial=-1)) + 1
        if size == _MOST_WORDS:
            break
    return hashes[:size], table[:, :size], documents


def band_hashes(texts: Sequence[str], text_hashes: Hashes, similarity: float) -> Hashes:
    """Return a hash of each band of each MinHash, as [documents, bands]. Similar documents are likely to share one."""
    sketch, bands, values_per_band = _sketch(similarity)
    shingles, owners = ngrams(texts, _SHINGLE_WORDS)
    starts = np.searchsorted(owners, np.arange(len(texts) + 1))
    values = np.empty((len(texts), bands * values_per_band), np.uint64)
    for number in range(len(texts)):
        own_shingles = shingles[starts[number] : starts[number + 1]] >> np.uint64(32)  # datasketch takes 32 bits.
        if len(own_shingles) == 0:
            values[number] = text_hashes[number]  # It is too short to be like any other.
            continue
        sketch.clear()
        for start in range(0, len(own_shingles), _SHINGLES_AT_ONCE):
            sketch.update_batch(own_shingles[start : start + _SHINGLES_AT_ONCE].tolist())
        values[number] = sketch.hashvalues

    # Each place in a band adds a number of its own, so that the sum depends on the order of the values.
    places = scrambled(np.arange(1, values_per_band + 1, dtype=np.uint64))
    by_band = values.reshape(-1, bands, values_per_band)
    return scrambled(by_band + places).sum(axis=2, dtype=np.uint64)


@cache
def _sketch(similarity: float) -> tuple[Any, int, int]:
    """Return a MinHash to reuse, and the number and size of the bands that best suit a threshold."""
    try:
        from datasketch import MinHash, MinHashLSH
    except ImportError:
        raise missing_extra("dedup", "near_duplicates") from None
    layout = MinHashLSH(similarity, num_perm=128)
    return MinHash(layout.b * layout.r, hashfunc=int), layout.b, layout.r
