"""A source's training pairs and test questions: from a teacher's replies, or from the user's own files."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lehr.console import printable
from lehr.data.hashing import content_hash
from lehr.data.io.files import File
from lehr.data.records import Reader, Record
from lehr.data.sft.answers import answers_in, contains, spaced
from lehr.data.sft.messages import Message, Unusable, is_blank
from lehr.data.sft.shapes import CHAT_FIELDS, ExampleReader
from lehr.data.synthetic.passages import Corpus, Passage
from lehr.data.synthetic.prompts import TEST_TASK, TRAINING_TASKS, Task, pairs_in
from lehr.data.synthetic.server import Reply
from lehr.disk import write_text
from lehr.errors import LehrError
from lehr.params.methods import Sft
from lehr.params.synthetic import PAIRS, TEST, Synthetic

DROPPED = "dropped.jsonl"
_MOST_TESTED = 200
"""Passages that get a test, or pairs that are set aside for one. That gives an interval of 7 points either way."""
_FEWEST_WORDINGS = 3  # Of a fact whose pair is set aside, so that two are left to teach it.
_FEWEST_TESTS = 10
_OTHER_SHAPES = ("prompt", "instruction", *CHAT_FIELDS)

Row = dict[str, Any]


class Request(NamedTuple):
    """One call of a teacher."""

    task: Task
    passage: Passage
    seed: int

    @property
    def messages(self) -> list[Message]:
        """The conversation to reply to."""
        return self.task.messages(self.passage)


Teacher = Callable[[Sequence[Request]], Sequence[Reply]]


class Examples:
    """Gathers the pairs and the test questions, and writes them. The test comes first, so that no pair repeats it."""

    def __init__(self, corpus: Corpus, settings: Synthetic) -> None:
        self.corpus = corpus
        self.settings = settings
        self.pairs: list[Row] = []
        self.test: list[Row] = []
        self.dropped: list[Row] = []
        self.untaught = 0
        """The passages for which no pair of the teacher's was kept."""

    def read_test(self, files: Sequence[File]) -> None:
        """Take the user's test questions, and find the passage of each."""
        for record in Reader(self.settings.reading(), wanted=["question", "answer"]).all(files):
            if all(map(is_blank, record.fields.values())):
                continue
            names = ("prompt", "completion") if record.has("completion") else ("question", "answer")
            question, answers = record.fill(f"{{{names[0]}}}"), answers_in(record, f"{{{names[1]}}}", self.settings)
            if not (question.strip() and "".join(answers).strip()):
                raise LehrError(f"{record.where}: a test question needs both a `question` and an `answer`.")
            passage = record.get("passage", None) or self.corpus.find(question, answers).text
            self.test.append(
                {"question": question, "answer": answers[0] if len(answers) == 1 else answers, "passage": passage}
            )

    def read_pairs(self, files: Sequence[File], set_aside: bool) -> None:
        """Take the user's examples as they are. With `set_aside`, a few become test questions instead."""
        reader = ExampleReader(Sft(origin="any", pairs="", **self.settings.reading().chosen()))
        by_fact = defaultdict(list)
        for record in reader.all(files):
            if all(map(is_blank, record.fields.values())):
                continue
            if record.has("question") and record.has("answer") and not any(map(record.has, _OTHER_SHAPES)):
                record = Record(
                    {"prompt": record.fill("{question}"), "completion": record.fill("{answer}")}, record.where
                )
            self.pairs.append(record.fields)
            try:
                texts = reader.shape(record).sides[0].texts()
            except Unusable as problem:
                if problem.kind == "malformed" and self.settings.bad_rows == "stop":
                    cure = "Templates go into the fine-tune's entry, whose `pairs` then names this file"
                    raise LehrError(printable(f"{record.where}: {problem}. {cure}.")) from None
                if problem.kind == "malformed":
                    self.dropped.append({"reason": "malformed", **self.pairs.pop()})
                continue  # The fine-tune counts any other.
            if set_aside and len(texts) == 2:
                passage = self.corpus.find(" ".join(texts), [])
                if key := self.corpus.key(passage, *texts):
                    by_fact[passage.text, key].append((len(self.pairs) - 1, texts[0]))

        asked = Counter(spaced(question) for wordings in by_fact.values() for _, question in wordings)
        spare = {
            fact: wordings[content_hash(fact[1]) % len(wordings)]
            for fact, wordings in by_fact.items()
            if len(wordings) >= _FEWEST_WORDINGS
        }
        facts = sorted(
            (fact for fact in spare if asked[spaced(spare[fact][1])] == 1), key=lambda fact: content_hash(fact[1])
        )
        facts = facts[: min(_MOST_TESTED, max(_FEWEST_TESTS, len(self.pairs) // 10))]
        self.test += [{"question": spare[passage, key][1], "answer": key, "passage": passage} for passage, key in facts]
        taken = {spare[fact][0] for fact in facts}
        self.pairs = [pair for index, pair in enumerate(self.pairs) if index not in taken]

    def write_test(self, teacher: Teacher) -> None:
        """Have the teacher quiz each passage. A fact is tested once, and only if a few words answer it."""
        passages = sorted(self._passages(), key=lambda passage: content_hash(passage.text))[:_MOST_TESTED]
        known: set[object] = set()
        for request, question, answer in self._supported(teacher, passages, [TEST_TASK], rounds=1):
            key = self.corpus.key(request.passage, question, answer)
            if key is None:
                self._drop("no short answer", request, question, answer)
            elif known.isdisjoint(marks := {spaced(question), (request.passage, spaced(key))}):
                known |= marks
                self.test.append({"question": question, "answer": key, "passage": request.passage.text})

    def write_pairs(self, teacher: Teacher) -> None:
        """Have the teacher do every task on every passage, and keep the first answer to each question."""
        reasons = {spaced(row["question"]): "a test question" for row in self.test}
        untaught = set(self._passages())
        for request, question, answer in self._supported(
            teacher, self._passages(), TRAINING_TASKS, self.settings.rounds
        ):
            if reason := reasons.get(spaced(question)):
                self._drop(reason, request, question, answer)
                continue
            reasons[spaced(question)] = "a repeat"
            untaught.discard(request.passage)
            self.pairs.append(_row(request, question, answer))
        self.untaught = len(untaught)

    def _passages(self) -> list[Passage]:
        return self.corpus.passages[: self.settings.limit]

    def _supported(
        self, teacher: Teacher, passages: Sequence[Passage], tasks: Sequence[Task], rounds: int
    ) -> Iterator[tuple[Request, str, str]]:
        """Yield the pairs that pass the check. A seed goes by its passage, so a new document changes no other's."""
        requests = [
            Request(task, passage, content_hash(f"{self.settings.seed} {number} {task.name} {passage.text}") % 2**31)
            for task in tasks  # Neighbouring requests then start alike, and a server reads that start once.
            for passage in passages
            for number in range(rounds)
        ]
        for request, reply in zip(requests, teacher(requests), strict=True):
            pairs = pairs_in(*reply)
            if not pairs:
                self._drop("no question and answer", request, "", reply.text)
            for question, answer in pairs:
                if contains(question, "passage") and not contains(request.passage.text, "passage"):
                    self._drop("refers to the passage", request, question, answer)
                elif self.corpus.supports(request.passage, question, answer):
                    yield request, question, answer
                else:
                    self._drop("not supported", request, question, answer)

    def _drop(self, reason: str, request: Request, question: str, answer: str) -> None:
        self.dropped.append({"reason": reason, **_row(request, question, answer)})

    def save(self, folder: Path) -> dict[str, Any]:
        """Write the three files, and return their counts."""
        for name, rows in ((PAIRS, self.pairs), (TEST, self.test), (DROPPED, self.dropped)):
            write_text(folder / name, "".join(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows))
        return {
            "passages": len(self._passages()),
            "untaught_passages": self.untaught,
            "pairs": len(self.pairs),
            "test_questions": len(self.test),
            "dropped": dict(Counter(row["reason"] for row in self.dropped)),
        }


def _row(request: Request, question: str, answer: str) -> Row:
    """A field called `passage` would count as a part of the prompt."""
    return {"prompt": question, "completion": answer, "task": request.task.name, "evidence": request.passage.text}
