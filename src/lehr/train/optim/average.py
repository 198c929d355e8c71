"""Weight averaging (Polyak and Juditsky 1992): a moving average of the weights has less of each step's noise."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from lehr.train.sharded import local


class WeightAverage:
    """An exponential moving average of a model's trained parameters. Training itself never reads it.

    The average is what gets scored and saved as the weights. The parameters that the optimiser moves are saved with its
    state, under `NAME.unaveraged`. So snapshots, exports and the finished model have the weights that were scored.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.decay = decay
        self.live = {name: each.detach() for name, each in model.named_parameters() if each.requires_grad}
        self.averages = {name: weight.clone() for name, weight in self.live.items()}

    def state(self) -> dict[str, Tensor]:
        """Return the tensors that a resume needs beside the averages."""
        return {f"{name}.unaveraged": weight for name, weight in self.live.items()}

    def update(self, steps_taken: int) -> None:
        """Take in the weights after a step."""
        # Early on, the average reaches back over only a tenth of the run, so that the initial weights do not linger.
        decay = min(self.decay, steps_taken / (steps_taken + 9))
        for name, average in self.averages.items():
            local(average).lerp_(local(self.live[name]), 1 - decay)

    def adopt(self) -> None:
        """Give the model the averaged weights for good."""
        for name, average in self.averages.items():
            local(self.live[name]).copy_(local(average))

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Give the model the averaged weights for a while."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for name, average in self.averages.items():
            live = local(self.live[name])
            spare = live.clone()
            live.copy_(local(average))
            local(average).copy_(spare)
