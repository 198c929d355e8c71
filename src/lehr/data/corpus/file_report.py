"""What became of each of a source's files: a few lines for the terminal, and listings with every name."""

import json
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lehr.console import printable, short
from lehr.data.corpus.documents import FileOutcome
from lehr.data.corpus.split import REMOVALS, TRAIN, VALIDATION, Deduplication
from lehr.data.io.files import File
from lehr.data.pieces import Piece
from lehr.disk import write_text

LISTING = "dropped.jsonl"
HELD_OUT_LISTING = "held-out/files.jsonl"
"""In a folder of its own, so that no later stage depends on the names."""
_QUOTED_CHARACTERS = 60
_NAMES_A_REASON = 5
_HINTS = {
    "binary file": "old Word files, spreadsheets, and documents among source code count as such",
    "scan with no text": "OCR, as by ocrmypdf, would add their text",
    "archive in an archive": "unpack the outer one",
}


class Omission(NamedTuple):
    """A file that gave no document, or some rows of a file."""

    reason: str
    file: str
    rows: int | None = None
    """How many of its rows were left out. None stands for the whole file."""


def outcomes(files: Sequence[File], pieces: Sequence[Piece]) -> Iterator[tuple[str, FileOutcome]]:
    """Yield the outcome of each file that was read, with its name. Pieces go by content, so they hold no names."""
    remaining = iter(files)
    for piece in pieces:
        for of_file, file in zip(piece.facts["files"], remaining, strict=False):
            for values in of_file:
                outcome = FileOutcome(*values)
                yield "/".join(filter(None, [file.stored_name, outcome.member])), outcome
    for file in remaining:
        yield file.stored_name, FileOutcome("", "", 0, {"beyond max_bytes": 1})


class FileReport:
    """Sorts a source's files into those that were read and those that were left out."""

    def __init__(
        self,
        named: Iterable[tuple[str, FileOutcome]],
        deduplication: Deduplication,
        divided: Mapping[int, Sequence[tuple[int, int, str]]],
    ) -> None:
        """`divided` is that of an `AdjustedSplit`."""
        self.read: Counter[str] = Counter()
        """The files that gave a document, by format."""
        self.omissions: list[Omission] = []
        self.held_out: list[dict[str, Any]] = []
        """For each file that has held-out text: its whole `documents`, and the starts of its other `passages`."""
        fates = np.concatenate(deduplication.fates)  # In the order of the files.
        passages = _held_out_passages(deduplication, divided)
        start = 0
        for name, outcome in named:
            own_fates = fates[start : start + outcome.documents]
            start += outcome.documents
            quotes = []
            while passages and passages[0][0] < start:
                quotes.append(passages.popleft()[1])
            documents = int((own_fates == VALIDATION).sum())
            if documents or quotes:
                is_whole = not (own_fates == TRAIN).any()
                self.held_out.append({"file": name, "whole": is_whole, "documents": documents, "passages": quotes})
            if (own_fates <= VALIDATION).any():
                self.read[outcome.format] += 1
                self.omissions += [Omission(why, name, rows) for why, rows in outcome.dropped.items() if why != "empty"]
            elif outcome.documents:
                self.omissions.append(Omission(REMOVALS[int(own_fates[0])], name))
            else:
                reasons = Counter(outcome.dropped).most_common(1)
                self.omissions.append(Omission(reasons[0][0] if reasons else "empty", name))

    def write(self, folder: Path) -> None:
        """Write the listings that have anything in them."""
        omissions = [
            {key: value for key, value in each._asdict().items() if value is not None} for each in self.omissions
        ]
        for name, rows in ((LISTING, omissions), (HELD_OUT_LISTING, self.held_out)):
            if rows:
                write_text(folder / name, "".join(json.dumps(row) + "\n" for row in rows))

    def text(self, label: str, facts: Mapping[str, Any]) -> str:
        """Say what was read, and name what was not."""
        formats = ", ".join(f"{count:,} {name}" for name, count in self.read.most_common())
        held_out = f"{short(facts['validation']['bytes'])}B"
        files, documents = _counted(self.read.total(), "file"), _counted(facts["documents"], "document")
        size = f"{short(facts['bytes'])}B"
        lines = [f"{label}: read {files} ({formats}) as {documents} with {size} of text, and held out {held_out}."]
        if self.held_out:
            names = _first([_held_out_name(entry) for entry in self.held_out])
            lines.append(f"  held out, and never trained on: {names}. See results/{label}/{HELD_OUT_LISTING}.")
        by_reason: dict[str, list[Omission]] = {}
        for omission in self.omissions:
            by_reason.setdefault(omission.reason, []).append(omission)
        for reason, omissions in by_reason.items():
            hint = f" ({_HINTS[reason]})" if reason in _HINTS else ""
            lines.append(f"  left out, {reason}: {_first([_omitted_name(each) for each in omissions])}{hint}")
        unnamed = [f"{reason}: {count:,}" for reason, count in facts["dropped"].items() if reason not in by_reason]
        if unnamed:
            lines.append(f"  also left out: {', '.join(unnamed)}")
        if any(len(omissions) > _NAMES_A_REASON for omissions in by_reason.values()):
            lines.append(f"  results/{label}/{LISTING} names them all.")
        return "\n".join(lines)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def _held_out_passages(
    deduplication: Deduplication, divided: Mapping[int, Sequence[tuple[int, int, str]]]
) -> deque[tuple[int, str]]:
    """Return the document's number and the start of each held-out passage whose document is otherwise trained on."""
    part_starts = np.cumsum([0, *map(len, deduplication.fates)])
    return deque(
        (part_starts[number] + row, text[:_QUOTED_CHARACTERS])
        for number, runs in divided.items()
        for row, fate, text in runs
        if fate == VALIDATION and deduplication.fates[number][row] == TRAIN
    )


def _held_out_name(entry: Mapping[str, Any]) -> str:
    if entry["whole"]:
        return entry["file"]
    counts = {"document": entry["documents"], "passage": len(entry["passages"])}
    return f"{' and '.join(_counted(count, noun) for noun, count in counts.items() if count)} of {entry['file']}"


def _omitted_name(omission: Omission) -> str:
    return omission.file if omission.rows is None else f"{_counted(omission.rows, 'row')} of {omission.file}"


def _first(names: Sequence[str]) -> str:
    shown = [printable(name).encode(errors="backslashreplace").decode() for name in names[:_NAMES_A_REASON]]
    if len(names) > _NAMES_A_REASON:
        shown.append(f"and {len(names) - _NAMES_A_REASON:,} more")
    return ", ".join(shown)
