"""Hashes and permutations that no release of Python or numpy changes. They decide the split and the data's order."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from lehr.disk import digest

_ROUNDS = 6


def content_hash(text: str) -> int:
    """Return 64 bits that depend on the text alone."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "big")


def held_out(text: str, fraction: float) -> bool:
    """Whether a text goes to the validation set. Copies of a text go together, and adding texts moves none."""
    return content_hash(text) < fraction * 2**64


def scrambled(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Hash 64-bit values, with SplitMix64's finaliser."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def permuted(indices: NDArray[np.int64], size: int, *key: object) -> NDArray[np.int64]:
    """Return where `indices` land under the permutation of range(size) that `key` names.

    A Feistel network permutes the next power of four, and is applied again to whatever lands outside the range.
    This is known as cycle walking (Black and Rogaway 2002). Any entry costs the same.
    """
    index_bits = (size - 1).bit_length()
    half_bits = np.uint64(max(1, (index_bits + 1) // 2))
    half_mask = (np.uint64(1) << half_bits) - np.uint64(1)
    seed = np.uint64(int(digest(key)[:15], 16))
    round_keys = scrambled(np.arange(_ROUNDS, dtype=np.uint64) + seed)

    values = indices.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left = values[pending] >> half_bits
        right = values[pending] & half_mask
        for round_key in round_keys:
            left, right = right, left ^ (scrambled(right + round_key) & half_mask)
        values[pending] = (left << half_bits) | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def permutation(size: int, *key: object) -> NDArray[np.int64]:
    """Return the whole permutation of range(size) that `key` names."""
    return permuted(np.arange(size), size, *key)
