"""Tensors and work that are spread over the ranks. Nothing here imports FSDP, which takes seconds."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    """Whether a tensor is a DTensor, of which each rank holds some rows."""
    return hasattr(tensor, "to_local")


def local(tensor: Any) -> Tensor:
    """Return this rank's rows of a tensor, as a view. A tensor that is not sharded comes back as it is."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor


def rows_of(parameter: Any, rows: Tensor) -> Tensor:
    """Undo `local`: wrap this rank's `rows` as a matrix that is sharded as `parameter` is."""
    if not is_sharded(parameter):
        return rows
    columns = rows.shape[1]
    shape = torch.Size((len(parameter), columns))
    dtensor = type(parameter)
    return dtensor.from_local(rows, parameter.device_mesh, parameter.placements, shape=shape, stride=(columns, 1))


def copy_rows(whole: Tensor, target: Tensor) -> None:
    """Copy a whole tensor into one of its shape or, if that is sharded, only this rank's rows."""
    if is_sharded(target):
        rows_per_rank = math.ceil(len(whole) / dist.get_world_size())
        start = rows_per_rank * dist.get_rank()
        whole = whole[start : start + rows_per_rank]  # The last ranks may get fewer, or none.
    local(target).copy_(whole)


def gather_on_leader(tensors: dict[str, Any]) -> dict[str, Tensor]:
    """Give the first rank each sharded tensor whole, in its host's memory. Every rank must call this.

    They go one at a time, so that no GPU holds a whole copy of more than one.
    """
    gathered = dict(tensors)
    for name, tensor in tensors.items():
        if is_sharded(tensor):
            whole = tensor.full_tensor()
            if dist.get_rank() == 0:
                gathered[name] = whole.cpu()
    return gathered


def split_between_ranks(action: Callable[[Tensor], Tensor], stack: Tensor, dtype: torch.dtype) -> Tensor:
    """Compute `action(stack)` for matrices that every rank holds. Each rank does some, and sends them as `dtype`."""
    world_size = dist.get_world_size()
    rank = dist.get_rank()
    per_rank = math.ceil(len(stack) / world_size)
    results = stack.new_zeros(world_size, per_rank, *stack.shape[1:], dtype=dtype)
    assigned = stack[rank * per_rank : (rank + 1) * per_rank]  # The last ranks may get fewer, or none.
    sent = torch.zeros_like(results[0])
    if len(assigned):
        sent[: len(assigned)] = action(assigned)
    dist.all_gather(list(results), sent)
    return results.flatten(0, 1)[: len(stack)].to(stack.dtype)


def on_whole_matrices(action: Callable[[Tensor, Tensor], Tensor], stack: Tensor, state: Tensor, rows: int) -> Tensor:
    """Run `action(stack, state)`, which needs whole matrices and may change `state`, on row shards of both.

    `stack` is [matrices, this rank's rows, columns], and a whole matrix has `rows` rows. The ranks trade their rows of
    every matrix for all the rows of some. So each does its share of the work, and none holds more than its share of
    the memory.
    """
    world_size = dist.get_world_size()
    matrices, local_rows, _ = stack.shape
    # Every rank must send and receive as much as the others, so zeros pad both counts.
    matrices_per_rank = math.ceil(matrices / world_size)
    rows_per_rank = math.ceil(rows / world_size)

    def to_whole(shards: Tensor) -> Tensor:
        padding = (0, 0, 0, rows_per_rank - local_rows, 0, matrices_per_rank * world_size - matrices)
        sent = F.pad(shards, padding).unflatten(0, (world_size, matrices_per_rank))
        whole = _all_to_all(sent).transpose(0, 1).flatten(1, 2)  # [matrices_per_rank, padded rows, columns]
        return whole[:, :rows].contiguous()

    def to_shards(whole: Tensor) -> Tensor:
        padding = (0, 0, 0, rows_per_rank * world_size - rows)
        sent = F.pad(whole, padding).unflatten(1, (world_size, rows_per_rank)).transpose(0, 1)
        shards = _all_to_all(sent).flatten(0, 1)  # [padded matrices, rows_per_rank, columns]
        return shards[:matrices, :local_rows]

    whole_state = to_whole(state)
    result = to_shards(action(to_whole(stack), whole_state))
    state.copy_(to_shards(whole_state))
    return result


def _all_to_all(sent: Tensor) -> Tensor:
    """Send `sent[r]` to each rank r. Return what the ranks sent to this one, in the same layout."""
    sent = sent.contiguous()
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent)
    return received
