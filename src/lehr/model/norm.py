"""RMSNorm."""

import torch
from torch import Tensor, nn

from lehr.model.fused import rms_norm

EPSILON = 1e-6


class RMSNorm(nn.Module):
    """Scales the last dimension to unit root mean square, then by a learnt gain."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, inputs: Tensor) -> Tensor:
        """Normalise in the weight's precision, and return the input's."""
        return rms_norm(inputs.to(self.weight.dtype), self.weight, EPSILON).to(inputs.dtype)
