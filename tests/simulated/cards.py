"""The devices that can be simulated. This module imports no torch."""

from dataclasses import dataclass

GIB = 2**30


@dataclass(frozen=True)
class Card:
    name: str
    type: str
    """torch's name for the kind of device."""
    capability: tuple[int, int]
    memory: int
    """Bytes. Holding more raises the error that the real device would, so a test can shrink this with `replace`."""
    bitsandbytes: bool = False
    """Whether that package is installed. Its operators then run their kernels for a CPU."""


T4 = Card("Tesla T4", "cuda", (7, 5), 15 * GIB)
RTX = Card("NVIDIA GeForce RTX 3090", "cuda", (8, 6), 24 * GIB)
H100 = Card("NVIDIA H100 80GB HBM3", "cuda", (9, 0), 80 * GIB)
MAC = Card("Apple M2", "mps", (0, 0), 16 * GIB)

NVIDIA = {"T4": T4, "RTX": RTX, "H100": H100}
CARDS = NVIDIA | {"Mac": MAC}
