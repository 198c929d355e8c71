"""The split into a training set and a validation set, by a hash of each text."""

import hashlib

_TOLERANCE = 4 / 3
_LEAST_BYTES = 1000
"""Less held-out text gives too few passages for an interval. It takes at most a twentieth of a source to reach this."""


def content_hash(text: str) -> int:
    """Return 64 bits that depend on the text alone."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "big")


def held_out(text: str, fraction: float) -> bool:
    """Whether a text goes to the validation set. Copies of a text go together, and adding texts moves none."""
    return content_hash(text) < fraction * 2**64


def tolerated_bytes(share: float, total: float) -> tuple[float, float]:
    """Return the least and the most held-out text that counts as this share of a source."""
    least = max(share * total / _TOLERANCE, min(_LEAST_BYTES, total / 20))
    return least, max(share * total, least) * _TOLERANCE
