"""The folder of a corpus, which is a source after it was read and split.

corpus.json              the list of the parts that have training documents
00000.parquet            a part: every document that was read, so that a new split copies nothing
00000.train.npy          the row and hash of each of that part's training documents
validation/text.parquet  the held-out documents
validation/hashes.npy    their hashes, sorted
dropped.jsonl            the files that were left out, if any were
held-out/files.jsonl     the files that the held-out documents are from
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lehr.console import printable
from lehr.data.corpus.documents import settled, text_files
from lehr.data.corpus.file_report import FileReport, outcomes
from lehr.data.corpus.ingest import ingest, parquet_writer, row_groups, text_table
from lehr.data.corpus.recurring_lines import write_without_recurring
from lehr.data.corpus.split import REMOVALS, TRAIN, VALIDATION, AdjustedSplit, Deduplication
from lehr.data.hashing import content_hash
from lehr.data.io.files import File
from lehr.data.pieces import Piece, Pieces
from lehr.disk import digest, file_digest, link, read_json, write_json
from lehr.errors import LehrError
from lehr.params.data import Source

FORMAT = 1
HELD_OUT = "validation"
_ROWS = np.dtype([("row", "<u4"), ("hash", "<u8")])


class Part(NamedTuple):
    """Some of a corpus's training documents. Each part is tokenised into one shard."""

    stem: Path
    """The path of its files, without a suffix."""
    digest: str
    """The hash of its documents, and of which of them are for training."""
    bytes: int

    def rows(self) -> NDArray[np.void]:
        """Return each training document's `row` in the Parquet file, and its `hash`."""
        return np.load(self.stem.with_suffix(".train.npy"))

    def batches(self, skipped: Sequence[int] = ()) -> Iterator[list[str]]:
        """Yield the training documents, about a megabyte at a time, without those whose numbers are in `skipped`."""
        for table in row_groups(self.stem.with_suffix(".parquet"), np.delete(self.rows()["row"], list(skipped))):
            yield table["text"].to_pylist()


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
    source = settled(source, files)
    path_pieces = ingest(source, files, ids, pieces, label)
    without_limit = source.model_copy(update={"max_bytes": None})
    validation_pieces = ingest(without_limit, own_validation, ids, pieces, label)
    all_pieces = [*path_pieces, *validation_pieces]
    for piece in all_pieces:
        dropped.update(piece.facts["dropped"])
    _require_text("path", files, path_pieces, dropped)
    if own_validation:
        _require_text("validation", own_validation, validation_pieces, dropped)

    all_parts = _parts_of(all_pieces)
    if source.recurring_lines:
        all_parts = _without_recurring_lines(source, all_parts, pieces, dropped)
    stems = [stem for stem, _ in all_parts]
    path_part_count = len(_parts_of(path_pieces))
    deduplication = Deduplication(source, stems[:path_part_count], stems[path_part_count:])
    adjusted = AdjustedSplit(source, deduplication) if source.adjust_split and source.validation else None
    divided = adjusted.divided if adjusted else {}
    if source.validation and not deduplication.count(VALIDATION) and not divided:
        deduplication.hold_out_one(source)
    if not deduplication.count(TRAIN):
        raise LehrError(
            f"all {deduplication.count(VALIDATION):,} of its distinct documents are held out, so none is left to train "
            "on. Add documents, or change `validation`."
        )
    for fate, reason in REMOVALS.items():
        dropped[reason] += deduplication.count(fate)
    for runs in divided.values():
        kept_rows = {row for row, fate, _ in runs if fate <= VALIDATION}
        dropped["passage of held-out text"] += sum(fate > VALIDATION and row in kept_rows for row, fate, _ in runs)
    named = chain(outcomes(files, path_pieces), outcomes(own_validation, validation_pieces))
    report = FileReport(named, deduplication, divided)
    report.write(folder)

    document_count = deduplication.count(TRAIN) + deduplication.count(VALIDATION)  # Before any is divided.
    digests = dict(all_parts) | (adjusted.rewrite(pieces) if adjusted else {})
    train = _write_training(deduplication, digests, folder)
    validation = _write_held_out(deduplication, folder)
    facts: dict[str, Any] = {
        "documents": document_count,
        "bytes": train["bytes"] + validation["bytes"],
        "train": train,
        HELD_OUT: validation,
        "dropped": dict(sorted((+dropped).items())),  # A Counter's unary plus leaves out the zeros.
        "cut_into_passages": sum(piece.facts["long"] for piece in all_pieces),
        "formats": dict(sorted(report.read.items())),
    }
    facts["message"] = report.text(label, facts)
    return facts


def _without_recurring_lines(
    source: Source, all_parts: Sequence[tuple[Path, str]], pieces: Pieces, dropped: Counter[str]
) -> list[tuple[Path, str]]:
    """Return the parts that take the place of these. Each depends on all, so they are one piece."""
    stems = [stem for stem, _ in all_parts]
    settings: tuple[Any, Any] = (source.recurring_lines, source.near_duplicates)
    # A stem's folder is named by the hash of all that went into it.
    key = ["without recurring lines", settings, [(stem.parent.name, stem.name) for stem in stems]]
    cleaned = pieces.get(key, partial(write_without_recurring, stems, *settings))
    dropped["recurring line"] += cleaned.facts["lines"]
    return _parts_of([cleaned])


def _require_text(setting: str, files: Sequence[File], pieces: Sequence[Piece], dropped: Counter[str]) -> None:
    """Raise if the files that a setting names gave no document."""
    if _parts_of(pieces):
        return
    message = f"the files of `{setting}` hold no text"
    if any(piece.facts["stopped"] for piece in pieces):
        message += " within `max_bytes`"
    message += "."
    reasons = [f"{reason}: {count:,}" for reason, count in (+dropped).items()]
    if reasons:
        message += f" Left out: {', '.join(reasons)}."
    names = [f"{name} ({', '.join(outcome.dropped)})" for name, outcome in islice(outcomes(files, pieces), 10)]
    raise LehrError(
        f"{message} The first files: {printable(', '.join(names))}. lehr reads plain text, JSON, CSV, TSV, "
        "Parquet, Arrow, PDF, DOCX, ODT, RTF, EPUB and HTML, also inside zip and tar archives."
    )


def _parts_of(pieces: Sequence[Piece]) -> list[tuple[Path, str]]:
    """Return each part's stem, and the hash of its Parquet file. Two copies of a file give the same part twice."""
    found = []
    for piece in pieces:
        for number in range(piece.facts["parts"]):
            name = f"{number:05d}"
            found.append((piece.folder / name, piece.files[f"{name}.parquet"]))
    return found


def _write_training(deduplication: Deduplication, digests: Mapping[Path, str], folder: Path) -> dict[str, int]:
    """Link the parts that have training documents into the corpus, and return the counts of those documents."""
    entries: list[dict[str, Any]] = []
    document_count = 0
    for number, stem in enumerate(deduplication.stems):
        rows = np.flatnonzero(deduplication.fates[number] == TRAIN)
        if len(rows) == 0:
            continue
        name = f"{len(entries):05d}"
        link(stem.with_suffix(".parquet"), folder / f"{name}.parquet")

        index = deduplication.index(number)[rows]
        training_rows = np.empty(len(rows), _ROWS)
        training_rows["row"] = rows
        training_rows["hash"] = index["hash"]
        rows_file = folder / f"{name}.train.npy"
        np.save(rows_file, training_rows)

        content = digest([digests[stem], file_digest(rows_file)])
        entries.append({"name": name, "digest": content, "bytes": int(index["bytes"].sum())})
        document_count += len(rows)
    write_json(folder / "corpus.json", {"format": FORMAT, "parts": entries})
    return {"documents": document_count, "bytes": sum(entry["bytes"] for entry in entries)}


def _write_held_out(deduplication: Deduplication, folder: Path) -> dict[str, int]:
    """Copy the held-out documents of all parts into one file, and return their counts."""
    (folder / HELD_OUT).mkdir()
    hashes = [np.empty(0, np.uint64)]  # `concatenate` needs an array even if nothing is held out.
    size = 0
    with parquet_writer(folder / HELD_OUT / "text.parquet") as writer:
        for number, stem in enumerate(deduplication.stems):
            rows = np.flatnonzero(deduplication.fates[number] == VALIDATION)
            if len(rows) == 0:
                continue
            for table in row_groups(stem.with_suffix(".parquet"), rows):
                writer.write_table(table)
            index = deduplication.index(number)[rows]
            hashes.append(index["hash"].copy())  # A view would keep the other columns in memory.
            size += int(index["bytes"].sum())
    all_hashes = np.concatenate(hashes)
    np.save(folder / HELD_OUT / "hashes.npy", np.sort(all_hashes))
    return {"documents": len(all_hashes), "bytes": size}


def write_held_out(texts: Sequence[str], folder: Path) -> None:
    """Write only a corpus's validation set, for a source of ready-made tokens."""
    (folder / HELD_OUT).mkdir()
    with parquet_writer(folder / HELD_OUT / "text.parquet") as writer:
        writer.write_table(text_table([text.encode() for text in texts]), row_group_size=256)
    hashes = np.array([content_hash(text) for text in texts], np.uint64)
    np.save(folder / HELD_OUT / "hashes.npy", np.sort(hashes))


def parts(folder: Path) -> list[Part]:
    """Return a corpus's training parts, in order."""
    entries = read_json(folder / "corpus.json", FORMAT)["parts"]
    return [Part(folder / entry["name"], entry["digest"], entry["bytes"]) for entry in entries]


def held_out_hashes(folder: Path) -> NDArray[np.uint64]:
    """Return the sorted hashes of a corpus's held-out documents."""
    return np.load(folder / HELD_OUT / "hashes.npy")


def documents(folder: Path, split: str) -> Iterator[str]:
    """Yield a corpus's documents. `split` is `train` or `validation`."""
    if split == HELD_OUT:
        for table in row_groups(folder / HELD_OUT / "text.parquet"):
            yield from table["text"].to_pylist()
        return
    for part in parts(folder):
        for texts in part.batches():
            yield from texts
