"""The work between the products: its precision, and RMSNorm with its gradient written out.

On a CPU without the compiler, torch's RMSNorm takes twice as long as this one, which makes fewer passes over memory.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_FEW_VALUES = 1 << 15  # For these, calls from Python take longer than the passes over memory that they save.


def is_eager_cpu(inputs: Tensor) -> bool:
    """Whether each operation on a tensor is a CPU's pass over its memory, with nothing to fuse them."""
    return inputs.is_cpu and not torch.compiler.is_compiling()


def working_dtype(device: torch.device) -> torch.dtype:
    """Return the precision between the products, under autocast.

    The residual stream stays in bf16, whose passes over memory take half the time. The kernels still sum in fp32.
    fp16 lacks the range.
    """
    in_bf16 = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type) == torch.bfloat16
    return torch.bfloat16 if in_bf16 else torch.float32


def at_least_fp32(values: Tensor) -> Tensor:
    """Widen values that are in half precision."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        norm = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True)
        inverse_rms = norm.square_().div_(inputs.shape[-1]).add_(epsilon).rsqrt_()
        normed = inputs * inverse_rms
        ctx.save_for_backward(normed, inverse_rms, weight)
        return normed * weight

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        # grad_inputs = (gradient * weight - normed * mean(gradient * weight * normed)) * inverse_rms
        normed, inverse_rms, weight = ctx.saved_tensors
        products = gradient * normed
        along_normed = (products @ weight).unsqueeze_(-1)
        grad_weight = products.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        grad_inputs = torch.mul(gradient, weight, out=products)
        grad_inputs.addcmul_(normed, along_normed, value=-1 / normed.shape[-1])
        grad_inputs.mul_(inverse_rms)
        return grad_inputs, grad_weight, None


def rms_norm(inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Compute `F.rms_norm` over the last dimension."""
    if is_eager_cpu(inputs) and (torch.is_grad_enabled() or inputs.numel() > _FEW_VALUES):
        return _RMSNorm.apply(inputs, weight, epsilon)
    return F.rms_norm(inputs, weight.shape, weight, epsilon)
