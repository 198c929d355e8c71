"""How a backward pass tells a rule about a part that has no float parameters.

Such a part holds a probe: a leaf tensor of any shape over a single stored zero. Autograd sums into its `grad` as it
does for a parameter, so accumulation, activation checkpointing and compiling need no special case, and a forward
pass changes nothing.
"""

from typing import Any

import torch
from torch import Tensor, nn


class Probed(nn.Module):
    """A part that a rule trains through a probe. Until a rule calls `listen`, it gets no gradient."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.shape, self.frozen = shape, False
        self.probe: Tensor | None = None

    def listen(self, device: torch.device) -> Tensor:
        """Start to collect gradients, and return the probe."""
        self.probe = torch.zeros((), device=device).expand(self.shape).requires_grad_()
        return self.probe

    def requires_grad_(self, requires_grad: bool = True) -> "Probed":
        """Freeze or thaw, as for a module with parameters. Rules leave out the parts that are frozen."""
        self.frozen = not requires_grad
        if self.frozen:
            self.probe = None
        return self


class _Count(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outputs: Tensor, picks: Tensor, probe: Tensor) -> Tensor:
        ctx.save_for_backward(picks)
        ctx.size = len(probe)
        return outputs.view_as(outputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor]:
        (picks,) = ctx.saved_tensors
        # Padding and idle batches get no gradient. Leaving them out makes the counts the same on any layout.
        live = gradient.ne(0).any(-1, keepdim=True).expand_as(picks).float()
        return gradient, None, live.new_zeros(ctx.size).index_add(0, picks.flatten(), live.flatten())


class Tally(Probed):
    """Counts how often each of some choices is picked in a step's whole batch."""

    def __init__(self, choices: int) -> None:
        super().__init__(choices)
        self.counts = torch.zeros(choices, dtype=torch.long)
        """Those of the last step, over all ranks."""

    def forward(self, outputs: Tensor, picks: Tensor) -> Tensor:
        """Pass on [tokens, width], which came from the choices in [tokens, picks]."""
        return outputs if self.probe is None else _Count.apply(outputs, picks, self.probe)
