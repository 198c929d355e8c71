"""Layers whose weights are packed trits.

On a CPU, a matrix exists as floats only during a product. On a GPU, it is unpacked once and kept until its trits
change, so that every product of a step is an ordinary one.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lehr.model.devices import has_triton
from lehr.model.kernels.matmul import Projection, linear, outer_sum, product
from lehr.model.kernels.stacks import FEW_ROWS, is_bulk, is_plain, plan_stacks, stack
from lehr.model.kernels.torch_private import version_of
from lehr.model.probe import Probed
from lehr.model.ternary import trits

_ALIGNMENT = 16  # Bytes. Compiled kernels take it for granted of a module's buffers, and crash without it.


def choose_backend(asked: str, device: torch.device) -> str:
    """Turn the setting `optimizer.backend` into `triton` or `torch`."""
    if asked != "auto":
        return asked
    return "triton" if has_triton(device) else "torch"


def pass_dtype(device: torch.device, otherwise: torch.dtype) -> torch.dtype:
    """Return the precision that matrix products have at this point: autocast's if it is on, or else `otherwise`."""
    if torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return otherwise


class Ternary(Probed):
    """A matrix of -1, 0 and 1, times a scale for each group of weights.

    It has buffers and no parameters. Its gradient goes to a probe, from which `TernaryRule` updates the buffers.
    """

    packed: Tensor
    scales: Tensor
    unpacked: Tensor | None
    """On a GPU, a copy of the matrix as floats. It is never saved. Read it through `dense`."""
    autocasts = False
    """Whether it is read in autocast's precision, and not in fp32."""

    def __init__(self, rows: int, columns: int, group: int, std: float, zero: bool = False) -> None:
        """Draw weights of the standard deviation `std` or, with `zero`, start at zeros that can grow to it."""
        super().__init__(rows, columns)
        self.group = group
        self.backend = "auto"
        count = rows * columns
        values = torch.zeros(count, dtype=torch.int8) if zero else torch.randint(-1, 2, (count,), dtype=torch.int8)
        scale = std * 1.5**0.5  # A third of random trits are zero, so their variance is 2/3.
        exponent = round(trits.STEPS_AN_OCTAVE * math.log2(scale))
        group_count = math.ceil(count / group)
        self.register_buffer("packed", trits.pack(values))
        self.register_buffer("scales", torch.full((group_count,), exponent, dtype=torch.int8))
        self.register_buffer("unpacked", None, persistent=False)

    @property
    def weight(self) -> Tensor:
        """The matrix in fp32. Its gradient goes to the probe."""
        dense = self.dense(torch.float32)
        return dense if self.probe is None else dense + self.probe

    def dense(self, dtype: torch.dtype) -> Tensor:
        """Return the matrix as floats, outside autograd. A GPU keeps that copy for the next call."""
        if not self.has_copy(dtype):
            if is_plain(self.packed.device) or torch.compiler.is_compiling():
                return trits.expand(self.packed, self.scales, self.shape, self.group, dtype)
            _unpack_stack([self], dtype)
        assert self.unpacked is not None
        return self.unpacked

    def times(self, inputs: Tensor, transposed: bool = False) -> Tensor:
        """Compute `inputs @ weight.T` or, with `transposed`, `inputs @ weight`, outside autograd.

        The product has the precision of `inputs`.
        """
        # The packed product decodes the whole matrix for every few rows. Its use is to spare generation the copy.
        spares_copy = inputs.shape[0] <= FEW_ROWS and not self.has_copy(inputs.dtype)
        if spares_copy and choose_backend(self.backend, inputs.device) == "triton":
            from lehr.model.ternary.triton_kernels import packed_product

            return packed_product(inputs, self.packed, self.scales, self.shape, self.group, transposed)
        dense = self.dense(inputs.dtype)
        return product(inputs, dense.T if transposed else dense)

    def has_copy(self, dtype: torch.dtype) -> bool:
        """Whether `unpacked` is the present matrix, in this precision."""
        if self.unpacked is None or self.unpacked.dtype != dtype:
            return False
        if torch.compiler.is_compiling():  # A graph cannot check. The model calls `refresh_copies` before its blocks.
            return True
        return getattr(self.unpacked, "stamp", None) == _stamp(self)


def _stamp(layer: Ternary) -> list[tuple[int, int]]:
    """Return a value that changes when the trits or the scales are replaced or written to, as by a step or a load."""
    return [(id(tensor), version_of(tensor)) for tensor in (layer.packed, layer.scales)]


def stacks_of(parts: Iterable[Ternary], device: torch.device) -> list[list[Ternary]]:
    """Sort ternary layers into lists that can be unpacked and updated together."""
    return plan_stacks(
        parts,
        kind=lambda part: (part.shape, part.group, part.autocasts, part.frozen),
        size=lambda part: math.prod(part.shape),
        device=device,
    )


def refresh_copies(model: nn.Module, stream: Tensor) -> None:
    """Before a pass on a GPU, drop the copies that are out of date, and make new ones if the pass repays them."""
    autocast_dtype = pass_dtype(stream.device, torch.float32)

    def dtype_of(layer: Ternary) -> torch.dtype:
        return autocast_dtype if layer.autocasts else torch.float32

    layers = [module for module in model.modules() if isinstance(module, Ternary)]
    stale = [layer for layer in layers if not layer.has_copy(dtype_of(layer))]
    for layer in stale:
        layer.unpacked = None
    if is_bulk(stream):
        for same_kind in stacks_of(stale, stream.device):
            _unpack_stack(same_kind, dtype_of(same_kind[0]))


def _unpack_stack(layers: Sequence[Ternary], dtype: torch.dtype) -> None:
    """Give each of these layers, which have one shape, a fresh `unpacked`."""
    packed = stack([layer.packed for layer in layers])
    scales = stack([layer.scales for layer in layers])
    matrices = trits.expand(packed, scales, layers[0].shape, layers[0].group, dtype)
    for layer, matrix in zip(layers, matrices.contiguous().unbind(), strict=True):
        if matrix.storage_offset() * matrix.itemsize % _ALIGNMENT:
            matrix = matrix.clone()
        # The stamp is on the copy itself, so a copy that `.to()` has moved or rounded has none. The sources stay
        # alive with it, so that no other tensor can take their ids.
        vars(matrix).update(stamp=_stamp(layer), sources=(layer.packed, layer.scales))
        layer.unpacked = matrix


def stacked_weights(parts: Sequence[Ternary], dtype: torch.dtype) -> Tensor:
    """Return ternary matrices of one shape as a stack of floats, whose gradient goes to their probes."""
    matrices = torch.stack([part.dense(dtype) for part in parts])
    return _ToProbes.apply(matrices, *[part.probe for part in parts])


class _ToProbes(torch.autograd.Function):
    """Acts as if each probe were added to its matrix, without the work of adding zeros."""

    @staticmethod
    def forward(ctx: Any, matrices: Tensor, *probes: Tensor | None) -> Tensor:
        ctx.has_probe = [probe is not None for probe in probes]
        return matrices.view_as(matrices)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        grad_probes = []
        for grad_matrix, has_probe in zip(gradient.float().unbind(), ctx.has_probe, strict=True):
            grad_probes.append(grad_matrix if has_probe else None)
        return None, *grad_probes


class _Product(torch.autograd.Function):
    """Asks for the matrix again in the backward pass, so that on a CPU no float matrix waits for it."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, probe: Tensor | None, matrix: Ternary) -> Tensor:
        ctx.save_for_backward(None if probe is None else inputs)
        ctx.matrix = matrix
        return matrix.times(inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (inputs,) = ctx.saved_tensors  # None if the matrix has no probe.
        gradient = gradient.contiguous()
        grad_inputs = ctx.matrix.times(gradient, transposed=True) if ctx.needs_input_grad[0] else None
        grad_probe = None if inputs is None else outer_sum(gradient, inputs).float()
        return grad_inputs, grad_probe, None


class TernaryLinear(Ternary, Projection):
    """A ternary projection.

    Trits cannot hold the small changes of a LoRA adapter. So the adapters that it absorbs stay beside them, as floats.
    """

    adapter_up: Tensor | None
    adapter_down: Tensor | None
    autocasts = True

    def __init__(self, inputs: int, outputs: int, group: int, std: float, zero: bool = False) -> None:
        super().__init__(outputs, inputs, group, std, zero)
        self.in_features = inputs
        self.out_features = outputs
        self.register_buffer("adapter_up", None)
        self.register_buffer("adapter_down", None)

    @property
    def adapter(self) -> tuple[Tensor, Tensor] | None:
        """The adapters that it has absorbed, as one: down, [rank, inputs], and up, [outputs, rank]."""
        if self.adapter_down is None or self.adapter_up is None:
            return None
        return self.adapter_down, self.adapter_up

    def forward(self, inputs: Tensor) -> Tensor:
        """Project the last dimension."""
        dtype = pass_dtype(inputs.device, inputs.dtype)
        rows = inputs.reshape(-1, self.in_features).to(dtype)
        outputs = _Product.apply(rows, self.probe, self)
        if self.adapter is not None:
            down, up = self.adapter
            outputs = outputs + linear(linear(rows, down), up)
        return outputs.view(*inputs.shape[:-1], self.out_features)

    @torch.no_grad()
    def absorb(self, up: Tensor, down: Tensor) -> None:
        """Keep an adapter. It joins any earlier ones along the rank, which adds their products."""
        earlier_down, earlier_up = self.adapter or (down[:0], up[:, :0])
        self.adapter_down = torch.cat([earlier_down, down]).float()
        self.adapter_up = torch.cat([earlier_up, up], 1).float()

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        # Make room for a saved adapter. Only the rank comes from the file, and the strict load then checks all else.
        saved_down = state_dict.get(f"{prefix}adapter_down")
        if saved_down is not None and saved_down.ndim > 0:
            rank = len(saved_down)
            self.adapter_up = torch.zeros(self.out_features, rank, device=self.packed.device)
            self.adapter_down = torch.zeros(rank, self.in_features, device=self.packed.device)
        super()._load_from_state_dict(state_dict, prefix, *rest)


class TernaryEmbedding(Ternary):
    """A ternary embedding table."""

    def forward(self, ids: Tensor) -> Tensor:
        """Look ids up."""
        return F.embedding(ids, self.weight)
