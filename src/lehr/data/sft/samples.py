"""Which of a fine-tune's records are trained on, which are held out, and which are dropped. It takes no tokenizer."""

import json
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import Any

from lehr.console import printable
from lehr.data.hashing import content_hash
from lehr.data.io.files import File
from lehr.data.io.formats import format_of
from lehr.data.io.text_stream import BadRow
from lehr.data.records import Reader, Record
from lehr.data.sft.messages import Conversation, Unusable, are_messages, exchange, is_blank, is_taught
from lehr.errors import LehrError
from lehr.params.methods import FineTune

# What `max_dropped` limits. A malformed record is for `bad_rows`, and a rejected one is meant to be left out.
_LOSSES = ("overlong", "empty", "tied", "unteachable", "out of memory")
_REMEDIES = {"overlong": "Raise `max_length` or the model's context", "out of memory": "Lower `max_length`"}
_STOCK_CONTEXTS = 4  # A question that follows, or opens, this many others may be a stock phrase.


@dataclass(frozen=True, slots=True)
class Sample:
    """What a record says: one conversation, or for a preference, the same prompt with each of two replies."""

    sides: tuple[Conversation, ...]
    questions: list[str]
    """What its prompt asks. This decides its side of the split, so that all answers to one prompt stay together."""

    @property
    def key(self) -> int:
        """The hash of its prompt."""
        return content_hash("\n".join(self.questions))


class SampleReader(Reader, ABC):
    """Reads samples from files, with an account of the records that give none. The plan checks files with it too."""

    def __init__(self, settings: FineTune, wanted: Sequence[str]) -> None:
        """`wanted` are the fields that may be read, by which a table's header is found."""
        super().__init__(settings.reading(), wanted=wanted)
        self.settings = settings
        self.read = 0
        """The records so far, without blank ones."""
        self.lost: Counter[str] = Counter()
        """Those of them that count towards `max_dropped`."""
        self.noted: Counter[str] = Counter()
        """For each note on records that were kept, how many it applies to."""
        self.first: dict[str, str] = {}
        """For each reason to drop a record and for each note, the first record that it applies to."""
        self.listener: Callable[[str], None] = lambda sentence: None
        """It is given a sentence for each record that is dropped, or kept with a note."""

    @abstractmethod
    def _shape(self, record: Record) -> Sample:
        """Find the sample in a record's fields."""

    def shape(self, record: Record) -> Sample:
        """Return the sample in a record. Whatever is wrong with the record is raised as Unusable."""
        try:
            sample = self._shape(record)
            as_json = json.dumps(
                [(side.messages, side.tools) for side in sample.sides], ensure_ascii=False, default=str
            )
            as_json.encode()  # JSON can hold text that UTF-8 cannot.
        except BadRow as error:
            complaint = str(error).removeprefix(record.where).removesuffix(".")
            raise Unusable("malformed", f"it{complaint}") from None
        except UnicodeEncodeError:
            raise Unusable("malformed", "it holds half of a surrogate pair") from None
        except (TypeError, RecursionError):
            raise Unusable("malformed", "it holds values that JSON cannot") from None
        return sample

    def records(self, file: File) -> Iterator[Record]:
        """Yield the records of one file, without the nulls that Parquet and Arrow pad messages and tools with."""
        records = super().records(file)
        return map(_unpadded, records) if format_of(file, self.options) in ("parquet", "arrow") else records

    def contents(self, files: Sequence[File]) -> Iterator[tuple[Sample, str]]:
        """Yield each usable record's sample, with its file and line."""
        for record in islice(self.all(files), self.settings.limit):
            if all(is_blank(value) for value in record.fields.values()):
                self.dropped["empty"] += 1
                continue
            self.read += 1
            try:
                yield self.shape(record), record.where
            except Unusable as problem:
                self.drop(problem.kind, f"{record.where}: {problem}.")

    def training_texts(self, files: Sequence[File]) -> Iterator[list[str]]:
        """Yield the texts of each conversation that is not held out, even if the tokenizer would have it dropped."""
        samples = [sample for sample, _ in self.contents(files)]
        held = held_out(samples, self.settings)
        for index, sample in enumerate(samples):
            if index not in held:
                yield from (side.texts() for side in sample.sides)

    def reject(self, error: BadRow) -> None:
        """A row that cannot be parsed is malformed too."""
        self.read += 1
        self.drop("malformed", str(error))

    def drop(self, kind: str, cause: str) -> None:
        """Count a record that gives no example."""
        cause = printable(cause)  # It may quote the record.
        if kind == "malformed" and self.options.bad_rows == "stop":
            super().reject(BadRow(cause))
        self.dropped[kind] += 1
        if kind in _LOSSES:
            self.lost[kind] += 1
        self.first.setdefault(kind, cause)
        self.listener(f"Dropped as {kind}: {cause}")

    def note(self, note: str, where: str) -> None:
        """Count a record that is kept, though it is not taught quite as it stands."""
        self.noted[note] += 1
        self.first.setdefault(note, f"{printable(where)}.")
        self.listener(f"Kept, though {note}: {printable(where)}.")

    def require_most(self) -> None:
        """Raise if more of the records were lost than `max_dropped` allows."""
        lost = self.lost.total()
        if lost <= self.settings.max_dropped * self.read:
            return
        ((kind, _),) = self.lost.most_common(1)
        remedy = _REMEDIES.get(kind, "Correct the records")
        enough = math.ceil(100 * lost / self.read) / 100
        raise LehrError(
            f"{lost:,} of {self.read:,} records would not be taught. {' '.join(self.report())} "
            f"{remedy}, or set `max_dropped: {enough:g}` to train without them."
        )

    def report(self) -> list[str]:
        """Return a sentence for each reason for which records were dropped, and for each note on those kept."""
        sentences = []
        for kind, count in sorted(self.dropped.items()):
            sentence = f"Dropped as {kind}: {count:,}."
            if kind in self.first:
                sentence += f" The first is {self.first[kind]}"
            sentences.append(sentence)
        for note, count in sorted(self.noted.items()):
            sentences.append(f"Kept, though {note}: {count:,}. The first is {self.first[note]}")
        return sentences


def _unpadded(record: Record) -> Record:
    """Remove the padding from a record's lists of turns or tools. In any other field, a template may name a null."""
    fields = dict(record.fields)
    for name, value in record.fields.items():
        if are_messages(value):  # A turn keeps its own nulls, since null content makes it empty and not malformed.
            fields[name] = [{key: _without_padding(inner) for key, inner in turn.items()} for turn in value]
        elif isinstance(value, list):
            fields[name] = _without_padding(value)
    return Record(fields, record.where)


def _without_padding(value: Any) -> Any:
    """Return a value from Arrow as JSON would have held it.

    Arrow gives each struct of a column all the keys that any of them has, with nulls for those that it lacks. It gives
    a map as a list of tuples.
    """
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        value = dict(value)
    if isinstance(value, list):
        return [_without_padding(inner) for inner in value]
    if isinstance(value, dict):
        return {key: _without_padding(inner) for key, inner in value.items() if inner is not None}
    return value


def held_out(samples: Sequence[Sample], settings: FineTune) -> set[int]:
    """Return the indices of the records that a share in `validation` holds out."""
    share = settings.validation
    if isinstance(share, str) or not share or not samples:
        return set()
    if settings.split == "hash":
        keys = [sample.key for sample in samples]
        threshold = min(max(int(share * 2**64), min(keys) + 1), max(keys))  # Each side gets a prompt, if there are two.
        return {index for index, key in enumerate(keys) if key < threshold}

    groups = _groups(samples)
    fewest = 3 if len(groups) >= 20 else 2 if len(groups) >= 5 else 1  # An interval takes two groups or more.
    wanted = share * len(samples)
    # A group that would far outweigh the rest is trained on. So is the last, so that something always is.
    largest = max(wanted, 2 * len(samples) / len(groups))
    groups.sort(key=lambda group: len(group) > largest)
    held: set[int] = set()
    for count, group in enumerate(groups[:-1]):
        if count >= fewest and len(held) + len(group) / 2 > wanted:
            break
        held.update(group)
    return held


def _groups(samples: Sequence[Sample]) -> list[list[int]]:
    """Return the indices of records that share a question, group by group, in the order of their hashes."""
    questions = [[_hash(text) for text in sample.questions] for sample in samples]
    stock = _stock_questions(questions)
    leaders: dict[int, int] = {}  # A union-find forest over the hashes.

    def leader(key: int) -> int:
        while leaders.setdefault(key, key) != key:
            leaders[key] = leaders[leaders[key]]
            key = leaders[key]
        return key

    keys = [_hash("\n".join(sample.questions)) for sample in samples]
    for key, asked in zip(keys, questions, strict=True):
        for question in set(asked) - stock:
            lower, higher = sorted((leader(key), leader(question)))
            leaders[higher] = lower
    groups: dict[int, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(leader(key), []).append(index)
    return [groups[key] for key in sorted(groups)]


def _stock_questions(conversations: Sequence[Sequence[int]]) -> set[int]:
    """Return phrases such as "Hi" and "Go on", which stand beside so many questions that they would join them all."""
    neighbours = {pair for questions in conversations for pair in pairwise(questions)}
    follows = Counter(later for _, later in neighbours)
    opens = Counter(earlier for earlier, _ in neighbours)
    # A conversation may well branch several ways. Only a greeting leads to a large share of all the records.
    many = max(_STOCK_CONTEXTS, len(conversations) // 5)
    stock = {question for question, count in follows.items() if count >= _STOCK_CONTEXTS}
    return stock | {question for question, count in opens.items() if count >= many}


class Seen:
    """The prompts that training answers, so that the score can leave out the replies to them."""

    def __init__(self, training: Iterable[Sample]) -> None:
        self._prompts = {prompt for sample in training for prompt in _prompts(sample).values()}

    def unseen(self, sample: Sample) -> Sample | None:
        """Return a held-out sample with no loss on the replies that were trained on, or None if that leaves none."""
        prompts = _prompts(sample)
        seen = {index for index, prompt in prompts.items() if prompt in self._prompts}
        if not seen:
            return sample
        if len(seen) == len(prompts) or len(sample.sides) > 1:  # Sides are compared whole.
            return None
        (side,) = sample.sides
        messages = [each | {"weight": 0} if index in seen else each for index, each in enumerate(side.messages)]
        return replace(sample, sides=(replace(side, messages=messages),))


def _prompts(sample: Sample) -> dict[int, int]:
    """Return a hash of all that comes before each taught reply, by the reply's place."""
    side = sample.sides[0]
    prompts = {}
    so_far = 0
    for index, message in enumerate(exchange(side.questions()[0], "") if side.raw else side.messages):
        if index and is_taught(message):
            prompts[index] = so_far
        so_far = _hash(f"{so_far} {message['content']}")
    return prompts


def _hash(text: str) -> int:
    """Return a hash that is blind to case and spacing."""
    return content_hash(" ".join(text.casefold().split()))
