"""From a file's records to the things that are scored. Planning uses this too, so it needs no torch."""

import heapq
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, zip_longest
from typing import Any, TypeVar

from lehr.data.io.files import File
from lehr.data.io.formats import format_of
from lehr.data.io.text_stream import BadRow
from lehr.data.records import Reader, Record, as_text, read_lines
from lehr.errors import LehrError
from lehr.evaluate.questions import Question, has_empty_prompt, question_of
from lehr.params.data import Reading
from lehr.params.results import Eval

T = TypeVar("T")

_POOL_FACTOR = 32  # A sample of a large split is drawn from this many times its size, so that reading stays quick.
_GOLDEN_SECTION = (3 - 5**0.5) / 2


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

    def check_start(self) -> None:
        """Read only the first item, to see that the files have the right fields."""
        next(self._texts(None) if self.entry.task == "text" else self._questions(), None)

    def texts(self, language: str | None = None) -> list[str]:
        """Return the documents of a `text` task, or one language's sentences."""
        return self._sample(self._texts(language))

    def questions(self) -> list[Question]:
        """Return the questions of the other tasks. The first `shots` become few-shot examples before the rest."""
        entry = self.entry
        questions = self._questions()
        shots = tuple(question for question, _ in islice(questions, entry.shots))
        scored = self._sample(questions)
        if entry.chat:
            return [replace(question, shots=shots) for question in scored]
        preamble = "".join(f"{shot.solved(entry.separator)}\n\n" for shot in shots)
        return [replace(question, prompt=preamble + question.prompt) for question in scored]

    def _texts(self, language: str | None) -> Iterator[tuple[str, str]]:
        if language is not None:
            return ((sentence, "") for sentence in self._parallel_sentences(language))
        texts = self._convert(
            lambda record: (record.text(self.entry.field), self._group(record)), self._records("path")
        )
        return ((text, group) for text, group in texts if self._keep_text(text))

    def _questions(self) -> Iterator[tuple[Question, str]]:
        entry = self.entry
        records = self._records("path")
        labelled = self._with_labels(records) if entry.labels else ((record, None) for record in records)
        in_table = all(format_of(file, entry.reading()) in ("csv", "tsv") for file in self.files("path"))

        def convert(record_and_label: tuple[Record, Record | None]) -> tuple[Question, str]:
            record, label = record_and_label
            question = question_of(entry, record, label, in_table)
            if has_empty_prompt(entry, record):
                self.empty_prompts.append(record.where)
            return question, self._group(record)

        return self._convert(convert, labelled)

    def _group(self, record: Record) -> str:
        field = self.entry.group_by
        if field == "file" and not record.has(field):
            return record.file
        return as_text(record.get(field)).strip() if field else ""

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
        if self.entry.bad_rows == "skip":
            raise LehrError(f"params.yaml: {self.key}.bad_rows: a skipped row would shift every label after it.")
        labels = Reader(Reading(format="lines", encoding=self.entry.encoding)).all(self.files("labels"))
        for record, label in zip_longest(records, labels):
            if record is None:
                raise LehrError(f"{label.where}: there are more labels than records.")
            if label is None:
                raise LehrError(f"{record.where} has no label: there are fewer labels than records.")
            yield record, label

    def _convert(self, convert: Callable[[Any], T], rows: Iterable[Any]) -> Iterator[T]:
        """Convert each row. A bad row is counted or raised, as `bad_rows` says."""
        for row in rows:
            try:
                yield convert(row)
            except BadRow as error:
                Reader(self.entry.reading(), self.dropped).reject(error)

    def _keep_text(self, text: str) -> bool:
        """Whether a text is kept. A blank one is counted as dropped."""
        if text.strip():
            return True
        self.dropped["empty"] += 1
        return False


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
