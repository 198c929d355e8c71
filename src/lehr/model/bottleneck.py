"""A vector-quantised bottleneck: the later layers see nothing of a token but a few codebook entries."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lehr.model.kernels.fused import at_least_fp32
from lehr.model.layers import LayerFactory
from lehr.model.measure import Cost
from lehr.model.probe import Tally
from lehr.params.model import Shape

CODE_SIZE = 8  # Channels of an entry. Short, normalised codes keep the whole codebook in use (Yu et al. 2021).
_COMMITMENT = 0.25  # The weight of the commitment loss, as in VQ-VAE (van den Oord et al. 2017).
_SCORES_AT_ONCE = {"cpu": 1 << 18, "cuda": 1 << 26, "mps": 1 << 26}


class _StraightThrough(torch.autograd.Function):
    """The straight-through estimator: the codebook's entries go forward, and their gradient goes back to the vectors.

    The codebook and commitment losses are applied here as gradients, weighted by the norm of the incoming gradient. So
    they follow the loss's scale, vanish on padding, and leave the logged loss a cross-entropy.
    """

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, entries: Tensor) -> Tensor:
        ctx.save_for_backward(vectors - entries)
        return entries.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        (difference,) = ctx.saved_tensors
        pull = difference * gradient.norm(dim=-1, keepdim=True)
        grad_vectors = gradient + _COMMITMENT * pull
        grad_entries = -pull
        return grad_vectors, grad_entries


def _nearest_entries(vectors: Tensor, codebook: Tensor) -> Tensor:
    """Return the index of the entry with the highest dot product, for each vector. Chunks bound the memory."""
    scores_at_once = _SCORES_AT_ONCE.get(vectors.device.type, 1 << 22)
    chunk_rows = max(1, scores_at_once // len(codebook))
    chunks = vectors.detach().split(chunk_rows)
    return torch.cat([(chunk @ codebook.detach().T).argmax(1) for chunk in chunks])


class Bottleneck(nn.Module):
    """Projects the residual stream to short unit vectors, replaces each by its nearest entry, and projects back.

    A `Transformer` whose shape has a `codebook` puts one halfway through its blocks.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        factory = LayerFactory(shape)
        inner_width = (shape.codes or max(1, shape.width // CODE_SIZE)) * CODE_SIZE
        self.down = factory.projection(shape.width, inner_width, autocasts=False)
        self.up = factory.projection(inner_width, shape.width)
        self.codebook = factory.table(shape.codebook, CODE_SIZE)
        self.tally = Tally(shape.codebook)
        self.cost = Cost(flops=2 * inner_width * shape.codebook)  # The search, which has no backward pass.

    def forward(self, stream: Tensor) -> Tensor:
        """Rebuild the residual stream, [rows, length, width], from its codes alone."""
        with torch.autocast(stream.device.type, enabled=False):  # Half precision would pick other entries.
            vectors = self.down(at_least_fp32(stream)).reshape(-1, CODE_SIZE)  # [tokens * codes per token, CODE_SIZE]
            vectors = F.normalize(vectors, dim=1, eps=1e-3)
            # A ternary entry can be all zeros, and the floor on its norm keeps its gradient in bounds.
            codebook = F.normalize(self.codebook.weight.to(vectors.dtype), dim=1, eps=0.1)
            picks = _nearest_entries(vectors, codebook)
            codes = _StraightThrough.apply(vectors, F.embedding(picks, codebook))
            codes = self.tally(codes, picks[:, None])
        codes = codes.view(*stream.shape[:-1], -1) * CODE_SIZE**0.5  # From unit length to unit variance.
        return self.up(codes).to(stream.dtype)

    def statistics(self) -> dict[str, Tensor]:
        """Return the share of the codebook that the last step used, and the perplexity of that use."""
        counts = self.tally.counts
        frequencies = counts / counts.sum().clamp(min=1)
        entropy = torch.special.entr(frequencies).sum()
        return {"codebook_used": (counts > 0).float().mean(), "codebook_perplexity": entropy.exp()}
