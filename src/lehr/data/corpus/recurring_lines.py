"""Removing the lines that recur across many documents, such as licence headers and the footers of a web site."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from lehr.data.corpus.documents import Document
from lehr.data.corpus.ingest import write_part
from lehr.data.hashing import content_hash

_LONG_LINE = 24
"""A shorter line recurs by chance, as `Yes.` or `}` does. It goes only where it stands among longer ones that go."""


def write_without_recurring(
    stems: Sequence[Path], least: int, similarity: float | None, folder: Path
) -> dict[str, Any]:
    """Write each part again, without the lines that `least` or more distinct documents have.

    Every document keeps its row and its side of the split, even if nothing is left of it.
    """
    cleaner = _Cleaner(_recurring(stems, least))
    for number, stem in enumerate(stems):
        documents = map(cleaner.cleaned, _documents(stem))
        write_part(documents, folder / f"{number:05d}", similarity)
    return {"parts": len(stems), "lines": cleaner.removed}


def _documents(stem: Path) -> Iterator[Document]:
    index = iter(np.load(stem.with_suffix(".index.npy")).tolist())
    with pq.ParquetFile(stem.with_suffix(".parquet")) as parquet:
        for group in range(parquet.num_row_groups):
            for text in parquet.read_row_group(group, use_threads=False)["text"].to_pylist():
                text_hash, key, _, at_end = next(index)
                yield Document(text.encode(), text_hash, key, at_end)


def _line_hash(line: str) -> int:
    return content_hash(" ".join(line.split()))


def _recurring(stems: Sequence[Path], least: int) -> set[int]:
    """Return the hashes of the lines that are in at least so many documents. Copies of a document count once."""
    seen: set[int] = set()
    by_part = []
    for stem in stems:
        hashes: list[int] = []
        for document in _documents(stem):
            if document.hash not in seen:
                seen.add(document.hash)
                hashes += {_line_hash(line) for line in document.data.decode().split("\n") if line.strip()}
        by_part.append(np.array(hashes, np.uint64))
    distinct, counts = np.unique(np.concatenate(by_part), return_counts=True)
    return set(distinct[counts >= least].tolist())


class _Cleaner:
    """Takes the recurring lines out of documents, in their order."""

    def __init__(self, recurring: set[int]) -> None:
        self.recurring = recurring
        self.spared: set[int] = set()
        self.removed = 0

    def cleaned(self, document: Document) -> Document:
        text = document.data.decode()
        lines = text.split("\n")
        doomed = self._doomed(lines)
        # Many drafts of one essay share nearly all their lines. The first draft keeps them, or the essay would be lost.
        if sum(len(lines[number]) for number in doomed) > len(text) / 2:
            first_seen = {_line_hash(lines[number]) for number in doomed} - self.spared
            self.spared |= first_seen
            if first_seen:
                doomed = {number for number in doomed if _line_hash(lines[number]) not in first_seen}
        if not doomed:
            return document
        self.removed += sum(bool(lines[number].strip()) for number in doomed)
        text = "\n".join(line for number, line in enumerate(lines) if number not in doomed)
        if not text.strip():
            text = ""
        return document._replace(data=text.encode(), hash=content_hash(text))

    def _doomed(self, lines: Sequence[str]) -> set[int]:
        """Return the numbers of the lines to remove: each run of recurring and blank lines that has a long one."""
        doomed: set[int] = set()
        run: list[int] = []
        for number, line in enumerate([*lines, None]):
            is_blank = line is not None and not line.strip()
            if (is_blank and run) or (line is not None and not is_blank and _line_hash(line) in self.recurring):
                run.append(number)
                continue
            if any(len(lines[each].strip()) >= _LONG_LINE for each in run):
                doomed.update(run)
            run = []
        return doomed
