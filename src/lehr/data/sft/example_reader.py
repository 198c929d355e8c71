"""Reading the records of a fine-tune, with an account of those that give no example."""

import json
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, Generic, TypeVar

from lehr.console import printable
from lehr.data.io.files import File
from lehr.data.io.records import BadRow, Reader, Record, format_of
from lehr.data.sft.messages import Unusable, are_messages, is_blank
from lehr.errors import LehrError
from lehr.params.tuning import FineTune

Content = TypeVar("Content")

# What `max_dropped` limits. A malformed record is for `bad_rows`, and a rejected one is meant to be left out.
_LOSSES = ("overlong", "empty", "tied", "unteachable", "out of memory")
_REMEDIES = {"overlong": "Raise `max_length` or the model's context", "out of memory": "Lower `max_length`"}


def checked(read: Callable[[Record], Content], record: Record) -> Content:
    """Return what `read` makes of a record. Whatever is wrong with the record is raised as Unusable."""
    try:
        content = read(record)
        as_json = json.dumps(content, ensure_ascii=False, default=lambda value: getattr(value, "__dict__", str(value)))
        as_json.encode()  # JSON can hold text that UTF-8 cannot.
    except BadRow as error:
        complaint = str(error).removeprefix(record.where).removesuffix(".")
        raise Unusable("malformed", f"it{complaint}") from None
    except UnicodeEncodeError:
        raise Unusable("malformed", "it holds half of a surrogate pair") from None
    except (TypeError, RecursionError):
        raise Unusable("malformed", "it holds values that JSON cannot") from None
    return content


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


def _unpadded_field(value: Any) -> Any:
    """Remove the padding from a list of turns or tools. In any other field, a template may name a null."""
    if are_messages(value):  # A turn keeps its own nulls, since null content makes it empty and not malformed.
        return [{key: _without_padding(inner) for key, inner in turn.items()} for turn in value]
    return _without_padding(value) if isinstance(value, list) else value


class ExampleReader(Reader, ABC, Generic[Content]):
    """Reads the examples' text from files. It needs no tokenizer, so the plan can check a file with it too."""

    def __init__(self, settings: FineTune, wanted: Sequence[str]) -> None:
        """`wanted` are the fields that may be read, by which a table's header is found."""
        super().__init__(settings.reading(), wanted=wanted)
        self.limit = settings.limit
        self.max_dropped = settings.max_dropped
        self.read = 0
        """The records so far, without blank ones."""
        self.lost: Counter[str] = Counter()
        """Those of them that count towards `max_dropped`."""
        self.first: dict[str, str] = {}
        """For each reason to drop a record, the first record that was dropped, and why."""
        self.noted: Counter[str] = Counter()
        """For each note on records that were kept, how many it applies to."""
        self.listener: Callable[[str], None] = lambda sentence: None
        """It is given a sentence for each record that is dropped, or kept with a note."""

    @abstractmethod
    def shape(self, record: Record) -> Content:
        """Return the example in a record, or raise Unusable."""

    def records(self, file: File) -> Iterator[Record]:
        """Yield the records of one file, without the nulls that Parquet and Arrow pad messages and tools with."""
        is_padded = format_of(file, self.options) in ("parquet", "arrow")
        for record in super().records(file):
            if is_padded:
                yield Record({name: _unpadded_field(value) for name, value in record.fields.items()}, record.where)
            else:
                yield record

    def contents(self, files: Sequence[File]) -> Iterator[tuple[Content, str]]:
        """Yield each usable record's example, with its file and line."""
        for record in islice(self.all(files), self.limit):
            if all(is_blank(value) for value in record.fields.values()):
                self.dropped["empty"] += 1
                continue
            self.read += 1
            try:
                yield self.shape(record), record.where
            except Unusable as problem:
                self.drop(problem.kind, f"{record.where}: {problem}.")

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

    def require_most(self) -> None:
        """Raise if more of the records were lost than `max_dropped` allows."""
        lost = self.lost.total()
        if lost <= self.max_dropped * self.read:
            return
        ((kind, _),) = self.lost.most_common(1)
        remedy = _REMEDIES.get(kind, "Correct the records")
        enough = math.ceil(100 * lost / self.read) / 100
        raise LehrError(
            f"{lost:,} of {self.read:,} records would not be taught. {' '.join(self.report())} "
            f"{remedy}, or set `max_dropped: {enough:g}` to train without them."
        )

    def note(self, note: str, where: str) -> None:
        """Count a record that is kept, though it is not taught quite as it stands."""
        self.noted[note] += 1
        self.first.setdefault(note, f"{printable(where)}.")
        self.listener(f"Kept, though {note}: {printable(where)}.")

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
