# ruff: noqa: F811
"""What becomes of each document of a source: training, validation, or removal as a copy."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lehr.data.corpus.documents import Document, cut
from lehr.data.corpus.ingest import INDEX, row_groups, write_part
from lehr.data.corpus.leaks import COPY_WORDS, Indices, Mask, Originals, Passages
from lehr.data.hashing import content_hash, held_out, tolerated_bytes  # noqa: F401 MOVED
from lehr.data.pieces import Pieces, in_parallel
from lehr.errors import LehrError
from lehr.params.data import Source

# The fates of a document. Those up to VALIDATION are kept.
TRAIN, VALIDATION, DUPLICATE, NEAR_DUPLICATE, EMPTIED, COPY_OF_HELD_OUT = range(6)
REMOVALS = {
    DUPLICATE: "duplicate",
    NEAR_DUPLICATE: "near duplicate",
    EMPTIED: "only recurring lines",
    COPY_OF_HELD_OUT: "copy of held-out text",
}
"""What each of the other fates is called in reports."""
AT_ONCE = 1 << 20
"""How many hashes are sorted together, unless that would take more than 64 passes."""
_MAX_PASSES = 64


class Deduplication:
    """Splits a source's documents into a training and a validation set, and removes their copies.

    It runs after the parts have been read, and before the corpus is written. It holds only the fate of every
    document, in a byte each. The hashes stay on disk, in each part's index.
    """

    def __init__(self, source: Source, parts: Sequence[Path], own_validation: Sequence[Path]) -> None:
        """`own_validation` holds the parts of the files that the source's `validation` setting names."""
        self.stems = [*parts, *own_validation]
        """Each part's path, without a suffix."""
        self.fates = [
            self._split(source, number, is_validation_file=number >= len(parts)) for number in range(len(self.stems))
        ]

        self._remove_repeats(None, DUPLICATE)
        if source.near_duplicates:
            # Locality-sensitive hashing: two documents are near duplicates if any band of their MinHashes is equal.
            for band in range(len(self._bands(0))):
                self._remove_repeats(band, NEAR_DUPLICATE)

    def index(self, number: int) -> NDArray[np.void]:
        """Return the hashes and sizes of a part's documents."""
        return np.load(self.stems[number].with_suffix(".index.npy"))

    def count(self, fate: int) -> int:
        """Count the documents that have a fate."""
        return sum(int((fates == fate).sum()) for fates in self.fates)

    def _bands(self, number: int) -> NDArray[np.uint64]:
        """Return the MinHash bands of a part's documents, as [bands, documents]."""
        return np.load(self.stems[number].with_suffix(".bands.npy"), mmap_mode="r")

    def _split(self, source: Source, number: int, is_validation_file: bool) -> NDArray[np.uint8]:
        """Return TRAIN or VALIDATION for each document of a part, or EMPTIED if it has no text left."""
        index = self.index(number)
        if isinstance(source.validation, str):  # The setting names files.
            is_held_out = np.full(len(index), is_validation_file)
        elif source.split == "end":
            is_held_out = index["at_end"]
        else:
            threshold = np.uint64(math.ceil(source.validation * 2**64))
            is_held_out = index["key"] < threshold
        fates = is_held_out.astype(np.uint8)  # False becomes TRAIN, and True becomes VALIDATION.
        fates[index["bytes"] == 0] = EMPTIED
        return fates

    def _hashes(self, number: int, band: int | None) -> NDArray[np.uint64]:
        """Return a hash for each document of a part: that of one band, or with no band, that of its whole text."""
        if band is None:
            return self.index(number)["hash"]
        return self._bands(number)[band]

    def _remove_repeats(self, band: int | None, fate: int) -> None:
        """Of documents with equal hashes, keep the first that is held out, or else the first. The rest get `fate`."""
        part_starts = np.cumsum([0, *map(len, self.fates)])
        all_fates = np.concatenate(self.fates)
        self.fates = np.split(all_fates, part_starts[1:-1])  # These are views, so they follow `all_fates`.

        # To bound the memory, a pass takes only the hashes with one remainder. Equal hashes meet in the same pass.
        passes = min(_MAX_PASSES, math.ceil(len(all_fates) / AT_ONCE))
        for remainder in range(passes):
            hashes_by_part = []
            documents_by_part = []
            for number, fates in enumerate(self.fates):
                part_hashes = self._hashes(number, band)
                still_kept = fates <= VALIDATION
                rows = np.flatnonzero(still_kept & (part_hashes % np.uint64(passes) == remainder))
                hashes_by_part.append(part_hashes[rows])
                documents_by_part.append(part_starts[number] + rows)
            hashes = np.concatenate(hashes_by_part)
            documents = np.concatenate(documents_by_part)

            # The sort is by hash, then with held-out documents first, and otherwise stable.
            order = np.lexsort((all_fates[documents] == TRAIN, hashes))
            hashes = hashes[order]
            repeats_previous = hashes[1:] == hashes[:-1]
            repeats = order[1:][repeats_previous]
            all_fates[documents[repeats]] = fate

    def hold_out_one(self, source: Source) -> None:
        """A small source may have no document under the threshold. The nearest one then stands in."""
        keys_by_part = [self.index(number)["key"] for number in range(len(self.stems))]
        training_keys = [keys[fates == TRAIN] for keys, fates in zip(keys_by_part, self.fates, strict=True)]
        distinct_keys = np.unique(np.concatenate(training_keys))
        unit = f"value of '{source.group_by}'" if source.group_by else "document"
        if len(distinct_keys) < 2:
            raise LehrError(
                f"it has only one {unit}, so nothing can be held out. Add more, name your own files in `validation`, "
                "or set `split: end` or `validation: 0`."
            )

        lowest_key = distinct_keys[0]
        for keys, fates in zip(keys_by_part, self.fates, strict=True):
            fates[(keys == lowest_key) & (fates == TRAIN)] = VALIDATION


# A validation set of about the size that was asked for, in many units, and without copies in the training set.
#
# Hashes alone give that only for many short and distinct documents. Such a split is left as it is.


IN_MEMORY_BYTES = 32 << 20
"""Only a source up to this size is cut into passages. A larger one has enough documents, since none is very long."""
_PASSAGE_SIZES = (96, 256, 1024, 4096)  # They are few, so that a growing source seldom changes its passages.
_SENTENCE_END = re.compile(r"[.!?]\s+|[\n。！？]\s*")
_RECORD_BYTES = 512
_COPIED_SHARE = 0.1
_NEVER_HELD_OUT = 2**64 - 1  # The highest key.


class _Documents:
    """The documents of a part, as units that are each trained on, held out or removed."""

    def __init__(self, stem: Path, fates: NDArray[np.uint8]) -> None:
        self.stem = stem
        self.fates = fates

    def index(self) -> NDArray[np.void]:
        return np.load(self.stem.with_suffix(".index.npy"))

    def size(self, units: Mask) -> int:
        return int(self.index()["bytes"][units].sum())

    def batches(self, fate: int) -> Iterator[Passages]:
        """Yield the units that have a fate."""
        for table in row_groups(self.stem.with_suffix(".parquet"), np.flatnonzero(self.fates == fate)):
            texts = table["text"].to_pylist()
            yield Passages(texts, np.arange(len(texts)), COPY_WORDS)


class _CutDocuments(_Documents):
    """The documents of a part, of which the long ones are cut into passages. Those are the units."""

    def __init__(self, whole: _Documents, source: Source, held_out_bytes: float, keys: set[int]) -> None:
        """`keys` has those of the source's earlier passages, and gains this part's."""
        # A short record stays whole unless it would be most of what is held out.
        longest_whole = max(held_out_bytes / 8, min(_RECORD_BYTES, held_out_bytes / 2))
        size = max((size for size in _PASSAGE_SIZES if size <= held_out_bytes / 16), default=_PASSAGE_SIZES[0])
        kept = np.flatnonzero(whole.fates <= VALIDATION)
        tables = row_groups(whole.stem.with_suffix(".parquet"), kept)
        texts = (text for table in tables for text in table["text"].to_pylist())

        self.texts: list[str] = []
        rows = []
        index = []
        for row, text, entry in zip(kept, texts, whole.index()[kept].tolist(), strict=True):
            text_hash, key, text_bytes, at_end = entry
            characters = max(_PASSAGE_SIZES[0], size * len(text) // text_bytes)
            passages = list(_passages(text, characters)) if text_bytes > longest_whole else [text]
            for passage in passages:
                if len(passages) > 1 and not source.group_by:
                    # A passage that recurs is held out once, or it would weigh more and pass for boilerplate.
                    key = content_hash(passage)
                    key = _NEVER_HELD_OUT if key in keys else key
                    keys.add(key)
                index.append((text_hash, key, len(passage.encode()), at_end))
            self.texts += passages
            rows += [row] * len(passages)
        self._index = np.array(index, INDEX)
        self.rows: Indices = np.array(rows, int)
        """The document of each unit."""
        super().__init__(whole.stem, whole.fates[self.rows])

    def index(self) -> NDArray[np.void]:
        return self._index

    def run_numbers(self) -> Indices:
        """Number the runs of a document's passages that have the same fate. Each run will be a document."""
        return np.cumsum((np.diff(self.rows, prepend=-1) != 0) | (np.diff(self.fates.astype(int), prepend=-1) != 0))

    def batches(self, fate: int) -> Iterator[Passages]:
        units = np.flatnonzero(self.fates == fate)
        return Passages.in_batches([self.texts[unit] for unit in units], self.run_numbers()[units], COPY_WORDS)

    def runs(self) -> Iterator[tuple[int, int, str]]:
        """Yield the row, the fate and the text of each run."""
        starts = np.flatnonzero(np.diff(self.run_numbers(), prepend=0)).tolist()
        for start, stop in pairwise([*starts, len(self.texts)]):
            yield int(self.rows[start]), int(self.fates[start]), "".join(self.texts[start:stop])


def _passages(text: str, size: int) -> Iterator[str]:
    """Yield a text in passages of `size` characters or somewhat more, each ending with a sentence or a line."""
    start = 0
    for end in [*(match.end() for match in _SENTENCE_END.finditer(text)), len(text)]:
        if end - start >= size or end == len(text):
            yield from cut([text[start:end]], 4 * size)
            start = end


class AdjustedSplit:
    """Changes the fates of a `Deduplication`. A document that ends up on both sides is replaced by `rewrite`."""

    def __init__(self, source: Source, deduplication: Deduplication) -> None:
        self.source = source
        self.deduplication = deduplication
        self.parts = [_Documents(*part) for part in zip(deduplication.stems, deduplication.fates, strict=True)]
        self.total = sum(part.size(part.fates <= VALIDATION) for part in self.parts)
        self.share = None if isinstance(source.validation, str) else source.validation
        """None if the setting names files."""
        if self.total <= IN_MEMORY_BYTES:
            wanted = max(self.share * self.total, tolerated_bytes(self.share, self.total)[0]) if self.share else None
            held_out_bytes = wanted or self._size(VALIDATION)
            keys: set[int] = set()
            self.parts = [_CutDocuments(part, source, held_out_bytes, keys) for part in self.parts]
        if self.share:
            self._hold_out(self.share)
        self._remove_copies()

        self.divided: dict[int, list[tuple[int, int, str]]] = {}
        """By the number of each part that has a divided document, the row, the fate and the text of its runs."""
        for number, part in enumerate(self.parts):
            if isinstance(part, _CutDocuments):
                runs = list(part.runs())
                if len(runs) > len(set(part.rows.tolist())):
                    self.divided[number] = runs
                fates = deduplication.fates[number]
                fates[part.rows] = COPY_OF_HELD_OUT
                np.minimum.at(fates, part.rows, part.fates)  # A document counts as trained on if any of it is.

    def _size(self, fate: int) -> int:
        return sum(part.size(part.fates == fate) for part in self.parts)

    def _keys(self, number: int) -> NDArray[np.uint64]:
        """Return a key for each unit of a part. Those with the lowest keys are held out."""
        index = self.parts[number].index()
        if self.source.split != "end":
            return index["key"]
        places = (number << 32) + np.arange(len(index))
        return (np.where(index["at_end"], 1 << 61, 1 << 62) - places).astype(np.uint64)

    def _hold_out(self, share: float) -> None:
        """Hold out the units whose keys are below a threshold, which moves from the share only as far as it must."""
        threshold = 1 << 61 if self.source.split == "end" else math.ceil(share * 2**64) - 1
        self._hold_out_up_to(threshold)
        least, most = tolerated_bytes(share, self.total)
        held_out = self._size(VALIDATION)
        if least <= held_out <= most:
            return
        kept = [part.fates <= VALIDATION for part in self.parts]
        keys = np.concatenate([self._keys(number)[mask] for number, mask in enumerate(kept)])
        sizes = np.concatenate([part.index()["bytes"][mask] for part, mask in zip(self.parts, kept, strict=True)])
        thresholds, group_of_unit = np.unique(keys, return_inverse=True)
        outcomes = np.cumsum(np.bincount(group_of_unit, sizes))[:-1]  # The last group stays, to be trained on.
        if len(outcomes):
            miss = np.maximum(1, np.maximum(least / outcomes, outcomes / most))
            best = np.lexsort((abs(outcomes - held_out), miss))[0]
            self._hold_out_up_to(int(thresholds[best]))

    def _hold_out_up_to(self, threshold: int) -> None:
        for number, part in enumerate(self.parts):
            kept = part.fates <= VALIDATION
            part.fates[kept] = self._keys(number)[kept] <= np.uint64(threshold)  # True is VALIDATION.

    def _remove_copies(self) -> None:
        """Remove from training what repeats held-out text, provided that half of the training text is left.

        Where each text has very many copies, less is held out. If that does not help either, the copies stay, and the
        evaluation finds that the held-out text was seen.
        """
        for reduction in (1, 2, 4) if self.share else (1,):
            if self.share and reduction > 1:
                self._hold_out(self.share / reduction)
            held_out = Originals(batch for part in self.parts for batch in part.batches(VALIDATION))
            copies = list(in_parallel(partial(_copies, held_out), self.parts))
            if sum(part.size(mask) for part, mask in zip(self.parts, copies, strict=True)) <= self._size(TRAIN) / 2:
                for part, mask in zip(self.parts, copies, strict=True):
                    part.fates[mask] = COPY_OF_HELD_OUT
                return
        if self.share:
            self._hold_out(self.share)

    def rewrite(self, pieces: Pieces) -> dict[Path, str]:
        """Write the parts with divided documents again, a document for each run. Returns their hashes, by stem."""
        digests = {}
        for number, runs in self.divided.items():
            kept = [(fate, text) for _, fate, text in runs if fate <= VALIDATION]
            documents = [Document(text.encode(), content_hash(text), 0, False) for _, text in kept]
            key = ["divided", [document.hash for document in documents]]
            piece = pieces.get(key, partial(_write_whole_part, documents))
            stem = piece.folder / "00000"
            self.deduplication.stems[number] = stem
            self.deduplication.fates[number] = np.array([fate for fate, _ in kept], np.uint8)
            digests[stem] = piece.files["00000.parquet"]
        return digests


def _copies(held_out: Originals, part: _Documents) -> Mask:
    """Return which units of a part are for training, and repeat held-out text."""
    is_copy = np.zeros(len(part.fates), bool)
    is_training = part.fates == TRAIN
    if len(held_out.hashes) and is_training.any():
        is_copy[is_training] = np.concatenate([batch.copies(held_out, _COPIED_SHARE) for batch in part.batches(TRAIN)])
    return is_copy


def _write_whole_part(documents: Sequence[Document], folder: Path) -> dict[str, Any]:
    write_part(iter(documents), folder / "00000", None, most_bytes=sum(len(each.data) for each in documents))
    return {}
