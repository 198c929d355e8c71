"""Removing the lines that recur across many documents, such as licence headers and the footers of a web site."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from lehr.data.corpus.documents import Document
from lehr.data.corpus.parts import CachedPart, write_part
from lehr.data.hashing import content_hash

_LONG_LINE = 24
"""A shorter line recurs by chance, as `Yes.` or `}` does. It goes only where it stands among longer ones that go."""


def write_without_recurring(
    parts: Sequence[CachedPart], least: int, similarity: float | None, folder: Path
) -> dict[str, Any]:
    """Write each part again, without the lines that `least` or more distinct documents have.

    Every document keeps its row and its side of the split, even if nothing is left of it.
    """
    cleaner = _Cleaner(_recurring(parts, least))
    for number, part in enumerate(parts):
        write_part(map(cleaner.cleaned, part.documents()), folder / f"{number:05d}", similarity)
    return {"parts": len(parts), "lines": cleaner.removed}


def _line_hash(line: str) -> int:
    return content_hash(" ".join(line.split()))


def _recurring(parts: Sequence[CachedPart], least: int) -> set[int]:
    """Return the hashes of the lines that are in at least so many documents. Copies of a document count once."""
    seen: set[int] = set()
    by_part = []
    for part in parts:
        hashes: list[int] = []
        for document in part.documents():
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
        removable = self._removable(lines)
        # Many drafts of one essay share nearly all their lines. The first draft keeps them, or the essay would be lost.
        if sum(len(lines[number]) for number in removable) > len(text) / 2:
            first_seen = {_line_hash(lines[number]) for number in removable} - self.spared
            self.spared |= first_seen
            if first_seen:
                removable = {number for number in removable if _line_hash(lines[number]) not in first_seen}
        if not removable:
            return document
        self.removed += sum(bool(lines[number].strip()) for number in removable)
        text = "\n".join(line for number, line in enumerate(lines) if number not in removable)
        if not text.strip():
            text = ""
        return document._replace(data=text.encode(), hash=content_hash(text))

    def _removable(self, lines: Sequence[str]) -> set[int]:
        """Return the numbers of the lines to remove: each run of recurring and blank lines that has a long one."""
        removable: set[int] = set()
        recurs = False
        kinds = []
        for line in lines:
            if line.strip():  # A blank line goes with the line before it.
                recurs = _line_hash(line) in self.recurring
            kinds.append(recurs)
        for is_recurring, numbers in groupby(range(len(lines)), kinds.__getitem__):
            run = list(numbers)
            if is_recurring and any(len(lines[number].strip()) >= _LONG_LINE for number in run):
                removable.update(run)
        return removable
