"""Distributed data parallelism (DDP): every rank holds the whole model, and takes its share of each batch."""

import warnings
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lehr.model.language_model import Batch, LanguageModel
from lehr.train.job import Job, Objective
from lehr.train.ranks import Ranks


class DataParallel:
    """How the ranks share a model: by DDP, of which a single rank is the case with nothing to average.

    `FullySharded` overrides what differs under FSDP, and `Stepper` never asks which of the two it has.
    """

    can_redo_a_pass = True
    """Whether one rank can give up a pass and try again, as after running out of memory, without the others."""
    spare_memory = 0.03
    """The share of a GPU's memory that each of several ranks leaves unused while the micro-batch is chosen.

    A rank cannot back off in the pass that averages the gradients, so that pass must fit with room to spare.
    """
    if_too_large = "Spread them over more, with runtime.parallelism: fsdp"
    reduces_in_last_pass = False
    """Whether gradients are averaged over the ranks in a step's last backward pass, and in no other."""

    def __init__(self, job: Job, ranks: Ranks) -> None:
        self.job, self.ranks = job, ranks
        self.module: nn.Module = _WithObjective(job.model, job.objective)

    def place(self, dtype: torch.dtype) -> LanguageModel:
        """Put the job's model on this rank's device, and return the one to train. `dtype` is the forward pass's."""
        return self.job.model.to(self.ranks.device)

    def connect(self) -> None:
        """Get ready for the first step."""
        # A ternary model has no float parameters. Its rule sums the votes itself.
        if self.ranks.size == 1 or not any(parameter.requires_grad for parameter in self.module.parameters()):
            return
        with warnings.catch_warnings():
            # Its successor is missing from torch 2.11, and does not mean quite the same.
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
            # An expert or an encoder may see nothing of a batch. Looking for such parts also stops DDP from reordering
            # its buckets after the first step, which would change the order of a sum, and so the bits, at every resume.
            self.module = DistributedDataParallel(self.module, broadcast_buffers=False, find_unused_parameters=True)
        self.reduces_in_last_pass = True

    def forward(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """Run the job's objective on a micro-batch."""
        return self.module(batch)

    def idle_passes(self, real_passes: int, uneven: bool) -> int:
        """Return how many passes without data must follow this rank's real ones, so that it joins every collective.

        A rank without data needs one. So does a rank with examples of unequal length, any of which may not fit in
        memory: the pass that averages the gradients cannot be redone, so it must be one that surely fits.
        """
        return int(real_passes == 0 or (self.reduces_in_last_pass and uneven))

    def holding_gradients(self) -> AbstractContextManager[object]:
        """Return the context of a pass that is not the step's last."""
        return self.module.no_sync() if isinstance(self.module, DistributedDataParallel) else nullcontext()

    def scoring(self) -> AbstractContextManager[object]:
        """Return the context in which the ranks may run different numbers of forward passes."""
        return nullcontext()


class _WithObjective(nn.Module):
    """DDP averages the gradients of only those parameters that are used within its module's `forward`."""

    def __init__(self, model: LanguageModel, objective: Objective) -> None:
        super().__init__()
        self.model, self.objective = model, objective

    def forward(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        return self.objective(self.model, batch)
