"""Which passages and questions of an evaluation a model has seen in training. This needs no torch.

A probe has the sorted `hashes` to look for. Its `seen` is given those that were found in the training text and in
fine-tuning examples, and the examples themselves, and tells which of its items were seen.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lehr.data.corpus.documents import cut
from lehr.data.corpus.leaks import Hashes, HashSet, Indices, Mask, Passages, Words, batched, distinct
from lehr.evaluate.items import Question

_PASSAGE_CHARACTERS = 256
_SHORTEST_PASSAGE = 48
_WANTED_PASSAGES = 32
_NEAR_COPY = 0.8
"""Where this share of a document was seen, the rest is most likely where a copy of it was edited most."""
_SHORT_QUESTION = 3
"""So many words identify a question without its answer, if it stands by itself or has a question mark."""
_LONG_PROMPT = 8
"""So many words identify it wherever they stand."""


class CutText(NamedTuple):
    """Documents in passages, which depend on the text alone. So any two models' scores can be paired."""

    passages: list[str]
    documents: Indices
    """The number of each passage's document."""

    @classmethod
    def of(cls, texts: Sequence[str]) -> "CutText":
        """Cut some documents. Little text gets shorter passages, so that there are enough for an interval."""
        most = min(_PASSAGE_CHARACTERS, max(_SHORTEST_PASSAGE, sum(map(len, texts)) // _WANTED_PASSAGES))
        by_document = [list(cut([text], most)) for text in texts]
        documents = np.repeat(np.arange(len(texts)), [len(passages) for passages in by_document])
        return cls([passage for passages in by_document for passage in passages], documents)


class TextProbe:
    """The passages of some documents."""

    def __init__(self, texts: Sequence[str], length: int) -> None:
        """`length` is that of an n-gram."""
        passages, self._documents = CutText.of(texts)
        self._batches = list(Passages.in_batches(passages, self._documents, length))
        self.hashes = distinct(batch.hashes for batch in self._batches)

    def seen(self, in_text: HashSet, in_examples: HashSet, examples: Iterable[str]) -> Mask:
        """Return which passages were seen. Examples are text like any other."""
        found = HashSet([in_text.hashes, in_examples.hashes])
        seen = np.concatenate([batch.seen(found) for batch in self._batches])
        seen_share = np.bincount(self._documents, seen) / np.bincount(self._documents)
        return seen | (seen_share >= _NEAR_COPY)[self._documents]


class QuestionProbe:
    """Questions. Each must be found word for word, since the next one may differ from it in a single word."""

    def __init__(self, questions: Sequence[Question], length: int) -> None:
        self._questions = questions
        texts = {text for question in questions for text in (*question.wording, *question.statements)}
        texts |= {question.answer for question in questions}
        self._words: dict[str, Hashes] = {}
        self._fingerprints: dict[str, Hashes] = {}
        for batch in batched(texts):
            words = Words(batch)
            self._words |= zip(batch, _by_text(words.hashes, words.texts, len(batch)), strict=True)
            ngrams, ngram_starts = words.ngrams(length, words.texts)
            self._fingerprints |= zip(batch, _by_text(ngrams, words.texts[ngram_starts], len(batch)), strict=True)
            wholes, whole_starts, _ = words.short_runs(length, words.texts)
            for number, text in enumerate(words.texts[whole_starts]):
                self._fingerprints[batch[text]] = wholes[number : number + 1]
        self.hashes = distinct(self._fingerprints.values())
        self._answers_to = Counter(wording for wording, _ in {(each.wording, each.answer) for each in questions})

    def seen(self, in_text: HashSet, in_examples: HashSet, examples: Iterable[str]) -> Mask:
        """Return which questions were seen."""

        def is_found(text: str, found: HashSet = in_text) -> bool:
            return len(self._fingerprints[text]) > 0 and bool(found.has(self._fingerprints[text]).all())

        seen = self._seen_in(examples)
        for number, question in enumerate(self._questions):
            was_asked = self._is_identified(question, _SHORT_QUESTION) and all(map(is_found, question.wording))
            was_stated = any(is_found(text) or is_found(text, in_examples) for text in question.statements)
            seen[number] |= was_asked or was_stated
        return seen

    def _is_identified(self, question: Question, least_words: int) -> bool:
        """Whether its wording tells a question apart. "Which is right?" does not, if its choices make the question."""
        words = sum(len(self._words[text]) for text in question.wording)
        return words >= least_words and self._answers_to[question.wording] == 1

    def _seen_in(self, examples: Iterable[str]) -> Mask:
        """Return which questions have their wording within one example, and their answer too if they are short."""
        wanted = []
        for question in self._questions:
            asks = bool(question.wording) and question.wording[-1].rstrip().endswith(("?", "？", "؟"))
            needs_answer = not self._is_identified(question, _SHORT_QUESTION if asks else _LONG_PROMPT)
            texts = [*question.wording, question.answer] if needs_answer else question.wording
            wanted.append([self._words[text] for text in texts])

        # A question is compared only with the examples that have its rarest word.
        vocabularies = [{word for phrase in phrases for word in phrase.tolist()} for phrases in wanted]
        counts = Counter(word for vocabulary in vocabularies for word in vocabulary)
        by_rarest_word = defaultdict(set)
        for number, vocabulary in enumerate(vocabularies):
            if vocabulary:
                by_rarest_word[min(vocabulary, key=counts.__getitem__)].add(number)

        seen = np.zeros(len(wanted), bool)
        for batch in batched(examples):
            words = Words(batch)
            for example in _by_text(words.hashes, words.texts, len(batch)):
                vocabulary, sequence = set(example.tolist()), example.tobytes()
                for word in by_rarest_word.keys() & vocabulary:
                    likely = [number for number in by_rarest_word[word] if vocabularies[number] <= vocabulary]
                    for number in likely:
                        if all(phrase.tobytes() in sequence for phrase in wanted[number]):
                            seen[number] = True
                            by_rarest_word[word].remove(number)
        return seen


def probe_of(items: Sequence[Any], length: int) -> TextProbe | QuestionProbe:
    """Return the probe for some texts, or for some questions."""
    return TextProbe(items, length) if isinstance(items[0], str) else QuestionProbe(items, length)


def _by_text(values: Hashes, texts: Indices, count: int) -> list[Hashes]:
    """Split some values by the text that each belongs to."""
    return np.split(values, np.searchsorted(texts, np.arange(1, count)))
