"""The number of sequences in a forward pass. It changes the memory and the speed of a step, and never its batch."""

import torch

from lehr.errors import LehrError
from lehr.hardware import TRAINING_TOKENS
from lehr.params.runtime import Runtime


class DoesNotFit(LehrError):
    """A step ran out of memory, and a smaller pass is no way out."""


def first_size(runtime: Runtime, device: torch.device, length: int) -> int:
    """Return the micro-batch size to start from, for sequences of `length` tokens."""
    if runtime.micro_batch != "auto":
        return runtime.micro_batch
    return max(1, TRAINING_TOKENS[device.type] // length)


def even_size(limit: int, share: int) -> int:
    """Return a micro-batch size up to `limit`, for a rank that has `share` sequences per step.

    A size that divides the share leaves no short last pass, which would be slower and need graphs of its own. That is
    worth a smaller size, but not one of half or less.
    """
    largest = max(1, min(limit, share))
    for size in range(largest, largest // 2, -1):
        if share % size == 0:
            return size
    return largest


def does_not_fit(name: str, runtime: Runtime, micro_batch: int, ranks: int) -> DoesNotFit:
    """Build the out-of-memory error, which lists the settings that are left to try."""
    options = []
    if micro_batch > 1:
        options.append(f"runtime.micro_batch below {micro_batch}")
    if not runtime.activation_checkpointing:
        options.append("runtime.activation_checkpointing: true")
    if ranks > 1 and runtime.parallelism != "fsdp":
        options.append("runtime.parallelism: fsdp")
    options.append("more or larger devices")
    return DoesNotFit(f"{name}: out of memory. To go on, try {', or '.join(options)}.")
