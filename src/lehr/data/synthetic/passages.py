"""Documents in passages, and whether a passage supports an answer.

Support is judged by words, and not by a model, so it costs nothing and does not share the teacher's mistakes. It finds
invented names and numbers, those that are taken from the wrong sentence, and a dropped or an added "not".
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from lehr.data.corpus.documents import cut
from lehr.data.sft.answers import UNSPACED_CHARACTER, Word, contains, words_of

# In bytes, which measure the facts in a text better than characters do across scripts.
_SHORTEST, _LONGEST = 120, 600
_TITLE_CHARACTERS = 100
_TITLES = r"(?<!\b[A-Z])(?<!\b[A-Z][a-z])(?<!\bMrs)(?<!\bProf)"  # As in "Dr. Okafor" and "J. Smith".
# A line break may be only a wrap. It ends a sentence before a list's item, a table's row or a heading.
_SENTENCE_END = re.compile(rf"{_TITLES}\.\s+|[!?]\s+|[。！？।؟]|\n(?=\s*(?:[-*•#|]|\d+[.)] ))")
# A bare comma ends no clause, since one "not" covers all of "Do not smoke, eat or drink".
_CLAUSE_END = re.compile(rf"{_SENTENCE_END.pattern}|[;；]|\s(?=but\s)|,\s+(?=(?:and|so|which|who|while|because)\s)")
_NEGATIONS = (
    r"\w+n['’]t|cannot|not(?! only)|never|neither|nor|none|nobody|nothing",
    r"nicht|niemals|nie|kein(?:e[mnrs]?)?|niet|geen|nooit",  # German and Dutch.
    r"pas|jamais|aucune?|non|nunca|não",  # French, Italian, Spanish and Portuguese.
    r"не|нет|никогда|नहीं|لا|لم|لن|ليس",  # Russian, Hindi and Arabic.
)
_NO = r"no(?!\.? ?\d)"  # As in "No. 5". In Portuguese it means "in the".
_CAPITALISED_NOUNS = 0.2  # If this share of all words look like names, as in German, capitals tell little.
_STEM_LETTERS = 5  # Words that start with the same so many count as one, as "employs" and "employees" do.
_LEAST_SUPPORT = 0.5  # The share of an answer's new words that its passage must have.
_KEY_WORDS, _KEY_BYTES = 4, 36  # A reply can be right without repeating a longer phrase.


class Passage(NamedTuple):
    """A paragraph or so, with the title of its document, if that has one."""

    title: str
    text: str

    def names(self) -> list[str]:
        """Return the names and numbers in it, but for those of its title."""
        names = (" ".join(self.text[start:end].split()) for start, end in _runs(self.text, _names(self.text)))
        return list(dict.fromkeys(name for name in names if not contains(self.title, name)))


def passages_of(document: str) -> Iterator[Passage]:
    """Yield a document's paragraphs. A short one, such as a heading, goes with the next, and a long one is cut."""
    first_line = re.match(r"#+ (.*)\n|(.*)\n\s*\n", document.strip())
    title = (first_line[1] or first_line[2] or "").strip() if first_line else ""
    title = title if len(title) <= _TITLE_CHARACTERS else ""
    texts = [""]
    for paragraph in filter(str.strip, re.split(r"\n\s*\n", document)):
        for piece in cut([paragraph], _LONGEST * len(paragraph) // len(paragraph.encode())):
            if len(texts[-1].encode()) >= _SHORTEST:
                texts.append("")
            texts[-1] = f"{texts[-1]}\n{piece.strip()}".lstrip()
    if len(texts) > 1 and len(texts[-1].encode()) < _SHORTEST:
        texts[-2:] = ["\n".join(texts[-2:])]
    return (Passage(title, text) for text in texts if text)


def _units(text: str) -> list[Word]:
    """Return a text's words, each cut to its stem. Without spaces, a unit is two characters, as one tells little."""
    words, units = words_of(text), []
    for place, word in enumerate(words):
        if not UNSPACED_CHARACTER.match(word.text):
            units.append(word if _is_number(word) else word._replace(text=word.text[:_STEM_LETTERS]))
        elif UNSPACED_CHARACTER.match(text, word.end):
            units.append(Word(word.text + words[place + 1].text, word.start, word.end + 1))
        elif not (word.start and UNSPACED_CHARACTER.match(text, word.start - 1)):
            units.append(word)
    return units


def _is_number(word: Word) -> bool:
    return word.text[-1].isdigit()


def _stems(text: str) -> set[str]:
    return {unit.text for unit in _units(text)}


def _names(text: str) -> set[str]:
    """Return the stems of a text's numbers, and of the words whose capital does not come from opening a sentence."""
    openings = {
        0,
        *(end.end() for end in _SENTENCE_END.finditer(text)),
        *(end.end() for end in re.finditer("\n", text)),
    }
    names, previous_end = set(), 0
    for unit in _units(text):
        opens = not openings.isdisjoint(range(previous_end, unit.start + 1))
        is_title = re.match(r"\.\s+\w", text[unit.end :]) and not _SENTENCE_END.match(text, unit.end)
        if _is_number(unit) or (text[unit.start].isupper() and len(unit.text) > 1 and not (opens or is_title)):
            names.add(unit.text)
        previous_end = unit.end
    return names


def _is_short(text: str) -> bool:
    return 0 < len(text.split()) <= _KEY_WORDS and len(text.encode()) <= _KEY_BYTES


def _runs(text: str, stems: set[str]) -> list[tuple[int, int]]:
    """Return where each run of words with some stems starts and ends. Punctuation ends a run."""
    runs: list[tuple[int, int]] = []
    for word in _units(text):
        if word.text in stems:
            goes_on = runs and text[runs[-1][1] : word.start] in ("", " ", "\n", "-")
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
        sample = "\n".join(passage.text for passage in self.passages[:50])
        capitals = sum(word[0].isupper() for sentence in _SENTENCE_END.split(sample) for word in sentence.split()[1:])
        self._capitalises_nouns = capitals > _CAPITALISED_NOUNS * len(sample.split())
        negations = "|".join(_NEGATIONS if "não" in self._having else (*_NEGATIONS, _NO))
        self._negation = re.compile(rf"(?<![\w-])(?:{negations})(?![\w-])|不|没有?|沒有?", re.IGNORECASE)

    def _telling(self, text: str) -> set[str]:
        return _stems(text) - self._common

    def supports(self, passage: Passage, question: str, answer: str) -> bool:
        """Whether a passage has the names and numbers of a pair, and most of what its answer adds to its question."""
        known = _stems(f"{passage.title} {passage.text}") | self._common
        names = _names(question) | _names(answer)
        if self._capitalises_nouns:
            names = {name for name in names if name[-1].isdigit() or name not in _stems(question)}
        new = _stems(answer) - _stems(question)
        new = new - self._common or new & names
        stated = new & _stems(passage.text)
        if not stated or not names <= known or (len(stated) < _LEAST_SUPPORT * len(new) and not stated & names):
            return False
        if any(self._contradicts(passage, question, clause) for clause in _CLAUSE_END.split(answer) if clause.strip()):
            return False
        # The sentences that the question is about must not give another name or number than the answer does.
        asked, facts = self._telling(question) - _stems(passage.title), stated & names
        about = [sentence for sentence in _SENTENCE_END.split(passage.text) if _stems(sentence) & asked]
        if not facts or any(_stems(sentence) & facts for sentence in about):
            return True
        rivals = {name for sentence in about for name in _names(sentence)} - _stems(question) - self._common
        return {name[-1].isdigit() for name in rivals}.isdisjoint(name[-1].isdigit() for name in facts)

    def _contradicts(self, passage: Passage, question: str, statement: str) -> bool:
        """Whether a statement or the passage's clause that is most like it denies a word that the other one affirms.

        The question counts with the statement, since "Dogs" may answer "What is not allowed?".
        """
        new, claim = self._telling(statement) - _stems(question), f"{question}\n{statement}"
        stems, clauses = _stems(claim), _CLAUSE_END.split(passage.text)
        clause = max(clauses, key=lambda each: (len(_stems(each) & new), len(_stems(each) & stems)))
        denial = statement if self._negation.search(statement) else question
        return self._denies(clause, claim) or self._denies(denial, clause)

    def _denies(self, text: str, other: str) -> bool:
        """Whether another text has no negation, and has a word that one in `text` applies to.

        That is the next telling word of its clause, or else the one before.
        """
        if self._negation.search(other):
            return False
        affirmed = {stem for stem in _stems(other) if len(stem.encode()) > 2}
        for clause in _CLAUSE_END.split(text):
            for negation in self._negation.finditer(clause):
                if clause.startswith(",", negation.end()):  # As in "No, cats are allowed".
                    continue
                near = [*_units(clause[negation.end() :]), *reversed(_units(clause[: negation.start()]))]
                telling = (word.text for word in near if len(word.text.encode()) > 2 and word.text not in self._common)
                denied = next(telling, None)
                if denied and any(stem.startswith(denied) or denied.startswith(stem) for stem in affirmed):
                    return True
        return False

    def key(self, passage: Passage, question: str, answer: str) -> str | None:
        """Return the few words by which a reply can be marked: an answer's name or number, or all of a short answer."""
        stated = (_stems(answer) - _stems(question)) & _stems(passage.text)
        runs = _runs(answer, stated & _names(passage.text) or (stated - self._common if _is_short(answer) else set()))
        key = answer[runs[0][0] : runs[-1][1]] if runs else ""
        is_telling = len(key.encode()) > 2 or not key.islower()
        return key if is_telling and _is_short(key) and contains(passage.text, key) else None

    def find(self, question: str, answers: Sequence[str]) -> Passage:
        """Return the passage that has an answer and the most of a question's rare words, as ideal retrieval would."""
        scores: Counter[int] = Counter({0: 0})
        for stem in self._telling(" ".join([question, *answers])):
            having = self._having.get(stem, [])
            scores.update(dict.fromkeys(having, 1 / max(1, len(having))))
        ranked = [self.passages[number] for number in sorted(scores, key=lambda number: (-scores[number], number))]
        answering = (each for each in ranked[:20] if any(contains(each.text, answer) for answer in answers))
        return next(answering, ranked[0])
