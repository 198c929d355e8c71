"""Rules that learn from probes (see lehr.model.probe), and the one that balances experts."""

import torch
import torch.distributed as dist
from torch import Tensor

from lehr.model.experts import BIAS_UNIT, Balance
from lehr.model.probe import Tally
from lehr.train.rule import Rule


class ProbeRule(Rule):
    """A rule for parts without float parameters, which DDP does not know of."""

    probes: dict[str, Tensor]

    def summed(self) -> list[Tensor]:
        """Each probe's gradient, summed over the ranks in place."""
        gradients = []
        for probe in self.probes.values():
            if probe.grad is None:
                probe.grad = torch.zeros(probe.shape, device=probe.device)
            gradients.append(probe.grad)
        if dist.is_initialized():
            for work in [dist.all_reduce(gradient, async_op=True) for gradient in gradients]:
                work.wait()
        return gradients

    def zero_grad(self) -> None:
        """Free the gradients."""
        for probe in self.probes.values():
            probe.grad = None


class TallyRule(ProbeRule):
    """Sums the batch's picks of experts and codes for the log, and moves each expert's bias against its load."""

    def __init__(self, tallies: dict[str, Tally], rate: float, device: torch.device) -> None:
        self.parameters, self.tallies, self.rate = {}, tallies, rate
        self.probes = {name: tally.listen(device) for name, tally in tallies.items()}
        for tally in tallies.values():
            tally.counts = tally.counts.to(device)

    def state(self) -> dict[str, Tensor]:
        """Nothing: the biases belong to the model."""
        return {}

    def gradients(self) -> list[Tensor]:
        """None, since counts must be neither clipped nor unscaled."""
        for tally, counts in zip(self.tallies.values(), self.summed(), strict=True):
            tally.counts = counts.long()
        return []

    def step(self, multiplier: float, skip: Tensor) -> None:
        """Move each bias in proportion to its expert's shortfall."""
        for tally in self.tallies.values():
            if isinstance(tally, Balance):
                shortfall = (1 - tally.load()).clamp(min=-1)
                tally.bias += (shortfall * (1 - skip) * (self.rate * multiplier / BIAS_UNIT)).round().int()
