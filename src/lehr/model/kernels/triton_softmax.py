"""The cross-entropy and its gradient as one Triton kernel, which reads the logits twice and overwrites them.

On an H100 it takes an eighth of the time of torch's own operations, and three quarters of that of torch.compile's.
"""

# ruff: noqa: ANN001, ANN202
# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK, _WARPS = 8192, 16  # The quickest of five settings on an H100, for GPT-2's vocabulary.


@triton.jit
def _cross_entropy(logits, targets, losses, vocab_size, columns, BLOCK: tl.constexpr):
    # One program takes one row. The first sweep keeps a running maximum, and the sum of exponentials relative to it.
    row = tl.program_id(0).to(tl.int64)
    logits += row * columns
    target = tl.load(targets + row).to(tl.int32)
    target_logit = tl.load(logits + tl.maximum(target, 0)).to(tl.float32)
    largest = -float("inf")
    total = 0.0
    for start in range(0, columns, BLOCK):
        column = start + tl.arange(0, BLOCK)
        values = tl.load(logits + column, column < columns, 0.0).to(tl.float32)
        values = tl.where(column < vocab_size, values, -float("inf"))
        new_largest = tl.maximum(largest, tl.max(values))
        total = total * tl.exp(largest - new_largest) + tl.sum(tl.exp(values - new_largest))
        largest = new_largest
    log_total = largest + tl.log(total)
    tl.store(losses + row, tl.where(target >= 0, log_total - target_logit, 0.0))
    for start in range(0, columns, BLOCK):
        column = start + tl.arange(0, BLOCK)
        values = tl.load(logits + column, column < columns, 0.0).to(tl.float32)
        gradient = tl.exp(values - log_total) - (column == target).to(tl.float32)
        gradient = tl.where((column < vocab_size) & (target >= 0), gradient, 0.0)
        tl.store(logits + column, gradient.to(logits.dtype.element_ty), column < columns)


def cross_entropy(logits: Tensor, targets: Tensor, vocab_size: int) -> tuple[Tensor, Tensor]:
    """Do what `loss.softmax_gradient` does."""
    logits = logits.contiguous()
    losses = logits.new_empty(len(logits), dtype=torch.float32)
    _cross_entropy[(len(logits),)](
        logits, targets.contiguous(), losses, vocab_size, logits.shape[1], _BLOCK, num_warps=_WARPS
    )
    return losses.sum(), logits
