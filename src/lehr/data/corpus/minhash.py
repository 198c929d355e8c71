"""MinHash with locality-sensitive hashing, by which near duplicates are found (Broder, 1997)."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lehr.data.corpus.documents import Document
from lehr.data.corpus.leaks import ngrams
from lehr.data.hashing import scrambled
from lehr.errors import missing_extra

_SHINGLE_WORDS = 5
_SHINGLES_AT_ONCE = 8192  # datasketch makes an array of shingles by permutations.


def band_hashes(documents: Sequence[Document], similarity: float) -> NDArray[np.uint64]:
    """Return a hash of each band of each MinHash, as [documents, bands]. Similar documents are likely to share one."""
    sketch, bands, values_per_band = _sketch(similarity)
    shingles, owners = ngrams([document.data.decode() for document in documents], _SHINGLE_WORDS)
    starts = np.searchsorted(owners, np.arange(len(documents) + 1))
    values = np.empty((len(documents), bands * values_per_band), np.uint64)
    for number, document in enumerate(documents):
        own_shingles = shingles[starts[number] : starts[number + 1]] >> np.uint64(32)  # datasketch takes 32 bits.
        if len(own_shingles) == 0:
            values[number] = document.hash  # It is too short to be like any other.
            continue
        sketch.clear()
        for start in range(0, len(own_shingles), _SHINGLES_AT_ONCE):
            sketch.update_batch(own_shingles[start : start + _SHINGLES_AT_ONCE].tolist())
        values[number] = sketch.hashvalues

    # Each place in a band adds a number of its own, so that the sum depends on the order of the values.
    places = scrambled(np.arange(1, values_per_band + 1, dtype=np.uint64))
    by_band = values.reshape(-1, bands, values_per_band)
    return scrambled(by_band + places).sum(axis=2, dtype=np.uint64)


@cache
def _sketch(similarity: float) -> tuple[Any, int, int]:
    """Return a MinHash to reuse, and the number and size of the bands that best suit a threshold."""
    try:
        from datasketch import MinHash, MinHashLSH
    except ImportError:
        raise missing_extra("dedup", "near_duplicates") from None
    layout = MinHashLSH(similarity, num_perm=128)
    return MinHash(layout.b * layout.r, hashfunc=int), layout.b, layout.r
