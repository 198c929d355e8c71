"""RMSNorm."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

EPSILON = 1e-6


class _Fused(torch.autograd.Function):
    """Half the passes over memory that autograd makes on a CPU, where torch has no fused kernel."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        scale = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True)
        scale = scale.square_().div_(inputs.shape[-1]).add_(EPSILON).rsqrt_()
        normed = inputs * scale
        ctx.save_for_backward(normed, scale, weight)
        return normed * weight

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        normed, scale, weight = ctx.saved_tensors
        both = gradient * normed
        along = (both @ weight).unsqueeze_(-1)
        by_inputs = (gradient * weight).addcmul_(normed, along, value=-1 / normed.shape[-1]).mul_(scale)
        return by_inputs, both.flatten(0, -2).sum(0)


class RMSNorm(nn.Module):
    """Scales the last dimension to unit root mean square, then by a learnt gain."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, inputs: Tensor) -> Tensor:
        """Normalise in the weight's precision, and return the input's."""
        exact = inputs.to(self.weight.dtype)
        if exact.device.type == "cpu" and not torch.compiler.is_compiling():
            return _Fused.apply(exact, self.weight).to(inputs.dtype)
        return F.rms_norm(exact, self.weight.shape, self.weight, EPSILON).to(inputs.dtype)
