"""How a backward pass tells an optimiser rule about a module that has no float parameters.

Such a module holds a probe: a leaf tensor of any shape over a single stored zero. Autograd sums into its `grad` as it
does for a parameter, so gradient accumulation, activation checkpointing and compiling need no special case, and a
forward pass changes nothing. The rules that read probes are in `lehr.train.optim.rules`.
"""

from typing import Any

import torch
from torch import Tensor, nn


class Probed(nn.Module):
    """A module that an optimiser rule trains through a probe. Until a rule calls `listen`, it gets no gradient."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.shape = shape
        self.frozen = False
        self.probe: Tensor | None = None

    def listen(self, device: torch.device) -> Tensor:
        """Start to collect gradients, and return the probe."""
        self.probe = torch.zeros((), device=device).expand(self.shape).requires_grad_()
        return self.probe

    def requires_grad_(self, requires_grad: bool = True) -> "Probed":
        """Freeze or unfreeze the module, as if it had parameters. Rules leave out frozen modules."""
        self.frozen = not requires_grad
        if self.frozen:
            self.probe = None
        return self


class _Count(torch.autograd.Function):
    """Passes `outputs` on unchanged, and gives the probe a count of the picks in place of a gradient."""

    @staticmethod
    def forward(ctx: Any, outputs: Tensor, picks: Tensor, probe: Tensor) -> Tensor:
        ctx.save_for_backward(picks)
        ctx.choices = len(probe)
        return outputs.view_as(outputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor]:
        (picks,) = ctx.saved_tensors
        # Padding and idle batches get no gradient. Leaving them out makes the counts the same on any layout.
        has_gradient = gradient.ne(0).any(-1, keepdim=True)  # [tokens, 1]
        increments = has_gradient.expand_as(picks).float()
        counts = increments.new_zeros(ctx.choices).index_add(0, picks.flatten(), increments.flatten())
        return gradient, None, counts


class Tally(Probed):
    """Counts how often each expert or codebook entry is picked in a step's whole batch."""

    def __init__(self, choices: int) -> None:
        super().__init__(choices)
        self.counts = torch.zeros(choices, dtype=torch.long)
        """The counts of the last step, summed over all ranks. `TallyRule` sets them."""

    def forward(self, outputs: Tensor, picks: Tensor) -> Tensor:
        """Pass on `outputs`, [tokens, width], and count the choices that made them, [tokens, picks per token]."""
        if self.probe is None:
            return outputs
        return _Count.apply(outputs, picks, self.probe)
