"""The arithmetic of Muon (Jordan et al. 2024): momentum whose singular values are all brought near one.

The rule that calls these functions is `optimizers.Muon`.
"""

import torch
from torch import Tensor

from lehr.model.kernels import matmul

# Polar Express (Amsel et al. 2025): each step maps a singular value s to a*s + b*s^3 + c*s^5, with its own (a, b, c).
_COEFFICIENTS = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)


def _times(left: Tensor, right: Tensor) -> Tensor:
    """Compute `left @ right.mT` for stacks of matrices. Large ones go through oneDNN singly, where that is faster."""
    can_use_onednn = matmul.ONEDNN and left.device.type == "cpu" and left.dtype == torch.float32
    if can_use_onednn and left.shape[1] >= 192:
        return torch.stack([matmul.product(one, other) for one, other in zip(left, right, strict=True)])
    return left @ right.mT


def orthogonalize(stack: Tensor, steps: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Approximate the polar factor of each matrix of [count, rows, columns], by a Newton-Schulz iteration."""
    tall = stack.shape[1] > stack.shape[2]
    x = stack.mT if tall else stack  # A wide matrix has the smaller Gram matrix.
    # The iteration needs singular values below 1, and the Frobenius norm bounds them.
    bound = 1.02 * torch.linalg.matrix_norm(x, keepdim=True) + 1e-12
    x = (x / bound).to(dtype).contiguous()
    for a, b, c in _COEFFICIENTS[:steps]:
        # x = a * x + (b * gram + c * gram @ gram) @ x
        gram = _times(x, x)
        factor = _times(gram, gram).mul_(c).add_(gram, alpha=b)
        x = _times(factor, x.mT).add_(x, alpha=a)
    if tall:
        x = x.mT
    return x.to(stack.dtype)


def even_out(update: Tensor, energy: Tensor, weight: Tensor) -> Tensor:
    """Apply NorMuon to [count, rows, columns]: divide each row by its running RMS, and keep each matrix's norm.

    `energy`, [count, rows, 1], is the running mean square of each row. It moves in place, by the fraction `weight`.
    """
    mean_squares = update.square().mean(2, keepdim=True)
    energy.lerp_(mean_squares, weight)
    row_scale = energy.clamp(min=1e-10).rsqrt()
    squares_before = mean_squares.sum(1, keepdim=True)
    squares_after = (mean_squares * row_scale.square()).sum(1, keepdim=True)
    matrix_scale = (squares_before / squares_after.clamp(min=1e-20)).sqrt()
    return update * (row_scale * matrix_scale)
