"""What becomes of each document of a source: training, validation, or removal as a copy."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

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
