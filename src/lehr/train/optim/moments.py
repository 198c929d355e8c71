"""AdamW's moments, from 8 bits to fp32 and back.

`moments: auto` picks by the device and the parallelism, and those can change between a save and a resume.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from lehr.console import say
from lehr.errors import missing_extra
from lehr.model.four_bit import import_bitsandbytes

BLOCK = 256
"""The moments that share a scale, as bitsandbytes' kernels expect."""


def has_8bit_moments(state: dict[str, Tensor]) -> bool:
    """Whether an optimiser's state has that of an `AdamW8bit` rule."""
    return any(name.endswith(".mean8") for name in state)


def convert_moments(saved: dict[str, Tensor], live: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Yield, one at a time, the tensors of a live state that a saved one has only in the other precision."""
    precision = "8 bits" if has_8bit_moments(live) else "fp32"
    say(f"The checkpoint's AdamW moments are converted to {precision}, which this job uses.")
    for name in live.keys() - saved.keys():
        if name.endswith(".count"):  # Each rule has one, under its first parameter's name.
            yield name, next(count for other, count in saved.items() if other.endswith(".count"))
        elif name.endswith((".mean", ".square")):
            yield name, _to_fp32(saved[f"{name}8"], saved[f"{name}_scale"], _values_of_codes(name))
        elif name.endswith((".mean8", ".square8")):
            moment = name.removesuffix("8")
            codes, scales = _to_8bit(saved[moment], _values_of_codes(moment))
            yield name, codes
            yield f"{moment}_scale", scales


def _values_of_codes(moment: str) -> Tensor:
    """Return the rising values that a byte's 256 codes stand for. The second moment is never negative."""
    bitsandbytes = import_bitsandbytes()
    if bitsandbytes is None:
        raise missing_extra("8bit", "Resuming from a checkpoint with 8-bit moments")
    return bitsandbytes.functional.create_dynamic_map(signed=moment.endswith(".mean"))


def _to_fp32(codes: Tensor, scales: Tensor, values: Tensor) -> Tensor:
    each_scale = scales.repeat_interleave(BLOCK)[: codes.numel()]
    return (values[codes.flatten().long()] * each_scale).view(codes.shape)


def _to_8bit(moment: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    blocks = F.pad(moment.flatten().float(), (0, -moment.numel() % BLOCK)).view(-1, BLOCK)
    scales = blocks.abs().amax(dim=1)
    scaled = blocks / scales.clamp_min(torch.finfo(torch.float32).tiny)[:, None]
    midpoints = (values[:-1] + values[1:]) / 2
    codes = torch.bucketize(scaled, midpoints).to(torch.uint8)
    return codes.flatten()[: moment.numel()].view(moment.shape), scales
