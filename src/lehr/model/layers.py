"""The plain layers of lehr's own model, and the one place that decides how a layer stores its weights."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lehr.model.kernels.fused import rms_norm, working_dtype
from lehr.model.kernels.matmul import Linear
from lehr.model.ternary.layers import Ternary, TernaryEmbedding, TernaryLinear
from lehr.params.model import Shape

EPSILON = 1e-6


class Table(nn.Module):
    """Float weights that are neither a projection nor token embeddings. They get the learning rate of vectors."""

    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(values)


class RMSNorm(nn.Module):
    """Scales the last dimension to unit root mean square, then by a learnt gain (Zhang and Sennrich 2019)."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, inputs: Tensor) -> Tensor:
        """Normalise in the working precision, and return the input's. FSDP gathers the gain in half precision."""
        dtype = torch.promote_types(inputs.dtype, working_dtype(inputs.device))
        return rms_norm(inputs.to(dtype), self.weight.to(dtype), EPSILON).to(inputs.dtype)


class PlainNorm(nn.Module):
    """RMSNorm without a gain, for ternary models, which may hold no float parameters."""

    def forward(self, inputs: Tensor) -> Tensor:
        """Normalise the last dimension."""
        return F.rms_norm(inputs.float(), inputs.shape[-1:], eps=EPSILON).to(inputs.dtype)


class LayerFactory:
    """Makes float or ternary layers, as the shape's `weights` asks.

    Every part of lehr's own model gets its layers here, so it works with both kinds of weights. The optimiser finds
    ternary layers by their class, wherever in a model they are.
    """

    def __init__(self, shape: Shape) -> None:
        self.ternary = shape.weights == "ternary"
        self.group = shape.group

    def projection(
        self, inputs: int, outputs: int, zero: bool = False, autocasts: bool = True
    ) -> Linear | TernaryLinear:
        """Make a linear map that keeps the variance of its input or, with `zero`, starts at zero.

        A caller that turns autocast off around the map passes `autocasts=False`. Its trits are then unpacked in fp32.
        """
        if not self.ternary:
            return Linear(inputs, outputs, zero)
        projection = TernaryLinear(inputs, outputs, self.group, inputs**-0.5, zero)
        projection.autocasts = autocasts
        return projection

    def embedding(self, count: int, size: int) -> nn.Embedding | TernaryEmbedding:
        """Make an embedding table of `count` vectors of unit variance."""
        if self.ternary:
            return TernaryEmbedding(count, size, self.group, std=1.0)
        return nn.Embedding(count, size)

    def norm(self, size: int) -> RMSNorm | PlainNorm:
        """Make an RMSNorm over the last dimension."""
        return PlainNorm() if self.ternary else RMSNorm(size)

    def table(self, rows: int, columns: int) -> Table | Ternary:
        """Make any other matrix of unit variance. The caller reads it through its `weight`."""
        if self.ternary:
            return Ternary(rows, columns, self.group, std=1.0)
        return Table(torch.randn(rows, columns))
