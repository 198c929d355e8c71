"""The stored form of ternary weights.

A tensor is read in row-major order. Five weights make a byte, as digits in base 3 with the first one lowest and the
digit being the weight plus one. Each run of `group` weights has one signed byte, its scale's logarithm.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

A_BYTE = 5
STEPS_AN_OCTAVE = 8
"""A scale is 2 to the power of its byte over this, which spans 2^-16 to 2^16 in steps of 9%."""

_POWERS = 3 ** torch.arange(A_BYTE, device="cpu")
_TRITS = (torch.arange(256, device="cpu")[:, None] // _POWERS % 3 - 1).to(torch.int8)


def runs(values: Tensor, size: int) -> Tensor:
    """A tensor as rows of `size`, the last one filled with zeros."""
    flat, lacking = values.flatten(), -values.numel() % size
    return (F.pad(flat, (0, lacking)) if lacking else flat).view(-1, size)


def pack(trits: Tensor) -> Tensor:
    """The bytes for a tensor of -1, 0 and 1."""
    *lower, packed = (runs(trits, A_BYTE) + 1).to(torch.uint8).unbind(1)
    for digit in reversed(lower):
        packed = packed * 3 + digit
    return packed


def unpack(packed: Tensor, count: int, dtype: torch.dtype = torch.int8) -> Tensor:
    """The first `count` weights of some bytes, without their scales."""
    return F.embedding(packed.int(), _TRITS.to(packed.device, dtype)).flatten()[:count]


def expand(packed: Tensor, scales: Tensor, shape: tuple[int, ...], group: int) -> Tensor:
    """The fp32 matrix that bytes and scales stand for."""
    count = shape[0] * shape[1]
    sizes = torch.exp2(scales.float() / STEPS_AN_OCTAVE)
    return (runs(unpack(packed, count, torch.float32), group) * sizes[:, None]).flatten()[:count].view(shape)
