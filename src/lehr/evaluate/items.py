"""From an evaluation's files to the texts or the questions that are scored. The plan reads them too, without torch."""

import heapq
import random
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, zip_longest
from string import ascii_uppercase
from typing import Any, TypeVar

from lehr.data.io.files import File
from lehr.data.io.formats import format_of
from lehr.data.io.text_stream import BadRow
from lehr.data.records import Reader, Record, as_text, fields_in, read_lines
from lehr.data.sft.answers import KnownAnswers, answers_in, contains, list_in_text
from lehr.errors import LehrError
from lehr.params.data import Reading
from lehr.params.results import Eval

T = TypeVar("T")

_POOL_FACTOR = 32  # A sample of a large split is drawn from this many times its size, so that reading stays quick.
_GOLDEN_SECTION = (3 - 5**0.5) / 2
_CLAUSE = re.compile(r"(?:\{[^{}]*\}|[^.:?!。：？！\n])+[.:?!。：？！]*")
_WHOLE_TEXT = re.compile(r".{48}|.*[.?!。？！؟]\s*$", re.DOTALL)  # It is long, or it ends as a sentence does.
_SENTENCE_END = re.compile(r"(?<=[.?!؟])\s+|(?<=[。？！])(?!$)|\n")
_NUMBER = re.compile(r"\d{1,9}(\.\d*)?([eE]\+?\d{1,2})?")  # NumPy saves the label 1 as 1.000e+00.


@dataclass(frozen=True, slots=True)
class Question:
    """A prompt, and what should follow it."""

    prompt: str
    answer: str
    choices: tuple[str, ...] = ()
    right: int = 0
    """The answer's place among the choices."""
    other_answers: tuple[str, ...] = ()
    """Further answers that count as right."""
    continuation: str | None = None
    """In a choice between contexts, the text that is scored after the prompt and each choice."""
    shots: tuple["Question", ...] = ()
    """The solved questions that come first. Under a chat template, they are earlier turns."""
    offered: tuple[str, ...] = ()
    """The answers between which it asks to choose, as in "Paris or Rome?". A reply that has them all is not right."""
    wording: tuple[str, ...] = ()
    """What is its own in the prompt, without such framing as "Q:". Training data is searched for this."""
    statements: tuple[str, ...] = ()
    """The question and its answer in one text: with that framing, without it, and as the bare fields."""

    @property
    def answers(self) -> tuple[str, ...]:
        """All that count as right."""
        return (self.answer, *self.other_answers)

    def in_raw_text(self, separator: str) -> "Question":
        """Return it with its shots written into its prompt."""
        preamble = "".join(f"{shot.solved(separator)}\n\n" for shot in self.shots)
        return replace(self, prompt=preamble + self.prompt, shots=())

    def alternatives(self, separator: str) -> list[tuple[str, str]]:
        """Return for each choice the text that the model reads, and the text that is scored after it."""
        if self.continuation is None:
            return [(self.prompt, separator + choice) for choice in self.choices]
        return [(self.prompt + choice, separator + self.continuation) for choice in self.choices]

    def solved(self, separator: str) -> str:
        """Return the question with its answer, as a few-shot example shows it."""
        if self.choices:
            return "".join(self.alternatives(separator)[self.right])
        return self.prompt + separator + self.answer


class EvalSet:
    """The data of one entry of `evals`. The plan reads it to check it, and the evaluation stage to score it."""

    def __init__(self, name: str, entry: Eval, files: Callable[[str], Sequence[File]]) -> None:
        """`files` lists the files under a key of `Eval.paths`."""
        self.key = f"evals.{name}"
        self.entry = entry
        self.files = files
        self.dropped: Counter[str] = Counter()
        self.empty_prompts: list[str] = []
        """Where the records are whose prompt has none of its fields filled. They are scored all the same."""
        self.groups: list[str] | None = None
        """Under `group_by`, the label of each item that `texts` or `questions` returned."""

    def check(self, only_start: bool) -> None:
        """Read the items, or only the first, to see that the files have the right fields."""
        language = next(iter(self.entry.languages), None)
        if not only_start:
            self._sample(islice(self._items(language), self.entry.shots, None))
        elif language is None:  # Even the first sentence of a parallel text needs every language's lines.
            next(self._items(), None)

    def texts(self, language: str | None = None) -> list[str]:
        """Return the documents of a `text` task, or one language's sentences."""
        return self._sample(self._items(language))

    def questions(self) -> list[Question]:
        """Return the questions of the other tasks. The first `shots` become few-shot examples before the rest."""
        entry = self.entry
        questions = self._items()
        shots = tuple(question for question, _ in islice(questions, entry.shots))
        scored = self._sample(questions)
        if entry.task == "generate" and entry.matching == "contains":
            known = KnownAnswers(answer for question in scored for answer in accepted(entry, question.answers))
            scored = [replace(question, offered=_offered(entry, question, known)) for question in scored]
        return [replace(question, shots=shots) for question in scored]

    def _items(self, language: str | None = None) -> Iterator[tuple[Any, str]]:
        """Yield each text or question, with the label of its group. A bad row is counted or raised."""
        entry = self.entry
        if language:
            yield from ((sentence, "") for sentence in self._parallel_sentences(language))
            return
        for record, label in self._with_labels(self._records("path")):
            try:
                item = record.text(entry.field) if entry.task == "text" else question_of(entry, record, label)
                group = _group(record, entry.group_by)
            except BadRow as error:
                Reader(entry.reading(), self.dropped).reject(error)
                continue
            values = _values(entry.prompt or "", record)
            if values and not "".join(values).strip():
                self.empty_prompts.append(record.where)
            if isinstance(item, Question) or self._keep_text(item):
                yield item, group

    def _sample(self, grouped: Iterable[tuple[T, str]]) -> list[T]:
        chosen = list(grouped) if self.entry.limit is None else spread(grouped, self.entry.limit)
        if not chosen:
            shots = f", after {self.entry.shots} shots" if self.entry.shots else ""
            raise LehrError(f"params.yaml: {self.key}: there is nothing to score{shots}.")
        if self.entry.group_by:
            self.groups = [group for _, group in chosen]
        return [item for item, _ in chosen]

    def _records(self, key: str) -> Iterator[Record]:
        entry = self.entry
        files = self.files(key)
        options = entry.reading()
        # For questions, a plain text file holds one record a line, not one document.
        if entry.task != "text" and entry.format == "auto" and all(format_of(f, options) == "text" for f in files):
            options = options.model_copy(update={"format": "lines"})
        has_one_field = entry.task not in ("choice", "generate") and not entry.group_by
        wanted_fields = [entry.field] if has_one_field else []
        return Reader(options, self.dropped, wanted_fields).all(files)

    def _parallel_sentences(self, language: str) -> Iterator[str]:
        """Yield one language's sentences, of those that every language has."""
        sentences = {name: self._sentences(name) for name in self.entry.languages}
        if len({len(lines) for lines in sentences.values()}) > 1:
            counts = ", ".join(f"{name} has {len(lines):,}" for name, lines in sentences.items())
            raise LehrError(f"params.yaml: {self.key}.languages: the files must have as many lines each: {counts}.")
        # A sentence that one language lacks is left out of all, or their bits per sentence would not compare.
        for translations in zip(*sentences.values(), strict=True):
            if all(self._keep_text(sentence) for sentence in translations):
                yield translations[list(sentences).index(language)]

    def _sentences(self, language: str) -> list[str]:
        files = self.files(f"languages.{language}")
        options = self.entry.reading()
        if all(format_of(file, options) in ("text", "lines") for file in files):
            lines = list(read_lines(files, options))
        else:
            lines = [record.text(self.entry.field) for record in self._records(f"languages.{language}")]
        while lines and not lines[-1].strip():
            lines.pop()
        return lines

    def _with_labels(self, records: Iterable[Record]) -> Iterator[tuple[Record, Record | None]]:
        if not self.entry.labels:
            yield from ((record, None) for record in records)
            return
        if self.entry.bad_rows == "skip":
            raise LehrError(f"params.yaml: {self.key}.bad_rows: a skipped row would shift every label after it.")
        labels = Reader(Reading(format="lines", encoding=self.entry.encoding)).all(self.files("labels"))
        for record, label in zip_longest(records, labels):
            if record is None:
                raise LehrError(f"{label.where}: there are more labels than records.")
            if label is None:
                raise LehrError(f"{record.where} has no label: there are fewer labels than records.")
            yield record, label

    def _keep_text(self, text: str) -> bool:
        """Whether a text is kept. A blank one is counted as dropped."""
        if text.strip():
            return True
        self.dropped["empty"] += 1
        return False


def _group(record: Record, field: str | None) -> str:
    if field == "file" and not record.has(field):
        return record.file
    return as_text(record.get(field)).strip() if field else ""


def spread(items: Iterable[T], count: int) -> list[T]:
    """Return `count` of some items, in order, at nearly even distances. A larger count adds to the same sample.

    Multiples of the golden section fill a range evenly, and fall in step with no pattern such as alternating labels.
    """
    chosen = heapq.nsmallest(count, enumerate(items), key=lambda numbered: numbered[0] * _GOLDEN_SECTION % 1)
    return [item for _, item in sorted(chosen, key=lambda numbered: numbered[0])]


def sample_of(texts: Iterable[str], most_bytes: int) -> tuple[list[str], bool]:
    """Return at most `most_bytes` of some texts, the same for every model, and whether any were left out."""
    pool = []
    pool_bytes = 0
    for text in texts:
        pool.append(text)
        pool_bytes += len(text.encode())
        if pool_bytes > _POOL_FACTOR * most_bytes:
            break
    if pool_bytes <= most_bytes:
        return pool, False

    chosen = {}
    bytes_left = most_bytes
    for index in random.Random(0).sample(range(len(pool)), len(pool)):
        encoded = pool[index].encode()
        chosen[index] = encoded[:bytes_left].decode(errors="ignore")  # The cut may fall inside a character.
        bytes_left -= len(encoded)
        if bytes_left <= 0:
            break
    return [chosen[index] for index in sorted(chosen) if chosen[index]], True


def question_of(entry: Eval, record: Record, label: Record | None = None) -> Question:
    """Make a record's question. `label` is its line of a `labels` file."""
    if entry.task == "last_word":
        question = _last_word_question(entry, record)
        wording = values = [question.prompt]
    else:
        question = _asked_question(entry, record, label)
        wording = _wording(entry.prompt or "", record)
        values = _values(entry.prompt or "", record)
    statements = (question.solved(entry.separator), *(" ".join([*own, question.answer]) for own in (wording, values)))
    return replace(question, wording=tuple(wording), statements=statements)


def question_in(context: str, answer: str, fields: Iterable[Any]) -> Question:
    """Return a question for the search of the training data, where another program made the prompt of a record."""
    texts = [value for value in fields if isinstance(value, str) and value in context and _WHOLE_TEXT.match(value)]
    wording = texts or [context.rpartition("\n\n")[2]]  # Few-shot examples come before the last blank line.
    return Question(context, answer, wording=tuple(wording), statements=(" ".join([*wording, answer]),))


def _wording(template: str, record: Record) -> list[str]:
    """Return the clauses of a prompt that have fields, or only the fields where each is a whole text.

    A year or a name needs the words around it to be a question.
    """
    wording = []
    for clause in _CLAUSE.findall(template):
        values = _values(clause, record)
        wording += values if all(map(_WHOLE_TEXT.match, values)) else [record.fill(clause)]
    return wording


def _values(template: str, record: Record) -> list[str]:
    return [record.fill(f"{{{field}}}") for field in fields_in(template)]


def _last_word_question(entry: Eval, record: Record) -> Question:
    """Split a text at its last space, as LAMBADA's published scores do. So the "word" may hold a line break."""
    text = record.text(entry.field).rstrip()
    prompt, space, word = text.rpartition(" ")
    if prompt.strip():
        return Question(prompt, space + word)
    # Without any space, words may still be set apart by tabs or by ideographic spaces.
    match = re.fullmatch(r"(.*\S\s*)(\s\S+)", text, re.DOTALL)
    if match is None:
        raise BadRow(f"{record.where} has fewer than two words, so there is no last word to predict.", "one word")
    return Question(prompt=match[1], answer=match[2])


def _asked_question(entry: Eval, record: Record, label: Record | None) -> Question:
    prompt = record.fill(entry.prompt or "")
    choices = _choices(entry, record) if entry.task == "choice" else ()
    answers = [str(label.get("text"))] if label else _answers(entry, record, choices)
    where = (label or record).where
    if entry.task == "generate":
        return _generation_question(entry, prompt, answers, where)

    places = [_right_choice(answer.strip(), choices, entry, where) for answer in answers]
    continuation = None
    if entry.blank:
        prompt, continuation = _around_blank(prompt, entry.blank, record)
    elif entry.continuation:
        continuation = record.fill(entry.continuation)
        if prompt:
            prompt += entry.separator
    if continuation is not None and not continuation.strip():
        raise BadRow(f"{record.where}: no text follows the choices, so there is nothing to score.", "no continuation")
    right, *also_right = places
    return Question(prompt, choices[right], choices, right, tuple(choices[place] for place in also_right), continuation)


def _answers(entry: Eval, record: Record, choices: Sequence[str]) -> list[str]:
    """Return a record's right answers. A template that is just one field gives each entry, if that holds a list."""
    templates = entry.answer if isinstance(entry.answer, list) else [entry.answer or "{answer}"]
    answers = []
    for template in templates:
        whole = record.fill(template)
        entries = [whole] if whole in choices else answers_in(record, template, entry)
        answers += entries
        if entries and whole not in entries and entry.task == "generate":  # The task may be to write that very list.
            answers.append(whole)
    answers = [answer for answer in answers if answer.strip()]
    if not answers:
        raise BadRow(f"{record.where}: the answer is empty.", "no answer")
    return answers


def _generation_question(entry: Eval, prompt: str, answers: Sequence[str], where: str) -> Question:
    comparable = [answer for answer in answers if extracted(entry, answer)]
    if not comparable:
        cause = "`pattern` finds nothing in" if entry.pattern else "`ignore` leaves nothing of"
        raise BadRow(f"{where}: {cause} the answer {answers[0]!r:.60}.", "no answer")
    return Question(prompt, comparable[0], other_answers=tuple(comparable[1:]))


def extracted(entry: Eval, text: str) -> str | None:
    """Return the part of an answer that is compared, or None if `pattern` finds nothing in it.

    That part is the pattern's last match, or that match's first group if the pattern has groups.
    """
    if entry.ignore:
        text = re.sub(entry.ignore, "", text)
    if entry.pattern is None:
        return text.strip()
    matches = list(re.finditer(entry.pattern, text))
    if not matches:
        return None
    last_match = matches[-1]
    answer = last_match[1] if last_match.re.groups else last_match[0]
    return (answer or "").strip()


def accepted(entry: Eval, answers: Sequence[str]) -> list[str]:
    """Return the parts of some right answers that a reply is compared with."""
    return [part for answer in answers if (part := extracted(entry, answer))]


def is_right(entry: Eval, reply: str, answers: Sequence[str], rivals: KnownAnswers, question: str) -> bool:
    """Whether a reply matches any of a question's answers, and does not give one of `rivals` instead."""
    given, right = extracted(entry, reply), accepted(entry, answers)
    if given is None or entry.matching == "exact":
        return given in right
    return any(contains(given, answer) for answer in right) and not rivals.gives_another(given, question, right)


def _offered(entry: Eval, question: Question, known: KnownAnswers) -> tuple[str, ...]:
    """Return the answers that a prompt names where it asks, if a right one is among them. A passage offers none."""
    *earlier, last = _SENTENCE_END.split(question.prompt.strip())
    named = known.named_in(" ".join([*(each for each in earlier if each.endswith(("?", "？", "؟"))), last]))
    return tuple(named) if any(known.is_among(each, accepted(entry, question.answers)) for each in named) else ()


def _choices(entry: Eval, record: Record) -> tuple[str, ...]:
    """Return a record's choices. The `choices` setting is a list of templates, or names a field that holds a list."""
    if isinstance(entry.choices, list):
        choices: Any = [record.fill(template) for template in entry.choices]
    else:
        field = str(entry.choices).strip("{}")
        value = record.get(field)
        choices = list_in_text(value) if isinstance(value, str) else value
        if not isinstance(choices, list) or len(choices) < 2:
            raise BadRow(f"{record.where}: the field '{field}' must hold a list of two choices or more.", "no choices")
    if any(choice is None or choice == "" for choice in choices):
        raise BadRow(f"{record.where}: a choice is empty.", "empty choice")
    return tuple(str(choice) for choice in choices)


def _around_blank(prompt: str, blank: str, record: Record) -> tuple[str, str]:
    """Return what stands before and after the blank. The `separator` takes the place of any space after it."""
    count = prompt.count(blank)
    if count != 1:
        raise BadRow(f"{record.where}: the prompt must hold the blank {blank!r} once, not {count} times.", "no blank")
    before, _, after = prompt.partition(blank)
    return before, after.strip()


def _right_choice(answer: str, choices: tuple[str, ...], entry: Eval, where: str) -> int:
    """Return the place of the choice that an answer names, by its number, its letter or its text."""
    first_label = entry.first_label
    letters = list(ascii_uppercase[: len(choices)])
    texts = [choice.strip() for choice in choices]

    places = {}  # For each way to read the answer, the choice that it then names.
    if _NUMBER.fullmatch(answer) and float(answer).is_integer():
        place = int(float(answer)) - first_label
        if 0 <= place < len(choices):
            places["number"] = place
    if answer in letters:
        places["letter"] = letters.index(answer)
    if answer in texts:
        places["text"] = texts.index(answer)
    places = {way: place for way, place in places.items() if entry.answer_is in ("auto", way)}

    if len(set(places.values())) > 1:
        ways = " and another's ".join(places)
        raise LehrError(f"{where}: the answer {answer!r} is one choice's {ways}. Say which with `answer_is`.")
    if places:
        return next(iter(places.values()))
    hint = ""
    if answer == str(len(choices)) and not first_label:
        hint = " If the numbers start at 1, set first_label: 1."
    raise BadRow(
        f"{where}: the answer {answer!r:.60} is not a number from {first_label} to {len(choices) - 1 + first_label}, "
        f"a letter up to {letters[-1]}, or the text of a choice.{hint}",
        "no answer",
    )
