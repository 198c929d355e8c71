"""The spectral layer: a gated, causal convolution (an FIR filter) on each channel, by FFT."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lehr.model.cache import State
from lehr.model.kernels.torch_private import eagerly
from lehr.model.layers import LayerFactory
from lehr.model.measure import Cost
from lehr.model.mixers.attention import Positions
from lehr.params.model import Shape


def causal_filter(signal: Tensor, taps: Tensor, past: Tensor | None = None) -> Tensor:
    """Filter [rows, channels, length] by [channels, taps], whose tap k weighs the input k places back.

    `past` is the inputs before the first, one fewer than there are taps. The default is zeros. The overlap-save method
    keeps the transforms at a few times the filter's size, so the cost of a token does not grow with the length.
    """
    length = signal.shape[-1]
    if past is None:
        taps = taps[:, :length]  # The further taps would meet only zeros.
    tap_count = taps.shape[1]
    overlap = tap_count - 1
    wanted_size = min(length + overlap, max(4 * tap_count, 256))
    fft_size = 1 << (wanted_size - 1).bit_length()  # Rounded up to a power of two.
    hop = fft_size - overlap

    end_padding = -length % hop
    if past is None:
        padded = F.pad(signal, (overlap, end_padding))
    else:
        padded = F.pad(torch.cat([past, signal], -1), (0, end_padding))
    segments = padded.unfold(-1, fft_size, hop)  # [rows, channels, segments, fft_size]
    spectrum = torch.fft.rfft(segments) * torch.fft.rfft(taps, fft_size)[:, None]
    # The convolution is circular, so the first `overlap` outputs of a segment have wrapped around.
    filtered = torch.fft.irfft(spectrum, fft_size)[..., overlap:]
    return filtered.flatten(-2)[..., :length]


def _filter_during_generation(signal: Tensor, taps: Tensor, state: State) -> Tensor:
    """Filter the next inputs of a generation. `state` keeps the earlier inputs that the taps still reach."""
    length = signal.shape[-1]
    past = state["past"] if state else signal.new_zeros(*signal.shape[:2], taps.shape[1] - 1)
    recent = torch.cat([past, signal], -1)
    state["past"] = recent[..., length:].clone()
    if length == 1:  # One output is a dot product, and needs no FFT.
        return (recent * taps.flip(1)).sum(-1, keepdim=True)
    return causal_filter(signal, taps, past)


class Spectral(nn.Module):
    """A mixer that filters values along the length, and multiplies the result by gates.

    Values and gates come from one matrix, stacked in that order.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        factory = LayerFactory(shape)
        self.value_gate = factory.projection(shape.width, 2 * shape.width)
        self.filter = factory.table(shape.width, shape.modes)
        self.out = factory.projection(shape.width, shape.width, zero=True)
        # Two real FFTs of 2.5 n log2(n) and a complex product, on segments of which three quarters are new.
        flops_per_channel = 4 * (5 * math.log2(4 * shape.modes) + 3)
        self.cost = Cost(flops=round(shape.width * flops_per_channel), fp32_activations=4 * shape.width)

    def taps(self) -> Tensor:
        """Return the filter, [channels, taps]: the learnt weights under a fixed envelope.

        Without the envelope, the many far taps would drown the near ones. It falls as a power of the distance: steeply
        in the first channel and gently in the last.
        """
        weight = self.filter.weight
        channels, tap_count = weight.shape
        slopes = torch.linspace(3.0, 0.5, channels, device=weight.device)[:, None]
        distance = torch.arange(tap_count, device=weight.device).clamp(min=1)
        envelope = F.normalize(distance**-slopes, dim=1)
        return weight * envelope

    def forward(self, inputs: Tensor, places: Positions, state: State | None = None) -> Tensor:
        """Mix [rows, length, width] along the length."""
        value, gate = self.value_gate(inputs).chunk(2, -1)
        # Half-precision FFTs are missing on a CPU, and overflow on a GPU.
        dtype = torch.promote_types(value.dtype, torch.float32)
        signal = value.transpose(1, 2).to(dtype)  # [rows, channels, length]
        taps = self.taps().to(dtype)
        if state is None:
            filtered = eagerly(causal_filter, signal, taps)  # The compiler has no complex numbers.
        else:
            filtered = _filter_during_generation(signal, taps, state)
        gated = F.silu(gate) * filtered.transpose(1, 2).to(gate.dtype)
        return self.out(gated)
