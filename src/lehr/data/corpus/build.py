"""Building a corpus from a source's files, and saying what became of each file."""

import json
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from lehr.console import counted, printable, short
from lehr.data.corpus import parts
from lehr.data.corpus.documents import Document, FileOutcome, resolved, text_files
from lehr.data.corpus.ingest import ingest
from lehr.data.corpus.parts import TRAIN, VALIDATION, CachedPart, cached_parts
from lehr.data.corpus.recurring_lines import write_without_recurring
from lehr.data.corpus.split import Run, adjust, hold_out_one, mark_ends, split_by_hash
from lehr.data.hashing import content_hash
from lehr.data.io.files import File
from lehr.data.pieces import Piece, Pieces
from lehr.data.records import UNREAD_PAGE
from lehr.disk import write_text
from lehr.errors import LehrError
from lehr.params.data import Source

LISTING = "dropped.jsonl"
HELD_OUT_LISTING = "held-out/files.jsonl"
"""In a folder of its own, so that no later stage depends on the names."""
_QUOTED_CHARACTERS = 60
_NAMES_A_REASON = 5
_REMOVALS = {
    parts.DUPLICATE: "duplicate",
    parts.NEAR_DUPLICATE: "near duplicate",
    parts.EMPTIED: "only recurring lines",
    parts.COPY_OF_HELD_OUT: "copy of held-out text",
}
_HINTS = {
    "binary file": "old Word files, spreadsheets, and documents among source code count as such",
    "scan with no text": "OCR, as by ocrmypdf, would add their text",
    UNREAD_PAGE: "they are images, or their fonts hide the letters. OCR would add their text",
    "not language": "it is mostly base64 or illegible characters. `format: text` takes a text file as it is",
    "too large": "split it, or save it as text",
    "archive in an archive": "unpack the outer one",
}


def write_corpus(
    source: Source,
    files: Sequence[File],
    own_validation: Sequence[File],
    ids: Mapping[str, str],
    pieces: Pieces,
    folder: Path,
    label: str,
    dropped: Counter[str],
) -> dict[str, Any]:
    """Read and split a source, write it into `folder`, and return its counts.

    `own_validation` are the files that the `validation` setting names. `ids` identifies each file's content, by the
    file's location. `dropped` counts what the listing of the files left out, and gets the rest added.
    """
    files = text_files(source, files, dropped)
    own_validation = text_files(source, own_validation, dropped)
    source = resolved(source, files)
    path_pieces = ingest(source, files, ids, pieces, label)
    validation_pieces = ingest(source.model_copy(update={"max_bytes": None}), own_validation, ids, pieces, label)
    pieces.end("read")
    all_pieces = [*path_pieces, *validation_pieces]
    for piece in all_pieces:
        dropped.update(piece.facts["dropped"])
    _require_text("path", files, path_pieces, dropped)
    if own_validation:
        _require_text("validation", own_validation, validation_pieces, dropped)

    all_parts = [part for of_file in _by_file(all_pieces) for part in mark_ends(source, of_file)]
    if source.recurring_lines:
        all_parts = _without_recurring_lines(source, all_parts, pieces, dropped)
    path_part_count = sum(piece.facts["parts"] for piece in path_pieces)
    split_by_hash(source, all_parts[:path_part_count], all_parts[path_part_count:], pieces)
    divided = adjust(source, all_parts, pieces) if source.adjust_split and source.validation else {}
    pieces.end()
    if source.validation and not divided and not _count(all_parts, VALIDATION):
        hold_out_one(source, all_parts)
    document_count = _count(all_parts, TRAIN) + _count(all_parts, VALIDATION)  # Before any is divided.
    if not _count(all_parts, TRAIN):
        raise LehrError(
            f"all {document_count:,} of its distinct documents are held out, so none is left to train on. "
            "Add documents, or change `validation`."
        )
    for status, reason in _REMOVALS.items():
        dropped[reason] += _count(all_parts, status)
    for part, runs in divided.items():
        passages = [run for run in runs if run.status > VALIDATION and part.status[run.row] <= VALIDATION]
        dropped["passage of held-out text"] += len(passages)
    named = chain(_outcomes(files, path_pieces), _outcomes(own_validation, validation_pieces))
    report = _FileReport(named, all_parts, divided)
    report.write(folder)

    all_parts = [_part_of_runs(divided[part], pieces) if part in divided else part for part in all_parts]
    train = parts.write_training(all_parts, folder)
    validation = parts.write_validation(all_parts, folder)
    facts: dict[str, Any] = {
        "documents": document_count,
        "bytes": train["bytes"] + validation["bytes"],
        "train": train,
        "validation": validation,
        "dropped": dict(sorted((+dropped).items())),  # A Counter's unary plus leaves out the zeros.
        "cut_into_passages": sum(piece.facts["long"] for piece in all_pieces),
        "formats": dict(sorted(report.read.items())),
    }
    facts["message"] = report.text(label, facts)
    return facts


def _by_file(pieces: Sequence[Piece]) -> list[list[Piece]]:
    """Put the slices of each file together. Any other piece stands alone."""
    groups: list[list[Piece]] = []
    for piece in pieces:
        if not piece.facts["slice"]:
            groups.append([])
        groups[-1].append(piece)
    return groups


def _count(all_parts: Sequence[CachedPart], status: int) -> int:
    return sum(int((part.status == status).sum()) for part in all_parts)


def _without_recurring_lines(
    source: Source, all_parts: Sequence[CachedPart], pieces: Pieces, dropped: Counter[str]
) -> list[CachedPart]:
    """Return the parts that take the place of these. Each depends on all, so they are one piece."""
    settings: tuple[Any, Any] = (source.recurring_lines, source.near_duplicates)
    key = ["without recurring lines", settings, [part.identity() for part in all_parts]]
    cleaned = pieces.get(key, partial(write_without_recurring, all_parts, *settings))
    dropped["recurring line"] += cleaned.facts["lines"]
    return cached_parts([cleaned])


def _part_of_runs(runs: Sequence[Run], pieces: Pieces) -> CachedPart:
    """Write a part that has divided documents again, with a document for each run that is kept."""
    kept = [run for run in runs if run.status <= VALIDATION]
    documents = [Document(run.text.encode(), content_hash(run.text), 0, False) for run in kept]

    def write(folder: Path) -> dict[str, Any]:
        parts.write_part(iter(documents), folder / "00000", None, most_bytes=sum(len(each.data) for each in documents))
        return {}

    part = CachedPart(pieces.get(["divided", [document.hash for document in documents]], write), 0)
    part.status[:] = [run.status for run in kept]
    return part


def _require_text(setting: str, files: Sequence[File], pieces: Sequence[Piece], dropped: Counter[str]) -> None:
    """Raise if the files that a setting names gave no document."""
    if any(piece.facts["parts"] for piece in pieces):
        return
    within = " within `max_bytes`" if any(piece.facts["stopped"] for piece in pieces) else ""
    reasons = ", ".join(f"{reason}: {count:,}" for reason, count in (+dropped).items()) or "nothing"
    names = [f"{name} ({', '.join(outcome.dropped)})" for name, outcome in islice(_outcomes(files, pieces), 10)]
    raise LehrError(
        f"the files of `{setting}` hold no text{within}. Left out: {reasons}. "
        f"The first files: {printable(', '.join(names))}. lehr reads plain text, JSON, CSV, TSV, "
        "Parquet, Arrow, PDF, DOCX, ODT, RTF, EPUB, HTML, slides, mail, notebooks and subtitles, also inside archives."
    )


def _outcomes(files: Sequence[File], pieces: Sequence[Piece]) -> Iterator[tuple[str, FileOutcome]]:
    """Yield the outcome of each file that was read, with its name. Pieces go by content, so they hold no names."""
    remaining = iter(files)
    for first, *later_slices in _by_file(pieces):
        for of_file, file in zip(first.facts["files"], remaining, strict=False):
            for values in of_file:
                outcome = FileOutcome(*values)
                for piece in later_slices:
                    outcome = outcome.joined(FileOutcome(*piece.facts["files"][0][0]))
                yield "/".join(filter(None, [file.stored_name, outcome.member])), outcome
    for file in remaining:
        yield file.stored_name, FileOutcome("", "", 0, {"beyond max_bytes": 1})


class _FileReport:
    """Sorts a source's files into those that were read, those that were left out, and those with held-out text."""

    def __init__(
        self,
        named: Iterable[tuple[str, FileOutcome]],
        all_parts: list[CachedPart],
        divided: dict[CachedPart, list[Run]],
    ) -> None:
        self.read: Counter[str] = Counter()
        """The files that gave a document, by format."""
        self.omissions: list[dict[str, Any]] = []
        """Each has a `reason` and a `file`, and `rows` or `pages` if only so many of those were left out."""
        self.held_out: list[dict[str, Any]] = []
        """For each file that has held-out text: its whole `documents`, and the starts of its other `passages`."""
        all_status = np.concatenate([part.status for part in all_parts])  # In the order of the files.
        passages = deque(_held_out_passages(all_parts, divided))
        stop = 0
        for name, outcome in named:
            status = all_status[stop : stop + outcome.documents]
            stop += outcome.documents
            quotes = []
            while passages and passages[0][0] < stop:
                quotes.append(passages.popleft()[1])
            documents = int((status == VALIDATION).sum())
            if documents or quotes:
                is_whole = TRAIN not in status
                self.held_out.append({"file": name, "whole": is_whole, "documents": documents, "passages": quotes})
            if (status <= VALIDATION).any():
                self.read[outcome.format] += 1
                for reason, count in outcome.dropped.items():
                    amount = {"pages": count, "of": outcome.pages} if reason == UNREAD_PAGE else {"rows": count}
                    if reason != "empty":
                        self.omissions.append({"reason": reason, "file": name, **amount})
            elif outcome.documents:
                self.omissions.append({"reason": _REMOVALS[int(status[0])], "file": name})
            else:
                commonest = max(outcome.dropped, key=outcome.dropped.__getitem__, default="empty")
                self.omissions.append({"reason": commonest, "file": name})

    def write(self, folder: Path) -> None:
        """Write the listings that have anything in them."""
        for name, rows in ((LISTING, self.omissions), (HELD_OUT_LISTING, self.held_out)):
            if rows:
                write_text(folder / name, "".join(json.dumps(row) + "\n" for row in rows))

    def text(self, label: str, facts: Mapping[str, Any]) -> str:
        """Say what was read, and name what was not."""
        formats = ", ".join(f"{count:,} {name}" for name, count in self.read.most_common())
        held_out = f"{short(facts['validation']['bytes'])}B" if facts["validation"]["bytes"] else "nothing"
        files, documents = counted(self.read.total(), "file"), counted(facts["documents"], "document")
        size = f"{short(facts['bytes'])}B"
        lines = [f"{label}: read {files} ({formats}) as {documents} with {size} of text, and held out {held_out}."]
        if self.held_out:
            names = _first([_held_out_name(entry) for entry in self.held_out])
            lines.append(f"  held out, and never trained on: {names}. See results/{label}/{HELD_OUT_LISTING}.")
        by_reason: dict[str, list[str]] = {}
        for omission in self.omissions:
            by_reason.setdefault(omission["reason"], []).append(_omitted_name(omission))
        for reason, omitted in by_reason.items():
            hint = f" ({_HINTS[reason]})" if reason in _HINTS else ""
            lines.append(f"  left out, {reason}: {_first(omitted)}{hint}")
        unnamed = [f"{reason}: {count:,}" for reason, count in facts["dropped"].items() if reason not in by_reason]
        if unnamed:
            lines.append(f"  also left out: {', '.join(unnamed)}")
        if any(len(omissions) > _NAMES_A_REASON for omissions in by_reason.values()):
            lines.append(f"  results/{label}/{LISTING} names them all.")
        return "\n".join(lines)


def _held_out_passages(all_parts: list[CachedPart], divided: dict[CachedPart, list[Run]]) -> Iterator[tuple[int, str]]:
    """Yield the document's number and the start of each held-out passage whose document is otherwise trained on."""
    start = 0
    for part in all_parts:
        for row, status, text in divided.get(part, ()):
            if status == VALIDATION and part.status[row] == TRAIN:
                yield start + row, text[:_QUOTED_CHARACTERS]
        start += len(part.status)


def _omitted_name(entry: Mapping[str, Any]) -> str:
    if "pages" in entry:
        return f"{entry['pages']:,} of the {entry['of']:,} pages of {entry['file']}"
    return f"{counted(entry['rows'], 'row')} of {entry['file']}" if "rows" in entry else entry["file"]


def _held_out_name(entry: Mapping[str, Any]) -> str:
    if entry["whole"]:
        return entry["file"]
    counts = {"document": entry["documents"], "passage": len(entry["passages"])}
    return f"{' and '.join(counted(count, noun) for noun, count in counts.items() if count)} of {entry['file']}"


def _first(names: Sequence[str]) -> str:
    shown = [printable(name).encode(errors="backslashreplace").decode() for name in names[:_NAMES_A_REASON]]
    if len(names) > _NAMES_A_REASON:
        shown.append(f"and {len(names) - _NAMES_A_REASON:,} more")
    return ", ".join(shown)
