"""Frozen projections in 4 bits, for QLoRA (Dettmers et al. 2023). bitsandbytes quantises them, and unpacks them.

An adapter learns to correct the 4-bit weights, and so belongs on those and not on the originals. Rounding their sum to
4 bits again would lose most of it. So a merged adapter stays a pair of thin matrices, and only an export adds them up.
"""

import ctypes
import logging
import mmap
import platform
import sys
from typing import Any, Self

import torch
from torch import Tensor, nn

from lehr.errors import missing_extra
from lehr.hardware import M_MMAP_THRESHOLD
from lehr.model.kernels.matmul import Projection

BLOCK = 64
"""The weights that share a scale."""
_FEW_ROWS = 16  # For so few, as in generating, a GPU's kernel that reads the codes saves unpacking them.
_LARGEST_ON_HEAP = 1 << 20  # Bytes.
_QUANTISED_AT_ONCE = 1 << 20  # bitsandbytes makes several fp32 copies of what it is given.


def import_bitsandbytes() -> Any:
    """Return the package, or None if it is not installed. Nothing is fetched from the Hub.

    On some CPUs, importing it fetches a kernel through the `kernels` package, and runs that. It does without when that
    package fails to import. So the import is made to fail for a moment, and the warning about it is silenced.
    """
    modules: dict[str, Any] = sys.modules
    kernels_package = modules.get("kernels")
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    modules["kernels"] = None
    logger.disabled = True
    try:
        import bitsandbytes
    except ImportError:
        return None
    finally:
        logger.disabled = False
        del modules["kernels"]
        if kernels_package is not None:
            modules["kernels"] = kernels_package
    return bitsandbytes


def require_bitsandbytes() -> Any:
    """Return the package, or say how to install it."""
    bitsandbytes = import_bitsandbytes()
    if bitsandbytes is None:
        raise missing_extra("4bit", "A model in 4 bits")
    return bitsandbytes


class FourBitLinear(nn.Linear, Projection):
    """A frozen projection of 4-bit codes, plus the adapters that it has absorbed. To peft it is a plain `nn.Linear`."""

    bias: Any

    def __init__(self, shape: tuple[int, int], packed: Tensor, scales: Tensor, kind: str = "nf4") -> None:
        """`shape` is [outputs, inputs]. `kind` is `nf4`, or `fp4` for a download that has those codes."""
        nn.Module.__init__(self)  # Linear's own would allocate the floats.
        require_bitsandbytes()
        self.shape = torch.Size(shape)
        self.out_features, self.in_features = shape
        self.kind = kind
        self.transposed = False
        """Whether it stands for GPT-2's Conv1D, whose weight is [inputs, outputs]."""
        # These are parameters, since a checkpoint holds every buffer.
        self.packed = _frozen(packed.view(-1, 1))
        self.scales = _frozen(scales)
        self.up = _frozen(scales.new_zeros(self.out_features, 0))
        self.down = _frozen(scales.new_zeros(0, self.in_features))
        self.register_parameter("bias", None)

    @classmethod
    def quantised(cls, weight: Tensor) -> Self:
        """Round a matrix on the CPU to nf4. This uses the matrix up: its values are gone afterwards."""
        quantize = require_bitsandbytes().functional.quantize_4bit
        values = weight.detach().reshape(-1)
        packed = torch.empty(len(values) // 2, dtype=torch.uint8)
        scales = torch.empty(len(values) // BLOCK)
        for start in range(0, len(values), _QUANTISED_AT_ONCE):
            end = start + _QUANTISED_AT_ONCE
            codes, state = quantize(values[start:end], blocksize=BLOCK, quant_type="nf4")
            packed[start // 2 : end // 2] = codes.view(-1)
            scales[start // BLOCK : end // BLOCK] = state.absmax
        release_pages(weight)
        return cls((weight.shape[0], weight.shape[1]), packed, scales)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The whole matrix in fp32, made anew each time."""
        matrix = self.unpacked(torch.float32)
        return torch.addmm(matrix, self.up, self.down) if len(self.down) else matrix

    def unpacked(self, dtype: torch.dtype) -> Tensor:
        """Return the values of the 4-bit codes."""
        from bitsandbytes.functional import dequantize_4bit

        # Flat, because the CPU's kernel gives wrong values where a row is no whole number of blocks.
        return dequantize_4bit(self.packed, self._state(dtype, (1, self.shape.numel()))).view(self.shape)

    def forward(self, input: Tensor, update: Tensor | None = None) -> Tensor:
        """Project the last dimension. `update` is an adapter's output, which is added before the sum is rounded."""
        from bitsandbytes import matmul_4bit

        if torch.is_autocast_enabled(input.device.type):
            input = input.to(torch.get_autocast_dtype(input.device.type))
        rows = input.reshape(-1, self.in_features)
        addend = rows.new_zeros(()) if update is None else update.reshape(len(rows), -1).to(rows.dtype)
        if len(self.down):
            addend = torch.addmm(addend, rows @ self.down.to(rows.dtype).T, self.up.to(rows.dtype).T)
        if self.bias is not None:
            addend = addend + self.bias.to(rows.dtype)
        if rows.is_cuda and len(rows) <= _FEW_ROWS and not torch.is_grad_enabled():
            outputs = matmul_4bit(rows, self.packed, self._state(rows.dtype, self.shape)) + addend
        else:
            outputs = _Product.apply(addend.expand(len(rows), self.out_features), rows, self)
        return outputs.view(*input.shape[:-1], -1)

    def absorb(self, up: Tensor, down: Tensor) -> None:
        """Keep an adapter for good, beside any earlier ones."""
        self.up = _frozen(torch.cat([self.up, up], 1))
        self.down = _frozen(torch.cat([self.down, down]))

    def _state(self, dtype: torch.dtype, shape: tuple[int, ...]) -> Any:
        from bitsandbytes.functional import QuantState

        block = round(self.shape.numel() / len(self.scales))
        return QuantState(self.scales, torch.Size(shape), blocksize=block, quant_type=self.kind, dtype=dtype)


class _Product(torch.autograd.Function):
    """Computes `addend + rows @ matrix.T`. The backward pass unpacks the matrix again, so that no floats are kept."""

    @staticmethod
    def forward(ctx: Any, addend: Tensor, rows: Tensor, layer: FourBitLinear) -> Tensor:
        ctx.layer = layer
        return torch.addmm(addend, rows, layer.unpacked(rows.dtype).T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        grad_rows = gradient @ ctx.layer.unpacked(gradient.dtype) if ctx.needs_input_grad[1] else None
        return gradient, grad_rows, None


def four_bit_layers(model: nn.Module) -> dict[str, FourBitLinear]:
    """Return a model's 4-bit projections, by name."""
    return {name: module for name, module in model.named_modules() if isinstance(module, FourBitLinear)}


Weight = Tensor | FourBitLinear
"""A float tensor, or the layer that can make one."""


def float_weights(model: nn.Module) -> dict[str, Weight]:
    """Return what a model would store if it were not quantised, by name. A tied weight comes once."""
    layers = four_bit_layers(model)
    weights: dict[str, Weight] = {}
    for name, tensor in stored_tensors(model).items():
        owner, _, part = name.rpartition(".")
        if owner in layers and part != "bias":
            weights[f"{owner}.weight"] = layers[owner]
        else:
            weights[name] = tensor
    return weights


def values_of(weight: Weight) -> Tensor:
    """Return the values of one of `float_weights`."""
    if isinstance(weight, FourBitLinear):
        return weight.weight.T if weight.transposed else weight.weight
    return weight


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return a model's `state_dict`, with a tied weight under its first name alone."""
    names = {tensor: name for name, tensor in reversed(model.state_dict(keep_vars=True).items())}
    return {name: tensor.detach() for tensor, name in reversed(names.items())}


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def keep_matrices_off_the_heap() -> None:
    """Have glibc hand large blocks back as they are freed.

    On its heap, each unpacked matrix leaves a hole that the next does not fit, and the holes add up to all the floats.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, _LARGEST_ON_HEAP)


def release_pages(tensor: Tensor) -> None:
    """Hand back the memory of a tensor that has been converted. Its values are gone.

    A tensor in a mapped file would else stay resident until the whole file is closed.
    """
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    length = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    has_no_gaps = tensor.is_contiguous() or tensor.mT.is_contiguous()  # Gaps would hold another tensor's values.
    if length > 0 and has_no_gaps:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
