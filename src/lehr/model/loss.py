"""The output head and the cross-entropy together, a few rows at a time, so that all logits never exist at once."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lehr.hardware import logit_rows
from lehr.model.devices import has_triton
from lehr.model.kernels.matmul import centred, linear, outer_sum, product

IGNORE = -100
"""The target of a position that carries no loss."""

_PAD_TO = 64  # Tensor cores run much slower on a dimension such as GPT-2's 50,257.
_MAX_FP16_ROWS = 4096  # A sum over many more rows could overflow fp16, where no loss scale would help.
_LOGITS_WORTH_TRITON = 1 << 23  # With fewer, its kernel does not repay the second or two that it takes to load.

Softmax = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]
"""`softmax_gradient`, or another loss in its form."""


def softmax_gradient(logits: Tensor, targets: Tensor, vocab_size: int) -> tuple[Tensor, Tensor]:
    """Return the summed cross-entropy of `logits`, [rows, columns], and its gradient with respect to them.

    The logits may be overwritten. Columns past `vocab_size` are padding.
    """
    if logits.numel() >= _LOGITS_WORTH_TRITON and has_triton(logits.device):
        from lehr.model.kernels.triton_softmax import cross_entropy

        return cross_entropy(logits, targets, vocab_size)
    keeps_bf16 = logits.device.type == "cpu" and logits.dtype == torch.bfloat16  # Its kernels still sum in fp32.
    loss, gradient = _in_place_cross_entropy(logits if keeps_bf16 else logits.float(), targets, vocab_size)
    return loss, gradient.to(logits.dtype)


def _in_place_cross_entropy(logits: Tensor, targets: Tensor, vocab_size: int) -> tuple[Tensor, Tensor]:
    """Each pass over the logits, and each copy of them, costs time."""
    counted = (targets != IGNORE)[:, None]  # [rows, 1]
    on_cpu = logits.device.type == "cpu"
    # An index, because in bf16 a CPU's `scatter` copies all the logits.
    at_target = torch.arange(len(logits), device=logits.device), targets.clamp(min=0)
    logits[:, vocab_size:] = -torch.inf
    # The target's own probability may round to zero, so its logarithm is found from the likeliest token's.
    gap_to_likeliest = logits.amax(1, keepdim=True).float() - logits[at_target][:, None]
    probabilities = torch.softmax(logits, 1, out=logits if on_cpu else None)
    losses = gap_to_likeliest - probabilities.amax(1, keepdim=True).float().log()
    loss = (losses * counted).sum()
    if probabilities.dtype == torch.bfloat16:  # A probability near 1 is too coarse to take 1 from.
        probabilities[at_target] = 0
        probabilities[at_target] = -probabilities.sum(1)
    else:
        probabilities[at_target] -= 1
    gradient = probabilities
    if not on_cpu or not counted.all():  # On a GPU, asking whether all rows count would make the host wait.
        gradient *= counted
    return loss, gradient


def rows_at_once(head: Tensor) -> int:
    """Return the number of tokens whose logits should exist at one time."""
    return logit_rows(head.device.type, len(head))


def _for_logits(head: Tensor) -> Tensor:
    """Centre a head for a CPU's bf16. On a GPU, memory is too scarce for one more copy."""
    return centred(head) if head.device.type == "cpu" and torch.is_autocast_enabled("cpu") else head


def _add_outer_sum(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Add `left.T @ right` to a sum in fp32. cuBLAS does that within a product in half precision."""
    if total is None:
        return outer_sum(left, right).float()
    if left.is_cuda and left.dtype != torch.float32:
        return torch.addmm(total, left.T, right, out_dtype=torch.float32, out=total)
    return total.add_(outer_sum(left, right))


class _HeadLoss(torch.autograd.Function):
    """Takes the gradients in the forward pass, while each chunk's logits are at hand. Backward only scales them."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, softmax: Softmax, may_shift: bool) -> Tensor:
        device_type = hidden.device.type
        vocab_size = len(head)
        head_trains = ctx.needs_input_grad[1]

        dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else head.dtype
        weight = (_for_logits(head) if may_shift else head).to(dtype)
        if device_type == "cuda":
            weight = F.pad(weight, (0, 0, 0, -vocab_size % _PAD_TO))
        chunk_rows = rows_at_once(head)
        if dtype == torch.float16:
            chunk_rows = min(chunk_rows, _MAX_FP16_ROWS)

        loss = hidden.new_zeros((), dtype=torch.float32)
        grad_hidden = torch.empty_like(hidden)
        grad_head: Tensor | None = None
        with torch.autocast(device_type, enabled=False):
            for start in range(0, len(hidden), chunk_rows):
                chunk = slice(start, start + chunk_rows)
                rows = hidden[chunk].to(dtype)
                # The logits get no name here, so that their memory is free again before the next product.
                chunk_loss, grad_logits = softmax(product(rows, weight), targets[chunk], vocab_size)
                loss += chunk_loss
                grad_hidden[chunk] = product(grad_logits, weight.T)
                if head_trains:
                    grad_head = _add_outer_sum(grad_head, grad_logits, rows)
        if head_trains:  # It is still None if there were no rows.
            grad_head = torch.zeros_like(head) if grad_head is None else grad_head[:vocab_size]
        ctx.save_for_backward(grad_hidden, grad_head)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, Tensor | None, None, None, None]:
        grad_hidden, grad_head = ctx.saved_tensors
        grad_hidden = grad_hidden * scale
        if grad_head is not None:
            grad_head = grad_head * scale
        return grad_hidden, grad_head, None, None, None


def summed_loss(
    hidden: Tensor, head: Tensor, targets: Tensor, softmax: Softmax = softmax_gradient, may_shift: bool = True
) -> Tensor:
    """Return the cross-entropy in nats, summed over `hidden`, [tokens, width]. `head` is [vocabulary, width].

    Another `softmax` gives another loss. If that depends on the logits' mean, as under a soft cap, it forbids a shift.
    """
    return _HeadLoss.apply(hidden, head, targets, softmax, may_shift)


def sampled_loss(hidden: Tensor, head: Tensor, targets: Tensor, candidates: Tensor, log_chances: Tensor) -> Tensor:
    """Return `summed_loss` with the gradient of a softmax over some tokens alone, and an estimate of its true value.

    `candidates` are ids in rising order, and include every target. `log_chances` says how likely each was to be there.
    """

    def softmax(logits: Tensor, columns: Tensor, count: int) -> tuple[Tensor, Tensor]:
        corrected = logits if logits.device.type == "cpu" else logits.float()
        corrected[:, :count].sub_(log_chances.to(corrected.dtype))
        loss, gradient = softmax_gradient(corrected, columns, count)
        # The correction suits the gradient, but not the loss that users read: a row's own target was sure to be there.
        own_probability = gradient.gather(1, columns[:, None])[:, 0].float() + 1
        own_log_chance = log_chances[columns]
        without_own_correction = torch.log1p(own_probability * own_log_chance.expm1()) - own_log_chance
        return loss + without_own_correction.sum(), gradient.to(logits.dtype)

    return summed_loss(hidden, head.index_select(0, candidates), torch.searchsorted(candidates, targets), softmax)


def differentiable_losses(hidden: Tensor, head: Tensor, targets: Tensor, cap: float | None, chunk_rows: int) -> Tensor:
    """Return each token's cross-entropy, for a loss that is no plain sum of them. `cap` is a soft cap on the logits.

    The backward pass makes each chunk's logits again, so that none are kept.
    """
    if cap is None:
        head = _for_logits(head)

    def chunk_losses(rows: Tensor, wanted: Tensor) -> Tensor:
        logits = linear(rows, head).float()
        if cap is not None:
            logits = cap * torch.tanh(logits / cap)
        return F.cross_entropy(logits, wanted, ignore_index=IGNORE, reduction="none")

    chunks = zip(hidden.split(chunk_rows), targets.split(chunk_rows), strict=True)
    return torch.cat([checkpoint(chunk_losses, rows, wanted, use_reentrant=False) for rows, wanted in chunks])


@torch.no_grad()
def token_losses(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    """Return each token's cross-entropy in fp32, whatever the model's precision. Ignored tokens get 0."""
    weight = head.float()
    chunk_rows = rows_at_once(head)
    losses = hidden.new_zeros(len(hidden), dtype=torch.float32)
    with torch.autocast(hidden.device.type, enabled=False):
        for start in range(0, len(hidden), chunk_rows):
            chunk = slice(start, start + chunk_rows)
            logits = product(hidden[chunk].float(), weight)
            losses[chunk] = F.cross_entropy(logits, targets[chunk], ignore_index=IGNORE, reduction="none")
    return losses
