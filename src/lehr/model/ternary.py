"""Layers whose weights are packed trits. Floats exist only while a pass needs them."""

import math
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lehr.model import trits
from lehr.model.matmul import Projection, linear, outer_sum, product
from lehr.model.probe import Probed


@cache
def _triton_runs_on(device: torch.device) -> bool:
    # Triton supports NVIDIA's GPUs from compute capability 8.0.
    return device.type == "cuda" and bool(find_spec("triton")) and torch.cuda.get_device_capability(device)[0] >= 8


def choose_backend(asked: str, device: torch.device) -> str:
    """Resolve `optimizer.backend`."""
    if asked != "auto":
        return asked
    return "triton" if device.type == "cuda" and _triton_runs_on(device) else "torch"


class Ternary(Probed):
    """A matrix of -1, 0 and 1, times a scale for each group of weights."""

    packed: Tensor
    scales: Tensor

    def __init__(self, rows: int, columns: int, group: int, std: float, zero: bool = False) -> None:
        """Random weights of a standard deviation or, with `zero`, zeros that have room to grow to it."""
        super().__init__(rows, columns)
        self.group, self.backend = group, "auto"
        count = rows * columns
        values = torch.zeros(count, dtype=torch.int8) if zero else torch.randint(-1, 2, (count,), dtype=torch.int8)
        exponent = round(trits.STEPS_AN_OCTAVE * math.log2(std * 1.5**0.5))  # A third of random trits are zero.
        self.register_buffer("packed", trits.pack(values))
        self.register_buffer("scales", torch.full((-(-count // group),), exponent, dtype=torch.int8))

    @property
    def weight(self) -> Tensor:
        """The matrix as floats, built anew. Its gradient goes to the probe."""
        dense = trits.expand(self.packed, self.scales, self.shape, self.group)
        return dense if self.probe is None else dense + self.probe

    def times(self, inputs: Tensor, transposed: bool = False) -> Tensor:
        """`inputs @ weight.T`, or `inputs @ weight`, outside autograd and in the precision of `inputs`."""
        if choose_backend(self.backend, inputs.device) == "triton":
            from lehr.model.ternary_kernels import packed_product

            return packed_product(inputs, self.packed, self.scales, self.shape, self.group, transposed)
        dense = trits.expand(self.packed, self.scales, self.shape, self.group).to(inputs.dtype)
        return product(inputs, dense.T if transposed else dense)

    def extra_repr(self) -> str:
        """The shape, for printing."""
        return f"{self.shape[0]}, {self.shape[1]}, group={self.group}"


class _Product(torch.autograd.Function):
    """Unpacks again in the backward pass, so that no float matrix waits for it."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, probe: Tensor | None, matrix: Ternary) -> Tensor:
        ctx.save_for_backward(None if probe is None else inputs)
        ctx.matrix = matrix
        return matrix.times(inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (inputs,), gradient = ctx.saved_tensors, gradient.contiguous()
        return (
            ctx.matrix.times(gradient, transposed=True) if ctx.needs_input_grad[0] else None,
            None if inputs is None else outer_sum(gradient, inputs).float(),
            None,
        )


class TernaryLinear(Ternary, Projection):
    """A projection. Trits cannot hold an adapter's small changes, so absorbed ones stay beside them, as floats."""

    adapter_up: Tensor | None
    adapter_down: Tensor | None

    def __init__(self, inputs: int, outputs: int, group: int, std: float, zero: bool = False) -> None:
        super().__init__(outputs, inputs, group, std, zero)
        self.in_features, self.out_features = inputs, outputs
        self.register_buffer("adapter_up", None)
        self.register_buffer("adapter_down", None)

    def forward(self, inputs: Tensor) -> Tensor:
        """Project the last dimension."""
        device, rows = inputs.device.type, inputs.reshape(-1, self.in_features)
        if torch.is_autocast_enabled(device):
            rows = rows.to(torch.get_autocast_dtype(device))
        outputs = _Product.apply(rows, self.probe, self)
        if self.adapter_up is not None and self.adapter_down is not None:
            outputs = outputs + linear(linear(rows, self.adapter_down), self.adapter_up)
        return outputs.view(*inputs.shape[:-1], self.out_features)

    @torch.no_grad()
    def absorb(self, up: Tensor, down: Tensor) -> None:
        """Keep an adapter, after any earlier ones."""
        ups, downs = ([] if old is None else [old] for old in (self.adapter_up, self.adapter_down))
        self.adapter_up, self.adapter_down = torch.cat([*ups, up], 1).float(), torch.cat([*downs, down]).float()

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        # Only the rank comes from the file. The strict load then checks all else.
        if (down := state_dict.get(f"{prefix}adapter_down")) is not None and down.ndim:
            self.adapter_up = torch.zeros(self.out_features, len(down), device=self.packed.device)
            self.adapter_down = torch.zeros(len(down), self.in_features, device=self.packed.device)
        super()._load_from_state_dict(state_dict, prefix, *rest)


class TernaryEmbedding(Ternary):
    """A table of vectors."""

    def forward(self, ids: Tensor) -> Tensor:
        """Look ids up."""
        return F.embedding(ids, self.weight)


def stored_bits(model: nn.Module) -> int:
    """The size of everything in a model's file, but for the header."""
    return 8 * sum(tensor.nbytes for tensor in model.state_dict().values())
