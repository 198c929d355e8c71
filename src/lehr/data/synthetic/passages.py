"""Documents in passages, and whether a passage supports an answer.

Support is judged by words, and not by a model, so it costs nothing and does not share the teacher's mistakes. It finds
invented names and numbers, and those that are taken from the wrong sentence. It cannot see a dropped "not".
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from lehr.data.answers import Word, contains, words_of
from lehr.data.corpus.documents import cut

# In bytes, which measure the facts in a text better than characters do across scripts.
_SHORTEST, _LONGEST = 120, 600
_TITLE_CHARACTERS = 100
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[\n。！？।؟])")
_STEM_LETTERS = 5  # Words that start with the same so many count as one, as "employs" and "employees" do.
_LEAST_SUPPORT = 0.5  # The share of an answer's new words that its passage must have.
_LONGEST_KEY = 4  # In words. A reply can be right without repeating a longer phrase.


class Passage(NamedTuple):
    """A paragraph or so, with the title of its document, if that has one."""

    title: str
    text: str

    def names(self) -> list[str]:
        """Return the names and numbers in it, but for those of its title."""
        runs = _runs(self.text, {_stem(word) for word in words_of(self.text) if _is_name(word, self.text)})
        names = (self.text[start:end] for start, end in runs)
        return list(dict.fromkeys(name for name in names if not contains(self.title, name)))


def passages_of(document: str) -> Iterator[Passage]:
    """Yield a document's paragraphs. A short one, such as a heading, goes with the next, and a long one is cut."""
    title = document.strip().partition("\n")[0].strip("# ")
    if len(title) > _TITLE_CHARACTERS or document.strip().endswith(title):
        title = ""
    texts = [""]
    for paragraph in filter(str.strip, re.split(r"\n\s*\n", document)):
        for piece in cut([paragraph], _LONGEST * len(paragraph) // len(paragraph.encode())):
            if len(texts[-1].encode()) >= _SHORTEST:
                texts.append("")
            texts[-1] = f"{texts[-1]}\n{piece.strip()}".lstrip()
    if len(texts) > 1 and len(texts[-1].encode()) < _SHORTEST:
        texts[-2:] = ["\n".join(texts[-2:])]
    return (Passage(title, text) for text in texts if text)


def _stem(word: Word) -> str:
    return word.text if _is_number(word) else word.text[:_STEM_LETTERS]


def _is_number(word: Word) -> bool:
    return word.text[-1].isdigit()


def _stems(text: str) -> set[str]:
    return set(map(_stem, words_of(text)))


def _is_name(word: Word, text: str) -> bool:
    """Whether a word is a number, or has a capital that does not come from opening a sentence."""
    opens = not _SENTENCE_END.split(text[: word.end])[-1][: word.start - word.end].strip()
    return _is_number(word) or (text[word.start].isupper() and not opens and len(word.text) > 1)


def _runs(text: str, stems: set[str]) -> list[tuple[int, int]]:
    """Return where each run of words with some stems starts and ends. Punctuation ends a run."""
    runs: list[tuple[int, int]] = []
    for word in words_of(text):
        if _stem(word) in stems:
            goes_on = runs and text[runs[-1][1] : word.start] in ("", " ", "-")
            runs.append((runs.pop()[0] if goes_on else word.start, word.end))
    return runs


class Corpus:
    """A source's passages. The words that very many of them have, such as "the", tell nothing, in any language."""

    def __init__(self, passages: Iterable[Passage]) -> None:
        self.passages = list(dict.fromkeys(passages))
        self._having: dict[str, list[int]] = defaultdict(list)
        for number, passage in enumerate(self.passages):
            for stem in _stems(passage.text):
                self._having[stem].append(number)
        many = max(3, len(self.passages) / 4)
        self._common = {stem for stem, having in self._having.items() if len(having) > many and not stem[-1].isdigit()}

    def _telling(self, text: str) -> set[str]:
        return _stems(text) - self._common

    def supports(self, passage: Passage, question: str, answer: str) -> bool:
        """Whether a passage has the names and numbers of a pair, and most of what its answer adds to its question."""
        known = _stems(f"{passage.title} {passage.text}") | self._common
        names = {_stem(word) for text in (question, answer) for word in words_of(text) if _is_name(word, text)}
        new = _stems(answer) - _stems(question)
        new = new - self._common or new & names
        stated = new & _stems(passage.text)
        if not stated or not names <= known or (len(stated) < _LEAST_SUPPORT * len(new) and not stated & names):
            return False
        # The question must not be about one sentence while the answer comes from another.
        asked, facts = self._telling(question) - _stems(passage.title), stated & names or stated
        sentences = [_stems(sentence) for sentence in _SENTENCE_END.split(passage.text)]
        about = [sentence for sentence in sentences if sentence & asked]
        return not about or any(sentence & facts for sentence in about)

    def key(self, passage: Passage, question: str, answer: str) -> str | None:
        """Return the few words by which a reply can be marked: an answer's name or number, or all of a short answer."""
        stated = (_stems(answer) - _stems(question)) & _stems(passage.text)
        names = {_stem(word) for word in words_of(passage.text) if _is_name(word, passage.text)}
        is_short = len(words_of(answer)) <= _LONGEST_KEY
        runs = _runs(answer, stated & names or (stated - self._common if is_short else set()))
        key = answer[runs[0][0] : runs[-1][1]] if runs else ""
        return key if 0 < len(words_of(key)) <= _LONGEST_KEY and contains(passage.text, key) else None

    def find(self, question: str, answers: Sequence[str]) -> Passage:
        """Return the passage that has an answer and the most of a question's rare words, as ideal retrieval would."""
        scores: Counter[int] = Counter({0: 0})
        for stem in self._telling(" ".join([question, *answers])):
            having = self._having.get(stem, [])
            scores.update(dict.fromkeys(having, 1 / max(1, len(having))))
        ranked = [self.passages[number] for number in sorted(scores, key=lambda number: (-scores[number], number))]
        answering = (each for each in ranked[:20] if any(contains(each.text, answer) for answer in answers))
        return next(answering, ranked[0])
