"""The processes that torchrun started, and what they decide together."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lehr.errors import LehrError

T = TypeVar("T")

# Long enough for one rank to save or fetch a large checkpoint. A rank that dies is noticed at once, not by this.
_PATIENCE = timedelta(hours=2)


@dataclass(frozen=True)
class Ranks:
    """This process's place in the job. The default is a job of one, on the CPU."""

    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    hosts: Any = None
    """A gloo group, through which hosts agree without waiting for their GPUs."""

    @property
    def leader(self) -> bool:
        """Whether this is the rank that writes files."""
        return self.rank == 0

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This rank's part. Parts differ by at most one item, and may be empty."""
        return items[len(items) * self.rank // self.size : len(items) * (self.rank + 1) // self.size]

    def total(self, values: Tensor) -> Tensor:
        """Sum a tensor over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(values, group=self.hosts if values.device.type == "cpu" else None)
        return values

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether some rank raised it."""
        if self.size == 1:
            return list(flags)
        return [count > 0 for count in self.total(torch.tensor(flags, dtype=torch.int32)).tolist()]

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.hosts)
        return values

    def lead(self, action: Any) -> Any:
        """Call `action` on the leader, and give every rank its result or its LehrError."""
        result, problem = None, None
        if self.leader:
            try:
                result = action()
            except LehrError as error:
                problem = str(error)
        result, problem = self.gather((result, problem))[0]
        if problem is not None:
            raise LehrError(problem)
        return result


@contextmanager
def join(threads: int) -> Iterator[Ranks]:
    """Set torch up in a process of a torchrun job, or in a lone one."""
    torch.set_flush_denormal(True)  # Small probabilities and moments otherwise slow a CPU many times over.
    torch.set_num_threads(threads)
    device, local = torch.device("cpu"), int(os.environ.get("LOCAL_RANK", 0))
    if torch.cuda.is_available():
        wanted = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if wanted > torch.cuda.device_count():
            raise LehrError(f"runtime.devices is {wanted}, and this job sees {torch.cuda.device_count()} GPUs.")
        device = torch.device("cuda", local)
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Ranks(device=device)
        return
    on_gpus = device.type == "cuda"
    dist.init_process_group("nccl" if on_gpus else "gloo", timeout=_PATIENCE, device_id=device if on_gpus else None)
    hosts = dist.new_group(backend="gloo", timeout=_PATIENCE)
    yield Ranks(dist.get_rank(), dist.get_world_size(), device, hosts)
    dist.barrier(group=hosts)
    dist.destroy_process_group()
