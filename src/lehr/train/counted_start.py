"""Initial embeddings and a head that already predict the next token from the last one.

lehr's blocks start as the identity, so at step 0 a model's logits are `head @ norm(embedding)`: a low-rank table of
bigrams. Counting finds a good one in a second or so, and gradient descent then has only the rest to learn.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor

COUNTED_TOKENS = 8_000_000
"""The most tokens that are counted."""
LR_SHARES = {"embedding": 0.4, "head": 0.5, "vector": 5.0}
"""Factors for the usual learning rates. The tables' would wash the start out, and the norms must adapt to it."""
_DISCOUNT = 0.75  # Kneser and Ney's, taken from each count and shared out among all tokens.
_SMOOTHING_BY_SINGLES = 6  # Set on 2 to 20 kB of text, with a vocabulary that has every word.
_WEIGHT_POWER = 0.25  # A token weighs its frequency to this power. At 0, the many rare tokens would fill every rank.
_STRENGTH_POWER = 0.8  # Of the singular values. At 0 the weakest directions, mostly noise, would count like the rest.
_EXTRA_RANK = 8  # The randomised SVD's oversampling, and its power iterations (Halko et al. 2011).
_POWER_ITERATIONS = 2


@dataclass(frozen=True)
class BigramLogits:
    """The logits of every token after every token, under Kneser-Ney smoothing, without ever being a dense table.

    Row i is `seen[i] + base - centre[i]`. `seen` is sparse, as it is zero for a pair that never occurred. Adding a
    number to a row changes no probability, so `centre` gives each row a weighted mean of zero, which spares a rank.
    """

    seen: csr_array
    base: Tensor
    centre: Tensor
    weights: Tensor
    """How much each token counts in the fit, both as a row and as a column."""

    @classmethod
    def of(
        cls, first: NDArray[np.int64], second: NDArray[np.int64], counts: NDArray[np.int64], vocab_size: int
    ) -> "BigramLogits":
        """Smooth the counts of the distinct pairs of a first and a second token."""
        followers = np.bincount(first, minlength=vocab_size)
        occurrences = np.bincount(first, counts, minlength=vocab_size)
        # Where many tokens occur once, the vocabulary has learnt this text's own words. New text then comes in their
        # pieces, which never occur here.
        smoothing = max(0.5, _SMOOTHING_BY_SINGLES * (occurrences == 1).mean())
        # An unseen pair is as likely as its second token is versatile: by the number of tokens that it follows.
        versatility = np.bincount(second, minlength=vocab_size) + smoothing
        versatility /= versatility.sum()
        above_unseen = np.log1p((counts - _DISCOUNT) / (_DISCOUNT * followers[first] * versatility[second]))

        seen = csr_array((above_unseen.astype(np.float32), (first, second)), (vocab_size, vocab_size))
        base = torch.from_numpy(np.log(versatility)).float()
        weights = torch.from_numpy((occurrences + 1) ** _WEIGHT_POWER).float()
        shares = weights.square() / weights.square().sum()
        centre = _times(seen, shares) + base @ shares
        return cls(seen, base, centre, weights)

    def times(self, columns: Tensor) -> Tensor:
        """Compute `table @ columns`."""
        return _times(self.seen, columns) + self.base @ columns - torch.outer(self.centre, columns.sum(0))

    def transposed_times(self, columns: Tensor) -> Tensor:
        """Compute `table.T @ columns`."""
        return _times(self.seen.T, columns) + torch.outer(self.base, columns.sum(0)) - self.centre @ columns


def _times(sparse: csr_array, dense: Tensor) -> Tensor:
    """SciPy's sparse product is several times as fast as torch's."""
    return torch.from_numpy(sparse @ dense.numpy())


def factorise(table: BigramLogits, width: int, seed: int) -> tuple[Tensor, Tensor]:
    """Return embeddings of unit RMS, and the head that fits the table best from them. Both are [vocabulary, width]."""
    generator = torch.Generator().manual_seed(seed)
    vocab_size = len(table.base)
    weights = table.weights[:, None]
    rank = min(width, vocab_size)

    # Find the leading left singular vectors of `weights * table * weights.T`.
    right = torch.randn(vocab_size, min(rank + _EXTRA_RANK, vocab_size), generator=generator)
    for _ in range(_POWER_ITERATIONS + 1):
        left = torch.linalg.qr(weights * table.times(weights * right)).Q
        projected = weights * table.transposed_times(weights * left)
        right = torch.linalg.qr(projected).Q
    rotation, strengths, _ = torch.linalg.svd(projected.T, full_matrices=False)
    vectors = left @ rotation * strengths**_STRENGTH_POWER
    vectors = F.pad(vectors[:, :rank], (0, width - rank))

    # A random rotation spreads the strong directions over all channels, as AdamW moves each channel alike.
    vectors = vectors @ torch.linalg.qr(torch.randn(width, width, generator=generator)).Q
    embeddings = F.normalize(vectors, dim=1) * width**0.5

    # Weighted least squares, with a little ridge for the directions that a small text leaves empty.
    weighted = embeddings * weights.square()
    gram = embeddings.T @ weighted
    gram += 1e-4 * gram.diagonal().mean() * torch.eye(width)
    head = torch.linalg.solve(gram, table.transposed_times(weighted).T).T
    return embeddings, head.contiguous()
