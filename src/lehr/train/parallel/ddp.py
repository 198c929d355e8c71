"""Distributed data parallelism (DDP): every rank holds the whole model, and takes its share of each batch."""

import warnings
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from lehr.model.language_model import Batch, LanguageModel
from lehr.train.checkpoint.on_disk import Checkpoint
from lehr.train.job import Job, Objective
from lehr.train.optim.optimizers import Optimizer
from lehr.train.parallel.ranks import Ranks
from lehr.train.parallel.strategy import Parallelism, Tensors


class DataParallel(Parallelism):
    """DDP. A single rank is the case in which there is nothing to average."""

    can_redo_a_pass = True
    if_too_large = "Spread them over more, with runtime.parallelism: fsdp"

    def __init__(self, job: Job, ranks: Ranks) -> None:
        super().__init__(job, ranks)
        self.name = "ddp" if ranks.size > 1 else None
        # A rank cannot back off in the pass that averages the gradients, so that pass must fit with room to spare.
        self.spare_memory = 0.03 if ranks.size > 1 else 0.0
        self.module: nn.Module = _WithObjective(job.model, job.objective)

    def place(self, dtype: torch.dtype) -> LanguageModel:
        """Move the job's own model."""
        return self.job.model.to(self.ranks.device)

    def check(self, optimizer: Optimizer) -> None:
        """Every rule works on whole tensors."""

    def connect(self) -> None:
        """Wrap the model in torch's DDP."""
        self.module = data_parallel(_WithObjective(self.job.model, self.job.objective), self.ranks)
        self.reduces_in_last_pass = isinstance(self.module, nn.parallel.DistributedDataParallel)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensors]:
        """Run the objective."""
        return self.module(batch)

    def idle_passes(self, real_passes: int, uneven: bool) -> int:
        """One for a rank without data. One too after examples of unequal length, any of which may not fit in memory:
        the pass that averages the gradients cannot be redone, so it must be one that surely fits.
        """
        return int(real_passes == 0 or (self.reduces_in_last_pass and uneven))

    def holding_gradients(self) -> AbstractContextManager[object]:
        """Keep DDP from averaging the gradients yet."""
        if isinstance(self.module, nn.parallel.DistributedDataParallel):
            return self.module.no_sync()
        return nullcontext()

    def finish(self, final: Checkpoint | None) -> None:
        """The job's own model is the one that trained."""


class _WithObjective(nn.Module):
    """DDP averages the gradients of only those parameters that are used within its module's `forward`."""

    def __init__(self, model: LanguageModel, objective: Objective) -> None:
        super().__init__()
        self.model, self.objective = model, objective

    def forward(self, batch: Batch) -> tuple[Tensor, Tensors]:
        return self.objective(self.model, batch)


def data_parallel(model: nn.Module, ranks: Ranks) -> nn.Module:
    """The module whose backward pass averages gradients over the ranks."""
    # A ternary model has no float parameters. Its rule sums the votes itself.
    if ranks.size == 1 or not any(parameter.requires_grad for parameter in model.parameters()):
        return model
    with warnings.catch_warnings():
        # Its successor is missing from torch 2.11, and does not mean quite the same.
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
        # An expert or an encoder may see nothing of a batch. Looking for such parts also stops DDP from reordering
        # its buckets after the first step, which would change the order of a sum, and so the bits, at every resume.
        return nn.parallel.DistributedDataParallel(model, broadcast_buffers=False, find_unused_parameters=True)
