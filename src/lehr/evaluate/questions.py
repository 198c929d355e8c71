"""From one record to a question: its prompt, its choices and its right answers. This needs no torch."""

import ast
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from string import ascii_uppercase
from typing import Any

from lehr.data.io.text_stream import BadRow
from lehr.data.records import Record, as_text
from lehr.errors import LehrError
from lehr.params.results import Eval

_ONE_FIELD = re.compile(r"\{([^{}\"\n]+)\}")
_CLAUSE = re.compile(r"(?:\{[^{}]*\}|[^.:?!。：？！\n])+[.:?!。：？！]*")
_WHOLE_TEXT = re.compile(r".{48}|.*[.?!。？！؟]\s*$", re.DOTALL)  # It is long, or it ends as a sentence does.
_NUMBER = re.compile(r"\d{1,9}(\.\d*)?([eE]\+?\d{1,2})?")  # NumPy saves the label 1 as 1.000e+00.
_QUOTED = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_PRINTED_LIST = re.compile(rf"\[\s*(?:(?:{_QUOTED})[\s,]*)+\]")  # Python puts commas between texts, and NumPy none.


@dataclass(frozen=True)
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
    """Under a chat template, the solved questions that come first, as earlier turns."""
    wording: tuple[str, ...] = ()
    """What is its own in the prompt, without such framing as "Q:". Training data is searched for this."""
    statements: tuple[str, ...] = ()
    """The question and its answer in one text: with that framing, without it, and as the bare fields."""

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


def question_of(entry: Eval, record: Record, label: Record | None, in_table: bool) -> Question:
    """Make a record's question. `label` is its line of a `labels` file, and `in_table` says that cells are all text."""
    if entry.task == "last_word":
        question = _last_word_question(entry, record)
        wording = values = [question.prompt]
    else:
        question = _asked_question(entry, record, label, in_table)
        wording = _wording(entry.prompt or "", record)
        values = _values(entry.prompt or "", record)
    statements = (question.solved(entry.separator), *(" ".join([*own, question.answer]) for own in (wording, values)))
    return replace(question, wording=tuple(wording), statements=statements)


def _wording(template: str, record: Record) -> list[str]:
    """Return the clauses of a prompt that have fields, or only the fields where each is a whole text.

    A year or a name needs the words around it to be a question.
    """
    wording = []
    for clause in _CLAUSE.findall(template):
        values = _values(clause, record)
        wording += values if all(map(_WHOLE_TEXT.match, values)) else [record.fill(clause)]
    return wording


def question_in(context: str, answer: str, fields: Iterable[Any]) -> Question:
    """Return a question for the search of the training data, where another program made the prompt of a record."""
    texts = [value for value in fields if isinstance(value, str) and value in context and _WHOLE_TEXT.match(value)]
    wording = texts or [context.rpartition("\n\n")[2]]  # Few-shot examples come before the last blank line.
    return Question(context, answer, wording=tuple(wording), statements=(" ".join([*wording, answer]),))


def _values(template: str, record: Record) -> list[str]:
    return [record.fill(f"{{{field}}}") for field in _fields(template)]


def _fields(template: str) -> list[str]:
    return _ONE_FIELD.findall(template.replace("{{", ""))


def _asked_question(entry: Eval, record: Record, label: Record | None, in_table: bool) -> Question:
    prompt = record.fill(entry.prompt or "")
    choices = _choices(entry, record) if entry.task == "choice" else ()
    if label:
        answers = [str(label.get("text"))]
        where = label.where
    else:
        answers = _answers(entry, record, choices, in_table)
        where = record.where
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


def _answers(entry: Eval, record: Record, choices: Sequence[str], in_table: bool) -> list[str]:
    """Return a record's right answers. A template that is just one field gives each entry, if that holds a list."""
    templates = entry.answer if isinstance(entry.answer, list) else [entry.answer or "{answer}"]
    answers = []
    for template in templates:
        whole = record.fill(template)
        field = _ONE_FIELD.fullmatch(template)
        entries = _entries(record.get(field[1]), in_table) if field else None
        if entries is None or whole in choices:
            answers.append(whole)
            continue
        answers += entries
        if entries and entry.task == "generate":  # The task may be to write that very list.
            answers.append(whole)
    answers = [answer for answer in answers if answer.strip()]
    if not answers:
        raise BadRow(f"{record.where}: the answer is empty.", "no answer")
    return answers


def _entries(value: Any, in_table: bool) -> list[str] | None:
    """Return the answers that a field holds, or None if its text is the only one."""
    if isinstance(value, float) and value.is_integer():  # pandas saves 4 as 4.0 in a column with gaps or fractions.
        return [str(int(value))]
    if isinstance(value, list):
        return [as_text(entry) for entry in value]
    listed = _list_in_text(value) if in_table and isinstance(value, str) else None
    # A cell such as [1, 2, 3] is more likely one answer than three.
    if listed and all(isinstance(entry, str) for entry in listed):
        return listed
    return None


def has_empty_prompt(entry: Eval, record: Record) -> bool:
    """Whether the prompt has fields, and the record leaves all of them empty."""
    fields = _fields(entry.prompt or "")
    return bool(fields) and not any(record.fill(f"{{{field}}}").strip() for field in fields)


def _list_in_text(text: str) -> list[Any] | None:
    """Return the list that a table's cell spells out: in JSON, or as pandas writes a list or an array of texts."""
    text = text.strip()
    if not text.startswith("["):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if _PRINTED_LIST.fullmatch(text):
        with suppress(ValueError, SyntaxError):
            return [ast.literal_eval(quoted) for quoted in re.findall(_QUOTED, text)]
    return None


def _generation_question(entry: Eval, prompt: str, answers: Sequence[str], where: str) -> Question:
    comparable = [answer for answer in answers if extracted(entry, answer)]
    if not comparable:
        cause = "`pattern` finds nothing in" if entry.pattern else "`ignore` leaves nothing of"
        raise BadRow(f"{where}: {cause} the answer {answers[0]!r:.60}.", "no answer")
    return Question(prompt, comparable[0], other_answers=tuple(comparable[1:]))


def _choices(entry: Eval, record: Record) -> tuple[str, ...]:
    """Return a record's choices. The `choices` setting is a list of templates, or names a field that holds a list."""
    if isinstance(entry.choices, list):
        choices: list[Any] = [record.fill(template) for template in entry.choices]
    else:
        choices = _listed_choices(record, field=str(entry.choices).strip("{}"))
    if any(choice is None or choice == "" for choice in choices):
        raise BadRow(f"{record.where}: a choice is empty.", "empty choice")
    return tuple(str(choice) for choice in choices)


def _listed_choices(record: Record, field: str) -> list[Any]:
    value = record.get(field)
    if isinstance(value, str):
        value = _list_in_text(value)
    if not isinstance(value, list) or len(value) < 2:
        raise BadRow(f"{record.where}: the field '{field}' must hold a list of two choices or more.", "no choices")
    return value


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
