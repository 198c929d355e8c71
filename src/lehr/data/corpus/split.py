"""The status of each document of a source: for training, held out, or removed as a copy.

`split_by_hash` decides that from hashes alone, which is enough for many short and distinct documents. For others,
`adjust` then holds out about the size that was asked for, in many units, and removes their copies from training.
"""

import math
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lehr.data.corpus.documents import cut, tolerated_bytes
from lehr.data.corpus.leaks import COPY_WORDS, Indices, Mask, Originals, Passages, among, batched, digest_of
from lehr.data.corpus.parts import (
    COPY_OF_HELD_OUT,
    DUPLICATE,
    INDEX,
    NEAR_DUPLICATE,
    TRAIN,
    VALIDATION,
    CachedPart,
    cached_parts,
    held_out_tables,
)
from lehr.data.hashing import content_hash
from lehr.data.pieces import Piece, Pieces, in_parallel
from lehr.disk import digest
from lehr.errors import LehrError
from lehr.params.data import Source

AT_ONCE = 1 << 20
"""How many hashes are sorted together, unless that would take more than 64 passes."""
_MAX_PASSES = 64
IN_MEMORY_BYTES = 32 << 20
"""Only a source up to this size is cut into passages. A larger one has enough documents, since none is very long."""
_PASSAGE_SIZES = (96, 256, 1024, 4096)  # They are few, so that a growing source seldom changes its passages.
_SENTENCE_END = re.compile(r"[.!?]\s+|[\n。！？]\s*")
_RECORD_BYTES = 512
_COPIED_SHARE = 0.1
_NEVER_HELD_OUT = 2**64 - 1  # The highest key.


class Run(NamedTuple):
    """Neighbouring passages of a document that have the same status. They will be a document of their own."""

    row: int
    status: int
    text: str


def mark_ends(source: Source, pieces: Sequence[Piece]) -> list[CachedPart]:
    """Return the parts of a bundle, or of a file's slices. No slice knew where the end that is held out would start."""
    parts = cached_parts(pieces)
    if source.split == "end" and source.validation and pieces[0].facts["slice"] is not None:
        training_left = (1 - float(source.validation)) * _size(parts, TRAIN)
        for part in parts:
            sizes = part.index()["bytes"]
            part.end = int(np.searchsorted(np.cumsum(sizes), training_left, side="right"))
            training_left -= int(sizes.sum())
    return parts


def split_by_hash(
    source: Source, parts: Sequence[CachedPart], own_validation: Sequence[CachedPart], pieces: Pieces
) -> None:
    """Set each document's status. `own_validation` are the parts of the files that the `validation` setting names."""
    for part in own_validation:
        part.status[part.status == TRAIN] = VALIDATION
    if not isinstance(source.validation, str):
        threshold = np.uint64(math.ceil(source.validation * 2**64))
        for part in parts:
            is_held_out = part.index()["at_end"] if source.split == "end" else part.index()["key"] < threshold
            part.status[is_held_out & (part.status == TRAIN)] = VALIDATION

    _remove_repeats(source, [*parts, *own_validation], pieces)


def _remove_repeats(source: Source, parts: Sequence[CachedPart], pieces: Pieces) -> None:
    """Of documents with equal hashes, keep the first that is held out, or else the first.

    The hashes are those of the whole texts, and then those of each MinHash band. That is locality-sensitive hashing:
    two documents are near duplicates if any band is equal.
    """
    part_starts = np.cumsum([0, *(len(part.status) for part in parts)])
    status = np.concatenate([part.status for part in parts])
    for part, view in zip(parts, np.split(status, part_starts[1:-1]), strict=True):
        part.status = view

    # To bound the memory, a pass takes only the hashes with one remainder. Equal hashes meet in the same pass.
    passes = min(_MAX_PASSES, math.ceil(len(status) / AT_ONCE))
    bands = [None, *range(len(parts[0].bands()) if source.near_duplicates else 0)]
    all_passes = list(product(bands, range(passes)))
    corpus = digest([part.identity() for part in parts])

    def repeated(one_pass: tuple[int | None, int]) -> NDArray[np.uint64]:
        return pieces.array(["repeated", corpus, passes, one_pass], partial(_repeated, parts, passes, *one_pass))

    for (band, _), found in zip(all_passes, pieces.spread("deduplicate", repeated, all_passes), strict=True):
        hashes, documents = found[:, status[found[1]] <= VALIDATION]
        # The sort is by hash, then with held-out documents first, and otherwise stable.
        order = np.lexsort((status[documents] == TRAIN, hashes))
        repeats = order[1:][np.diff(hashes[order]) == 0]
        status[documents[repeats]] = DUPLICATE if band is None else NEAR_DUPLICATE


def _repeated(parts: Sequence[CachedPart], passes: int, band: int | None, remainder: int) -> NDArray[np.uint64]:
    """Return the hashes of a pass that occur more than once, above the numbers of their documents, in order."""
    by_part = []
    start = 0
    for part in parts:
        hashes = part.index()["hash"] if band is None else part.bands()[band]
        rows = np.flatnonzero(hashes % np.uint64(passes) == remainder)
        by_part.append(np.stack([hashes[rows], (start + rows).astype(np.uint64)]))
        start += len(hashes)
    found = np.concatenate(by_part, axis=1)
    in_order = np.sort(found[0])
    return found[:, among(found[0], in_order[1:][np.diff(in_order) == 0])]


def hold_out_one(source: Source, parts: Sequence[CachedPart]) -> None:
    """A small source may have no document under the threshold. The nearest one then stands in."""
    keys = np.unique(np.concatenate([part.index()["key"][part.status == TRAIN] for part in parts]))
    if len(keys) < 2:
        unit = f"value of '{source.group_by}'" if source.group_by else "document"
        raise LehrError(
            f"it has only one {unit}, so nothing can be held out. Add more, name your own files in `validation`, "
            "or set `split: end` or `validation: 0`."
        )
    for part in parts:
        part.status[(part.index()["key"] == keys[0]) & (part.status == TRAIN)] = VALIDATION


class _CutPart:
    """The kept documents of a part, in memory, with the long ones cut into passages. Each unit has a status."""

    def __init__(self, part: CachedPart, source: Source, held_out_bytes: float, keys: set[int]) -> None:
        """`keys` has those of the source's earlier passages, and gains this part's."""
        # A short record stays whole unless it would be most of what is held out.
        longest_whole = max(held_out_bytes / 8, min(_RECORD_BYTES, held_out_bytes / 2))
        size = max((size for size in _PASSAGE_SIZES if size <= held_out_bytes / 16), default=_PASSAGE_SIZES[0])
        self.texts: list[str] = []
        rows = []
        index = []
        for row, (data, text_hash, key, at_end) in enumerate(part.documents()):
            if part.status[row] > VALIDATION:
                continue
            text = data.decode()
            characters = max(_PASSAGE_SIZES[0], size * len(text) // len(data))
            passages = list(_passages(text, characters)) if len(data) > longest_whole else [text]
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
        self.status = part.status[self.rows]

    def index(self) -> NDArray[np.void]:
        return self._index

    def run_numbers(self) -> Indices:
        """Return the number of each unit's run."""
        return np.cumsum((np.diff(self.rows, prepend=-1) != 0) | (np.diff(self.status.astype(int), prepend=-1) != 0))

    def runs(self) -> list[Run]:
        starts = np.flatnonzero(np.diff(self.run_numbers(), prepend=0)).tolist()
        spans = pairwise([*starts, len(self.texts)])
        return [Run(int(self.rows[at]), int(self.status[at]), "".join(self.texts[at:stop])) for at, stop in spans]


_Units = CachedPart | _CutPart


def _passages(text: str, size: int) -> Iterator[str]:
    """Yield a text in passages of `size` characters or somewhat more, each ending with a sentence or a line."""
    start = 0
    for end in [*(match.end() for match in _SENTENCE_END.finditer(text)), len(text)]:
        if end - start >= size or end == len(text):
            yield from cut([text[start:end]], 4 * size)
            start = end


def adjust(source: Source, parts: Sequence[CachedPart], pieces: Pieces) -> dict[CachedPart, list[Run]]:
    """Correct the split. Returns the runs of each part in which a document now lies on more than one side."""
    share = 0 if isinstance(source.validation, str) else source.validation  # Validation files stay as they are.
    total = _size(parts, TRAIN) + _size(parts, VALIDATION)
    if total > IN_MEMORY_BYTES:
        _adjust_units(source, parts, share, total, pieces)
        return {}
    wanted = max(share * total, tolerated_bytes(share, total)[0]) if share else _size(parts, VALIDATION)
    keys: set[int] = set()
    cut_parts = [_CutPart(part, source, wanted, keys) for part in parts]
    _adjust_units(source, cut_parts, share, total, pieces)

    divided = {}
    for part, units in zip(parts, cut_parts, strict=True):
        part.status[units.rows] = COPY_OF_HELD_OUT
        np.minimum.at(part.status, units.rows, units.status)  # A document counts as trained on if any of it is.
        runs = units.runs()
        if len(runs) > len(set(units.rows.tolist())):
            divided[part] = runs
    return divided


def _adjust_units(source: Source, parts: Sequence[_Units], share: float, total: int, pieces: Pieces) -> None:
    """Hold out a share, and remove from training what repeats it, provided that half of the training text is left.

    Where each text has very many copies, less is held out. If that does not help either, the copies stay, and the
    evaluation finds that the held-out text was seen.
    """
    for reduction in (1, 2, 4) if share else (1,):
        if share:
            _hold_out(source, parts, share / reduction, total)
        copies = list(zip(parts, _all_copies(parts, pieces), strict=True))
        if sum(int(part.index()["bytes"][mask].sum()) for part, mask in copies) <= _size(parts, TRAIN) / 2:
            for part, mask in copies:
                part.status[mask] = COPY_OF_HELD_OUT
            return
    if share:
        _hold_out(source, parts, share, total)


def _hold_out(source: Source, parts: Sequence[_Units], share: float, total: int) -> None:
    """Hold out the units whose keys are below a threshold, which moves from the share only as far as it must."""

    def kept_keys(number: int) -> NDArray[np.uint64]:
        index = parts[number].index()
        keys = index["key"]
        if source.split == "end":  # The last units get the lowest keys, and those marked as the end come first.
            places = (number << 32) + np.arange(len(index))
            keys = (np.where(index["at_end"], 1 << 61, 1 << 62) - places).astype(np.uint64)
        return keys[parts[number].status <= VALIDATION]

    def hold_out_up_to(threshold: int) -> None:
        for number, part in enumerate(parts):
            part.status[part.status <= VALIDATION] = kept_keys(number) <= np.uint64(threshold)  # True is VALIDATION.

    hold_out_up_to(1 << 61 if source.split == "end" else math.ceil(share * 2**64) - 1)
    least, most = tolerated_bytes(share, total)
    size = _size(parts, VALIDATION)
    if least <= size <= most:
        return
    keys = np.concatenate([kept_keys(number) for number in range(len(parts))])
    sizes = np.concatenate([part.index()["bytes"][part.status <= VALIDATION] for part in parts])
    thresholds, group_of_unit = np.unique(keys, return_inverse=True)
    outcomes = np.cumsum(np.bincount(group_of_unit, sizes))[:-1]  # The last group stays, to be trained on.
    if len(outcomes):
        miss = np.maximum(1, np.maximum(least / outcomes, outcomes / most))
        hold_out_up_to(int(thresholds[np.lexsort((abs(outcomes - size), miss))[0]]))


def _size(parts: Sequence[_Units], status: int) -> int:
    return sum(int(part.index()["bytes"][part.status == status].sum()) for part in parts)


def _batches(part: _Units, status: int) -> Iterator[Passages]:
    """Yield the units of a part that have a status."""
    if isinstance(part, _CutPart):
        units = np.flatnonzero(part.status == status)
        yield from Passages.in_batches([part.texts[unit] for unit in units], part.run_numbers()[units], COPY_WORDS)
        return
    for table in part.tables(part.status == status):
        yield Passages(table["text"].to_pylist(), np.arange(len(table)), COPY_WORDS)


def _held_out_batches(parts: Sequence[_Units]) -> Iterator[Passages]:
    cached = [part for part in parts if isinstance(part, CachedPart)]
    if not cached:
        return (batch for part in parts for batch in _batches(part, VALIDATION))
    texts = (text for table in held_out_tables(cached) for text in table["text"].to_pylist())
    return in_parallel(lambda batch: Passages(batch, np.arange(len(batch)), COPY_WORDS), batched(texts))


def _all_copies(parts: Sequence[_Units], pieces: Pieces) -> Iterator[Mask]:
    """Yield the copies in each part. Those of a large source are cached."""
    originals = Originals(_held_out_batches(parts))
    identity = [digest_of(each) for each in (originals.hashes, originals.starts, originals.document_words)]

    def copies(part: _Units) -> Mask:
        if isinstance(part, _CutPart):
            return _copies(originals, part)
        key = ["copies", identity, part.digest, digest_of(part.status)]
        return pieces.array(key, partial(_copies, originals, part))

    return pieces.spread("search", copies, parts)


def _copies(originals: Originals, part: _Units) -> Mask:
    """Return which units of a part are for training, and repeat held-out text."""
    is_copy = np.zeros(len(part.status), bool)
    is_training = part.status == TRAIN
    if len(originals.hashes) and is_training.any():
        batches = _batches(part, TRAIN)
        is_copy[is_training] = np.concatenate([batch.copies(originals, _COPIED_SHARE) for batch in batches])
    return is_copy
