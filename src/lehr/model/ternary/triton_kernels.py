"""Triton kernels that work on packed trits in place. lehr.model.ternary.trits describes the layout.

TRITON_INTERPRET=1 runs them on a CPU, slowly. It must be set before this module is imported.
"""

# ruff: noqa: ANN001, ANN202
# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from lehr.model.kernels.stacks import FEW_ROWS
from lehr.model.ternary.trits import STEPS_AN_OCTAVE

_TILE = 64  # The output columns that one program of `_product` computes.
_DEPTH = 32  # The terms of each dot product that it takes in one step.
_BYTES = 1024  # The packed bytes that one program of `_update` rewrites.


@triton.jit
def _product(
    inputs, packed, scales, outputs, rows, columns, depth, column_stride, depth_stride,
    GROUP: tl.constexpr, OCTAVE: tl.constexpr,
    ROWS: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    # One program computes a [ROWS, TILE] tile of inputs, [rows, depth], times the weights, [depth, columns].
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    total = tl.full((ROWS, TILE), 0, tl.float32)
    for step in range(STEPS):
        along = step * DEPTH + tl.arange(0, DEPTH)
        left = tl.load(inputs + row * depth + along[None, :], (row < rows) & (along[None, :] < depth), 0.0)
        # Decode a [DEPTH, TILE] tile of weights. `index` is each one's place in the flattened matrix.
        index = column * column_stride + along[:, None] * depth_stride
        inside = (column < columns) & (along[:, None] < depth)
        byte = tl.load(packed + index // 5, inside, 0).to(tl.int32)
        place = index % 5
        # 3 ** place, which is one of 1, 3, 9, 27 and 81.
        power = tl.where(place < 2, 1 + 2 * place, tl.where(place == 2, 9, tl.where(place == 3, 27, 81)))
        scale = tl.exp2(tl.load(scales + index // GROUP, inside, 0).to(tl.float32) / OCTAVE)
        trit = byte // power % 3 - 1
        right = tl.where(inside, trit.to(tl.float32) * scale, 0.0)
        total += tl.dot(left, right.to(left.dtype), input_precision="ieee")
    inside = (row < rows) & (column < columns)
    tl.store(outputs + row * columns + column, total.to(outputs.dtype.element_ty), inside)


def packed_product(
    inputs: Tensor, packed: Tensor, scales: Tensor, shape: tuple[int, ...], group: int, transposed: bool = False
) -> Tensor:
    """Compute `inputs @ weight.T` or, with `transposed`, `inputs @ weight`, without building the weight.

    It decodes the whole matrix for every FEW_ROWS rows of `inputs`, so it suits only a few rows.
    """
    rows, depth = inputs.shape
    if transposed:
        columns = shape[1]
        column_stride, depth_stride = 1, shape[1]
    else:
        columns = shape[0]
        column_stride, depth_stride = shape[1], 1
    outputs = inputs.new_empty(rows, columns)
    if rows:
        grid = (triton.cdiv(rows, FEW_ROWS), triton.cdiv(columns, _TILE))
        _product[grid](
            inputs.contiguous(), packed, scales, outputs, rows, columns, depth, column_stride, depth_stride,
            group, STEPS_AN_OCTAVE, FEW_ROWS, _TILE, _DEPTH, triton.cdiv(depth, _DEPTH),
        )  # fmt: skip
    return outputs


@triton.jit
def _update(packed, counters, votes, noise, count, threshold, BYTES: tl.constexpr):
    # This is `optim.ternary.count_votes` for BYTES bytes of one matrix of a stack. A matrix has `count` weights.
    matrix = tl.program_id(1).to(tl.int64)
    packed += matrix * ((count + 4) // 5)
    counters += matrix * count
    votes += matrix * count
    noise += matrix * count
    byte = tl.program_id(0).to(tl.int64) * BYTES + tl.arange(0, BYTES)
    digits = tl.load(packed + byte, byte * 5 < count, 0).to(tl.int32)
    result = tl.full((BYTES,), 0, tl.int32)
    power = 1
    for place in tl.static_range(5):
        index = byte * 5 + place
        inside = index < count
        vote = tl.floor(tl.load(votes + index, inside, 0.0) + tl.load(noise + index, inside, 0.0))
        counter = tl.load(counters + index, inside, 0).to(tl.int32) + vote.to(tl.int32)
        digit = digits // power % 3
        wanted = digit + (counter >= threshold).to(tl.int32) - (counter <= -threshold).to(tl.int32)
        moved = tl.minimum(tl.maximum(wanted, 0), 2)
        # A counter starts again once its trit has moved. Any other stays short of the threshold.
        counter = tl.where(moved != digit, 0, tl.minimum(tl.maximum(counter, 1 - threshold), threshold - 1))
        tl.store(counters + index, counter.to(tl.int8), inside)
        result += moved * power
        power *= 3
    tl.store(packed + byte, result.to(tl.uint8), byte * 5 < count)


def packed_update(packed: Tensor, counters: Tensor, votes: Tensor, noise: Tensor, threshold: int) -> None:
    """Round votes into counters, and move the trits whose counters reach the threshold, all in one pass.

    The tensors are those of one matrix, or stacks of them.
    """
    assert counters.dtype == torch.int8 and counters.is_contiguous() and packed.is_contiguous()
    matrices = packed.shape[:-1].numel()
    grid = (triton.cdiv(packed.shape[-1], _BYTES), matrices)
    count = counters.numel() // matrices
    _update[grid](packed, counters, votes.contiguous(), noise.contiguous(), count, threshold, _BYTES)
