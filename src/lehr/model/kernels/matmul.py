"""Matrix products, through the fastest library for this CPU.

torch sends fp32 products to MKL, which on AMD's processors with AVX-512 runs at less than half of oneDNN's rate. On
those without, MKL is as fast, and faster at weights' gradients. The choice goes by the processor and never by a
timing, because the two libraries give different bits.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lehr.model.kernels.torch_private import onednn_linear, onednn_packed, version_of

_MIN_MULTIPLY_ADDS = 1 << 20  # In a smaller product, oneDNN's set-up costs more than it saves.
_FEW_ROWS = 128

BF16_UNITS = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_tile"))
"""Whether this CPU multiplies bf16 itself."""


def _prefer_onednn() -> bool:
    cpuinfo = Path("/proc/cpuinfo")
    has_avx512 = torch.cpu.get_capabilities().get("avx512_f", False)
    if not (torch.backends.mkldnn.is_available() and has_avx512 and cpuinfo.exists()):
        return False
    with cpuinfo.open() as lines:
        return "AuthenticAMD" in lines.read(200)


ONEDNN = _prefer_onednn()


def _onednn(left: Tensor, right: Tensor) -> Tensor:
    if not (right.is_contiguous() or right.T.is_contiguous()):
        right = right.contiguous()  # Any other layout takes a slow reference kernel.
    return onednn_linear(left, right, None, "none", [], "")  # No bias, and no activation after it.


# An operator of our own keeps torch.compile from turning the product back into MKL's.
_library = torch.library.Library("lehr", "FRAGMENT")
_library.define("product(Tensor left, Tensor right) -> Tensor")
_library.impl("product", _onednn, "CPU")
_library.impl("product", lambda left, right: left.new_empty(left.shape[0], right.shape[0]), "Meta")


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    if not ONEDNN or left.device.type != "cpu":
        return False
    both_fp32 = left.dtype == right.dtype == torch.float32
    if not both_fp32 or torch.is_autocast_enabled("cpu"):
        return False
    return left.numel() * right.shape[0] >= _MIN_MULTIPLY_ADDS


def _suits_mkl_transposed(inputs: Tensor, weight: Tensor) -> bool:
    """MKL packs its second operand, which for a large weight takes longer than its product with a few rows."""
    if ONEDNN or torch.is_grad_enabled() or inputs.device.type != "cpu" or torch.is_autocast_enabled("cpu"):
        return False
    return inputs.ndim > 1 and 0 < inputs.numel() <= _FEW_ROWS * inputs.shape[-1] and weight.numel() >= 1 << 16


def product(left: Tensor, right: Tensor) -> Tensor:
    """Compute `left @ right.T` for two matrices, outside autograd."""
    if _suits_onednn(left, right):
        return torch.ops.lehr.product(left, right)
    return left @ right.T


def outer_sum(left: Tensor, right: Tensor) -> Tensor:
    """Compute `left.T @ right`, a weight's gradient. oneDNN copies its first operand, so the narrower goes first."""
    if _suits_onednn(left.T, right.T) and left.shape[1] > right.shape[1]:
        return product(right.T, left.T).T
    return product(left.T, right.T)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return product(inputs, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        gradient = gradient.contiguous()
        grad_inputs = product(gradient, weight.T) if ctx.needs_input_grad[0] else None
        grad_weight = outer_sum(gradient, inputs) if ctx.needs_input_grad[1] else None
        return grad_inputs, grad_weight


def centred(head: Tensor) -> Tensor:
    """Return a head whose logits have a mean of 0, and the same softmax. bf16 rounds GPT-2's, near -100, by 0.25."""
    return head - head.detach().mean(0)


class _Copy(NamedTuple):
    """A weight in bf16, and the shape and the version that it had."""

    shape: torch.Size
    version: int
    values: Tensor


class DecodingWeights:
    """Copies in bf16 of a model's weights, each made at its first use, for generation on a CPU.

    A step of few rows takes the time of reading the weights, and these have half the bytes. With bf16 units, the
    passes run under autocast. Without them only a single row gains, and all else stays in fp32.
    """

    def __init__(self, parameters: Iterable[Tensor], head: Tensor | None) -> None:
        """The copy of `head` is `centred`, so its logits are good for a softmax alone."""
        self.addresses = {each.data_ptr() for each in parameters}
        self.head_address = None if head is None else head.data_ptr()
        self.copies: dict[int, _Copy] = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Let `linear` take these copies for a while."""
        using = _decoding_weights.set(self)
        try:
            with torch.autocast("cpu", torch.bfloat16, enabled=BF16_UNITS):
                yield
        finally:
            _decoding_weights.reset(using)

    def linear(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """Compute `F.linear` without a bias."""
        is_copied = weight.data_ptr() in self.addresses
        if is_copied and torch.is_autocast_enabled("cpu"):
            return onednn_linear(inputs.bfloat16(), self.copy_of(weight), None, "none", [], "")
        if is_copied and not BF16_UNITS and inputs.numel() == inputs.shape[-1]:
            return F.linear(inputs.bfloat16(), self.copy_of(weight)).float()
        return _float_linear(inputs, weight)

    def copy_of(self, weight: Tensor) -> Tensor:
        """Return a weight in bf16, and where there are units for it, in the layout that they read."""
        address, version = weight.data_ptr(), 0 if weight.is_inference() else version_of(weight)
        known = self.copies.get(address)
        if known is None or (known.shape, known.version) != (weight.shape, version):
            values = (centred(weight) if address == self.head_address else weight).detach().bfloat16().contiguous()
            values = onednn_packed(values, _FEW_ROWS) if BF16_UNITS else values
            known = self.copies[address] = _Copy(weight.shape, version, values)
        return known.values


_decoding_weights: ContextVar[DecodingWeights | None] = ContextVar("decoding_weights", default=None)


def linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """Compute `F.linear` without a bias."""
    if not torch.is_grad_enabled() and (copies := _decoding_weights.get()):
        return copies.linear(inputs, weight)
    return _float_linear(inputs, weight)


def _float_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    if _suits_mkl_transposed(inputs, weight):
        return (weight @ inputs.flatten(0, -2).T).T.reshape(*inputs.shape[:-1], -1).contiguous()
    if not _suits_onednn(inputs, weight):
        return F.linear(inputs, weight)
    rows = inputs.reshape(-1, inputs.shape[-1])
    return _Linear.apply(rows, weight).view(*inputs.shape[:-1], -1)


def plus_linear(addend: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
    """Compute `addend + inputs @ weight.T` in one product, and in the addend's precision."""
    dtype = addend.dtype
    rows = inputs.reshape(-1, inputs.shape[-1])
    return torch.addmm(addend.reshape(-1, len(weight)), rows.to(dtype), weight.to(dtype).T).view(addend.shape)


class Projection(nn.Module):
    """A linear map that a LoRA adapter can wrap. `Linear` stores it as floats, and others as trits or in 4 bits."""

    in_features: int
    out_features: int

    def absorb(self, up: Tensor, down: Tensor) -> None:
        """Add `up @ down`, a trained adapter, to the map for good."""
        raise NotImplementedError


class Linear(nn.Linear, Projection):
    """A projection without a bias. Output projections start at zero, so each block starts as the identity."""

    def __init__(self, inputs: int, outputs: int, zero: bool = False) -> None:
        self.zero = zero
        super().__init__(inputs, outputs, bias=False)

    def reset_parameters(self) -> None:
        """Draw weights that keep the variance of their input."""
        nn.init.normal_(self.weight, std=0.0 if self.zero else self.in_features**-0.5)

    def forward(self, input: Tensor) -> Tensor:
        """Project the last dimension. Outside autocast that is in the input's precision, whatever FSDP gathered."""
        if torch.is_autocast_enabled(input.device.type):
            return linear(input, self.weight)
        return linear(input, self.weight.to(input.dtype))

    @torch.no_grad()
    def absorb(self, up: Tensor, down: Tensor) -> None:
        """Merge an adapter into the weight."""
        self.weight += up @ down
